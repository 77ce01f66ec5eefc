"""Which checks an activation gets, at which knobs."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from actbench.activations.definition import Activation
from actbench.activations.own import require_usable
from actbench.errors import brief
from actbench.lab.checks import claims, derivatives, floats, vectors
from actbench.lab.checks.subject import MOST_BREAKS, Subject, finding
from actbench.records.lab import CheckReport, Finding

Check = Callable[[Subject], Iterator[Finding]]
_QUICK = ("independent examples", "dtype", "NaN", "slope", "Jacobian", "finite")
_ONCE = ("independent examples", "dtype", "NaN", "corners and jumps")
"""These are not repeated at extreme knobs."""


def check(activation: Activation, name: str | None = None) -> CheckReport:
    """Every check, at the activation's knobs and then at the extremes of each."""
    subject, checks = Subject(activation), _checks(activation)
    findings = _run(subject, checks)
    if activation.knobs:
        repeated = {label: test for label, test in checks.items() if label not in _ONCE}
        findings += _at_extremes(activation, repeated, findings)
    return CheckReport(
        activation=name or activation.definition.name,
        checks=(*checks, *["accuracy"] * ("accuracy" not in checks), *["extreme knobs"] * bool(activation.knobs)),
        findings=tuple(findings),
        breaks=tuple(subject.breaks[:MOST_BREAKS]),
        accuracy=tuple(subject.accuracy),
    )


def vet(activation: Activation) -> list[str]:
    """A warning for each fault that a quick check finds in a user's activation. One that cannot be used is refused."""
    definition = activation.definition
    if definition.source is None and definition.written is None:
        return []
    require_usable(activation)
    quick = {label: test for label, test in _checks(activation).items() if label in _QUICK}
    faults = [item for item in _run(Subject(activation, ("float32",)), quick) if item.level == "fault"]
    name = definition.formula if definition.written else definition.name
    return [f"{name}: {fault.what}. {fault.cause} See `actbench check`." for fault in faults]


def _checks(activation: Activation) -> dict[str, Check]:
    definition, pointwise = activation.definition, activation.definition.kind == "pointwise"
    table: list[tuple[str, Check, object]] = [
        ("independent examples", vectors.independence, True),
        ("slope", derivatives.slope, pointwise),
        ("curvature", derivatives.curvature, pointwise),
        ("Jacobian", vectors.jacobian, activation.gated or not pointwise),
        ("knob slopes", derivatives.knob_slopes if pointwise else vectors.knob_slopes, activation.knobs),
        ("declared slope", derivatives.declared_slope, pointwise and definition.slope),
        ("declared properties", claims.declared, any(vars(definition.claims).values())),
        ("corners and jumps", derivatives.corners, pointwise),
        ("dtype", floats.dtypes, True),
        ("NaN", floats.hidden_nan, True),
        ("finite", floats.finiteness if pointwise else vectors.floats, True),
        ("accuracy", floats.accuracy, pointwise),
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
    """The first new finding of each kind. A knob without a range promises nothing, so its faults are warnings."""
    seen: set[tuple[str, str]] = {(item.check, item.level) for item in found}
    for name, knob in activation.definition.knobs.items():
        ranged = math.isfinite(knob.low) or math.isfinite(knob.high)
        for value in knob.extremes:
            extreme = dataclasses.replace(activation, knobs={**activation.knobs, name: value})
            for item in _run(Subject(extreme), checks):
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
                        "knobs": dict(extreme.knobs),
                    }
                )
