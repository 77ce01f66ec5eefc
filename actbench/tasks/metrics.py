"""Metrics, as functions of per-example scores.

Training, the test stage and the resampling of test examples all reduce the same columns with the same functions.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

Columns = Mapping[str, np.ndarray]
"""Per-example scores by name. Examples lie along the last axis; any axes before it are runs or resamples."""


@dataclass(frozen=True)
class Metric:
    """A metric's definition: which way it improves, and how it is computed from per-example scores."""

    name: str
    higher_is_better: bool
    compute: Callable[[Columns], np.ndarray]
    reads: tuple[str, ...] = ("loss",)
    """The columns that it needs, besides counts and blocks. If `of_means`, only the first depends on the model."""
    of_means: bool = True
    """Whether the metric depends on the columns only through their means, which makes resampling examples cheap."""

    @property
    def sign(self) -> int:
        """The factor that makes a larger value a better one."""
        return 1 if self.higher_is_better else -1

    def needed(self, columns: Columns | None) -> Columns | None:
        """Return the columns that the metric reads, or None if one of them is missing."""
        if columns is None or not columns.keys() >= set(self.reads):
            return None
        return {name: values for name, values in columns.items() if name in (*self.reads, "count", "passage", "block")}


def mean(columns: Columns, name: str) -> np.ndarray:
    """Return a column's mean in float64. A `count` column, if there is one, gives the weight of each entry."""
    values = np.asarray(columns[name], np.float64)
    if "count" not in columns:
        return values.mean(axis=-1)
    counts = np.asarray(columns["count"], np.float64)
    return (values * counts).sum(axis=-1) / counts.sum(axis=-1)


def auc(columns: Columns) -> np.ndarray:
    """Return the chance that a positive example's `logit` is above a negative one's, with a tie counting half.

    It is NaN if only one class occurs.
    """
    from scipy.stats import rankdata

    logits, labels = np.broadcast_arrays(columns["logit"], columns["label"])
    positive = labels > 0
    n_positive, n_negative = positive.sum(axis=-1), (~positive).sum(axis=-1)
    rank_sum = (rankdata(logits.astype(np.float64), axis=-1) * positive).sum(axis=-1)
    return (rank_sum - n_positive * (n_positive + 1) / 2) / (n_positive * n_negative)


def macro_f1(columns: Columns) -> np.ndarray:
    """Return the mean F1 score of the classes that occur among the targets or predictions, as scikit-learn does."""
    predicted, target = np.broadcast_arrays(columns["predicted"], columns["target"])
    scores = np.empty(target.shape[:-1])
    for row in np.ndindex(scores.shape):
        occurrences = np.bincount(np.concatenate([predicted[row], target[row]]))
        hits = np.bincount(target[row][predicted[row] == target[row]], minlength=len(occurrences))
        scores[row] = np.mean(2 * hits[occurrences > 0] / occurrences[occurrences > 0])
    return scores


def psnr(columns: Columns) -> np.ndarray:
    """Return the peak signal-to-noise ratio in decibels, for pixels that span 0 to 1.

    An exact fit scores 200, because an infinite score would be taken for a divergence.
    """
    return -10 * np.log10(np.maximum(mean(columns, "squared_error"), 1e-20))


def bits_per_byte(columns: Columns) -> np.ndarray:
    """Return the code length of the scored tokens in bits, over the UTF-8 bytes of the text that they stand for."""
    return mean(columns, "loss") / mean(columns, "bytes") / np.log(2)


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Metric("loss", False, lambda columns: mean(columns, "loss")),
        Metric("accuracy", True, lambda columns: mean(columns, "correct"), ("correct",)),
        Metric("auc", True, auc, ("logit", "label"), of_means=False),
        Metric("macro_f1", True, macro_f1, ("predicted", "target"), of_means=False),
        Metric("rmse", False, lambda columns: np.sqrt(mean(columns, "squared_error")), ("squared_error",)),
        Metric("perplexity", False, lambda columns: np.exp(mean(columns, "loss"))),
        Metric("bits_per_byte", False, bits_per_byte, ("loss", "bytes")),
        Metric("psnr", True, psnr, ("squared_error",)),
    )
}
DESCRIPTIONS = {
    "loss": "The mean cross-entropy in nats, or the mean squared error on the scale that is trained on.",
    "accuracy": "The share of examples or tokens whose likeliest class is the right one.",
    "auc": "The area under the ROC curve. The class that sorts last is the positive one.",
    "macro_f1": "The mean F1 score of the classes that occur among the targets or the predictions.",
    "rmse": "The root mean squared error over all targets, in their own units.",
    "perplexity": "The exponential of the loss.",
    "bits_per_byte": "The loss in bits per UTF-8 byte of the text, which compares across tokenizers.",
    "psnr": "The peak signal-to-noise ratio in decibels, for pixels from 0 to 1.",
}


def known_metrics(own: Mapping[str, bool]) -> dict[str, Metric]:
    """Return the built-in metrics and a user's. `own` says for each of the user's whether higher is better."""
    return METRICS | {name: _own_metric(name, higher_is_better) for name, higher_is_better in own.items()}


def _own_metric(name: str, higher_is_better: bool) -> Metric:
    """Define a user's metric as the mean of its scores, in a column whose name cannot clash with a task's."""
    column = f"metric.{name}"
    return Metric(name, higher_is_better, lambda columns: mean(columns, column), (column,))


def summarise(columns: Columns, names: Iterable[str], known: Mapping[str, Metric] = METRICS) -> dict[str, np.ndarray]:
    """Compute the named metrics of these examples. Scores that are not finite give metrics that are not finite."""
    with np.errstate(all="ignore"):
        return {name: known[name].compute(columns) for name in names}


def pooled(columns: Columns, most: int) -> Columns:
    """Join neighbouring windows in one run's columns of a text into at most `most` entries, keeping the means."""
    entries = len(columns["count"])
    return columns if entries <= most else joined(columns, np.arange(most) * entries // most)


def joined(columns: Columns, starts: np.ndarray) -> Columns:
    """Join each stretch of a text's entries that begins at one of `starts` into one entry, keeping the means."""
    counts = np.asarray(columns["count"], np.int64)
    totals = np.add.reduceat(counts, starts)
    means = {name: np.add.reduceat(values * counts, starts) / np.maximum(totals, 1) for name, values in columns.items()}
    return means | {"count": totals}


def example_count(columns: Columns) -> int:
    """Return the number of predictions that the columns score, which for a text is its tokens."""
    if "count" in columns:
        return int(np.asarray(columns["count"], np.int64).sum(axis=-1).flat[0])
    return columns["loss"].shape[-1]
