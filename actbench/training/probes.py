"""Measurements inside a network. They read the weights and never change a run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from actbench.models import Weights
from actbench.models.sites import Site, observing
from actbench.records import SiteProbe
from actbench.records.probes import TINY_SLOPE
from actbench.training.compiling import LaneFunction
from actbench.training.program import Program

Figures = dict[str, float]
_MOST_SITES = 4096
_MOST_WORK_BYTES = 2**27


class Prober:
    """One per program. Dropout is off, and batch normalisation uses the batch, as it does in training.

    A site inside a transformation of the model's own, such as `nnx.scan` or `nnx.remat`, cannot be seen from outside
    and is left out.
    """

    def __init__(self, program: Program, keep: int = 0) -> None:
        """`keep` is about how many of each site's inputs `measure` hands back."""
        self._program = program
        workload = program.workload
        sample, batch_size = workload.data.sample, workload.train.batch_size
        most = max(batch_size, _MOST_WORK_BYTES * batch_size // workload.counts.work_bytes)
        count = -(-len(sample) // most)
        self.examples = len(sample) // count * count
        self._batches = [
            tuple(part[start : self.examples : count] for part in (sample.x, sample.y)) for start in range(count)
        ]
        self._keep = -(-keep // count)
        self._names: list[str] = []
        self._observe = LaneFunction(self._observed, per_run=1, stacked=program.stack_size is not None)

    def __call__(self, weights: Weights) -> list[tuple[SiteProbe, ...]]:
        """Each lane's sites, on `data.sample`. A lane whose figures are not finite has none."""
        return [
            tuple(SiteProbe(site=name, **figures) for name, figures, _ in sites)
            if all(np.isfinite([*figures.values()]).all() for _, figures, _ in sites)
            else ()
            for sites in self.measure(weights)
        ]

    def measure(self, weights: Weights) -> list[list[tuple[str, Figures, np.ndarray]]]:
        """By lane and site: the name, the figures, and a sample of the inputs."""
        batches = jax.device_get([self._observe(weights, x, y) for x, y in self._batches])
        norms, sites = jax.tree.map(lambda *parts: np.stack(parts, axis=1).astype(np.float64), *batches)
        with np.errstate(all="ignore"):
            return [
                [
                    (name, _figures(channels[lane], norms[lane, :, index]), inputs[lane].ravel())
                    for index, (name, (channels, inputs)) in enumerate(zip(self._names, sites, strict=True))
                ]
                for lane in range(self._program.lanes)
            ]

    def _observed(self, weights: Weights, x: jax.Array, y: jax.Array) -> tuple[jax.Array, list[Any]]:
        """One batch: each site's gradient norm, its averages by channel, and some of its inputs."""
        workload = self._program.workload
        dtype, inputs = jnp.dtype(workload.blueprint.dtype), workload.data.inputs(x)

        def loss(sinks: jax.Array) -> tuple[jax.Array, list[Any]]:
            module = self._program.network.module(weights, train=False, dtype=dtype)
            module.set_attributes(use_running_average=False, raise_if_not_found=False)
            paths = {id(node): path for path, node in nnx.iter_graph(module)}
            here, names, seen = get_opaque_trace_state(), [], []

            def observer(site: Site, z: jax.Array) -> jax.Array:
                if get_opaque_trace_state() != here or len(seen) == _MOST_SITES:
                    return z
                names.append("/".join(str(part) for part in paths.get(id(site), ()) if part != "site") or "site")
                picks = np.random.default_rng(0).integers(z.size, size=self._keep)
                seen.append((_by_channel(site, jax.lax.stop_gradient(z)), z.ravel()[picks].astype(jnp.float32)))
                return _tap(z, sinks[len(seen) - 1])

            with observing(observer):
                outputs = module(inputs.astype(dtype) if jnp.issubdtype(inputs.dtype, jnp.floating) else inputs)
            self._names = [f"{n}#{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)]
            return workload.data.task.loss(outputs.astype(jnp.float32), y), seen

        norms, seen = jax.grad(loss, has_aux=True)(jnp.zeros(_MOST_SITES, jnp.float32))
        return norms[: len(seen)], seen


def _by_channel(site: Site, z: jax.Array) -> jax.Array:
    """Averages over the examples and positions. The spread is taken about the first input, so it does not cancel."""
    value, backward = jax.vjp(site.function, z)
    # For a pointwise function this is the slope, up to sign. Equal signs would cancel in a softmax's Jacobian.
    signs = np.random.default_rng(0).permutation(np.resize([1, -1], z.shape[-1]))
    (slope,) = backward(jnp.broadcast_to(jnp.asarray(signs, z.dtype), z.shape))
    z, value, slope = (part.reshape(-1, z.shape[-1]).astype(jnp.float32) for part in (z, value, slope))
    offset = z - z[:1]
    parts = slope != 0, jnp.abs(slope) < TINY_SLOPE, value == 0, offset, offset**2
    return jnp.concatenate([jnp.stack([part.astype(jnp.float32) for part in parts]).mean(axis=1), z[:1]])


def _figures(batches: np.ndarray, norms: np.ndarray) -> Figures:
    """From each batch's averages by channel, and the gradient norm of each batch's own mean loss."""
    alive, saturated, sparse, offset, spread, first = batches.swapaxes(0, 1)
    means = first + offset
    variance = np.maximum(spread - offset**2, 0).mean() + means.var()
    figures = {
        "dead": np.mean(alive.max(axis=0) == 0),
        "saturated": saturated.mean(),
        "sparse": sparse.mean(),
        "mean": means.mean(),
        "variance": variance,
        "second_moment": variance + means.mean() ** 2,
        "grad_norm": np.linalg.norm(norms) / len(norms),
    }
    return {name: float(f"{value:.6g}") for name, value in figures.items()}


@jax.custom_vjp
def _tap(z: jax.Array, sink: jax.Array) -> jax.Array:
    """The identity. The gradient in `sink` is the norm of the gradient in z."""
    return z


def _tap_backward(_: None, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A vanishing gradient's squares would underflow long before it does.
    single = gradient.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(single).max(), 1e-37)
    return gradient, scale * jnp.sqrt(jnp.sum((single / scale) ** 2))


_tap.defvjp(lambda z, sink: (z, None), _tap_backward)
