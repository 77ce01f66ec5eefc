"""Measures the outputs of a trained network's sites, and its validation loss when they are rounded to 8 bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from actbench.data import Split
from actbench.models import Weights
from actbench.models.sites import SITE_SCOPE, Visit, observing
from actbench.records.probes import Deployment, SiteOutputs
from actbench.tasks.heads import UNSCORED
from actbench.training.compiling import abstract
from actbench.training.observing import MOST_SITES, VisitedSites, column_sums, equal_batches
from actbench.training.program import Program
from actbench.training.workload import Job, Workload

MOST_EXAMPLES = 1024
MOST_WINDOWS = 128
_MINOR_FLOPS = 1e10
"""If training on the measured examples takes fewer FLOPs than this, compiling is what a measurement costs."""


class Format(NamedTuple):
    """The numbers that a type can hold. Formats are arguments of one program, so a further one compiles nothing."""

    largest: Any
    finest_spacing: Any
    relative_spacing: Any
    """The spacing between 1 and 2 of a floating-point type, and 0 for an integer type."""


INT8 = Format(*np.array([127, 1, 0], np.float32))
FP8 = Format(*np.array([448, 2**-9, 2**-3], np.float32))
"""E4M3, as `float8_e4m3fn`."""


def rounded(values: jax.Array, largest: jax.Array, format: Format) -> jax.Array:
    """Scale float32 values so that `largest` meets the format's, round them to nearest or even, and scale them back.

    This is arithmetic and not a cast, because XLA may drop a cast to a narrower type that is undone at once.
    """
    scale = largest / format.largest
    scaled = jnp.clip(values / scale, -format.largest, format.largest)
    exponent_bits = jax.lax.bitcast_convert_type(scaled, jnp.int32) & 0x7F800000
    power_of_two = jax.lax.bitcast_convert_type(exponent_bits, jnp.float32)
    spacing = jnp.maximum(power_of_two * format.relative_spacing, format.finest_spacing)
    return jnp.round(scaled / spacing) * spacing * scale


class DeploymentProber:
    """One per program. A first pass finds each site's largest output, which sets its scale in the rounded passes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        examples = _examples(program.workload)
        parts = equal_batches(program, len(examples)) if examples else []
        self._batches = [(examples.x[part], examples.y[part]) for part in parts] if examples else []
        self._names: list[str] = []
        self._unseen = False
        workload = program.workload
        minor = workload.counts.flops * len(examples or ()) / workload.train.batch_size < _MINOR_FLOPS
        self._pass = program.placement.function(program.backend.forward(self._observed), per_run=2, minor=minor)

    def compile(self, job: Job) -> None:
        if self._batches:
            placement = self._program.placement
            largest = abstract(self._no_rounding, placement.lanes)
            shared = abstract((INT8, *self._batches[0]), placement.shared)
            self._pass.compile(self._program.abstract_state(job).weights, largest, *shared)

    def measure(self, weights: Weights) -> list[Deployment | None]:
        """By lane. There is nothing without a validation split or a site, or where a figure is not finite."""
        lanes = self._program.lanes
        if not self._batches:
            return [None] * lanes
        losses, count, sums = self._run(weights, self._no_rounding, INT8)
        with np.errstate(all="ignore"):
            sparsity, largest, kurtosis = _statistics(sums)
        int8 = fp8 = np.full(lanes, np.nan)
        if not self._unseen:
            padded = np.pad(largest, ((0, 0), (0, MOST_SITES - len(self._names)))).astype(np.float32)
            int8, fp8 = (self._run(weights, padded, format)[0] for format in (INT8, FP8))

        def record(lane: int) -> Deployment:
            figures = zip(self._names, sparsity[lane], largest[lane], kurtosis[lane], strict=True)
            return Deployment(
                n=count,
                sites=tuple(
                    SiteOutputs(site=name, sparsity=zeros, largest=size, kurtosis=_if_finite(tails))
                    for name, zeros, size, tails in figures
                ),
                unseen_sites=self._unseen,
                loss=losses[lane],
                int8_loss=_if_finite(int8[lane]),
                fp8_loss=_if_finite(fp8[lane]),
            )

        finite = np.isfinite(losses) & np.isfinite(largest).all(axis=1)
        return [record(lane) if finite[lane] else None for lane in range(lanes)]

    @property
    def _no_rounding(self) -> np.ndarray:
        return np.zeros((self._program.lanes, MOST_SITES), np.float32)

    def _run(self, weights: Weights, largest: np.ndarray, format: Format) -> tuple[np.ndarray, int, np.ndarray]:
        """Each lane's mean loss, the number of examples or tokens, and `_sums` as [figure, batch, lane, site]."""
        placement = self._program.placement
        on_device = jax.device_put(largest, placement.lanes)
        batches = jax.device_get(
            [
                self._pass(weights, on_device, *jax.device_put((format, x, y), placement.shared))
                for x, y in self._batches
            ]
        )
        losses, counts, sums = (np.array(part, np.float64) for part in zip(*batches, strict=True))
        with np.errstate(all="ignore"):
            mean = (losses * counts).sum(axis=(0, 2)) / counts.sum(axis=(0, 2))
        return mean, int(counts[:, 0].sum()), np.moveaxis(sums, -1, 0)

    def _observed(self, weights: Weights, largest: jax.Array, format: Format, x: jax.Array, y: jax.Array) -> Any:
        """One batch: each example's loss and weight, and each site's sums. Where `largest` is 0 nothing is rounded."""
        workload, network = self._program.workload, self._program.network

        def forward() -> list[jax.Array]:
            module = network.module(weights, train=False, dtype=jnp.dtype(workload.model_config.dtype))
            sites, sums = VisitedSites(module), [jnp.zeros((0, 8), jnp.float32)]

            def observer(visit: Visit, outputs: jax.Array) -> jax.Array:
                if (index := sites.add(visit)) is None:
                    return outputs
                values, reach = outputs.astype(jnp.float32), largest[index]
                sums.append(_sums(values)[None])
                return jnp.where(reach > 0, rounded(values, reach, format), values).astype(outputs.dtype)

            with observing(observer, "output"), workload.precision():
                outputs = network.call(module, workload.data.inputs(x))
            self._names, self._unseen = sites.names, sites.missed
            scores = workload.data.task.scores(outputs.astype(jnp.float32), y)
            return [scores["loss"], scores.get("count", jnp.ones(len(x))), jnp.concatenate(sums)]

        # A transformation whose trace JAX has kept calls no observer, so only the jaxpr shows its sites.
        traced = jax.make_jaxpr(forward)()
        self._unseen |= _hides_site(traced.jaxpr)
        return core.jaxpr_as_fun(traced)()


