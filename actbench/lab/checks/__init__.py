"""This package checks an activation's code mathematically. It uses only the function, so it serves plugins too.

A check is a function from a `Subject` to findings. This module chooses and runs those that apply, and tests the
properties that an author declares. The other checks are in `derivatives` and `floats`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from actbench.activations.declare import require_usable
from actbench.activations.definition import Activation
from actbench.errors import brief
from actbench.lab.anatomy import grid, near
from actbench.lab.checks import derivatives, floats
from actbench.lab.checks.subject import (
    HELD,
    MOST_BREAKS,
    TOLERANCES,
    Check,
    Subject,
    TwoInputs,
    finding,
    on_sections,
    outwards,
    sample_rows,
)
from actbench.records.lab import CheckReport, Finding

_QUICK = ("independent examples", "dtype", "NaN", "slope", "Jacobian", "finite")
"""The checks that planning runs on every activation of a user's."""
_ONCE = ("independent examples", "dtype", "NaN", "corners and jumps", "limits")
"""The checks that are not repeated at extreme knobs."""


def check(activation: Activation, name: str | None = None) -> CheckReport:
    """Run every check that applies, at the activation's knobs and then at the extremes of each knob.

    Args:
        activation: The activation, from `resolve`.
        name: The text that spells it, for the report. The default is the name of its definition.

    Returns:
        The faults, warnings and notes, with the corners and jumps, and the worst error in each dtype.
    """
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
    """Check a user's activation quickly, and return a warning for each fault. One that cannot be used is refused."""
    definition = activation.definition
    if definition.source is None and definition.written is None:
        return []
    require_usable(activation)
    quick = {label: test for label, test in _checks(activation).items() if label in _QUICK}
    faults = [item for item in _run(_subject(activation, ("float32",), quick=True), quick) if item.level == "fault"]
    name = definition.formula if definition.written else definition.name
    return [f"{name}: {fault.what}. {fault.cause} See `actbench check`." for fault in faults]


def _subject(activation: Activation, dtypes: tuple[str, ...] = tuple(TOLERANCES), quick: bool = False) -> Subject:
    """Return the activation as a subject for the checks. With `quick`, a function of two inputs gets fewer sections."""
    if activation.two_inputs:
        return TwoInputs(activation, dtypes, HELD[:3] if quick else HELD)
    return Subject(activation, dtypes)


def _checks(activation: Activation) -> dict[str, Check]:
    """Return the checks that apply to this activation, by the names that reports give them."""
    definition, two_inputs = activation.definition, activation.two_inputs
    pointwise = definition.kind != "vector"

    def each(test: Check, *of_whole_unit: Check) -> Check:
        """Adapt a check of one input. For two inputs it runs on every section, followed by any checks of the unit."""
        tests = (on_sections(test), *of_whole_unit) if two_inputs else (test,)
        return lambda subject: itertools.chain.from_iterable(test(subject) for test in tests)

    limits = floats.limits_of_two_inputs if two_inputs else floats.limits if pointwise else floats.limits_of_vectors
    table: list[tuple[str, Check, object]] = [
        ("independent examples", each(derivatives.independence), True),
        ("slope", each(derivatives.slope, derivatives.flat_derivatives), pointwise),
        ("curvature", each(derivatives.curvature), pointwise),
        ("Jacobian", derivatives.jacobian, activation.gated or not pointwise),
        (
            "knob slopes",
            each(derivatives.knob_derivatives) if pointwise else derivatives.vector_knob_derivatives,
            activation.knobs,
        ),
        ("declared slope", each(derivatives.declared_derivative), pointwise and definition.slope),
        (
            "declared properties",
            declared_of_two_inputs if two_inputs else declared,
            any(vars(definition.claims).values()),
        ),
        ("corners and jumps", each(derivatives.corners), pointwise),
        ("dtype", floats.dtypes, True),
        ("NaN", floats.hidden_nan_of_two_inputs if two_inputs else floats.hidden_nan, True),
        ("finite", each(floats.finiteness, floats.overflow) if pointwise else floats.whole_rows, True),
        ("accuracy", each(floats.accuracy), pointwise),
        ("curvature tails", each(floats.curvature), pointwise),
        ("limits", limits, True),
    ]
    return {label: test for label, test, applies in table if applies}


