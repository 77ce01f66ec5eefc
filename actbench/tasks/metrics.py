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
    higher_is_better: bool
    compute: Callable[[Columns], np.ndarray]
    reads: tuple[str, ...] = ("loss",)
    """The columns that it needs, apart from `count`."""

    @property
    def sign(self) -> int:
        """The factor that makes a larger value a better one."""
        return 1 if self.higher_is_better else -1

    def needed(self, columns: Columns | None) -> Columns | None:
        """The columns that it reads, or None if one is missing."""
        if columns is None or not columns.keys() >= set(self.reads):
            return None
        return {name: values for name, values in columns.items() if name in (*self.reads, "count")}


def mean(columns: Columns, name: str) -> np.ndarray:
    """The float64 mean of a column. A `count` column, if any, says how many predictions each entry is the mean of."""
    values = np.asarray(columns[name], np.float64)
    if "count" not in columns:
        return values.mean(axis=-1)
    counts = np.asarray(columns["count"], np.float64)
    return (values * counts).sum(axis=-1) / counts.sum(axis=-1)


def auc(columns: Columns) -> np.ndarray:
    """The chance that a positive example's `logit` is above a negative one's; a tie counts half. NaN for one class."""
    from scipy.stats import rankdata

    logits, labels = np.broadcast_arrays(columns["logit"], columns["label"])
    positive = labels > 0
    n_positive, n_negative = positive.sum(axis=-1), (~positive).sum(axis=-1)
    rank_sum = (rankdata(logits.astype(np.float64), axis=-1) * positive).sum(axis=-1)
    return (rank_sum - n_positive * (n_positive + 1) / 2) / (n_positive * n_negative)


def psnr(columns: Columns) -> np.ndarray:
    """Decibels, for pixels that span 0 to 1. An exact fit scores 200, so that it is not taken for a divergence."""
    return -10 * np.log10(np.maximum(mean(columns, "squared_error"), 1e-20))


METRICS: dict[str, Metric] = {
    "loss": Metric(False, lambda columns: mean(columns, "loss")),
    "accuracy": Metric(True, lambda columns: mean(columns, "correct"), ("correct",)),
    "auc": Metric(True, auc, ("logit", "label")),
    "rmse": Metric(False, lambda columns: np.sqrt(mean(columns, "squared_error")), ("squared_error",)),
    "perplexity": Metric(False, lambda columns: np.exp(mean(columns, "loss"))),
    "psnr": Metric(True, psnr, ("squared_error",)),
}


def summarise(columns: Columns, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The named metrics of these examples. Scores that are not finite give metrics that are not finite."""
    with np.errstate(all="ignore"):
        return {name: METRICS[name].compute(columns) for name in names}


def example_count(columns: Columns) -> int:
    """The number of predictions that the columns score."""
    if "count" in columns:
        return int(np.asarray(columns["count"], np.int64).sum(axis=-1).flat[0])
    return columns["loss"].shape[-1]
