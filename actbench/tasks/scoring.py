"""The metrics of a study, users' among them, and their reduction to a few numbers on the device during training."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError, unknown
from actbench.plugins import BoundPlugin, FunctionRegistry
from actbench.specs import parse_spec
from actbench.tasks.heads import UNSCORED, Binary, Classification, Language, Regression, Task
from actbench.tasks.metrics import METRICS, Columns, Metric, known_metrics, summarise

OWN_METRICS = FunctionRegistry("metric", "outputs", "y")
_RESERVED = ("loss", "n", "mean")
"""Every task has a `loss`, and reports use the other two as field names beside the metrics."""


def metric(function: Callable[..., Any] | None = None, /, *, higher_is_better: bool | None = None) -> Any:
    """Register a `function(outputs, y, ...)` that returns one score per example, for `data.metrics`.

    The metric is the mean of the scores. `outputs` are logits, or a regression's predictions in the target's own units.
    `higher_is_better` is required.

        @actbench.metric(higher_is_better=False)
        def mae(outputs, y):
            return jnp.abs(outputs - y).mean(axis=-1)
    """
    if not isinstance(higher_is_better, bool):
        name = getattr(function, "__name__", "a metric")
        raise InputError(f"say which way {name} improves: write @actbench.metric(higher_is_better=True), or False")
    return OWN_METRICS.register(function, higher_is_better=higher_is_better)


def resolve_metrics(texts: Sequence[str]) -> dict[str, BoundPlugin | None]:
    """Return the plugin behind each entry of `data.metrics`, or None for a built-in metric."""
    found: dict[str, BoundPlugin | None] = {}
    for text in texts:
        name = parse_spec(text).name
        if name in OWN_METRICS and name in _RESERVED:
            raise InputError(f"the metric {name} has a name that reports need for something else. Rename it.")
        if name not in OWN_METRICS and text not in METRICS:
            raise unknown("metric", text, [*METRICS, *OWN_METRICS])
        found[text] = OWN_METRICS.bind(text) if name in OWN_METRICS else None
    return found


@dataclass(frozen=True)
class Scorer:
    """Computes per-example scores on the device, and reduces them to metrics on the host."""

    task: Task
    added: Mapping[str, BoundPlugin | None] = field(default_factory=dict)
    """The metrics beyond the task's own, by their spelling in the config."""

    @classmethod
    def of(cls, task: Task, asked: Mapping[str, BoundPlugin | None]) -> "Scorer":
        """Check that the metrics `asked` for suit the task. Asking for one that the task has anyway changes nothing."""
        offered = [*task.metrics, *task.optional_metrics]
        for name, plugin in asked.items():
            if plugin and name in task.metrics:
                raise plugin.refusal(f"has the name of a metric that every {task.name} task reports. Rename it.")
            if not plugin and name not in offered:
                raise InputError(f"{name} does not suit a {task.name} task, which offers {', '.join(offered)}")
        return cls(task, {name: plugin for name, plugin in asked.items() if name not in task.metrics})

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all metrics, with the task's main one first."""
        return (*self.task.metrics, *self.added)

    @property
    def needs_bytes(self) -> bool:
        return "bits_per_byte" in self.names and "bits_per_byte" not in self.plugins

    @property
    def plugins(self) -> dict[str, BoundPlugin]:
        return {name: plugin for name, plugin in self.added.items() if plugin}

    @property
    def directions(self) -> dict[str, bool]:
        """For each of a user's metrics, whether higher is better."""
        return {name: bound.plugin.declared["higher_is_better"] for name, bound in self.plugins.items()}

    @functools.cached_property
    def metrics(self) -> dict[str, Metric]:
        return known_metrics(self.directions)

    @property
    def identity(self) -> dict[str, Any]:
        """The added metrics as JSON, for run IDs. A user's metric also depends on the offset that scaling removed."""
        offset = {"offset": self.task.offset} if isinstance(self.task, Regression) else {}
        return {name: plugin and plugin.identity | offset for name, plugin in self.added.items()}

    def columns(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        """Return all per-example scores that the metrics need, apart from a text's `bytes`, which the data supplies."""
        task, columns = self.task, self.task.scores(outputs, y)
        for name, plugin in self.added.items():
            if plugin:
                columns[self.metrics[name].reads[0]] = self._per_example(plugin, outputs, y)
            elif name == "macro_f1" and isinstance(task, Classification | Binary):
                columns |= {"predicted": task.predicted(outputs), "target": task.labels(y)}
        return columns

    def summarise(self, columns: Columns) -> dict[str, np.ndarray]:
        return summarise(columns, self.names, self.metrics)

    def arguments(self, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the arguments of a user's metric. Padding in a text window gets a valid token, and is masked later."""
        return self.task.in_own_units(outputs, jnp.maximum(y, 0) if isinstance(self.task, Language) else y)

    def _per_example(self, plugin: BoundPlugin, outputs: jax.Array, y: jax.Array) -> jax.Array:
        scores = plugin(*self.arguments(outputs, y)).astype(jnp.float32)
        if not isinstance(self.task, Language):
            return scores.reshape(len(y))
        scored = y != UNSCORED
        return jnp.where(scored, scores, 0).sum(axis=-1) / jnp.maximum(scored.sum(axis=-1), 1)


class Totals(NamedTuple):
    """One run's per-example scores on a split, reduced on the device to the few numbers that its metrics need."""

    predictions: jax.Array
    """The number of predictions."""
    sums: dict[str, jax.Array]
    """The sum of each column. A count of right answers is exact here, so equal accuracies stay equal."""
    means: dict[str, jax.Array]
    """The mean of each column, which is used where its sum overflows."""
    others: dict[str, jax.Array]
    """The metrics that are not a function of a mean, by name."""


def totals_of(scorer: Scorer, columns: Mapping[str, jax.Array]) -> Totals:
    """Reduce one run's columns, each of shape (examples,)."""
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
    """Return a number that rises as the metric improves. It only ranks weights, so it need not be the metric itself."""
    if not metric.of_means:
        return metric.sign * totals.others[metric.name]
    column = metric.reads[0]
    at_one, at_two = metric.compute(dict.fromkeys(metric.reads, np.ones((2, 1))) | {column: np.array([[1.0], [2.0]])})
    mean = jnp.where(jnp.isfinite(totals.sums[column]), totals.sums[column] / totals.predictions, totals.means[column])
    return metric.sign * (1 if at_two > at_one else -1) * mean


def metrics_of(scorer: Scorer, totals: Totals) -> dict[str, np.ndarray]:
    """Return each lane's metrics in float64, from totals that have come to the host."""
    means = {}
    for name, sums in totals.sums.items():
        exact = np.asarray(sums, np.float64) / totals.predictions
        means[name] = np.where(np.isfinite(sums), exact, totals.means[name])[:, None]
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
