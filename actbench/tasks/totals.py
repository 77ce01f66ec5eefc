"""Metrics during training: per-example scores are reduced on the device, and the host finishes a few numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from actbench.tasks.metrics import Metric
from actbench.tasks.scoring import Scorer


class Totals(NamedTuple):
    """What is left of a split's per-example scores."""

    predictions: jax.Array
    """The number of predictions."""
    sums: dict[str, jax.Array]
    """By column. A count of right answers is exact here, so equal accuracies stay equal."""
    means: dict[str, jax.Array]
    """By column, for where the sum overflows."""
    others: dict[str, jax.Array]
    """By name, the metrics that are no function of a mean."""


def totals_of(scorer: Scorer, columns: Mapping[str, jax.Array]) -> Totals:
    """Reduce one run's columns."""
    metrics = [scorer.metrics[name] for name in scorer.names]
    names = sorted({name for metric in metrics if metric.of_means for name in metric.reads})
    values = jnp.stack([columns[name].astype(jnp.float32) for name in names])
    counts = columns.get("count", np.ones(values.shape[1], np.int32))
    count = counts.sum()
    sums, means = jnp.stack([values * counts[None], values * (counts / count)[None].astype(np.float32)]).sum(-1)
    others = {
        metric.name: _auc(columns) if metric.name == "auc" else _macro_f1(columns, max(2, scorer.task.out_dim))
        for metric in metrics
        if not metric.of_means
    }
    return Totals(jnp.int32(count), dict(zip(names, sums, strict=True)), dict(zip(names, means, strict=True)), others)


def merit(metric: Metric, totals: Totals) -> jax.Array:
    """A number that rises as the metric improves. It only ranks, so it need not be the metric itself."""
    if not metric.of_means:
        return metric.sign * totals.others[metric.name]
    column = metric.reads[0]
    at_one, at_two = metric.compute(dict.fromkeys(metric.reads, np.ones((2, 1))) | {column: np.array([[1.0], [2.0]])})
    mean = jnp.where(jnp.isfinite(totals.sums[column]), totals.sums[column] / totals.predictions, totals.means[column])
    return metric.sign * (1 if at_two > at_one else -1) * mean


def metrics_of(scorer: Scorer, totals: Totals) -> dict[str, np.ndarray]:
    """Each lane's metrics in float64, from totals that are on the host."""
    means = {
        name: np.where(np.isfinite(sums), np.asarray(sums, np.float64) / totals.predictions, totals.means[name])[
            :, None
        ]
        for name, sums in totals.sums.items()
    }
    with np.errstate(all="ignore"):
        return {
            name: np.asarray(totals.others[name], np.float64) if name in totals.others else metric.compute(means)
            for name, metric in scorer.metrics.items()
            if name in scorer.names
        }


def _auc(columns: Mapping[str, jax.Array]) -> jax.Array:
    logits, positive = columns["logit"], columns["label"]
    negatives = jnp.sort(jnp.where(positive, jnp.inf, logits))
    below, not_above = (jnp.searchsorted(negatives, logits, side, method="sort") for side in ("left", "right"))
    shares = (below + not_above) / (2 * jnp.sum(~positive))
    return jnp.where(positive, shares, 0).sum() / positive.sum()


def _macro_f1(columns: Mapping[str, jax.Array], classes: int) -> jax.Array:
    predicted, target = (columns[name].astype(jnp.int32) for name in ("predicted", "target"))
    occurrences = jnp.bincount(jnp.concatenate([predicted, target]), length=classes)
    hits = jnp.bincount(target, (predicted == target).astype(jnp.int32), length=classes)
    return (2 * hits / jnp.maximum(occurrences, 1)).sum() / jnp.sum(occurrences > 0)
