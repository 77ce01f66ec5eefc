"""Scoring every example of a split exactly once."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench import activity
from actbench.data import Split
from actbench.data.scaling import blocks
from actbench.models import Network, Weights
from actbench.records import Scores
from actbench.tasks.heads import Language
from actbench.tasks.metrics import Columns, example_count, summarise
from actbench.tasks.scoring import Scorer
from actbench.training import device, large_vocabulary
from actbench.training.compiling import LaneFunction, abstract
from actbench.training.feeding import read_ahead
from actbench.training.placement import Placement
from actbench.training.workload import Job, Workload

_MOST_EXAMPLES = 1024
_MOST_WORK_BYTES = 2**27


class Stopped(Exception):
    """Raised between two batches of an evaluation, when training has been asked to stop."""


@dataclass(frozen=True)
class Evaluation:
    """Per-example scores on the host. Every array has one row per lane."""

    columns: Columns
    finite: np.ndarray
    """Whether the outputs and the losses were all finite."""


def evaluation_batch_size(workload: Workload) -> int:
    """As large as memory comfortably allows, and dividing the validation split evenly. It ignores the test split."""
    data, batch_size = workload.data, workload.train.batch_size
    most = max(
        workload.train.micro_batch, min(_MOST_EXAMPLES, _MOST_WORK_BYTES * batch_size // workload.counts.work_bytes)
    )
    examples = max(min(len(data.val or ()), workload.train.eval_examples or math.inf), len(data.sample))
    return int(-(-examples // -(-examples // most)))


class Evaluator:
    """One compiled program for every split: the last batch is padded, and its padding's scores are cut off.

    A split goes to the device once, and all arms share that copy. Streamed data goes a batch at a time.
    """

    def __init__(self, workload: Workload, network: Network, placement: Placement) -> None:
        self._batch_size = evaluation_batch_size(workload)
        self._objective = workload.objective
        self._placement = placement
        self._scorer, self._streamed = workload.scorer, workload.data.streamed
        data, scorer = workload.data, workload.scorer
        self._batch = abstract((data.sample.x[0], data.sample.y[0]), placement.shared, (self._batch_size,))

        def forward(weights: Weights, inputs: jax.Array) -> jax.Array:
            with workload.precision():
                return network.apply(weights, jnp.asarray(inputs))[0]

        def columns(outputs: jax.Array, y: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            return scorer.columns(outputs, y), jnp.isfinite(outputs).reshape(len(outputs), -1).all(axis=1)

        def score(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            model = functools.partial(forward, weights)
            return large_vocabulary.per_example(data.task, columns, model, data.inputs(x), y)

        def objective(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
            return large_vocabulary.losses(workload.objective, functools.partial(forward, weights), data.inputs(x), y)

        def predict(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
            return data.task.in_own_units(forward(weights, data.inputs(x)), y)

        self._score, self._losses, self._predict = (
            placement.function(placement.backend.forward(function)) for function in (score, objective, predict)
        )

    def __call__(self, weights: Weights, split: Split, stop: threading.Event | None = None) -> Evaluation:
        columns, finite = self._fetched(self._score, weights, split, stop)
        columns |= {name: np.broadcast_to(own, finite.shape) for name, own in _of_data(self._scorer, split).items()}
        return Evaluation(columns, (finite & np.isfinite(columns["loss"])).all(axis=1))

    def on_device(self, weights: Weights, split: Split, stop: threading.Event | None = None) -> Any:
        """The columns, and whether each example's outputs are finite. Both are still padded, and nothing waits."""
        return jax.tree.map(lambda *parts: _concatenated(parts), *self._batches(self._score, weights, split, stop))

    def abstract_scores(self, weights: Weights, split: Split) -> Any:
        """The shapes and types that `on_device` returns."""
        padded = -(-len(split) // self._batch_size) * self._batch_size
        scores = self._score.results(weights, *self._batch)
        return jax.tree.map(lambda column: column.update(shape=(len(column), padded)), scores)

    def compilations(self, weights: Callable[[], Weights]) -> list[Callable[[], object]]:
        """What training needs compiled. `weights` gives abstract weights."""
        functions = [self._score] if self._objective.is_task_loss else [self._score, self._losses]

        def compile(function: LaneFunction) -> None:
            function.compile(weights(), *self._batch)

        return [functools.partial(compile, function) for function in functions]

    def training_loss(
        self, weights: Weights, split: Split, evaluation: Evaluation, jobs: Sequence[Job] = ()
    ) -> np.ndarray:
        """Each lane's mean of the loss that training minimises. `evaluation` is of the same weights and examples.

        Where the lanes' `jobs` tune label smoothing, the program's own is 1, and the loss is linear in it.
        """
        plain = summarise(evaluation.columns, ["loss"])["loss"]
        if self._objective.is_task_loss:
            return plain
        own = summarise({"loss": self._fetched(self._losses, weights, split)}, ["loss"])["loss"]
        shares = [job.recipe["label_smoothing"] for job in jobs if job.recipe and "label_smoothing" in job.recipe]
        return plain + np.array(shares) * (own - plain) if shares else own

    def predictions(self, weights: Weights, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's outputs and targets, a regression's in the target's own units."""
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
        size, sharding = self._batch_size, self._placement.shared
        if self._streamed:
            rows = np.minimum(np.arange(start, start + size), len(split) - 1)
            return jax.device_put((split.x[rows], split.y[rows]), sharding)
        whole = tuple(device.resident(array, sharding) for array in (split.x, split.y))
        return whole if len(split) == size else _rows(whole, np.int32(start), size)


@functools.partial(jax.jit, static_argnums=2)
def _rows(arrays: tuple[jax.Array, ...], start: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """Past the end, the last row repeats."""
    return tuple(jnp.take(array, start + jnp.arange(size), axis=0, mode="clip") for array in arrays)


def _concatenated(parts: Sequence[jax.Array]) -> jax.Array:
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=1)


def _of_data(scorer: Scorer, split: Split) -> dict[str, np.ndarray]:
    """The columns that no model changes. The sample of training examples has none."""
    if not scorer.needs_bytes or split.bytes is None:
        return {}
    return {"bytes": np.concatenate([split.bytes[rows] for rows in blocks(split.y)])}


def constant_columns(scorer: Scorer, split: Split) -> Columns:
    """The per-example scores of the constant predictor, which a diverged run is given.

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
    """The metrics of one predictor's per-example scores. `subject` names it and the split, for an error."""
    metrics = {name: float(value) for name, value in scorer.summarise(columns).items()}
    for name, plugin in scorer.plugins.items():
        if not np.isfinite(metrics[name]):
            raise plugin.refusal(f"is not finite for {subject}. Make it finite for any finite outputs.")
    return Scores(metrics=metrics, n=example_count(columns))
