"""Scoring every example of a split exactly once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data import Split
from actbench.models import Network, Weights
from actbench.records import Scores
from actbench.tasks.metrics import Columns, example_count, summarise
from actbench.tasks.scoring import Scorer
from actbench.training.backend import Backend
from actbench.training.compiling import LaneFunction
from actbench.training.workload import Workload

_MOST_EXAMPLES = 1024
_MOST_WORK_BYTES = 2**27


@dataclass(frozen=True)
class Evaluation:
    """Per-example scores and learned knobs. Every array has one row per lane."""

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

    def __init__(self, workload: Workload, network: Network, stacked: bool, backend: Backend) -> None:
        self._batch_size = evaluation_batch_size(workload)
        self._objective = workload.objective
        data, scorer = workload.data, workload.scorer

        def forward(weights: Weights, inputs: jax.Array) -> jax.Array:
            with workload.precision():
                return network.apply(weights, jnp.asarray(inputs))[0]

        def score(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[dict, jax.Array, dict]:
            outputs = forward(weights, data.inputs(x))
            columns = scorer.columns(outputs, y)
            return columns, _all_finite(weights.params, outputs, columns["loss"]), network.learned_knobs(weights)

        def objective(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
            return workload.objective.losses(functools.partial(forward, weights), data.inputs(x), y)

        def predict(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
            return data.task.in_own_units(forward(weights, data.inputs(x)), y)

        def inspect(weights: Weights) -> tuple[jax.Array, dict]:
            return _all_finite(weights.params), network.learned_knobs(weights)

        self._score, self._losses, self._predict, self._inspect = (
            LaneFunction(backend.forward(function), 1, stacked, options=backend.compiler_options())
            for function in (score, objective, predict, inspect)
        )

    def __call__(self, weights: Weights, split: Split) -> Evaluation:
        columns, finite, knobs = zip(*self._batches(self._score, weights, split), strict=True)
        return Evaluation(_joined(columns, len(split)), np.all(finite, axis=0), knobs[0])

    def without_examples(self, weights: Weights) -> Evaluation:
        """The knobs, and whether the weights are finite."""
        return Evaluation({}, *jax.device_get(self._inspect(weights)))

    def training_loss(self, weights: Weights, split: Split, evaluation: Evaluation) -> np.ndarray:
        """Each lane's mean of the loss that training minimises. `evaluation` is of the same weights and examples."""
        columns = evaluation.columns
        if not self._objective.is_task_loss:
            columns = {"loss": _joined(self._batches(self._losses, weights, split), len(split))}
        return summarise(columns, ["loss"])["loss"]

    def predictions(self, weights: Weights, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's outputs and targets, a regression's in the target's own units."""
        return _joined(self._batches(self._predict, weights, split), len(split))

    def _batches(self, function: LaneFunction, weights: Weights, split: Split) -> list[Any]:
        size = self._batch_size
        rows = (slice(start, start + size) for start in range(0, len(split), size))
        return jax.device_get([function(weights, _padded(split.x[r], size), _padded(split.y[r], size)) for r in rows])


def constant_columns(scorer: Scorer, split: Split) -> Columns:
    """The per-example scores of the constant predictor, which a diverged run is given."""
    score = jax.jit(lambda outputs, y: scorer.columns(outputs, y))
    parts = [
        jax.device_get(score(scorer.task.constant_outputs(y), y))
        for y in (split.y[start : start + 16 * _MOST_EXAMPLES] for start in range(0, len(split), 16 * _MOST_EXAMPLES))
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def scores_of(scorer: Scorer, columns: Columns, subject: str) -> Scores:
    """The metrics of one predictor's per-example scores. `subject` names it and the split, for an error."""
    metrics = {name: float(value) for name, value in scorer.summarise(columns).items()}
    for name, plugin in scorer.plugins.items():
        if not np.isfinite(metrics[name]):
            raise plugin.refusal(f"is not finite for {subject}. Make it finite for any finite outputs.")
    return Scores(metrics=metrics, n=example_count(columns))


def _all_finite(*trees: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(trees)]).all()


def _joined(batches: Sequence[Any], examples: int) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, :examples], *batches)


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    return rows if len(rows) == size else np.concatenate([rows, np.repeat(rows[:1], size - len(rows), axis=0)])
