"""Scoring a split, selecting the best weights on the device, and measuring batch statistics before either."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from actbench import activity
from actbench.data import Split
from actbench.data.scaling import blocks
from actbench.models import Network, Tree, Weights
from actbench.models.sharding import divided
from actbench.records import Scores
from actbench.tasks.heads import Language, Model
from actbench.tasks.metrics import Columns, example_count, summarise
from actbench.tasks.scoring import Scorer, Totals, merit, totals_of
from actbench.training.batches import read_ahead
from actbench.training.compiling import LaneFunction, Placement, abstract, resident
from actbench.training.step import example_losses, per_example
from actbench.training.workload import Job, Workload

_EXAMPLES = 2048
_MOST_BATCHES = 32
_HUGE = 2.0**100


def measured_state(workload: Workload, network: Network, weights: Weights, x: jax.Array, y: jax.Array) -> Tree:
    """Return the model's state with batch statistics that are measured afresh under these weights.

    A running average lags behind the weights, by more for some activations and momenta than for others. So every score
    uses the mean statistics of fixed training batches instead.

    A layer's momentum m is not known, but a step from s leaves m s + (1 - m) b for a batch's statistic b. A step from 0
    and one from a huge s give both m and b. The statistics do not affect a step's outputs, so XLA takes one pass.

    `x` and `y` are the whole training split, or its `streamed_batches` if the device does not hold it.
    """
    data, named = workload.data, network.named(weights)
    paths = [leaf.path for leaf in network.leaves if leaf.is_statistic]

    def after_step(start: float, inputs: jax.Array) -> dict[str, jax.Array]:
        before = network.from_named(named | {path: jnp.full_like(named[path], start) for path in paths})
        with workload.precision():
            after = network.named(before._replace(state=network.apply(before, inputs, train=True)[1]))
        return {path: after[path] for path in paths}

    def of_batch(batch: jax.Array) -> dict[str, jax.Array]:
        inputs = data.inputs(divided(batch if data.streamed else data.gather(x, y, batch)[0]))
        from_zero, from_huge = after_step(0, inputs), after_step(_HUGE, inputs)
        shares = {path: 1 - (from_huge[path] - from_zero[path]) / _HUGE for path in paths}
        # A layer that is frozen, or never called, keeps what it has.
        return {path: jnp.where(shares[path] <= 0, named[path], from_zero[path] / shares[path]) for path in paths}

    batches = x if data.streamed else jnp.asarray(statistics_rows(data.n_train, workload.train.micro_batch))
    by_batch = jax.lax.map(of_batch, batches)
    return network.from_named(named | {path: by_batch[path].mean(axis=0) for path in paths}).state


def streamed_batches(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Read the batches that statistics are measured on, for data that the device does not hold."""
    return workload.data.read(statistics_rows(workload.data.n_train, workload.train.micro_batch))


