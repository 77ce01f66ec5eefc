"""Measurements inside a network. They read the weights and never change a run."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core
from jax.extend.core import get_opaque_trace_state

from actbench.data import Split
from actbench.errors import brief
from actbench.models import Weights
from actbench.models.layers import SITE_SCOPE, Visit, observing
from actbench.records import SiteProbe
from actbench.records.runs import TINY_SLOPE, Deployment, SiteOutputs
from actbench.tasks.heads import UNSCORED
from actbench.training.compiling import abstract, resident
from actbench.training.program import Program
from actbench.training.workload import Job, Workload

MOST_SITES = 2048
_USUAL_WORK_BYTES = 2**27
_MOST_WORK_BYTES = 2**31
"""A probe's batch grows beyond a training batch only up to the first limit, and shrinks below one to fit the second."""


class VisitedSites:
    """The sites of one call of a module, in the order of the forward pass. It is made in the trace of that call."""

    def __init__(self, module: nnx.Module) -> None:
        self._paths = {id(node): path for path, node in nnx.iter_graph(module)}
        self._trace = get_opaque_trace_state()
        self._names: list[str] = []
        self.missed = False

    def add(self, visit: Visit) -> int | None:
        """The visit's number, or None if it is out of sight and must be left alone.

        No array can leave a transformation of the model's own, such as `nnx.scan` or `nnx.remat`. JAX also keeps the
        trace of one for later calls, which would inherit any change.
        """
        if get_opaque_trace_state() != self._trace or len(self._names) == MOST_SITES:
            self.missed = True
            return None
        path = self._paths.get(id(visit.site), ())
        self._names.append("/".join(str(part) for part in path if part != "site") or "site")
        return len(self._names) - 1

    @property
    def names(self) -> list[str]:
        names = self._names
        return [f"{n}#{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)]


def equal_batches(program: Program, examples: int) -> list[slice]:
    """Batches of one size, so that one program serves them. If no count near enough divides, a few examples go."""
    train, work_bytes = program.workload.train, program.workload.counts.work_bytes
    usual, most = (limit * train.batch_size // work_bytes for limit in (_USUAL_WORK_BYTES, _MOST_WORK_BYTES))
    # Batch normalisation must see batches as large as those of training.
    size = max(1, usual, train.micro_batch if program.has_batch_statistics else min(train.micro_batch, most))
    fewest = -(-examples // size)
    count = next((count for count in range(fewest, 2 * fewest + 1) if examples % count == 0), fewest)
    return [slice(first, examples // count * count, count) for first in range(count)]


def column_sums(parts: Sequence[jax.Array]) -> list[jax.Array]:
    """In one pass. Compiling is nearly all that a probe costs, and separate sums would compile several kernels each."""
    zeros = [np.float32(0)] * len(parts)
    return jax.lax.reduce(list(map(jax.lax.stop_gradient, parts)), zeros, lambda a, b: list(map(jnp.add, a, b)), [0])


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
        uploaded = jax.tree.map(lambda array: resident(array, self._program.placement.shared), self._batches)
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
