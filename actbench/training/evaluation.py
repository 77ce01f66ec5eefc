"""Scoring every example of a split exactly once."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data import Split, Task
from actbench.models import Network, Weights
from actbench.records import Scores
from actbench.tasks.metrics import Columns, example_count, summarise
from actbench.training.compiling import LaneFunction
from actbench.training.workload import Workload

_MOST_EXAMPLES = 1024
_MOST_WORK_BYTES = 2**27


@dataclass(frozen=True)
class Evaluation:
    """Everything has one row per lane."""

    columns: Columns
    finite: np.ndarray
    """Whether the weights, the outputs and the losses were all finite."""
    knobs: dict[str, np.ndarray]


def evaluation_batch_size(workload: Workload) -> int:
    """As large as memory comfortably allows, and dividing the validation split evenly. It ignores the test split."""
    data, batch_size = workload.data, workload.train.batch_size
    most = max(batch_size, min(_MOST_EXAMPLES, _MOST_WORK_BYTES * batch_size // workload.counts.work_bytes))
    examples = max(len(data.val or ()), len(data.sample))
    return -(-examples // -(-examples // most))


class Evaluator:
    """One compiled program for every split: the last batch is padded, and its padding's scores are cut off."""

    def __init__(self, workload: Workload, network: Network, stacked: bool, deterministic: bool = False) -> None:
        self._batch_size = evaluation_batch_size(workload)
        data = workload.data

        def score(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[dict, jax.Array, dict]:
            with workload.precision():
                outputs, _ = network.apply(weights, data.inputs(x))
            columns = data.task.scores(outputs, y)
            finite = jnp.stack([jnp.isfinite(a).all() for a in (weights.params, outputs, columns["loss"])]).all()
            return columns, finite, network.learned_knobs(weights)

        def inspect(weights: Weights) -> tuple[jax.Array, dict]:
            return jnp.isfinite(weights.params).all(), network.learned_knobs(weights)

        self._score = LaneFunction(score, per_run=1, stacked=stacked, deterministic=deterministic)
        self._inspect = LaneFunction(inspect, per_run=1, stacked=stacked, deterministic=deterministic)

    def without_examples(self, weights: Weights) -> Evaluation:
        """The knobs, and whether the weights are finite."""
        return Evaluation({}, *jax.device_get(self._inspect(weights)))

    def __call__(self, weights: Weights, split: Split) -> Evaluation:
        size = self._batch_size
        batches = [
            self._score(
                weights, _padded(split.x[start : start + size], size), _padded(split.y[start : start + size], size)
            )
            for start in range(0, len(split), size)
        ]
        columns, finite, knobs = zip(*jax.device_get(batches), strict=True)
        joined = {
            name: np.concatenate([part[name] for part in columns], axis=1)[:, : len(split)] for name in columns[0]
        }
        return Evaluation(joined, np.all(finite, axis=0), knobs[0])


def constant_columns(task: Task, split: Split) -> Columns:
    """The per-example scores of the constant predictor, which a diverged run is given."""
    score = jax.jit(lambda outputs, y: task.scores(outputs, y))
    parts = [
        jax.device_get(score(task.constant_outputs(y), y))
        for y in (split.y[start : start + 16 * _MOST_EXAMPLES] for start in range(0, len(split), 16 * _MOST_EXAMPLES))
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def scores_of(task: Task, columns: Columns) -> Scores:
    """The metrics of one run's per-example scores."""
    metrics = {name: float(value) for name, value in summarise(columns, task.metrics).items()}
    return Scores(metrics=metrics, n=example_count(columns))


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    return rows if len(rows) == size else np.concatenate([rows, np.repeat(rows[:1], size - len(rows), axis=0)])