def _examples(workload: Workload) -> Split | None:
    """The validation split, or evenly spaced examples of it. None if there is nothing to measure."""
    val, is_text = workload.data.val, workload.data.task.name == "language"
    if not (val and workload.model_config.model.family.has_sites):
        return None
    # The padding of a text's last window has activations too, which would count with the others.
    whole = len(val) - int(is_text and len(val) > 1 and bool((val.y[len(val) - 1 :] == UNSCORED).any()))
    count = min(whole, MOST_WINDOWS if is_text else MOST_EXAMPLES, workload.train.eval_examples or whole)
    return val.take(np.arange(count) * whole // count)


def _hides_site(jaxpr: core.Jaxpr, nested: bool = False) -> bool:
    """Whether a site lies in the body of one of its equations."""
    return any(
        nested
        if SITE_SCOPE in str(equation.source_info.name_stack)
        else any(_hides_site(body, True) for body in core.jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _sums(values: jax.Array) -> jax.Array:
    """The count, the largest magnitude, a centre, the zeros, and powers 1 to 4 of the distance from that centre.

    Distances are in units of the largest magnitude, so that their powers neither overflow nor vanish. Sums go by
    channel first, which keeps them short enough for float32.
    """
    rows = values.reshape(-1, values.shape[-1])
    largest, centre = jnp.abs(rows).max(), rows.mean()
    distance = (rows - centre) / jnp.where(largest > 0, largest, 1)
    parts = [(rows == 0).astype(jnp.float32), *(distance**power for power in range(1, 5))]
    return jnp.stack([np.float32(rows.size), largest, centre, *column_sums(column_sums(parts))])


def _statistics(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sparsity, the largest magnitude and the kurtosis over all batches, by lane and site."""
    count, largest, centre, zeros, *scaled = sums
    first, second, third, fourth = (total * largest**power / count for power, total in enumerate(scaled, 1))
    # Batches are equal, and each one's moments move from its own centre to the mean of all.
    shift = centre - (centre + first).mean(axis=0)
    variance = (second + 2 * shift * first + shift**2).mean(axis=0)
    fourth = (fourth + 4 * shift * third + 6 * shift**2 * second + 4 * shift**3 * first + shift**4).mean(axis=0)
    # Outputs that differ by no more than float32's rounding are taken to be equal.
    varies = variance > (np.finfo(np.float32).eps * largest.max(axis=0)) ** 2
    return (zeros / count).mean(axis=0), largest.max(axis=0), np.where(varies, fourth / variance**2, np.nan)


def _if_finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
