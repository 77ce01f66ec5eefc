"""Tabulates a slope's integral from 0 outwards in float64, on panels that are refined adaptively."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from actbench.lab.quadrature import LOBATTO_NODES, LOBATTO_WEIGHTS

Slope = Callable[[np.ndarray], np.ndarray]

_ROOTS, _ROOT_WEIGHTS = np.polynomial.legendre.leggauss(6)
NODES, WEIGHTS = (_ROOTS + 1) / 2, _ROOT_WEIGHTS / 2
"""Gauss's rule on [0, 1]."""
_LOBATTO = 0.5 + LOBATTO_NODES * (0.5 - 1e-13), LOBATTO_WEIGHTS / 2
"""A rule with nodes at a panel's ends, so that no jump hides beside an edge."""
_CUT = 0.43
"""The share of its width at which a panel is split to test it.

A jump at the exact middle would fool symmetric rules.
"""
_TOLERANCE = 1e-9
_MOST_PANELS = 2**16
_OVERFLOW = 1e39
_OCTAVES = [
    np.array([0, 2.0**-20]),
    *(np.linspace(2.0**k, 2.0 ** (k + 1), 17 if -4 <= k < 7 else 2) for k in range(-20, 127)),
]


@dataclass(frozen=True)
class Half:
    """The integral of a slope from 0 to each edge, for z >= 0."""

    edges: np.ndarray
    values: np.ndarray
    reach: float = math.inf
    """The input beyond which the slope oscillates too fast for the panels to resolve."""
    mean: float | None = None
    """The mean of an oscillating slope, with which the integral is extended linearly beyond `reach`."""
    flaw: float | None = None
    """A place where the slope is undefined, or has a pole with no finite area. Later values are NaN."""


def tabulate(slope: Slope) -> Half:
    edges, parts = [np.zeros(1)], [np.zeros(1)]
    size, room, reach, mean, flaw = 0.0, _MOST_PANELS, math.inf, None, None
    with np.errstate(all="ignore"):
        for octave in _OCTAVES:
            found = _refine(slope, octave, size, room) if math.isinf(reach) and size < _OVERFLOW else octave
            if found is None:
                reach = float(octave[0])
                if (mean := _mean(slope, np.concatenate(edges), size)) is not None:
                    break
                found = octave
            area = areas(slope, found[:-1], np.diff(found))
            if size < _OVERFLOW and math.isinf(reach) and (flaw := _flaw(slope, found, area, size)) is not None:
                area[found[1:] > flaw] = np.nan
            edges.append(found[1:])
            parts.append(area)
            size, room = size + np.abs(area).sum(), room - len(area)
            if not size < math.inf:
                break
        return Half(np.concatenate(edges), np.cumsum(np.concatenate(parts)), reach, mean, flaw)


def areas(slope: Slope, left: np.ndarray, width: np.ndarray, rule: tuple = (NODES, WEIGHTS)) -> np.ndarray:
    """The area under the slope in each panel, by one quadrature rule."""
    return slope(left[:, None] + width[:, None] * rule[0]) @ rule[1] * width


def _finest(left: np.ndarray) -> np.ndarray:
    return np.maximum(left * 2.0**-36, 2.0**-80)


def _refine(slope: Slope, edges: np.ndarray, size: float, room: int) -> np.ndarray | None:
    """Halve panels until three rules agree on each. None if that takes more panels than there is room for."""
    left, width, kept = edges[:-1], np.diff(edges), [edges[-1:]]
    while left.size:
        if left.size + sum(map(len, kept)) > room:
            return None
        whole = areas(slope, left, width)
        parts = areas(slope, left, _CUT * width) + areas(slope, left + _CUT * width, (1 - _CUT) * width)
        error = np.abs(parts - whole) + np.abs(areas(slope, left, width, _LOBATTO) - whole)
        # The absolute term is for a slope such as z - sin(z), whose rounding noise near 0 no halving would reduce.
        allowed = _TOLERANCE * (size + np.abs(whole)) + 1e-15 * np.minimum(width, 1)
        rough = (error > allowed) & (width > _finest(left))
        kept.append(left[~rough])
        width = np.tile(width[rough] / 2, 2)
        left = np.concatenate([left[rough], left[rough] + width[: rough.sum()]])
    return np.sort(np.concatenate(kept))


def _flaw(slope: Slope, edges: np.ndarray, area: np.ndarray, size: float) -> float | None:
    """The first panel in which the slope is undefined or has a pole, or None.

    A slope that is not finite far from 0 has only overflowed, and does not count. A pole shows as a noticeable area in
    a panel of the least width.
    """
    left, width = edges[:-1], np.diff(edges)
    bulk = areas(lambda z: np.abs(slope(z)), left, width)
    pole = (width <= _finest(left)) & (bulk > 1e-4 * (size + np.nansum(bulk)) + 1e-9)
    bad = (
        pole
        | (np.isnan(area) & (left < 100))
        | (np.isinf(area) & (size + np.cumsum(np.nan_to_num(bulk, posinf=0)) < 1e6))
    )
    return float(left[np.argmax(bad)]) if bad.any() else None


def _mean(slope: Slope, edges: np.ndarray, size: float) -> float | None:
    """The mean of an oscillating slope, or None if the last two octaves disagree on it.

    Each octave is averaged under a smooth window, so that the result does not depend on the phase at its ends.
    """
    means, reach = [], edges[-1]
    for end in (reach / 2, reach):
        inside = edges[(edges >= end / 2) & (edges <= end)]

        def window(z: np.ndarray, end: float = end) -> np.ndarray:
            return np.sin(2 * np.pi * z / end) ** 6

        panels = inside[:-1], np.diff(inside)
        means.append(areas(lambda z: slope(z) * window(z), *panels).sum() / areas(window, *panels).sum())
    noise = 1e-6 * size / reach if reach else 0.0
    return (0.0 if abs(means[1]) < noise else float(means[1])) if abs(means[1] - means[0]) < noise else None
