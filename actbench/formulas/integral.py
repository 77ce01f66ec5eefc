"""This module computes integral(SLOPE) from an adaptive float64 table of areas, plus Gauss's rule within a panel.

The integrand is called the slope, as it is in a formula, since it is the derivative of the result.

The error is within 1e-6 of the area under |slope| from 0 to z. Panels narrow around corners and jumps, but can miss a
spike that is narrower than about a thousandth of its distance from 0, and a wider one beyond |z| = 128. A slope that
oscillates without end is followed for 65,536 panels a side, and beyond them the value follows the trend.

Each setting of fixed or tuned knobs compiles anew. Learned knobs keep the panels of their starting values, so they are
refused per channel, where they could move a break, and in a slope that oscillates without end.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from actbench.activations.curve import precision
from actbench.formulas.evaluation import Dual, Leaves, evaluate
from actbench.formulas.tree import Node, Z, call, knob_names, substitute
from actbench.lab.gaussian import LOBATTO_NODES, LOBATTO_WEIGHTS

Slope = Callable[[np.ndarray], np.ndarray]

_ROOTS, _ROOT_WEIGHTS = np.polynomial.legendre.leggauss(6)
NODES, WEIGHTS = (_ROOTS + 1) / 2, _ROOT_WEIGHTS / 2
"""The six-point Gauss rule on [0, 1]."""
_LOBATTO = 0.5 + LOBATTO_NODES * (0.5 - 1e-13), LOBATTO_WEIGHTS / 2
"""A rule with nodes at a panel's ends, so that no jump hides beside an edge."""
_CUT = 0.43
"""The share of its width at which a panel is split to test it. A jump at the middle would fool symmetric rules."""
_TOLERANCE = 1e-9
_MOST_PANELS = 2**16
_OVERFLOW = 1e39
_OCTAVES = [
    np.array([0, 2.0**-20]),
    *(np.linspace(2.0**k, 2.0 ** (k + 1), 17 if -4 <= k < 7 else 2) for k in range(-20, 127)),
]
_CHUNK = 2048
_NUDGED = call("where", call("==", Z, 0), call("+", Z, 1e-12), Z)


@dataclass(frozen=True)
class Half:
    """One side of an integral's table: the area under the slope from 0 to each edge, for z >= 0."""

    edges: np.ndarray
    values: np.ndarray
    reach: float = math.inf
    """The input beyond which the slope oscillates too fast for the panels to resolve."""
    mean: float | None = None
    """The mean of an oscillating slope, with which the integral is extended linearly beyond `reach`."""
    flaw: float | None = None
    """An input at which the slope is undefined, or has a pole with no finite area. The values beyond it are NaN."""


def tabulate(slope: Slope) -> Half:
    """Integrate a slope from 0 to the end of float32's range, an octave at a time."""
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
    """Return the area under the slope in each panel, by one quadrature rule."""
    return slope(left[:, None] + width[:, None] * rule[0]) @ rule[1] * width


def _finest(left: np.ndarray) -> np.ndarray:
    return np.maximum(left * 2.0**-36, 2.0**-80)


def _refine(slope: Slope, edges: np.ndarray, size: float, room: int) -> np.ndarray | None:
    """Halve panels until three rules agree on each, and return their edges, or None if they outnumber `room`."""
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
    """Return the first panel in which the slope is undefined or has a pole, or None.

    A slope that is not finite far from 0 has only overflowed, and does not count. A pole shows as a noticeable area in
    a panel of the least width.
    """
    left, width = edges[:-1], np.diff(edges)
    bulk = areas(lambda z: np.abs(slope(z)), left, width)
    pole = (width <= _finest(left)) & (bulk > 1e-4 * (size + np.nansum(bulk)) + 1e-9)
    undefined = np.isnan(area) & (left < 100)
    bad = pole | undefined | (np.isinf(area) & (size + np.cumsum(np.nan_to_num(bulk, posinf=0)) < 1e6))
    return float(left[np.argmax(bad)]) if bad.any() else None


