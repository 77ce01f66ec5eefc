"""This module measures the shape of a function of one variable: its range, corners, jumps, tails and symmetries."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from actbench.activations.curve import Curve
from actbench.records.lab import Anatomy, Bound, Break, Point, Tail
from actbench.records.runs import TINY_SLOPE

Function = Callable[[np.ndarray], np.ndarray]
Limit = float | Literal["inf", "-inf", "none"]


def grid(reach: float, count: int = 4096) -> np.ndarray:
    """Return inputs out to `reach` that are dense near 0 and geometric beyond, and avoid round numbers."""
    end = np.arcsinh(reach / 0.01)
    return 0.01 * np.sinh(np.linspace(-end, end * 1.000123, count))


GRID = np.sort(np.concatenate([grid(1e8, 8192), np.linspace(-20.003, 20.0071, 8192)]))
_NEAR = GRID[np.abs(GRID) < 100]
FAR = 1e4
"""A minimum or maximum further from 0 than this is treated as part of a tail."""


def anatomy(curve: Curve) -> Anatomy:
    """Measure a curve's shape from samples in float64."""
    with np.errstate(all="ignore"):
        breaks, turns = find_breaks(curve), sign_changes(curve.slope)
        points = zip(turns, curve.value(turns).tolist(), strict=True)
        value_at_zero, slope_at_zero = float(curve.value(0.0)), float(curve.slope(0.0))
        peaks = lowest(curve.curvature), highest(curve.curvature)
        # Of two equal peaks, as an odd function has, the positive one is shown.
        peak = max(reversed(peaks), key=lambda bound: math.inf if bound.value is None else abs(bound.value))
        return Anatomy(
            domain=_domain(curve),
            range=(lowest(curve.value), highest(curve.value)),
            turning_points=tuple(Point(z=z, value=tidy(value)) for z, value in points if math.isfinite(value)),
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


def tidy(value: float, digits: int = 7) -> float:
    """Round away the digits that are below the accuracy of the sampling."""
    return float(f"{round(float(value), 9):.{digits}g}") + 0.0


def limit(function: Function, side: int) -> Limit:
    """Return the limit towards -inf (side -1) or +inf (side 1), judged from the last decade before 1e8 or overflow."""
    values = function(side * 1.37 ** np.arange(60))
    finite = int(np.isfinite(values).cumprod().sum())
    if finite < len(values) and np.isinf(values[finite]):
        return "inf" if values[finite] > 0 else "-inf"
    if finite < 8:
        return "none"
    last = values[finite - 8 : finite]
    if np.ptp(last) <= 1e-5 * (1 + abs(last[-1])):
        return tidy(round(float(last[-1]), 6))
    rises = np.diff(last)
    if ((rises > 0).all() or (rises < 0).all()) and abs(rises[-1]) > 0.999 * abs(rises[0]):
        return "inf" if rises[-1] > 0 else "-inf"
    ratios = rises[1:] / rises[:-1]
    if 0 < ratios[-1] < 0.99 and np.ptp(ratios) < 1e-3:
        # The tail is a power law, so the remaining rises form a geometric series.
        return tidy(round(float(last[-1] + rises[-1] * ratios[-1] / (1 - ratios[-1])), 4))
    return "none"


def lowest(function: Function) -> Bound:
    """Return the infimum, and the input nearest to 0 that attains it."""

    def defined(z: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values := function(z)), np.inf, values)

    limits = [limit(function, side) for side in (-1, 1)]
    values = defined(GRID)
    if "-inf" in limits or not np.isfinite(values.min()):
        return Bound(value=None)
    if np.ptp(values) == 0:
        return Bound(value=tidy(values[0]), z=0.0)
    before, here, after = values[:-2], values[1:-1], values[2:]
    dips = 1 + np.flatnonzero((here <= before) & (here <= after) & ((here < before) | (here < after)))
    dips = dips[np.abs(GRID[dips]) < FAR]
    dips = np.union1d(dips[np.argsort(values[dips])[:32]], dips[np.argsort(np.abs(GRID[dips]))[:32]])
    z, depth, still_falling = _descend(defined, GRID[dips - 1], GRID[dips + 1])
    floor = min(values.min(), depth.min(initial=np.inf))
    swinging = "none" in limits and values[np.abs(GRID) > FAR].min() < -10 * np.abs(values[np.abs(GRID) < FAR]).max()
    if still_falling.any() or swinging:
        return Bound(value=None)
    ends = [end for end in limits if isinstance(end, float) and end < floor + 1e-5 * (1 + abs(floor))]
    # Equal minima differ by the search's residual error, so some slack is allowed. It is nearly none if a tail is
    # as low, since rounding noise in that tail would otherwise pass for a minimum.
    level = floor + (1e-15 if ends else 1e-10) * max(abs(floor), 1)
    for at in np.argsort(np.abs(z).round(6)):
        if depth[at] <= level and reached(function, z[at]):
            return Bound(value=tidy(depth[at]), z=0.0 if defined(np.zeros(1))[0] <= level else tidy(round(z[at], 6)))
    return Bound(value=min(ends, default=tidy(floor)))


