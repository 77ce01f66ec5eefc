"""Measurements at a network's hidden sites: of their inputs and gradients, and of their outputs.

Probes only read a run's weights, so they never change its result.

A unit is *dead* if its derivative is 0 on every example, and an input is *saturated* if the derivative there is under
0.01 in size. A gate times u is measured on the gate alone. A function of two inputs is dead if both partial derivatives
are 0, and saturated if the one in g is under 0.01 at both u = 1 and u = -1.

Outputs are measured with the selected weights, on at most 1,024 evenly spaced validation examples or 128 windows of
text. The largest activations are also measured at up to 11 evaluations during training, on one batch of those.
"""

import dataclasses
import functools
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

from actbench.activations import Activation, sample_shape
from actbench.activations.assignment import HIDDEN
from actbench.data import Split
from actbench.errors import brief
from actbench.models import Weights, sharding
from actbench.models.experts import RoutedSite
from actbench.models.layers import Site, observing
from actbench.models.rewriting import in_site, within
from actbench.records import SiteProbe
from actbench.records.runs import TINY_SLOPE, Deployment, SiteOutputs, Thresholded, UsedShape
from actbench.tasks.heads import UNSCORED
from actbench.training.compiling import LaneFunction, abstract, resident
from actbench.training.outputs import FP8, INT8, Format, Summary, column_sums, kurtosis, rounded, summarised, thresholds
from actbench.training.program import Program
from actbench.training.workload import Job, Workload

MOST_SITES = 2048
_USUAL_WORK_BYTES = 2**27
_MOST_WORK_BYTES = 2**31
"""A probe's batch grows beyond a training batch up to the first of these limits, and shrinks to fit the second on
each device."""
MOST_EXAMPLES = 1024
MOST_WINDOWS = 128
LEVELS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95)
"""The shares of each site's nonzero outputs on training examples that the thresholds take away."""
_SHAPE_POINTS = 161
_MINOR_FLOPS = 1e7
"""If training on the measured examples takes fewer FLOPs than this, a measurement's cost is mostly compilation."""
_MAGNIFIER = 2.0**64
"""A vanishing gradient's squares underflow long before it does, so they are also summed after this magnification."""

T = TypeVar("T")


class Measured(NamedTuple):
    """The measurements of one site's inputs."""

    site: str
    activation: Activation
    figures: dict[str, float]
    """The fields of a `SiteProbe`, which may not be finite."""
    inputs: np.ndarray
    example_moments: np.ndarray
    """Each example's second moment. This and `inputs`, a sample of the site's inputs, are empty without `keep`."""


class Change(NamedTuple):
    """What a pass does to the outputs of each site, by the site's number. A 0 does nothing."""

    threshold: Any
    """Outputs of at most this magnitude become 0."""
    reach: Any
    """Outputs are rounded, with a scale that takes this magnitude to the format's largest."""


class Pass(NamedTuple):
    """The results of a pass over one batch."""

    loss: Any
    predictions: Any
    """The summed loss, and the number of examples or tokens that it is the sum over."""
    sites: list[Summary]
    loads: list[Any]
    """For each site, the share of the router's choices that each expert got. It is empty in a dense layer."""