def _run(subject: Subject, checks: dict[str, Check]) -> list[Finding]:
    """Run the checks. An exception in a user's function becomes a fault."""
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
        ranged = knob.is_bounded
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


def declared(subject: Subject) -> Iterator[Finding]:
    """Yield a fault for each declared property that a sample contradicts."""
    for name, claim in subject.definition.claims.at(subject.activation.keywords).items():
        if refutation := _refute(subject, name, claim):
            z, what = refutation
            yield _fault(name, claim, what, z)


def declared_of_two_inputs(subject: Subject) -> Iterator[Finding]:
    """Test the declared properties of f(g, u).

    Bounds must hold in every section, and f(0, 0) = 0 in one through the origin. A jump may be in either input.
    """
    assert isinstance(subject, TwoInputs)
    for name, claim in subject.definition.claims.at(subject.activation.keywords).items():
        tested = [section for section in subject.sections if name != "zero_at_zero" or section.exact.held == 0]
        for section in [subject] if name == "jumps" else tested:
            if refutation := _refute(section, name, claim):
                z, what = refutation
                where = "" if section is subject else f", at {section.at(z)}"
                yield from section.label([_fault(name, claim, what + where, z)])
                break


def _fault(name: str, claim: Any, what: str, z: float) -> Finding:
    cause = "Either the code or the declaration is wrong."
    return finding("fault", "declared properties", f"{name}={claim} is declared, but {what}", cause, z, "float64")


def _refute(subject: Subject, name: str, claim: Any) -> tuple[float, str] | None:
    """Return an input that contradicts the claim and a description of how, or None if no sample does."""
    curve, vector = subject.exact, subject.definition.kind == "vector"
    z = sample_rows() if vector else outwards([1.0, -1.0], subject.inputs, grid(1e3))
    f = curve.rows if vector else curve.value
    # The slack is at least 1e-7, because constants written in float32 carry its rounding error into float64.
    slack = max(1e-7, 10 * curve.epsilon)

    def differs(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return np.abs(got - expected) > slack * (subject.size + np.abs(expected))

    def first(bad: np.ndarray, text: str, *columns: np.ndarray) -> tuple[float, str] | None:
        at = int(np.argmax(bad))
        return (
            (columns[0].flat[at], text.format(*(f"{column.flat[at]:.6g}" for column in columns))) if bad.any() else None
        )

    value = f(z)
    match name:
        case "zero_at_zero":
            at_zero = f(0 * z)
            return first(~(np.abs(at_zero) <= slack), "f({}) = {}", np.zeros_like(z), at_zero)
        case "odd" | "even":
            mirrored = f(-z)
            bad = differs(mirrored, -value if name == "odd" else value)
            return first(bad, "f({}) = {} and f({}) = {}", z, value, -z, mirrored)
        case "homogeneous":
            return first(differs(f(3 * z), 3 * value), "f({}) = {} and f({}) = {}", z, value, 3 * z, f(3 * z))
        case "bounds":
            return first(differs(value, np.clip(value, *claim)), "f({}) = {}", z, value)
        case _ if vector:
            return 0.0, "it has no meaning for a vector activation"
        case "slope_bounds":
            z = z[~near(z, [found.z for found in subject.breaks], 1e-6)]
            slope = curve.slope(z)
            return first(differs(slope, np.clip(slope, *claim)), "the derivative at {} is {}", z, slope)
        case "monotonic":
            z, value = np.sort(z), value[np.argsort(z)]
            falls, rises = np.fmax.accumulate(value) - value, value - np.fmin.accumulate(value)
            against = falls if np.nanmax(falls) < np.nanmax(rises) else rises
            worst = (against == np.nanmax(against)) & differs(value + against, value)
            return first(worst, "at {} it has " + ("fallen" if against is falls else "risen") + " by {}", z, against)
        case "jumps":
            places = np.array(claim, float)
            found = near(places, [found.z for found in subject.breaks if found.kind == "jump"], 1e-6)
            return first(~found, "the value does not jump at {}", places)
    raise AssertionError(name)