def statistics_rows(examples: int, batch_size: int) -> np.ndarray:
    """Return the rows of those batches. They are the same for every arm and seed, and of training's batch size."""
    batches = max(1, min(_MOST_BATCHES, _EXAMPLES // batch_size, examples // batch_size))
    chosen = np.random.default_rng(0).choice(examples, min(examples, batches * batch_size), replace=False)
    return np.resize(chosen.astype(np.int32 if examples <= 2**31 else np.int64), (batches, batch_size))


_MOST_EXAMPLES = 1024
_MOST_WORK_BYTES = 2**27
_MOST_TEXT_BYTES_ON_CPU = 2**25
"""Larger batches of logits outgrow what the allocator reuses, and were measured to score three times slower."""


class Stopped(Exception):
    """Raised between two batches of an evaluation, when training has been asked to stop."""


@dataclass(frozen=True)
class Evaluation:
    """Per-example scores on the host. Every array has one row per lane."""

    columns: Columns
    finite: np.ndarray
    """For each lane, whether its outputs and losses were all finite."""


def validated_examples(workload: Workload) -> int:
    """Return the number of validation examples that each evaluation during training scores."""
    train, whole = workload.train, len(workload.data.val or ())
    return min(whole, train.eval_examples or whole, train.score_examples or whole)


def scored_examples(workload: Workload) -> int:
    """Return the number of validation examples that score the selected weights in a last pass, or 0 without one."""
    whole = len(workload.data.val or ())
    scored = min(whole, workload.train.score_examples or whole)
    return scored if scored > validated_examples(workload) else 0


def statistics_examples(workload: Workload) -> int:
    """Return the number of training examples on which batch statistics are measured before each evaluation."""
    has_statistics = "batch statistics" in workload.treatments
    return statistics_rows(workload.data.n_train, workload.train.micro_batch).size if has_statistics else 0


def evaluation_batch_size(workload: Workload) -> int:
    """Return a batch size that fits comfortably and divides the validation split evenly, whatever the test split."""
    data, batch_size = workload.data, workload.train.batch_size
    room = _MOST_TEXT_BYTES_ON_CPU if workload.target.is_cpu and data.task.name == "language" else _MOST_WORK_BYTES
    most = max(workload.train.micro_batch, min(_MOST_EXAMPLES, room * batch_size // workload.counts.work_bytes))
    examples = max(validated_examples(workload), len(data.sample))
    return int(-(-examples // -(-examples // most)))


def model_of(workload: Workload, network: Network, weights: Weights) -> Model:
    """Return the model with these weights, as it is evaluated."""

    def model(inputs: jax.Array) -> jax.Array:
        with workload.precision():
            return network.apply(weights, jnp.asarray(inputs))[0]

    return model


def batch_function(placement: Placement, function: Callable[..., Any]) -> LaneFunction:
    """Compile a function that calls the model, and takes the weights and a batch. A sharded run divides that batch."""
    return LaneFunction(
        placement, placement.backend.forward(lambda weights, *batch: function(weights, *divided(batch)))
    )


class Evaluator:
    """Scores every example of a split exactly once, for weights with one lane for each run.

    One compiled program serves every split: the last batch is padded, and the padding's scores are cut off. A split
    goes to the device once, and all arms share that copy. Streamed data goes a batch at a time. The devices of a
    sharded run each score an equal share of a batch.
    """

    def __init__(self, workload: Workload, network: Network, placement: Placement) -> None:
        self._batch_size = -(-evaluation_batch_size(workload) // placement.batch_shares) * placement.batch_shares
        self._objective = workload.objective
        self._scorer, self._streamed = workload.scorer, workload.data.streamed
        self._sharding = placement.divided if self._streamed and not placement.stacked else placement.shared
        data, scorer = workload.data, workload.scorer
        self._batch = abstract((data.sample.x[0], data.sample.y[0]), self._sharding, (self._batch_size,))
        model = functools.partial(model_of, workload, network)

        def columns(outputs: jax.Array, y: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            return scorer.columns(outputs, y), jnp.isfinite(outputs).reshape(len(outputs), -1).all(axis=1)

        def score(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            return per_example(data.task, columns, model(weights), data.inputs(x), y)

        def objective(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
            return example_losses(workload.objective, model(weights), data.inputs(x), y)

        def predict(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
            return data.task.in_own_units(model(weights)(data.inputs(x)), y)

        self._score, self._losses, self._predict = (
            batch_function(placement, function) for function in (score, objective, predict)
        )

    def __call__(self, weights: Weights, split: Split, stop: threading.Event | None = None) -> Evaluation:
        columns, finite = self._fetched(self._score, weights, split, stop)
        columns |= {name: np.broadcast_to(own, finite.shape) for name, own in _of_data(self._scorer, split).items()}
        return Evaluation(columns, (finite & np.isfinite(columns["loss"])).all(axis=1))

    def on_device(self, weights: Weights, split: Split, stop: threading.Event | None) -> Any:
        """Return the columns, and whether each example's outputs are finite, still padded and without blocking."""
        return jax.tree.map(lambda *parts: _concatenated(parts), *self._batches(self._score, weights, split, stop))

    def abstract_scores(self, weights: Weights, split: Split) -> Any:
        """Return the shapes and dtypes of what `on_device` returns."""
        padded = -(-len(split) // self._batch_size) * self._batch_size
        scores = self._score.results(weights, *self._batch)
        return jax.tree.map(lambda column: column.update(shape=(len(column), padded)), scores)

    def scoring(self, weights: Weights) -> tuple[LaneFunction, tuple[Any, ...]]:
        """Return the function that scores a batch, and its abstract arguments with these weights."""
        return self._score, (weights, *self._batch)

    def compile(self, weights: Weights) -> None:
        """Compile what training needs, for these abstract weights."""
        self._score.compile(weights, *self._batch)
        if not self._objective.is_task_loss:
            self._losses.compile(weights, *self._batch)

    def training_loss(
        self, weights: Weights, split: Split, evaluation: Evaluation, jobs: Sequence[Job] = ()
    ) -> np.ndarray:
        """Return each lane's mean objective, without penalties. `evaluation` is of the same weights and examples.

        Where the lanes' `jobs` tune label smoothing, the program's own smoothing is 1, and the loss is linear in it.
        """
        plain = summarise(evaluation.columns, ["loss"])["loss"]
        if self._objective.is_task_loss:
            return plain
        own = summarise({"loss": self._fetched(self._losses, weights, split)}, ["loss"])["loss"]
        shares = [job.recipe["label_smoothing"] for job in jobs if job.recipe and "label_smoothing" in job.recipe]
        return plain + np.array(shares) * (own - plain) if shares else own

    def predictions(self, weights: Weights, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return each lane's outputs and targets. A regression's are in the target's own units."""
        return self._fetched(self._predict, weights, split)

    def _fetched(
        self, function: LaneFunction, weights: Weights, split: Split, stop: threading.Event | None = None
    ) -> Any:
        batches = map(jax.device_get, self._batches(function, weights, split, stop))
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, : len(split)], *batches)

    def _batches(
        self, function: LaneFunction, weights: Weights, split: Split, stop: threading.Event | None = None
    ) -> Iterator[Any]:
        starts = range(0, len(split), self._batch_size)
        batches = (read_ahead if self._streamed else map)(functools.partial(self._batch_at, split), starts)
        for start, batch in zip(activity.counted("evaluating", starts), batches, strict=True):
            if start and stop and stop.is_set():
                raise Stopped
            yield function(weights, *batch)

    def _batch_at(self, split: Split, start: int) -> tuple[jax.Array, ...]:
        size, sharding = self._batch_size, self._sharding
        if self._streamed:
            rows = np.minimum(np.arange(start, start + size), len(split) - 1)
            return jax.device_put((split.x[rows], split.y[rows]), sharding)
        whole = tuple(resident(array, sharding) for array in (split.x, split.y))
        return whole if len(split) == size else _slice_rows(whole, np.int32(start), size)


@functools.partial(jax.jit, static_argnums=2)
def _slice_rows(arrays: tuple[jax.Array, ...], start: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """Return `size` rows of each array from `start` on. Past the end, the last row repeats."""
    return tuple(jnp.take(array, start + jnp.arange(size), axis=0, mode="clip") for array in arrays)


def _concatenated(parts: Sequence[jax.Array]) -> jax.Array:
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=1)


def _of_data(scorer: Scorer, split: Split) -> dict[str, np.ndarray]:
    """Return the columns that depend on the data alone. The sample of training examples has none."""
    if not scorer.needs_bytes or split.bytes is None:
        return {}
    return {"bytes": np.concatenate([split.bytes[rows] for rows in blocks(split.y)])}


def constant_columns(scorer: Scorer, split: Split) -> Columns:
    """Return the per-example scores of the constant predictor, which a diverged run is given.

    A window of text has a logit for each position and token. Only a user's metric needs them all, in small batches.
    """
    task, first = scorer.task, split.y[:1]
    text = task if isinstance(task, Language) and not scorer.plugins else None
    output = np.ascontiguousarray(task.constant_outputs(first)[0, 0] if text else task.constant_outputs(first))
    size = max(1, min(16 * _MOST_EXAMPLES, _MOST_WORK_BYTES // 8 // (8 * first.nbytes if text else output.nbytes)))

    @jax.jit
    def score(output: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        if text:
            return text.constant_scores(output, y)
        return scorer.columns(jnp.broadcast_to(output, (len(y), *output.shape[1:])), y)

    starts = activity.counted("scoring the constant predictor", range(0, len(split), size))
    parts = [jax.device_get(score(output, split.y[start : start + size])) for start in starts]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} | _of_data(scorer, split)


def scores_of(scorer: Scorer, columns: Columns, subject: str) -> Scores:
    """Summarise one predictor's per-example scores. `subject` names the predictor and the split in an error."""
    metrics = {name: float(value) for name, value in scorer.summarise(columns).items()}
    for name, plugin in scorer.plugins.items():
        if not np.isfinite(metrics[name]):
            raise plugin.refusal(f"is not finite for {subject}. Make it finite for any finite outputs.")
    return Scores(metrics=metrics, n=example_count(columns))


class Best(NamedTuple):
    """The weights with the best validation score so far. None stands for it if `train.select` takes the last ones."""

    weights: Weights
    merit: jax.Array
    loss: jax.Array


class Validation(NamedTuple):
    """All that the host learns from one validation: a few numbers for each lane."""

    totals: Totals | None
    """The totals of the validation scores, or None if there is no validation split."""
    finite: jax.Array
    """Whether the weights and the outputs were all finite."""
    knobs: dict[str, jax.Array]
    is_best: jax.Array


class Validator:
    """Scores weights on the validation examples, and keeps each lane's best weights on the device."""

    def __init__(self, workload: Workload, network: Network, evaluate: Evaluator, placement: Placement) -> None:
        self._workload, self._network, self._evaluate, self._placement = workload, network, evaluate, placement
        self._val = workload.data.val_subset(validated_examples(workload))
        self._selects = workload.train.select == "best"
        self._review = LaneFunction(placement, self._reviewed, per_run=3, donate=True, minor=True)

    def __call__(
        self, best: Best | None, weights: Weights, eligible: bool, stop: threading.Event | None = None
    ) -> tuple[Best | None, Validation]:
        """Score the weights, and keep them if they are `eligible` and beat `best`.

        It donates the buffers of `best`, and returns without blocking on the device.
        """
        scores = self._evaluate.on_device(weights, self._val, stop) if self._val else None
        return self._review(best, weights, scores, np.bool_(eligible))

    def on_whole_split(self, weights: Weights, stop: threading.Event) -> list[Scores | None] | None:
        """Return each lane's scores on the validation split, with None for a lane that overflows.

        `train.score_examples` limits that split. If training already validates on all of it, the result is None.
        """
        val = self._workload.data.val_subset(self._workload.train.score_examples)
        if val is None or val is self._val:
            return None
        evaluation = self._evaluate(weights, val, stop)
        metrics, n = self._workload.scorer.summarise(evaluation.columns), example_count(evaluation.columns)
        finite = evaluation.finite & np.isfinite(list(metrics.values())).all(axis=0)
        return [
            Scores(metrics={name: float(values[lane]) for name, values in metrics.items()}, n=n) if is_finite else None
            for lane, is_finite in enumerate(finite)
        ]

    def first(self, weights: Weights) -> Best | None:
        """Return a `Best` that holds a copy of these weights, and that any eligible weights beat."""
        if not self._selects:
            return None
        worst: Any = np.full(len(jax.tree.leaves(weights)[0]), np.inf, np.float32)
        best = Best(weights, -worst, worst)
        return jax.device_put(best, self._placement.of(best), may_alias=False)

    def compile(self, weights: Weights) -> None:
        """Compile for these abstract weights."""
        val, lanes = self._val, len(jax.tree.leaves(weights)[0])
        number = abstract(np.float32(0), self._placement.lanes, (lanes,))
        scores = self._evaluate.abstract_scores(weights, val) if val else None
        self._review.compile(Best(weights, number, number) if self._selects else None, weights, scores, np.True_)

    def _reviewed(
        self, best: Best | None, weights: Weights, scores: Any, eligible: jax.Array
    ) -> tuple[Best | None, Validation]:
        """Keep the weights with the best validation metric; among equals the lowest loss, and then the earliest."""
        workload, scorer = self._workload, self._workload.scorer
        flags = [jnp.isfinite(array).ravel() for array in jax.tree.leaves(weights.params)]
        totals, is_best = None, jnp.bool_(False)
        if val := self._val:
            columns, finite = jax.tree.map(lambda column: column[: len(val)], scores)
            if scorer.needs_bytes:
                columns["bytes"] = jnp.full(len(val), val.bytes_per_target)
            totals = totals_of(scorer, columns)
            flags += [finite, jnp.isfinite(columns["loss"])]
        # One reduction over all the flags compiles much faster than one for each array.
        finite = jnp.concatenate(flags).all()
        if best and totals:
            metric = scorer.metrics[workload.train.select_metric or scorer.names[0]]
            now = Best(weights, merit(metric, totals), -merit(scorer.metrics["loss"], totals))
            is_best = (
                eligible & finite & ((now.merit > best.merit) | (now.merit == best.merit) & (now.loss < best.loss))
            )
            best = jax.tree.map(lambda new, old: jnp.where(is_best, new, old), now, best)
        return best, Validation(totals, finite, self._network.learned_knobs(weights), is_best)