class SiteObserver:
    """Numbers and names the hidden sites of a forward pass, and calls `measure(number, site, z, u)` in place of each.

    Norms, gates and routers are left alone. Only some arms have a function there, so they would spoil a comparison.

    It must be made in the trace of that pass. No array can leave a transformation of the model's own, such as
    `nnx.scan` or `nnx.remat`, and JAX keeps the trace of one for later calls, which would inherit any change. So a site
    inside one is computed as usual, and only sets `missed`.
    """

    def __init__(self, module: nnx.Module, measure: Callable[..., jax.Array]) -> None:
        self._paths = {id(node): path for path, node in nnx.iter_graph(module)}
        self._measure = measure
        self._trace = get_opaque_trace_state()
        self._names: list[str] = []
        self.activations: list[Activation] = []
        self.missed = False

    def __call__(self, site: Site, z: jax.Array, u: jax.Array | None) -> jax.Array:
        if site.kind != HIDDEN:
            return site.apply(z, u)
        if get_opaque_trace_state() != self._trace or len(self._names) == MOST_SITES:
            self.missed = True
            return site.apply(z, u)
        self._names.append("/".join(str(part) for part in self._paths.get(id(site), ()) if part != "site") or "site")
        self.activations.append(site.activation)
        return self._measure(len(self._names) - 1, site, z, u)

    @property
    def names(self) -> list[str]:
        """Each site's path, in the order of the calls. A site that is called repeatedly gets `#1`, `#2` and so on."""
        names = self._names
        return [f"{n}#{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)]


class Prober:
    """Measures the sites of one program's runs. Every method takes weights with one lane for each run.

    The sites' inputs and gradients are measured on training examples. Dropout is off, and batch normalisation uses the
    batch, as it does in training. A model that takes its mode as an argument has one switch for both, and is probed as
    it is evaluated. The sites' outputs are measured on validation examples, with the model as it would be deployed.

    Args:
        program: The program whose runs are measured.
        keep: About how many of each site's inputs `measure` returns.
    """

    def __init__(self, program: Program, keep: int = 0) -> None:
        self._program, workload, placement = program, program.workload, program.placement
        val = _validation_examples(workload)
        self._train_batches, self._val_batches = (_equal_batches(program, each) for each in (workload.data.sample, val))
        self._calibration_batches = _like(self._val_batches, workload.data.sample)
        self.examples = sum(len(x) for x, _ in self._train_batches)
        self._keep = -(-keep // len(self._train_batches))
        minor = workload.counts.flops * len(val or ()) / workload.train.batch_size < _MINOR_FLOPS
        self._of_inputs = LaneFunction(placement, self._input_pass)
        self._of_outputs = LaneFunction(placement, program.backend.forward(self._output_pass), per_run=2, minor=minor)
        self._no_change = Change(*[np.zeros((program.lanes, MOST_SITES), np.float32)] * 2)
        # Tracing the two passes fills these in.
        self._input_sites: list[tuple[str, Activation]] = []
        self.output_sites: list[str] = []
        self._has_unseen_sites = False

    def compile(self, job: Job) -> None:
        placement, weights = self._program.placement, self._program.abstract_state(job).weights
        self._of_inputs.compile(weights, *abstract(self._train_batches[0], placement.shared))
        if self._val_batches:
            shared = abstract((INT8, np.True_, *self._val_batches[0]), placement.shared)
            self._of_outputs.compile(weights, abstract(self._no_change, placement.lanes), *shared)

    def __call__(self, weights: Weights) -> list[tuple[SiteProbe, ...]]:
        """Return each lane's records of its sites' inputs. A lane whose figures are not all finite has none."""
        lanes = attempted(self.measure, weights) or [[]] * self._program.lanes
        return [
            tuple(SiteProbe(site=site.site, **site.figures) for site in sites)
            if all(np.isfinite([*site.figures.values()]).all() for site in sites)
            else ()
            for sites in lanes
        ]

    def shapes(self, job: Job, sites: Sequence[SiteProbe]) -> tuple[UsedShape, ...]:
        """Sample each hidden function over the range of the inputs that `sites` record, for reports to draw."""
        return attempted(functools.partial(self._shapes, job), sites) or ()

    def _shapes(self, job: Job, sites: Sequence[SiteProbe]) -> tuple[UsedShape, ...]:
        assignment, found = self._program.workload.model_config.assignment, []
        for share, function in enumerate(assignment.hidden):
            label = assignment.label(HIDDEN, share)
            own = [site for site, (_, there) in zip(sites, self._input_sites, strict=False) if there == function]
            ends = [end for site in own for end in site.usual_range]
            knobs = {name: float(k) for name, k in assignment.knobs_of(label, job.hyperparameters.knobs).items()}
            started = dataclasses.replace(function, knobs={**function.knobs, **knobs})
            found += [_used_shape(label, started, ends)] if ends else []
        return tuple(found)

    def deployment(self, weights: Weights) -> list[Deployment | None]:
        """Return each lane's record of its sites' outputs, and of its loss when those are rounded or thresholded.

        A lane has none if there is no validation split or no site, or if one of its figures is not finite.
        """
        found = attempted(self._deployment, weights) if self._val_batches else None
        return found or [None] * self._program.lanes

    def largest(self, weights: Weights) -> list[jax.Array] | None:
        """Return each site's largest output in each lane, on the first batch of validation examples, without blocking.

        The result is None if there is no validation split or no site, or if the measurement fails.
        """

        def measure(weights: Weights) -> list[jax.Array]:
            placement = self._program.placement
            change = jax.tree.map(lambda array: resident(array, placement.lanes), self._no_change)
            batch = (resident(array, placement.shared) for array in self._val_batches[0])
            return [site.largest for site in self._of_outputs(weights, change, INT8, np.False_, *batch).sites]

        return (attempted(measure, weights) if self._val_batches else None) or None

    def measure(self, weights: Weights) -> list[list[Measured]]:
        """Return, for each lane, the measurements of its sites' inputs in the order of the forward pass."""
        uploaded = jax.tree.map(lambda array: resident(array, self._program.placement.shared), self._train_batches)
        batches = jax.device_get([self._of_inputs(weights, x, y) for x, y in uploaded])
        with np.errstate(all="ignore"):
            found = jax.tree.map(lambda *parts: np.stack(parts, axis=1), *batches)
            lanes = [jax.tree.map(operator.itemgetter(lane), found) for lane in range(self._program.lanes)]
            return [
                [
                    Measured(*site, _figures(sums, squares[:, index]), *(part.ravel().astype(float) for part in kept))
                    for index, (site, (sums, kept)) in enumerate(zip(self._input_sites, sites, strict=True))
                ]
                for squares, sites in lanes
            ]

    def _deployment(self, weights: Weights) -> list[Deployment | None]:
        """A first pass finds each site's largest output, which sets that site's scale in the rounded passes."""
        batches = jax.device_put(self._val_batches, self._program.placement.shared)
        plain = self._passes(weights, batches)
        losses, sparsity, largest = _mean_loss(plain), _sparsity(plain), [s.largest.max(axis=0) for s in plain.sites]
        with np.errstate(all="ignore"):
            tails = list(map(kurtosis, plain.sites))
        int8 = fp8 = np.full(self._program.lanes, np.nan)
        thresholded: dict[float, Pass] = {}
        if plain.sites and not self._has_unseen_sites:
            rounding = self._no_change._replace(reach=_by_site(largest))
            int8, fp8 = (_mean_loss(self._passes(weights, batches, rounding, format)) for format in (INT8, FP8))
            for level, threshold in zip(LEVELS, self._thresholds(weights), strict=True):
                thresholded[level] = self._passes(weights, batches, self._no_change._replace(threshold=threshold))
        points = [(level, np.mean(_sparsity(each), axis=0), _mean_loss(each)) for level, each in thresholded.items()]

        def record(lane: int) -> Deployment:
            return Deployment(
                n=int(plain.predictions[:, lane].sum(dtype=float)),
                sites=tuple(
                    SiteOutputs(
                        site=name,
                        sparsity=sparsity[index][lane],
                        largest=largest[index][lane],
                        kurtosis=if_finite(tails[index][lane]),
                        loads=tuple(map(six_digits, plain.loads[index][:, lane].mean(axis=0, dtype=float))),
                    )
                    for index, name in enumerate(self.output_sites)
                ),
                unseen_sites=self._has_unseen_sites,
                loss=losses[lane],
                int8_loss=if_finite(int8[lane]),
                fp8_loss=if_finite(fp8[lane]),
                thresholded=tuple(
                    Thresholded(level=level, sparsity=six_digits(zeros[lane]), loss=if_finite(six_digits(loss[lane])))
                    for level, zeros, loss in points
                ),
            )

        finite = np.isfinite(np.stack([losses, *largest], axis=1))
        return [record(lane) if finite[lane].all() else None for lane in range(self._program.lanes)]

    def _thresholds(self, weights: Weights) -> list[np.ndarray]:
        """Return a `Change.threshold` for each of `LEVELS`, from the unchanged outputs on training examples."""
        batches = jax.device_put(self._calibration_batches, self._program.placement.shared)
        samples = (site.sample.swapaxes(0, 1) for site in self._passes(weights, batches, with_samples=True).sites)
        found = np.array([[thresholds(lane, LEVELS) for lane in site] for site in samples])
        return list(map(_by_site, np.moveaxis(found, -1, 0)))

    def _passes(
        self,
        weights: Weights,
        batches: Sequence[Any],
        change: Change | None = None,
        format: Format = INT8,
        with_samples: bool = False,
    ) -> Pass:
        """Pass over batches that are on the device. Every array of the result begins with the axes (batch, lane).

        Only a pass that changes nothing has the sites' moments.
        """
        in_full = np.bool_(change is None)
        change = jax.device_put(change or self._no_change, self._program.placement.lanes)
        found = [self._of_outputs(weights, change, format, in_full, x, y) for x, y in batches]
        if not with_samples:
            found = [each._replace(sites=[site._replace(sample=None) for site in each.sites]) for each in found]
        return jax.tree.map(lambda *parts: np.stack(parts), *jax.device_get(found))

    def _observed(
        self, weights: Weights, x: jax.Array, measure: Callable[..., jax.Array], use_batch_statistics: bool
    ) -> tuple[jax.Array, SiteObserver]:
        """Call the model with `measure` in place of each site, and return its float32 outputs and the observer."""
        workload, network = self._program.workload, self._program.network
        # Uneven shares would make the devices exchange every site's inputs, and padding would change the figures.
        weights, x = (
            sharding.whole((weights, x)) if len(x) % sharding.device_count() else (weights, sharding.divided(x))
        )
        module = network.module(weights, train=False, dtype=jnp.dtype(workload.model_config.dtype))
        if use_batch_statistics:
            module.set_attributes(use_running_average=False, raise_if_not_found=False)
        with observing(observer := SiteObserver(module, measure)):
            return network.call(module, workload.data.inputs(x)).astype(jnp.float32), observer

    def _input_pass(self, weights: Weights, x: jax.Array, y: jax.Array) -> tuple[jax.Array, list[Any]]:
        """For one batch, return each site's squared gradient, its sums by channel and a sample of its inputs."""

        def loss(sinks: jax.Array) -> tuple[jax.Array, list[Any]]:
            seen: list[Any] = []

            def measure(number: int, site: Site, z: jax.Array, u: jax.Array | None) -> jax.Array:
                seen.append((_by_channel(site, jax.lax.stop_gradient(z), u), self._sample(z.astype(jnp.float32))))
                return site.apply(_tap(z, sinks[number]), u)

            outputs, observer = self._observed(weights, x, measure, use_batch_statistics=True)
            self._input_sites = list(zip(observer.names, observer.activations, strict=True))
            return self._program.workload.data.task.loss(outputs, y), seen

        squares, seen = jax.grad(loss, has_aux=True)(jnp.zeros((MOST_SITES, 2), jnp.float32))
        return squares[: len(seen)], seen

    def _output_pass(
        self, weights: Weights, change: Change, format: Format, in_full: jax.Array, x: jax.Array, y: jax.Array
    ) -> Pass:
        """Score one batch with each site's outputs changed, and summarise those outputs as `summarised` does."""
        workload = self._program.workload

        def forward() -> Pass:
            sites, loads = [], []

            def measure(number: int, site: Site, z: jax.Array, u: jax.Array | None) -> jax.Array:
                outputs = site.apply(z, u)
                values, reach = outputs.astype(jnp.float32), change.reach[number]
                values = jnp.where(jnp.abs(values) <= change.threshold[number], 0, values)
                sites.append(summarised(values, in_full))
                loads.append(site.routing.loads if isinstance(site, RoutedSite) else jnp.zeros(0))
                return jnp.where(reach > 0, rounded(values, reach, format), values).astype(outputs.dtype)

            with workload.precision():
                outputs, observer = self._observed(weights, x, measure, use_batch_statistics=False)
            self.output_sites, self._has_unseen_sites = observer.names, observer.missed
            scores = workload.data.task.scores(outputs, y)
            counts = scores.get("count", jnp.ones(len(x)))
            return Pass((scores["loss"] * counts).sum(), counts.sum(), sites, loads)

        # A transformation whose trace JAX has kept calls no observer, so only the jaxpr shows its sites.
        traced, shapes = jax.make_jaxpr(forward, return_shape=True)()
        outside = (equation for equation in traced.eqns if not in_site(equation))
        self._has_unseen_sites |= any(in_site(inner, HIDDEN) for equation in outside for inner in within(equation))
        return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(traced)())

    def _sample(self, z: jax.Array) -> tuple[Any, Any]:
        """Return some of a site's inputs, and each example's second moment. Both are empty without `keep`."""
        if not self._keep:
            return np.zeros(0, np.float32), np.zeros(0, np.float32)
        picks = np.random.default_rng(0).integers(z.size, size=self._keep)
        return z.ravel()[picks], column_sums([(z.reshape(len(z), -1) ** 2).T])[0] * (len(z) / z.size)


def if_finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def six_digits(value: float) -> float:
    return float(f"{value:.6g}")


def attempted(measure: Callable[[Any], T], subject: Any) -> T | None:
    """Measure, or warn and return None. A run that has trained must not crash because a probe found no memory."""
    try:
        return measure(subject)
    except Exception as error:
        logging.getLogger("actbench").warning("A run is kept without probes: %s", brief(error))
        return None


def _used_shape(label: str, function: Activation, inputs: Sequence[float]) -> UsedShape:
    """Four digits are finer than a figure shows, and keep each run's record small."""
    lowest, highest = six_digits(min(inputs)), six_digits(max(inputs))
    shape = sample_shape(function, np.linspace(lowest, highest, _SHAPE_POINTS))
    value, slope = ([y and float(f"{y:.4g}") for y in each] for each in (shape.value, shape.slope))
    return UsedShape(part=label, lowest=lowest, highest=highest, value=value, slope=slope)


def _equal_batches(program: Program, split: Split | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Cut a split into batches of one size, so that one program serves them. That may leave out a few examples."""
    if not split:
        return []
    train, work_bytes, examples = program.workload.train, program.workload.counts.work_bytes, len(split)
    limits = _USUAL_WORK_BYTES, _MOST_WORK_BYTES * program.placement.batch_shares
    usual, most = (limit * train.batch_size // work_bytes for limit in limits)
    # Batch normalisation must see batches as large as those of training.
    size = max(1, usual, train.micro_batch if program.has_batch_statistics else min(train.micro_batch, most))
    fewest = -(-examples // size)
    count = next((count for count in range(fewest, 2 * fewest + 1) if examples % count == 0), fewest)
    parts = (slice(first, examples // count * count, count) for first in range(count))
    return [(split.x[part], split.y[part]) for part in parts]


def _like(batches: Sequence[tuple[np.ndarray, np.ndarray]], split: Split) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return evenly spaced examples of a split, in no more batches than these and of the same size.

    Examples repeat where the split does not fill a batch.
    """
    if not batches:
        return []
    size = len(batches[0][0])
    count = max(1, min(len(batches), len(split) // size))
    rows = np.arange(count * size) * len(split) // (count * size)
    return [(split.x[part], split.y[part]) for part in rows.reshape(count, size)]


def _validation_examples(workload: Workload) -> Split | None:
    """Return the validation split or evenly spaced examples of it, or None if there is nothing to measure."""
    val, is_text = workload.data.val, workload.data.task.name == "language"
    if not (val and workload.model_config.model.family.has_sites):
        return None
    # The padding of a text's last window has activations too, which would count with the others.
    whole = len(val) - int(is_text and len(val) > 1 and bool((val.y[len(val) - 1 :] == UNSCORED).any()))
    count = min(whole, MOST_WINDOWS if is_text else MOST_EXAMPLES, workload.train.eval_examples or whole)
    return val.take(np.arange(count) * whole // count)


def _mean_loss(passes: Pass) -> np.ndarray:
    with np.errstate(all="ignore"):
        return passes.loss.sum(axis=0, dtype=float) / passes.predictions.sum(axis=0, dtype=float)


def _sparsity(passes: Pass) -> list[np.ndarray]:
    """Return each site's share of zeros in each lane."""
    return [site.zeros.mean(axis=0, dtype=float) for site in passes.sites]


def _by_site(values: Any) -> np.ndarray:
    """Convert numbers of shape (sites, lanes) into a field of a `Change`."""
    return np.pad(np.array(values, np.float32).T, ((0, 0), (0, MOST_SITES - len(values))))


def _by_channel(site: Site, z: jax.Array, u: jax.Array | None) -> list[Any]:
    """Return a site's extremes, and its sums by channel, taken about the first input so that they do not cancel."""
    flags = [flag.reshape(-1, z.shape[-1]) for flag in _flags(site, z, u)]
    z = z.reshape(-1, z.shape[-1]).astype(jnp.float32)
    offset = z - z[:1]
    parts = *flags, offset, offset**2
    alive, *sums = column_sums([part.astype(jnp.float32) for part in parts])
    if isinstance(site, RoutedSite):  # One channel of two experts is two units.
        alive = site.routing.by_expert(flags[0])
    return [np.float32(len(z)), z.min(), z.max(), z[0], alive, *sums]


def _flags(site: Site, z: jax.Array, u: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return, for each input, whether a gradient passes, the derivative is tiny, and the output is exactly 0."""
    # These give a pointwise function's derivative, up to sign. Equal signs would cancel in a softmax's Jacobian.
    signs = np.random.default_rng(0).permutation(np.resize([1, -1], z.shape[-1]))

    def with_derivatives(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        value, backward = jax.vjp(site.function, *inputs)
        derivatives = backward(jnp.broadcast_to(jnp.asarray(signs, value.dtype), value.shape))
        return tuple(part.astype(jnp.float32) for part in (value, *derivatives))

    if u is None or not site.activation.two_inputs:
        value, derivative = with_derivatives(z)
        return derivative != 0, jnp.abs(derivative) < TINY_SLOPE, value == 0
    value, in_g, in_u = with_derivatives(z, jax.lax.stop_gradient(u))
    # Saturation is judged at u = 1 and -1. For a gate times u, as in the built-in units, that is the gate's derivative.
    above, below = (jnp.abs(with_derivatives(z, jnp.full_like(z, unit))[1]) for unit in (1, -1))
    return (in_g != 0) | (in_u != 0), jnp.maximum(above, below) < TINY_SLOPE, value == 0


def _figures(by_channel: list[np.ndarray], squares: np.ndarray) -> dict[str, float]:
    """Compute a `SiteProbe`'s fields from each batch's sums and the squared gradient of each batch's mean loss."""
    rows, lowest, highest, first, *sums = (part.astype(np.float64) for part in by_channel)
    alive, saturated, sparse, offset, square = (part / rows[:, None] for part in sums)
    means = first + offset
    variance = np.maximum(square - offset**2, 0).mean() + means.var()
    plain, magnified = squares.sum(axis=0, dtype=np.float64)
    figures = {
        "dead": np.mean(alive.max(axis=0) == 0),
        "saturated": saturated.mean(),
        "sparse": sparse.mean(),
        "mean": means.mean(),
        "variance": variance,
        "second_moment": variance + means.mean() ** 2,
        "grad_norm": np.sqrt(magnified / _MAGNIFIER**2 if np.isfinite(magnified) else plain) / len(rows),
        "lowest": lowest.min(),
        "highest": highest.max(),
    }
    return {name: six_digits(value) for name, value in figures.items()}


@jax.custom_vjp
def _tap(z: jax.Array, sink: jax.Array) -> jax.Array:
    """Return `z`. The gradient with respect to `sink` is the squared norm of that to `z`, plain and magnified."""
    return z


def _tap_backward(_: None, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows = gradient.reshape(-1, gradient.shape[-1]).astype(jnp.float32)
    return gradient, jnp.stack(column_sums(column_sums([rows**2, (rows * _MAGNIFIER) ** 2])))


_tap.defvjp(lambda z, sink: (z, None), _tap_backward)