def reached(function: Function, z: float) -> bool:
    """Return whether the function attains its value at z, and does not only round to it.

    From a minimum or the edge of a flat part it departs like a power of the distance, and in a tail exponentially.
    """
    distances = np.geomspace(1e-9, 1e4, 300)
    value = float(function(np.array([z]))[0])
    for departure in np.abs(function(z + np.outer([-1, 1], distances)) - value) / max(abs(value), 1):
        slight, clear = (distances[np.argmax(departure > size)] for size in (1e-11, 1e-8))
        if (departure > 1e-8).any() and (clear < 1e-6 or clear > 3 * slight):
            return True
    return False


def highest(function: Function) -> Bound:
    """Return the supremum, and the input nearest to 0 that attains it."""
    bound = lowest(lambda z: -function(z))
    return Bound(value=None if bound.value is None else 0.0 - bound.value, z=bound.z)


def _descend(function: Function, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Refine each bracket to its lowest point, or to the edge of a flat part.

    The results are the points, their values, and whether each value keeps falling without bound, as at a pole.
    """
    rows, depths = np.arange(len(low)), []
    for _ in range(14):
        z = np.linspace(low, high, 10, axis=1)
        values = function(z)
        padded = np.pad(values, ((0, 0), (1, 1)), "edge")
        inside_flat = (padded[:, :-2] == values) & (padded[:, 2:] == values)
        best = np.lexsort((np.abs(z), inside_flat, values), axis=1)[:, 0]
        low, high = z[rows, np.maximum(best - 1, 0)], z[rows, np.minimum(best + 1, 9)]
        depths.append(values[rows, best])
    return z[rows, best], depths[-1], ~(depths[-4] - depths[-1] < 1e-2 * (1 + np.abs(depths[-4])))


def sign_changes(function: Function) -> list[float]:
    """Return the eight sign changes nearest to 0, in order. Values within rounding error of zero are skipped."""
    z = GRID[np.abs(GRID) < FAR]
    values = np.nan_to_num(function(z), posinf=0, neginf=0)
    signed = np.abs(values) > 1e-10 * max(min(np.abs(values).max(), 1), 1e-3)
    z, positive = z[signed], values[signed] > 0
    cells = np.flatnonzero(positive[1:] != positive[:-1])
    cells = np.sort(cells[np.argsort(np.abs(z[cells]))[:8]])
    found = boundary(lambda z: (function(z) > 0) == positive[cells], z[cells], z[cells + 1])
    return [tidy(round(at, 6)) for at in found.tolist()]


def boundary(holds: Function, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Find by bisection where a condition stops holding, between each input `inside` and its partner `outside`."""
    for _ in range(40):
        middle = (inside + outside) / 2
        held = holds(middle)
        inside, outside = np.where(held, middle, inside), np.where(held, outside, middle)
    return inside


def _domain(curve: Curve) -> tuple[tuple[float | None, float | None], ...]:
    """Return the intervals on which the value is not NaN, for |z| < 100. A NaN further out is usually overflow."""
    defined = ~np.isnan(curve.value(_NEAR))
    cells = np.flatnonzero(defined[1:] != defined[:-1])
    ends = boundary(lambda z: ~np.isnan(curve.value(z)) == defined[cells], _NEAR[cells], _NEAR[cells + 1])
    marks = [None] * int(defined[0]) + [tidy(round(end, 6)) for end in ends.tolist()] + [None] * int(defined[-1])
    return tuple(zip(marks[::2], marks[1::2], strict=True))


def _tail(curve: Curve, side: int) -> Tail:
    end, slope = limit(curve.value, side), limit(curve.slope, side)
    intercept = limit(lambda z: curve.value(z) - z * curve.slope(z), side)
    line = (slope, intercept) if isinstance(slope, float) and isinstance(intercept, float) else None
    # Saturation begins where the derivative first reaches TINY_SLOPE, coming in from the far end.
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
    """Return the k for which f(cz) = c^k f(z) for all c > 0, or None if there is none."""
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
    outer = np.where(flat[inner], inner - 1, inner + 1)
    edges = boundary(lambda z: curve.value(z) == values[inner], z[inner], z[outer])
    if any(reached(curve.value, edge) for edge in edges.tolist()):
        return "non-decreasing" if rises else "non-increasing"
    return "increasing" if rises else "decreasing"


def find_breaks(curve: Curve) -> list[Break]:
    """Return the jumps and corners within 10,000 of 0, the nearest first.

    Autodiff's derivative shows where a corner may be. One-sided differences of the values decide whether it is one.
    """

    def found(kind: Literal["corner", "jump"], z: float, left: float, right: float) -> Break:
        left, right = (round(float(side), 6) + 0.0 for side in (left, right))
        return Break(kind=kind, z=z, left=left, right=right, **curve.section_fields)

    least = max(1e-6, 300 * curve.epsilon)
    with np.errstate(all="ignore"):
        z, gap = steps_in(curve.value, curve.epsilon)
        sides = zip(z, curve.value(z - gap), curve.value(z + gap), strict=True)
        jumps = [found("jump", *row) for row in sides]
        z, _ = steps_in(curve.slope, curve.derivative_epsilon)
        h = max(1e-7, curve.epsilon**0.5) * np.maximum(np.abs(z), 1)
        left, right = (_beside(curve.value, z, side * h) for side in (-1, 1))
        real = np.abs(right - left) > 10 * least * (1 + np.abs(left))
        real &= ~near(z, [jump.z for jump in jumps], least)
    corners = [found("corner", *row) for row in zip(z[real], left[real], right[real], strict=True)]
    return sorted(jumps + corners, key=lambda item: abs(item.z))


def near(z: np.ndarray, places: list[float], rtol: float) -> np.ndarray:
    """Return a mask of the inputs that equal one of `places`, within a relative tolerance."""
    return (np.abs(z[:, None] - np.array(places)) <= rtol * np.abs(z[:, None]) + 1e-9).any(axis=1)


def steps_in(function: Function, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the function's discontinuities. Return their positions, and for each an offset that is safely to one side.

    Each cell of a grid is repeatedly cut into eight parts, keeping the part whose rise differs most from the others'.
    """
    edges = grid(1e4)
    low, width, least = edges[:-1], np.diff(edges), max(1e-6, 300 * epsilon)
    finest = 256 * epsilon * np.maximum(np.abs(low), 0.01)
    while (width > finest).any():
        rises = np.diff(function(low[:, None] + width[:, None] * np.linspace(0, 1, 9)))
        oddness = np.nan_to_num(np.abs(rises - np.median(rises, axis=1, keepdims=True)))
        ranked = np.sort(oddness, axis=1)
        # A second part is kept if it stands out too, as it does when two breaks share the cell.
        second = (oddness == ranked[:, [-2]]) & (ranked[:, [-2]] > 20 * ranked[:, [-3]] + least)
        first = (np.arange(8) == oddness.argmax(axis=1)[:, None]) & (ranked[:, [-1]] > least / 2)
        cut = width > finest
        cell, part = np.nonzero(np.where(cut[:, None], first | second, np.arange(8) == 0))
        width, finest = np.where(cut, width / 8, width)[cell], finest[cell]
        low = low[cell] + part * width
    middle = low + width / 2
    below, above, far_below, far_above = function(middle + np.outer([-1, 1, -16, 16], width))
    # Over a longer distance a steep slope rises more, while a true step rises by the same amount.
    rise = np.abs(above - below)
    real = (rise > least * (1 + np.abs(below))) & (rise > 0.7 * np.abs(far_above - far_below)) & np.isfinite(rise)
    z = np.array([_shortest(at, reach) for at, reach in zip(middle[real], width[real], strict=True)])
    z, first = np.unique(z, return_index=True)
    return z, 4 * width[real][first]


def _shortest(z: float, reach: float) -> float:
    """Return the number with the fewest digits within reach of z."""
    return next((short + 0.0 for digits in range(17) if abs((short := round(float(z), digits)) - z) <= reach), z)


def _beside(function: Function, z: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Return a second-order one-sided difference at z. It does not use z itself, and the sign of h chooses the side."""
    first, second, third = function(z + np.outer([1, 2, 3], h))
    return (8 * second - 5 * first - 3 * third) / (2 * h)
