"""Validation during training. Scores are reduced, and the best weights kept, on the device."""

import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from actbench.models import Network, Weights
from actbench.records import Scores
from actbench.tasks.metrics import example_count
from actbench.tasks.totals import Totals, merit, totals_of
from actbench.training.compiling import abstract
from actbench.training.evaluation import Evaluator
from actbench.training.placement import Placement
from actbench.training.workload import Workload


class Best(NamedTuple):
    """The weights that have validated best so far. It is None where `train.select` takes the last ones."""

    weights: Weights
    merit: jax.Array
    loss: jax.Array


class Validation(NamedTuple):
    """All that the host learns from one validation: a few numbers for each lane."""

    totals: Totals | None
    """None without a validation split."""
    finite: jax.Array
    """Whether the weights and the outputs were all finite."""
    knobs: dict[str, jax.Array]
    is_best: jax.Array


class Validator:
    def __init__(self, workload: Workload, network: Network, evaluate: Evaluator, placement: Placement) -> None:
        self._workload, self._network, self._evaluate, self._placement = workload, network, evaluate, placement
        self._val = workload.data.val_subset(workload.train.eval_examples)
        self._selects = workload.train.select == "best"
        self._review = placement.function(self._reviewed, per_run=3, donate=True, minor=True)

    def __call__(
        self, best: Best | None, weights: Weights, eligible: bool, stop: threading.Event | None = None
    ) -> tuple[Best | None, Validation]:
        """It consumes `best`, and waits for nothing. Weights that are not `eligible` are scored, and never kept."""
        scores = self._evaluate.on_device(weights, self._val, stop) if self._val else None
        return self._review(best, weights, scores, np.bool_(eligible))

    def on_whole_split(self, weights: Weights, stop: threading.Event) -> list[Scores | None] | None:
        """Each lane's scores, or None for a lane that overflows. Nothing is scored if training sees the whole split."""
        val = self._workload.data.val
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
        """A copy of these weights, which any eligible ones replace."""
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
