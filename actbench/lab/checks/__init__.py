"""This package checks an activation's code mathematically. It uses only the function, so it serves plugins too.

A check is a function from a `Subject` to findings. This module chooses and runs those that apply, and tests the
properties that an author declares. The other checks are in `derivatives` and `floats`.

A function of two inputs is checked in sections along each, with the other held at 1, -2.5, 0, 12 and -100, and at
points where both vary. A flaw is reported for the first section that shows it. Knobs go to their extremes one at a
time: to a thousandth of the range from each of two bounds, to 0.001 and 100 times the default's distance from a single
bound, and without bounds to -1, 0, 0.001 and 100 times the default's size.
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
from actbench.lab.checks.subject import HELD, MOST_BREAKS, Check, Subject, finding, on_sections, outwards, sample_rows
from actbench.records.lab import CheckReport, Finding

_QUICK = ("independent examples", "dtype", "NaN", "slope", "Jacobian", "finite")
"""The checks that planning runs on every activation of a user's."""
_ONCE = ("independent examples", "dtype", "NaN", "corners and jumps", "limits")
"""The checks that are not repeated at extreme knobs."""
_FEW_HELD = HELD[:3]
"""The values of the held input in quick checks and at extreme knobs."""


def check(activation: Activation, name: str | None = None) -> CheckReport:
    """Run every check that applies, at the activation's knobs and then at the extremes of each knob.

    Args:
        activation: The activation, from `resolve`.
        name: The text that spells it, for the report. The default is the name of its definition.

    Returns:
        The faults, warnings and notes, with the corners and jumps, and the worst error in each dtype.
    """
    subject, checks = Subject(activation), _checks(activation)
    findings = _run(subject, checks)
    if activation.knobs:
        repeated = {label: test for label, test in checks.items() if label not in _ONCE}
        findings += _at_extremes(activation, repeated, findings)
    return CheckReport(
        activation=name or activation.definition.name,
        name=activation.name,
        checks=(*checks, *["accuracy"] * ("accuracy" not in checks), *["extreme knobs"] * bool(activation.knobs)),
        findings=tuple(findings),
        breaks=tuple(subject.all_breaks()[:MOST_BREAKS]),
        accuracy=tuple(subject.worst_accuracy()),
    )


def vet(activation: Activation) -> list[str]:
    """Check a user's activation quickly, and return a warning for each fault. One that cannot be used is refused."""
    definition = activation.definition
    if definition.source is None and definition.written is None and definition.translation is None:
        return []
    require_usable(activation)
    quick = {label: test for label, test in _checks(activation).items() if label in _QUICK}
    faults = [item for item in _run(Subject(activation, ["float32"], _FEW_HELD), quick) if item.level == "fault"]
    name = definition.formula if definition.written else definition.name
    warnings = [f"{name}: {fault.what}. {fault.cause} See `actbench check`." for fault in faults]
    if definition.translation and definition.translation.has_random_start:
        warnings.append(
            f"{name} draws its initial parameters at random. Every site and seed starts from one such draw."
        )
    return warnings


def _checks(activation: Activation) -> dict[str, Check]:
    """Return the checks that apply to this activation, by the names that reports give them."""
    definition, two_inputs = activation.definition, activation.two_inputs
    pointwise = definition.kind != "vector"

    def each(test: Check, *of_whole_unit: Check) -> Check:
        """Adapt a check of one input. For two inputs it runs on every section, followed by any checks of the unit."""
        tests = (on_sections(test), *of_whole_unit) if two_inputs else (test,)
        return lambda subject: itertools.chain.from_iterable(test(subject) for test in tests)

    knobs = each(derivatives.knob_derivatives) if pointwise else derivatives.vector_knob_derivatives
    table: list[tuple[str, Check, object]] = [
        ("independent examples", each(derivatives.independence), True),
        ("slope", each(derivatives.slope, derivatives.flat_derivatives), pointwise),
        ("curvature", each(derivatives.curvature), pointwise),
        ("Jacobian", derivatives.jacobian, activation.gated or not pointwise),
        ("knob slopes", knobs, activation.knobs),
        ("declared slope", each(derivatives.declared_derivative), pointwise and definition.slope),
        ("declared properties", declared, any(vars(definition.claims).values())),
        ("corners and jumps", each(derivatives.corners), pointwise),
        ("dtype", floats.dtypes, True),
        ("NaN", floats.hidden_nan, True),
        ("finite", each(floats.finiteness, floats.overflow) if pointwise else floats.whole_rows, True),
        ("accuracy", each(floats.accuracy), pointwise),
        ("curvature tails", each(floats.curvature), pointwise),
        ("limits", floats.limits if pointwise else floats.limits_of_vectors, True),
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
            for item in _run(Subject(extreme, held=_FEW_HELD), checks):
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
    """Yield a fault for each declared property that a sample contradicts.

    For f(g, u), bounds must hold in every section and f(0, 0) = 0 in one through 0. A jump may be in either input.
    """
    for name, claim in subject.definition.claims.at(subject.activation.keywords).items():
        sections = [subject] if name == "jumps" else subject.sections
        if name == "zero_at_zero" and subject.activation.two_inputs:
            sections = [section for section in sections if section.exact.held == 0]
        for section in sections:
            if refutation := _refute(section, name, claim):
                z, how = refutation
                what = f"{name}={claim} is declared, but {how}" + f", at {section.at(z)}" * (section is not subject)
                cause = "Either the code or the declaration is wrong."
                yield from section.label([finding("fault", "declared properties", what, cause, z, "float64")])
                break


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
        row = [column.flat[np.argmax(bad)] for column in columns]
        return (row[0], text.format(*(f"{entry:.6g}" for entry in row))) if bad.any() else None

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
            z = z[~subject.is_at_break(z)]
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
            found = near(places, [found.z for found in subject.all_breaks() if found.kind == "jump"], 1e-6)
            return first(~found, "the value does not jump at {}", places)
    raise AssertionError(name)
