"""Measures the shape of a function of one variable: its range, slopes, corners, tails and symmetries."""

import math
from typing import Any

import numpy as np

from actbench.activations.curve import Curve
from actbench.lab.breaks import find_breaks, grid
from actbench.lab.landmarks import FAR, GRID, boundary, highest, limit, lowest, reached, sign_changes, tidy
from actbench.records.lab import Anatomy, Bound, Point, Tail
from actbench.records.probes import TINY_SLOPE

_NEAR = GRID[np.abs(GRID) < 100]


def anatomy(curve: Curve) -> Anatomy:
    with np.errstate(all="ignore"):
        breaks, turns = find_breaks(curve), sign_changes(curve.slope)
        value_at_zero, slope_at_zero = float(curve.value(0.0)), float(curve.slope(0.0))
        peaks = lowest(curve.curvature), highest(curve.curvature)
        # Of two equal peaks, as an odd function has, the positive one is shown.
        peak = max(reversed(peaks), key=lambda bound: math.inf if bound.value is None else abs(bound.value))
        return Anatomy(
            domain=_domain(curve),
            range=(lowest(curve.value), highest(curve.value)),
            turning_points=tuple(
                Point(z=z, value=tidy(value))
                for z, value in zip(turns, curve.value(turns).tolist(), strict=True)
                if math.isfinite(value)
            ),
            value_at_zero=tidy(value_at_zero) if math.isfinite(value_at_zero) else None,
            slope_at_zero=tidy(slope_at_zero) if math.isfinite(slope_at_zero) else None,
            slope_range=(lowest(curve.slope), highest(curve.slope)),
            breaks=tuple(sorted(breaks[:16], key=lambda found: found.z)),
            curvature_peak=Bound(value=0.0) if peak.value == 0 else peak,
            inflections=tuple(sign_changes(curve.curvature)),
            left=_tail(curve, -1),
            right=_tail(curve, 1),
            symmetry=_symmetry(curve),
            homogeneity=_homogeneity(curve),
            monotonicity=_monotonicity(curve),
        )


def _domain(curve: Curve) -> tuple[tuple[float | None, float | None], ...]:
    """The intervals on which the value is not NaN.

    Only |z| < 100 is sampled, since a NaN further out is usually overflow.
    """
    defined = ~np.isnan(curve.value(_NEAR))
    cells = np.flatnonzero(defined[1:] != defined[:-1])
    ends = boundary(lambda z: ~np.isnan(curve.value(z)) == defined[cells], _NEAR[cells], _NEAR[cells + 1])
    marks = [None] * int(defined[0]) + [tidy(round(end, 6)) for end in ends.tolist()] + [None] * int(defined[-1])
    return tuple(zip(marks[::2], marks[1::2], strict=True))


def _tail(curve: Curve, side: int) -> Tail:
    end, slope = limit(curve.value, side), limit(curve.slope, side)
    intercept = limit(lambda z: curve.value(z) - z * curve.slope(z), side)
    line = (slope, intercept) if isinstance(slope, float) and isinstance(intercept, float) else None
    # Saturation begins where the slope first reaches TINY_SLOPE, coming in from the far end.
    z = GRID[np.abs(GRID) < FAR][::-side]
    tiny = ~(np.abs(curve.slope(z)) >= TINY_SLOPE)
    onset = None
    if isinstance(slope, float) and abs(slope) < TINY_SLOPE and tiny[0] and end != "none":
        first = int(np.argmin(tiny))
        edge = boundary(lambda z: np.abs(curve.slope(z)) < TINY_SLOPE, z[first - 1], z[first]) if first else 0.0
        onset = tidy(round(float(edge), 6), 4)
    return Tail(limit=end, asymptote=(0.0, end) if isinstance(end, float) else line, saturates_from=onset)


def _equal(curve: Curve, left: np.ndarray, right: Any) -> bool:
    tolerance = max(1e-7, 30 * curve.epsilon)
    return bool(np.allclose(left, right, rtol=tolerance, atol=tolerance))


def _symmetry(curve: Curve) -> str | None:
    z = _NEAR[(_NEAR > 0) & (_NEAR < 30)]
    right, left = curve.value(z), curve.value(-z)
    if _equal(curve, left, -right):
        return "odd"
    if _equal(curve, left, right):
        return "even"
    if _equal(curve, left + right, left[-1] + right[-1]):
        return f"f(z) + f(-z) = {tidy(left[-1] + right[-1], 6):g}"
    factor = (right[-1] - left[-1]) / z[-1]
    if _equal(curve, right - left, factor * z):
        return f"f(z) - f(-z) = {tidy(factor, 6):g} z".replace("= 1 z", "= z")
    return None


def _homogeneity(curve: Curve) -> float | None:
    values = curve.value(_NEAR)
    largest = int(np.argmax(np.nan_to_num(np.abs(values))))
    degree = float(np.round(np.log2(curve.value(2 * _NEAR[largest]) / values[largest]), 6))
    holds = math.isfinite(degree) and all(
        np.allclose(curve.value(c * _NEAR), c**degree * values, rtol=1e-5, atol=0) for c in (0.01, 0.37, 2, 100)
    )
    return degree + 0.0 if holds else None


def _monotonicity(curve: Curve) -> Any:
    z = grid(FAR, 16384)
    values = curve.value(z)
    z, values = z[np.isfinite(values)], values[np.isfinite(values)]
    noise = 100 * curve.epsilon * (1 + np.abs(values))
    falls = (np.maximum.accumulate(values) - values > noise).any()
    rises = (values - np.minimum.accumulate(values) > noise).any()
    if falls == rises:
        return None if falls else "constant"
    flat = np.diff(values) == 0
    inner = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    inner = inner[np.argsort(np.abs(z[inner]))[:16]]
    edges = boundary(
        lambda z: curve.value(z) == values[inner], z[inner], z[np.where(flat[inner], inner - 1, inner + 1)]
    )
    if any(reached(curve.value, edge) for edge in edges.tolist()):
        return "non-decreasing" if rises else "non-increasing"
    return "increasing" if rises else "decreasing"