def _mean(slope: Slope, edges: np.ndarray, size: float) -> float | None:
    """Return the mean of an oscillating slope, or None if the last two octaves disagree on it.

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


class Integral:
    """The integral of a slope from 0, on panels that were chosen for these values of the knobs.

    If knobs are learned, the panels stay fixed and their areas are recomputed in every call.
    """

    def __init__(self, slope: Node, knobs: Iterable[tuple[str, float]], learned: bool) -> None:
        self._slope, self._knobs, self._learned = slope, dict(knobs), learned
        if np.isnan(self._slope_at(np.zeros(1))).any():
            self._slope = substitute(slope, {"z": _NUDGED})  # The slope has a removable hole, as sin(z) / z has.
        self.left, self.right = tabulate(lambda z: -self._slope_at(-z)), tabulate(self._slope_at)
        self._zero = len(self.left.edges) - 1
        self._edges = np.concatenate([-self.left.edges[:0:-1], self.right.edges])
        self._values = np.concatenate([self.left.values[:0:-1], self.right.values])

    @property
    def reach(self) -> float:
        """The distance from 0 up to which the panels resolve every oscillation of the slope."""
        return min(self.left.reach, self.right.reach)

    @property
    def flaw(self) -> float | None:
        """An input beyond which the integral does not exist, or None if it exists everywhere."""
        return self.right.flaw if self.left.flaw is None else 0.0 - self.left.flaw

    def on_host(self, z: np.ndarray) -> np.ndarray:
        """Return the integral in NumPy float64, for inputs within `reach`. This compiles only the slope."""
        index = np.clip(np.searchsorted(self._edges, z, side="right") - 1 + (z < 0), 0, len(self._edges) - 1)
        with np.errstate(all="ignore"):
            return self._values[index] + areas(self._slope_at, self._edges[index], z - self._edges[index])

    def __call__(self, leaves: Leaves, variable: str) -> Dual:
        """Integrate from 0 to the input called `variable`, which the slope calls z."""
        leaves = {**leaves, "z": leaves[variable]}
        z = leaves["z"].value
        with np.errstate(over="ignore"):
            edges, values = (jnp.asarray(table.astype(z.dtype)) for table in (self._edges, self._values))
        below = jnp.searchsorted(edges, z, side="right") - 1
        index = jnp.clip(below + (z < 0), 0, len(self._edges) - 1)
        start = edges[index]
        rest = self._area(start, z - start, leaves)
        whole = self._running_areas(edges, leaves) if self._learned else Dual(values, {})
        value = whole.value[index] + rest.value
        for half, sign, end in ((self.left, -1, 0), (self.right, 1, -1)):
            if half.mean is not None:
                value = jnp.where(sign * z > half.reach, values[end] + half.mean * jnp.abs(z - edges[end]), value)
        # The derivative in z is the slope itself, so the quadrature rule is not differentiated.
        derivatives = {name: slope[index] + rest.derivatives[name] for name, slope in whole.derivatives.items()}
        if leaves["z"].derivatives:
            values_only = {name: Dual(leaf.value) for name, leaf in leaves.items()}
            derivatives[variable] = evaluate(self._slope, values_only).value
        return Dual(value, derivatives)

    def _area(self, start: Array, width: Array, leaves: Leaves) -> Dual:
        nodes, weights = (rule.astype(start.dtype).reshape(-1, *[1] * start.ndim) for rule in (NODES, WEIGHTS))
        knobs = {name: Dual(leaves[name].value.reshape(()), leaves[name].derivatives) for name in self._knobs}
        heights = evaluate(self._slope, {**knobs, "z": Dual(start[None] + nodes * width[None])})
        means = jax.tree.map(lambda at: (weights * at).sum(axis=0), heights)
        # An empty panel has no area, even where the slope is infinite.
        return jax.tree.map(lambda mean: jnp.where((width == 0) & ~jnp.isfinite(mean), 0, width * mean), means)

    def _running_areas(self, edges: Array, leaves: Leaves) -> Dual:
        def from_zero(parts: Array) -> Array:
            left, right = -jnp.cumsum(parts[: self._zero][::-1])[::-1], jnp.cumsum(parts[self._zero :])
            return jnp.concatenate([left, jnp.zeros(1, parts.dtype), right])

        return jax.tree.map(from_zero, self._area(edges[:-1], jnp.diff(edges), leaves))

    def _slope_at(self, z: np.ndarray) -> np.ndarray:
        padded = np.ones((math.ceil(z.size / _CHUNK), _CHUNK))
        padded.reshape(-1)[: z.size] = z.reshape(-1)
        # The first call at new knobs can come while a model is being traced.
        with jax.ensure_compile_time_eval(), precision():
            compiled = _compiled(self._slope)
            results = [np.asarray(compiled(chunk, self._knobs)) for chunk in padded]
        return np.concatenate(results)[: z.size].reshape(z.shape)


_integral = functools.lru_cache(maxsize=64)(Integral)


def integral_at(slope: Node, knobs: Mapping[str, Any], learned: bool) -> Integral:
    """Return the integral of a slope at these values of its knobs. Its table is cached."""
    return _integral(slope, tuple((name, float(knobs[name])) for name in knob_names(slope)), learned)


@functools.lru_cache(maxsize=64)
def _compiled(slope: Node) -> Any:
    def at(z: Array, knobs: dict[str, Array]) -> Array:
        leaves = {name: Dual(jnp.asarray(value, z.dtype)) for name, value in {**knobs, "z": z}.items()}
        return jnp.broadcast_to(evaluate(slope, leaves).value, z.shape)

    return jax.jit(at)
