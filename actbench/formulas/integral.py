"""Computes integral(SLOPE): a table gives the area up to the last panel edge before z, and Gauss's rule the rest."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from actbench.activations.curve import precision
from actbench.formulas.duals import Dual, Leaves, evaluate
from actbench.formulas.quadrature import NODES, WEIGHTS, areas, tabulate
from actbench.formulas.tree import Node, Z, call, knob_names, substitute

_CHUNK = 2048
_NUDGED = call("where", call("==", Z, 0), call("+", Z, 1e-12), Z)


class Integral:
    """The integral of a slope from 0, on panels that were chosen for these values of the knobs.

    If knobs are learned, the panels stay fixed and their areas are recomputed in every call.
    """

    def __init__(self, slope: Node, knobs: Mapping[str, float], learned: bool) -> None:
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
        """The integral in NumPy float64, for inputs within `reach`. Only the slope has to be compiled for it."""
        index = np.clip(np.searchsorted(self._edges, z, side="right") - 1 + (z < 0), 0, len(self._edges) - 1)
        with np.errstate(all="ignore"):
            return self._values[index] + areas(self._slope_at, self._edges[index], z - self._edges[index])

    def __call__(self, leaves: Leaves) -> Dual:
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
        slopes = {name: slope[index] + rest.slopes[name] for name, slope in whole.slopes.items()}
        if leaves["z"].slopes:
            slopes["z"] = evaluate(self._slope, {name: Dual(leaf.value) for name, leaf in leaves.items()}).value
        return Dual(value, slopes)

    def _area(self, start: Array, width: Array, leaves: Leaves) -> Dual:
        nodes, weights = (rule.astype(start.dtype).reshape(-1, *[1] * start.ndim) for rule in (NODES, WEIGHTS))
        knobs = {name: Dual(leaves[name].value.reshape(()), leaves[name].slopes) for name in self._knobs}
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


def integral_at(slope: Node, knobs: Mapping[str, Any], learned: bool) -> Integral:
    return _integral(slope, tuple((name, float(knobs[name])) for name in knob_names(slope)), learned)


@functools.lru_cache(maxsize=64)
def _integral(slope: Node, knobs: tuple[tuple[str, float], ...], learned: bool) -> Integral:
    return Integral(slope, dict(knobs), learned and bool(knobs))


@functools.lru_cache(maxsize=64)
def _compiled(slope: Node) -> Any:
    def at(z: Array, knobs: dict[str, Array]) -> Array:
        leaves = {name: Dual(jnp.asarray(value, z.dtype)) for name, value in {**knobs, "z": z}.items()}
        return jnp.broadcast_to(evaluate(slope, leaves).value, z.shape)

    return jax.jit(at)
