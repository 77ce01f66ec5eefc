"""Chooses the checks that apply to an activation, and runs them at its own knobs and at extreme ones."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from actbench.activations.definition import Activation
from actbench.activations.own import require_usable
from actbench.errors import brief
from actbench.lab.checks import claims, derivatives, floats, sections, tails, vectors
from actbench.lab.checks.subject import MOST_BREAKS, TOLERANCES, Subject, finding
from actbench.records.lab import CheckReport, Finding

Check = Callable[[Subject], Iterator[Finding]]
_QUICK = ("independent examples", "dtype", "NaN", "slope", "Jacobian", "finite")
_ONCE = ("independent examples", "dtype", "NaN", "corners and jumps", "limits")
"""The checks that are not repeated at extreme knobs."""


def check(activation: Activation, name: str | None = None) -> CheckReport:
    """Every check, at the activation's knobs and then at the extremes of each."""
    subject, checks = _subject(activation), _checks(activation)
    findings = _run(subject, checks)
    if activation.knobs:
        repeated = {label: test for label, test in checks.items() if label not in _ONCE}
        findings += _at_extremes(activation, repeated, findings)
    return CheckReport(
        activation=name or activation.definition.name,
        name=activation.name,
        checks=(*checks, *["accuracy"] * ("accuracy" not in checks), *["extreme knobs"] * bool(activation.knobs)),
        findings=tuple(findings),
        breaks=tuple(subject.breaks[:MOST_BREAKS]),
        accuracy=tuple(subject.worst_accuracy()),
    )


def vet(activation: Activation) -> list[str]:
    """A warning for each fault that a quick check finds in a user's activation. One that cannot be used is refused."""
    definition = activation.definition
    if definition.source is None and definition.written is None:
        return []
    require_usable(activation)
    quick = {label: test for label, test in _checks(activation).items() if label in _QUICK}
    faults = [item for item in _run(_subject(activation, ("float32",), quick=True), quick) if item.level == "fault"]
    name = definition.formula if definition.written else definition.name
    return [f"{name}: {fault.what}. {fault.cause} See `actbench check`." for fault in faults]


def _subject(activation: Activation, dtypes: tuple[str, ...] = tuple(TOLERANCES), quick: bool = False) -> Subject:
    """With `quick`, a function of two inputs is tested on fewer sections."""
    if activation.two_inputs:
        return sections.TwoInputs(activation, dtypes, sections.HELD[:3] if quick else sections.HELD)
    return Subject(activation, dtypes)


def _checks(activation: Activation) -> dict[str, Check]:
    definition, two_inputs = activation.definition, activation.two_inputs
    pointwise = definition.kind != "vector"

    def each(test: Check, *of_whole_unit: Check) -> Check:
        """A check of one input. For two inputs it runs on every section, followed by any checks of the whole unit."""
        tests = (sections.on_sections(test), *of_whole_unit) if two_inputs else (test,)
        return lambda subject: itertools.chain.from_iterable(test(subject) for test in tests)

    limits = tails.limits_of_two_inputs if two_inputs else tails.limits if pointwise else tails.limits_of_vectors
    table: list[tuple[str, Check, object]] = [
        ("independent examples", each(vectors.independence), True),
        ("slope", each(derivatives.slope, sections.flat_slopes), pointwise),
        ("curvature", each(derivatives.curvature), pointwise),
        ("Jacobian", vectors.jacobian, activation.gated or not pointwise),
        ("knob slopes", each(derivatives.knob_slopes) if pointwise else vectors.knob_slopes, activation.knobs),
        ("declared slope", each(derivatives.declared_slope), pointwise and definition.slope),
        (
            "declared properties",
            claims.declared_of_two_inputs if two_inputs else claims.declared,
            any(vars(definition.claims).values()),
        ),
        ("corners and jumps", each(derivatives.corners), pointwise),
        ("dtype", floats.dtypes, True),
        ("NaN", sections.hidden_nan if two_inputs else floats.hidden_nan, True),
        ("finite", each(floats.finiteness, vectors.overflow) if pointwise else vectors.floats, True),
        ("accuracy", each(floats.accuracy), pointwise),
        ("curvature tails", each(tails.curvature), pointwise),
        ("limits", limits, True),
    ]
    return {label: test for label, test, applies in table if applies}


def _run(subject: Subject, checks: dict[str, Check]) -> list[Finding]:
    findings: list[Finding] = []
    with np.errstate(all="ignore"):
        for label, test in checks.items():
            try:
                findings += test(subject)
            except Exception as error:
                if subject.definition.source is None:
                    raise
                cause = "The function, or a declaration, fails on another dtype, shape or knob than it was written for."
                findings.append(finding("fault", label, f"the check could not finish: {brief(error)}", cause))
    return findings


def _at_extremes(activation: Activation, checks: dict[str, Check], found: list[Finding]) -> Iterator[Finding]:
    """Repeat the checks with each knob at its extremes, and yield the first new finding of each kind.

    Faults are reduced to warnings for a knob without a declared range, since its author never promised those values.
    """
    seen: set[tuple[str, str]] = {(item.check, item.level) for item in found}
    for name, knob in activation.definition.knobs.items():
        ranged = math.isfinite(knob.low) or math.isfinite(knob.high)
        for value in knob.extremes:
            # Knobs are kept in float32. Near a bound, the reference would otherwise be another function.
            extreme = dataclasses.replace(activation, knobs={**activation.knobs, name: float(np.float32(value))})
            for item in _run(_subject(extreme, quick=True), checks):
                fault = item.level == "fault" and ranged
                key = (item.check, "unpromised" if item.level == "fault" and not ranged else item.level)
                minor = item.level == "note" or (item.level == "warning" and not ranged)
                if minor or key in seen or (item.check, "fault") in seen:
                    continue
                seen.add(key)
                hint = f" If {name} is never meant to get there, declare its range." * (not ranged)
                yield item.model_copy(
                    update={
                        "level": "fault" if fault else "warning",
                        "check": "extreme knobs",
                        "what": f"with {name}={value:g}, {item.what}",
                        "cause": item.cause + hint,
                        "knobs": {**activation.knobs, name: value},
                    }
                )
