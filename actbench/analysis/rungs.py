"""The results of a ladder as plain data, the scale on which they are read, and their noise over seeds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actbench.analysis.paired import Estimate

_ROUNDING = 1e-13  # A difference below this fraction of the scores is treated as floating-point rounding.
_ENOUGH_FREEDOM = 4


@dataclass(frozen=True)
class Runs:
    """One arm's runs on one rung."""

    flops: float
    """The training FLOPs of one whole run."""
    scores: Mapping[Any, float]
    """The score by seed, in the metric's own units. Two arms are paired on the seeds that they share."""
    diverged: int = 0
    seconds: Estimate | None = None
    """The training time of one whole run."""
    alpha: float | None = None
    """The significance level of a candidate's comparisons on this rung, if a sequential design has changed it."""


@dataclass(frozen=True)
class Rung:
    name: str
    arms: Mapping[str, Runs]
    """The runs by activation. An arm that has not been trained is left out, or has no scores."""


@dataclass(frozen=True)
class Transform:
    """Turns scores into losses, which fall as a model improves and to which the curve is fitted."""

    statement: str
    to_loss: Callable[[np.ndarray], np.ndarray]
    to_score: Callable[[np.ndarray], np.ndarray]
    best: float | None = None
    """The best score that a bounded metric can reach."""

    def losses(self, runs: Runs) -> dict[Any, float]:
        with np.errstate(all="ignore"):
            values = self.to_loss(np.array(list(runs.scores.values()), np.float64))
        return dict(zip(runs.scores, values.tolist(), strict=True))


def transform_for(metric: str, higher_is_better: bool) -> Transform:
    """Choose the transform for a built-in metric by its name, and for any other by its direction alone.

    The curve has a free offset and a free scale, so it needs neither the sign of a score nor its bounds.
    """
    if higher_is_better and metric in ("accuracy", "auc", "macro_f1"):
        return Transform(f"The curve is fitted to the error, 1 − {metric}.", _complement, _complement, best=1.0)
    if not higher_is_better and metric == "perplexity":
        return Transform("The curve is fitted to the logarithm of the perplexity, which is the loss.", np.log, np.exp)
    if higher_is_better:
        return Transform(f"The curve is fitted to the negative of the {metric}.", np.negative, np.negative)
    return Transform(f"The curve is fitted to the {metric} itself.", np.positive, np.positive)


def _complement(values: np.ndarray) -> np.ndarray:
    return 1 - values


@dataclass(frozen=True)
class Mean:
    """A mean over seeds on one rung, and what is known about its noise."""

    value: float
    seeds: float
    variance: float
    """The variance of one seed's value. It is 0 where `freedom` is."""
    freedom: float
    borrowed: bool = False
    """Whether other rungs contributed to the variance."""

    @property
    def error(self) -> float:
        return math.sqrt(self.variance / self.seeds)


def mean_of(values: Sequence[float]) -> Mean:
    count = len(values)
    mean = math.fsum(values) / count
    return Mean(mean, count, math.fsum((value - mean) ** 2 for value in values) / max(1, count - 1), count - 1)


def gain(candidate: Mapping[Any, float], baseline: Mapping[Any, float], step: float = 0) -> Mean:
    """The baseline's loss minus the candidate's: paired on their shared seeds, or by Welch's rule if those are too few.

    `step` is the smallest step of a loss. As in `paired`, it stands in for a spread that is 0 by chance.
    """
    shared = [seed for seed in candidate if seed in baseline]
    if len(shared) >= min(2, len(candidate), len(baseline)):
        found = mean_of([baseline[seed] - candidate[seed] for seed in shared])
    else:
        found = _unpaired(mean_of(list(candidate.values())), mean_of(list(baseline.values())))
    rounding = _ROUNDING * max(map(abs, [*candidate.values(), *baseline.values()]))
    variance = found.variance if found.variance > rounding**2 or not found.freedom else step**2 / found.seeds
    return Mean(found.value if abs(found.value) > rounding else 0.0, found.seeds, variance, found.freedom)


def _unpaired(ours: Mean, theirs: Mean) -> Mean:
    value, seeds = theirs.value - ours.value, 2 / (1 / ours.seeds + 1 / theirs.seeds)
    if not (ours.freedom and theirs.freedom):  # An arm with one seed is taken to be as noisy as the other.
        return Mean(value, seeds, 2 * (ours.variance + theirs.variance), ours.freedom + theirs.freedom)
    parts = [ours.error**2, theirs.error**2]
    return Mean(value, seeds, sum(parts) * seeds, joint_freedom(parts, [ours.freedom, theirs.freedom]))


def joint_freedom(variances: Sequence[float], freedoms: Sequence[float]) -> float:
    """Satterthwaite's degrees of freedom for a sum of estimated variances."""
    if not (total := sum(variances)):
        return sum(freedoms)
    return 1 / sum((variance / total) ** 2 / freedom for variance, freedom in zip(variances, freedoms, strict=True))


def with_borrowed_spread(means: Sequence[Mean], places: Sequence[float]) -> list[Mean]:
    """Pool the variance of each mean of one or two seeds with those of the nearest rungs. `places` are log FLOPs.

    Two seeds alone would give an interval of 12.7 standard errors each way, and one seed none. Pooling never lowers a
    rung's own variance.
    """
    found = []
    for own, place in zip(means, places, strict=True):
        squares, freedom = own.variance * own.freedom, own.freedom
        if own.seeds < 3:
            for other, _ in sorted(zip(means, places, strict=True), key=lambda pair: abs(pair[1] - place)):
                if other is not own and freedom < _ENOUGH_FREEDOM:
                    squares, freedom = squares + other.variance * other.freedom, freedom + other.freedom
        borrows = freedom > own.freedom
        found.append(
            Mean(own.value, own.seeds, max(own.variance, squares / freedom), freedom, True) if borrows else own
        )
    return found
