"""Measurements inside a network. They read the weights and never change a run."""

import logging
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import brief
from actbench.models import Weights
from actbench.models.sites import Visit, observing
from actbench.records import SiteProbe
from actbench.records.probes import TINY_SLOPE, Deployment
from actbench.training import device
from actbench.training.compiling import abstract
from actbench.training.deployment import DeploymentProber
from actbench.training.observing import MOST_SITES, VisitedSites, column_sums, equal_batches
from actbench.training.program import Program
from actbench.training.workload import Job

T = TypeVar("T")
_MAGNIFIER = 2.0**64
"""A vanishing gradient's squares would underflow long before it does, so they are also summed magnified."""


class Measured(NamedTuple):
    site: str
    figures: dict[str, float]
    """The fields of a `SiteProbe`, which may not be finite."""
    inputs: np.ndarray
    example_moments: np.ndarray
    """With `keep`: a sample of the site's inputs, and each example's second moment."""


class Prober:
    """One per program. Dropout is off, and batch normalisation uses the batch, as it does in training.

    A model that takes its mode as an argument has one switch for both, and is probed as it is evaluated. A site inside
    a transformation of the model's own, such as `nnx.scan` or `nnx.remat`, cannot be seen from outside and is left out.
    """

    def __init__(self, program: Program, keep: int = 0) -> None:
        """`keep` is about how many of each site's inputs `measure` hands back."""
        self._program = program
        sample = program.workload.data.sample
        self._batches = [(sample.x[part], sample.y[part]) for part in equal_batches(program, len(sample))]
        self.examples = sum(len(x) for x, _ in self._batches)
        self._keep = -(-keep // len(self._batches))
        self._deployment = DeploymentProber(program)
        self._names: list[str] = []
        self._observe = program.placement.function(self._observed)

    def compile(self, job: Job) -> None:
        program = self._program
        self._observe.compile(
            program.abstract_state(job).weights, *abstract(self._batches[0], program.placement.shared)
        )
        self._deployment.compile(job)

    def __call__(self, weights: Weights) -> list[tuple[SiteProbe, ...]]:
        """Each lane's sites, on `data.sample`. A lane whose figures are not finite has none."""
        lanes = _attempted(self.measure, weights) or [[]] * self._program.lanes
        return [
            tuple(SiteProbe(site=site.site, **site.figures) for site in sites)
            if all(np.isfinite([*site.figures.values()]).all() for site in sites)
            else ()
            for sites in lanes
        ]

    def deployment(self, selected: Weights) -> list[Deployment | None]:
        """Each lane's outputs of sites and rounded losses, on validation examples."""
        return _attempted(self._deployment.measure, selected) or [None] * self._program.lanes

    def measure(self, weights: Weights) -> list[list[Measured]]:
        """By lane, each site in the order of the forward pass."""
        uploaded = jax.tree.map(lambda array: device.resident(array, self._program.placement.shared), self._batches)
        batches = jax.device_get([self._observe(weights, x, y) for x, y in uploaded])
        with np.errstate(all="ignore"):
            found = jax.tree.map(lambda *parts: np.stack(parts, axis=1), *batches)
            lanes = [jax.tree.map(operator.itemgetter(lane), found) for lane in range(self._program.lanes)]
            return [
                [
                    Measured(name, _figures(sums, squares[:, index]), *(part.ravel().astype(float) for part in kept))
                    for index, (name, (sums, kept)) in enumerate(zip(self._names, sites, strict=True))
                ]
                for squares, sites in lanes
            ]

    def _observed(self, weights: Weights, x: jax.Array, y: jax.Array) -> tuple[jax.Array, list[Any]]:
        """One batch: each site's squared gradient, its averages by channel, and what is kept of its inputs."""
        workload, network = self._program.workload, self._program.network

        def loss(sinks: jax.Array) -> tuple[jax.Array, list[Any]]:
            module = network.module(weights, train=False, dtype=jnp.dtype(workload.model_config.dtype))
            module.set_attributes(use_running_average=False, raise_if_not_found=False)
            sites = VisitedSites(module)
            seen: list[Any] = []

            def observer(visit: Visit, z: jax.Array) -> jax.Array:
                if (index := sites.add(visit)) is None:
                    return z
                seen.append((_by_channel(visit, jax.lax.stop_gradient(z)), self._kept(z.astype(jnp.float32))))
                return _tap(z, sinks[index])

            with observing(observer):
                outputs = network.call(module, workload.data.inputs(x)).astype(jnp.float32)
            self._names = sites.names
            return workload.data.task.loss(outputs, y), seen

        squares, seen = jax.grad(loss, has_aux=True)(jnp.zeros((MOST_SITES, 2), jnp.float32))
        return squares[: len(seen)], seen

    def _kept(self, z: jax.Array) -> tuple[Any, Any]:
        if not self._keep:
            return np.zeros(0, np.float32), np.zeros(0, np.float32)
        picks = np.random.default_rng(0).integers(z.size, size=self._keep)
        return z.ravel()[picks], column_sums([(z.reshape(len(z), -1) ** 2).T])[0] * (len(z) / z.size)


def _attempted(measure: Callable[[Weights], T], weights: Weights) -> T | None:
    """The run has trained, and must not count as crashed for what a probe could not do, such as find memory."""
    try:
        return measure(weights)
    except Exception as error:
        logging.getLogger("actbench").warning("A run is kept without probes: %s", brief(error))
        return None


def _by_channel(visit: Visit, z: jax.Array) -> list[Any]:
    """Sums over the examples and positions. The spread is taken about the first input, so that it does not cancel."""
    flags = [flag.reshape(-1, z.shape[-1]) for flag in _flags(visit, z)]
    z = z.reshape(-1, z.shape[-1]).astype(jnp.float32)
    offset = z - z[:1]
    parts = *flags, offset, offset**2
    return [np.float32(len(z)), z[0], *column_sums([part.astype(jnp.float32) for part in parts])]


def _flags(visit: Visit, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each input: whether a gradient passes, whether the slope is tiny, and whether the output is exactly 0."""
    function = visit.site.function
    # For a pointwise function these give the slope, up to sign. Equal signs would cancel in a softmax's Jacobian.
    signs = np.random.default_rng(0).permutation(np.resize([1, -1], z.shape[-1]))

    def with_slopes(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        value, backward = jax.vjp(function, *inputs)
        slopes = backward(jnp.broadcast_to(jnp.asarray(signs, value.dtype), value.shape))
        return tuple(part.astype(jnp.float32) for part in (value, *slopes))

    if visit.u is None or not visit.site.activation.two_inputs:
        value, slope = with_slopes(z)
        return slope != 0, jnp.abs(slope) < TINY_SLOPE, value == 0
    value, in_g, in_u = with_slopes(z, jax.lax.stop_gradient(visit.u))
    # Saturation is judged at u = 1 and -1. For a gate times u that is the gate's own slope, as for the built-in units.
    above, below = (jnp.abs(with_slopes(z, jnp.full_like(z, u))[1]) for u in (1, -1))
    return (in_g != 0) | (in_u != 0), jnp.maximum(above, below) < TINY_SLOPE, value == 0


def _figures(by_channel: list[np.ndarray], squares: np.ndarray) -> dict[str, float]:
    """From each batch's sums, and the squared gradient of each batch's own mean loss."""
    rows, first, *sums = (part.astype(np.float64) for part in by_channel)
    alive, saturated, sparse, offset, spread = (part / rows[:, None] for part in sums)
    means = first + offset
    variance = np.maximum(spread - offset**2, 0).mean() + means.var()
    plain, magnified = squares.sum(axis=0, dtype=np.float64)
    figures = {
        "dead": np.mean(alive.max(axis=0) == 0),
        "saturated": saturated.mean(),
        "sparse": sparse.mean(),
        "mean": means.mean(),
        "variance": variance,
        "second_moment": variance + means.mean() ** 2,
        "grad_norm": np.sqrt(magnified / _MAGNIFIER**2 if np.isfinite(magnified) else plain) / len(rows),
    }
    return {name: float(f"{value:.6g}") for name, value in figures.items()}


@jax.custom_vjp
def _tap(z: jax.Array, sink: jax.Array) -> jax.Array:
    """The identity. The gradient in `sink` is the squared norm of the gradient in z, plain and magnified."""
    return z


def _tap_backward(_: None, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows = gradient.reshape(-1, gradient.shape[-1]).astype(jnp.float32)
    return gradient, jnp.stack(column_sums(column_sums([rows**2, (rows * _MAGNIFIER) ** 2])))


_tap.defvjp(lambda z, sink: (z, None), _tap_backward)
