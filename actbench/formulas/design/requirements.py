"""Judges the user's requirements on a slope against the measured shape of the result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from actbench.activations.curve import Curve
from actbench.errors import InputError
from actbench.lab.landmarks import limit
from actbench.records.design import Requirement
from actbench.records.lab import Anatomy, Bound

_SLACK = 2e-6
"""The tolerance of each comparison. The measured figures are rounded to six decimals."""


@dataclass(frozen=True)
class Wishes:
    min_slope: float | None = None
    max_slope: float | None = None
    left_slope: float | None = None
    right_slope: float | None = None
    max_curvature: float | None = None
    monotonic: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not math.isfinite(value):
                raise InputError(f"--{name.replace('_', '-')} must be a finite number")


def judge(wishes: Wishes, curve: Curve, parts: Anatomy) -> Iterator[Requirement]:
    least, greatest = parts.slope_range
    for wanted, bound, sign, word in ((wishes.min_slope, least, -1, "least"), (wishes.max_slope, greatest, 1, "most")):
        if wanted is not None:
            holds = bound.value is not None and _at_most(sign * bound.value, sign * wanted)
            yield Requirement(asked=f"slope at {word} {wanted:g}", holds=holds, found=_describe(bound))
    for wanted, side in ((wishes.left_slope, -1), (wishes.right_slope, 1)):
        if wanted is not None:
            end = limit(curve.slope, side)
            holds = isinstance(end, float) and _at_most(end, wanted) and _at_most(wanted, end)
            found = f"{end:.6g}" if isinstance(end, float) else "no limit" if end == "none" else end
            yield Requirement(asked=f"slope tends to {wanted:g} at {side * math.inf:+}", holds=holds, found=found)
    if wishes.monotonic:
        found = parts.monotonicity or "it rises and falls"
        yield Requirement(asked="monotonic", holds=parts.monotonicity is not None, found=found)
    if (wanted := wishes.max_curvature) is not None:
        peak = parts.curvature_peak
        holds = not parts.breaks and peak.value is not None and _at_most(abs(peak.value), wanted)
        found = f"a {parts.breaks[0].kind} at {parts.breaks[0].z:.6g}" if parts.breaks else _describe(peak)
        yield Requirement(asked=f"curvature at most {wanted:g} in size", holds=holds, found=found)


def _at_most(value: float, bound: float) -> bool:
    return value <= bound + _SLACK * max(1, abs(bound))


def _describe(bound: Bound) -> str:
    if bound.value is None:
        return "unbounded"
    return f"{bound.value:.6g}" + (" in the limit" if bound.z is None else f" at z = {bound.z:.6g}")
