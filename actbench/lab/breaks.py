"""This module finds a function's corners and jumps, wherever they are."""

from collections.abc import Callable

import numpy as np

from actbench.activations.curve import Curve
from actbench.records.lab import Break

Function = Callable[[np.ndarray], np.ndarray]


def grid(reach: float, count: int = 4096) -> np.ndarray:
    """Return inputs out to `reach` that are dense near 0 and geometric beyond, and avoid round numbers."""
    end = np.arcsinh(reach / 0.01)
    return 0.01 * np.sinh(np.linspace(-end, end * 1.000123, count))


def find_breaks(curve: Curve) -> list[Break]:
    """Return the jumps and corners within 10,000 of 0, the nearest first.

    Autodiff's derivative shows where a corner may be. One-sided differences of the values decide whether it is one.
    """
    least = max(1e-6, 300 * curve.epsilon)
    with np.errstate(all="ignore"):
        z, gap = steps_in(curve.value, curve.epsilon)
        sides = zip(z, curve.value(z - gap), curve.value(z + gap), strict=True)
        jumps = [_break("jump", *row) for row in sides]
        z, _ = steps_in(curve.slope, curve.derivative_epsilon)
        h = max(1e-7, curve.epsilon**0.5) * np.maximum(np.abs(z), 1)
        left, right = (_beside(curve.value, z, side * h) for side in (-1, 1))
        real = np.abs(right - left) > 10 * least * (1 + np.abs(left))
        real &= ~near(z, [jump.z for jump in jumps], least)
    corners = [_break("corner", *row) for row in zip(z[real], left[real], right[real], strict=True)]
    return [
        item.model_copy(update=curve.section_fields) for item in sorted(jumps + corners, key=lambda found: abs(found.z))
    ]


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


def _break(kind: str, z: float, left: float, right: float) -> Break:
    sides = {"left": round(float(left), 6) + 0.0, "right": round(float(right), 6) + 0.0}
    return Break.model_validate({"kind": kind, "z": z, **sides})
