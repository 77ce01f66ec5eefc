"""Tests the properties that an author declared on samples of the function."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from actbench.lab.breaks import grid, near
from actbench.lab.checks.sections import TwoInputs
from actbench.lab.checks.subject import Subject, finding, outwards
from actbench.lab.checks.vectors import sample_rows
from actbench.records.lab import Finding


def declared(subject: Subject) -> Iterator[Finding]:
    for name, claim in subject.definition.claims.at(subject.activation.keywords).items():
        if refutation := _refute(subject, name, claim):
            z, what = refutation
            yield _fault(name, claim, what, z)


def declared_of_two_inputs(subject: Subject) -> Iterator[Finding]:
    """Bounds must hold in every section, and f(0, 0) = 0 in one through the origin. A jump may be in either input."""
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
    """An input that contradicts the claim and a description of how, or None if no sample does."""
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
            return first(differs(slope, np.clip(slope, *claim)), "the slope at {} is {}", z, slope)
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
