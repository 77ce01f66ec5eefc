"""Extremes, sign changes and limits of a function of one variable, from samples that are refined where it matters."""

from typing import Literal

import numpy as np

from actbench.lab.breaks import Function, grid
from actbench.records.lab import Bound

Limit = float | Literal["inf", "-inf", "none"]
GRID = np.sort(np.concatenate([grid(1e8, 8192), np.linspace(-20.003, 20.0071, 8192)]))
FAR = 1e4
"""A minimum or maximum further from 0 than this is treated as part of a tail."""


def tidy(value: float, digits: int = 7) -> float:
    """Round away the digits that are below the accuracy of the sampling."""
    return float(f"{round(float(value), 9):.{digits}g}") + 0.0


def limit(function: Function, side: int) -> Limit:
    """The limit towards -inf (side -1) or +inf (side 1), judged from the last decade before 1e8 or overflow."""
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
        # A power law: the remaining rises form a geometric series.
        return tidy(round(float(last[-1] + rises[-1] * ratios[-1] / (1 - ratios[-1])), 4))
    return "none"


def lowest(function: Function) -> Bound:
    """The infimum, and the input nearest to 0 that attains it."""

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
    """Whether the function attains its value at z, as at a minimum or the edge of a flat part, or only rounds to it.

    In the first case it leaves that value like a power of the distance. In a tail it leaves it exponentially.
    """
    distances = np.geomspace(1e-9, 1e4, 300)
    value = float(function(np.array([z]))[0])
    for departure in np.abs(function(z + np.outer([-1, 1], distances)) - value) / max(abs(value), 1):
        slight, clear = (distances[np.argmax(departure > size)] for size in (1e-11, 1e-8))
        if (departure > 1e-8).any() and (clear < 1e-6 or clear > 3 * slight):
            return True
    return False


def highest(function: Function) -> Bound:
    bound = lowest(lambda z: -function(z))
    return Bound(value=None if bound.value is None else 0.0 - bound.value, z=bound.z)


def _descend(function: Function, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Refine each bracket to its lowest point, or to the edge of a flat part.

    Returns the points, their values, and whether each value keeps falling without bound, as it does at a pole.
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


def sign_changes(function: Function, most: int = 8) -> list[float]:
    """The sign changes nearest to 0, in increasing order. Values within rounding error of zero are skipped."""
    z = GRID[np.abs(GRID) < FAR]
    values = np.nan_to_num(function(z), posinf=0, neginf=0)
    signed = np.abs(values) > 1e-10 * max(min(np.abs(values).max(), 1), 1e-3)
    z, positive = z[signed], values[signed] > 0
    cells = np.flatnonzero(positive[1:] != positive[:-1])
    cells = np.sort(cells[np.argsort(np.abs(z[cells]))[:most]])
    found = boundary(lambda z: (function(z) > 0) == positive[cells], z[cells], z[cells + 1])
    return [tidy(round(at, 6)) for at in found.tolist()]


def boundary(holds: Function, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Where a condition stops holding, between each pair of inputs, by bisection."""
    for _ in range(40):
        middle = (inside + outside) / 2
        held = holds(middle)
        inside, outside = np.where(held, middle, inside), np.where(held, outside, middle)
    return inside
