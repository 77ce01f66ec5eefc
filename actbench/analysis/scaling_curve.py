"""A ladder's results as plain data, and the power law of a baseline's loss against its training compute.

Three things separate the fitted curve from the truth. Seeds add noise to each rung. Each rung has an *offset* that
seeds do not average away, from its shape and its tuning. And the true curve may *bend* in a way that no power law does:
its slope, relative to the fitted one, drifts as a random walk. A few rungs cannot measure the last two, so their sizes
have a prior, which the residuals update. Every error is linear in these terms, and is given as a row of their weights.

The priors are log-normal. An offset is about 7% of the step between rungs, and the slope drifts by about 8% from rung
to rung, with kinks of 10%. They were chosen with the cases of scripts/calibrate_ladder.py in view.

The curve is fitted to the score where lower is better, to the logarithm of a perplexity, to the error 1 - score of a
share such as accuracy, and otherwise to the negative score. Its floor may have any sign. The *misfit* is the standard
deviation of the rungs about the curve, as a share of the mean step between rungs. Three rungs have none.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from actbench.analysis.paired import ROUNDING, Estimate, can_pair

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
    """The runs at one size of a ladder."""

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
    """A mean over seeds and what is known about its noise."""

    value: float
    seeds: float
    variance: float
    """The variance of one seed's value. It is 0 where `freedom` is."""
    freedom: float
    borrowed: bool = False
    """Whether other rungs of a ladder contributed to the variance."""

    @property
    def error(self) -> float:
        return math.sqrt(self.variance / self.seeds)


def mean_of(values: Sequence[float]) -> Mean:
    count = len(values)
    mean = math.fsum(values) / count
    return Mean(mean, count, math.fsum((value - mean) ** 2 for value in values) / max(1, count - 1), count - 1)


def _unpaired_difference(first: Mean, second: Mean) -> Mean:
    """Subtract the second of two independent means from the first, with Welch's variance and degrees of freedom."""
    value, seeds = first.value - second.value, 2 / (1 / second.seeds + 1 / first.seeds)
    if not (first.freedom and second.freedom):  # An arm with one seed is taken to be as noisy as the other.
        return Mean(value, seeds, 2 * (first.variance + second.variance), first.freedom + second.freedom)
    parts = [first.error**2, second.error**2]
    return Mean(value, seeds, sum(parts) * seeds, joint_freedom(parts, [first.freedom, second.freedom]))


def joint_freedom(variances: Sequence[float], freedoms: Sequence[float]) -> float:
    """Return Satterthwaite's degrees of freedom for a sum of estimated variances."""
    if not (total := sum(variances)):
        return sum(freedoms)
    return 1 / sum((variance / total) ** 2 / freedom for variance, freedom in zip(variances, freedoms, strict=True))


def gain(candidate: Mapping[Any, float], baseline: Mapping[Any, float], step: float = 0) -> Mean:
    """Subtract the candidate's loss from the baseline's, seed by seed or, if too few are shared, by Welch's rule.

    `step` is the smallest step of a loss. As in `paired`, it stands in for a variance that is 0 by chance.
    """
    if can_pair(candidate, baseline):
        found = mean_of([baseline[seed] - loss for seed, loss in candidate.items() if seed in baseline])
    else:
        found = _unpaired_difference(mean_of(list(baseline.values())), mean_of(list(candidate.values())))
    rounding = ROUNDING * max(map(abs, [*candidate.values(), *baseline.values()]))
    variance = found.variance if found.variance > rounding**2 or not found.freedom else step**2 / found.seeds
    return Mean(found.value if abs(found.value) > rounding else 0.0, found.seeds, variance, found.freedom)


def with_pooled_variance(means: Sequence[Mean], positions: Sequence[float]) -> list[Mean]:
    """Pool the variance of each mean of one or two seeds with those of the nearest rungs in log FLOPs.

    Two seeds alone would give an interval of 12.7 standard errors each way, and one seed none. Pooling never lowers a
    rung's own variance.
    """
    found = []
    for own, position in zip(means, positions, strict=True):
        squares, freedom = own.variance * own.freedom, own.freedom
        if own.seeds < 3:
            for other, _ in sorted(zip(means, positions, strict=True), key=lambda pair: abs(pair[1] - position)):
                if other is not own and freedom < _ENOUGH_FREEDOM:
                    squares, freedom = squares + other.variance * other.freedom, freedom + other.freedom
        borrows = freedom > own.freedom
        found.append(
            Mean(own.value, own.seeds, max(own.variance, squares / freedom), freedom, True) if borrows else own
        )
    return found


FEWEST_RUNGS = 3
FREEDOM = 6
"""The degrees of freedom for the curve's error, whose tails are heavy because its size is uncertain."""
REACH = float(np.log(1000))
"""How far beyond its rungs, in log FLOPs, the curve is followed."""
_OFFSET = 0.025  # The prior's median for a rung's offset, as a share of the fall in loss from one rung to the next.
_BEND = 0.03  # The prior's median for the relative drift of the slope from one rung to the next.
_FLATTENING, _STEEPENING = 0.05, 0.35  # These shares of the fitted slope's own change between rungs add to that median.
_KINK, _KINK_LENGTH = 1.5, 0.3  # The variance, relative to the drift's, and the length in rungs of abrupt changes.
_PRIOR = np.linspace(-2, 5, 11)  # Both priors are log-normal with a standard deviation of 1, on this grid.
_DECAYS = np.linspace(-4, 10, 29)  # The exponents that are searched, times the ladder's span in log FLOPs.
_CELLS_INSIDE, _CELLS_BEYOND = 20, 8


@dataclass(frozen=True)
class PowerLaw:
    """The loss floor + A C^-exponent at compute C, as a function of position, which is the logarithm of C.

    It is written through its loss and slope at one position, so that an exponent of 0 is a line. A negative exponent
    gives a curve that steepens, and has no floor.
    """

    position: float
    level: float
    steepness: float
    exponent: float

    @property
    def floor(self) -> float | None:
        return self.level - self.steepness / self.exponent if self.exponent > 0 else None

    def loss(self, positions: ArrayLike) -> np.ndarray:
        return self.level - self.steepness * _progress(np.asarray(positions) - self.position, self.exponent)

    def slope(self, positions: ArrayLike) -> np.ndarray:
        """Return the fall in loss per unit of log FLOPs."""
        return self.steepness * np.exp(-self.exponent * (np.asarray(positions) - self.position))

    def distance(self, position: float, fall: float) -> float:
        """Return the log of the factor in compute that lowers the loss at `position` by `fall`. It may be infinite."""
        straight = fall / float(self.slope(position))
        if (share := self.exponent * straight) >= 1:
            return float(np.copysign(np.inf, fall))
        return -float(np.log1p(-share)) / self.exponent if share else straight


def _progress(distances: np.ndarray, exponent: float | np.ndarray) -> np.ndarray:
    return distances * special.exprel(-exponent * distances)


class Curve:
    """Fits a power law to the mean losses of at least three rungs, at rising `positions`."""

    def __init__(self, positions: Sequence[float], means: Sequence[Mean]) -> None:
        self.positions, self.losses = np.array(positions), np.array([mean.value for mean in means])
        self._noise = np.array([mean.error**2 for mean in means])
        self._span = float(np.ptp(self.positions))
        self._spacing = self._span / (len(positions) - 1)
        self._rough = self._fitted(np.ones(len(positions)), refine=False)
        variances = self._noise + (2 * _OFFSET * self._step(self.positions)) ** 2
        self._weights = variances.min() / variances if variances.all() else np.ones(len(positions))
        self.law = self._fitted(self._weights, refine=True)
        self.residuals = self.losses - self.law.loss(self.positions)
        self.fall = float(self.law.loss(self.positions[0]) - self.law.loss(self.positions[-1]))
        """The fitted fall in loss from the first rung to the last."""

    @property
    def falls(self) -> bool:
        """Whether the loss falls over the ladder by more than twice the standard error that the seeds give it."""
        noise = max(2 * np.sqrt(self._noise[0] + self._noise[-1]), 1e-9 * np.abs(self.losses).max())
        return bool(min(self.fall, self.losses[0] - self.losses[1:].min()) > noise and self._rough.steepness > 0)

    @property
    def misfit(self) -> float | None:
        """The residuals' standard deviation over the mean fall between rungs. Three rungs leave none to measure."""
        spare = len(self.positions) - FEWEST_RUNGS
        if not spare or not self.falls:
            return None
        return float(np.sqrt(self.residuals @ self.residuals / spare) / self.fall * (len(self.positions) - 1))

    @property
    def r_squared(self) -> float | None:
        if len(self.positions) == FEWEST_RUNGS or not self.falls:
            return None
        return float(1 - np.mean(self.residuals**2) / self.losses.var())

    def error_at(self, position: float) -> np.ndarray:
        """Return the true loss at `position` minus the fitted one, as a row for `covariance`."""
        bend, basis = self._linearised(np.array([position]))
        return np.concatenate([bend[0], np.zeros(len(self.positions))]) - basis[0] @ self._response

    def covariance(self, rows: np.ndarray) -> np.ndarray:
        """Return the expected products of errors, given as rows. They include any bias that the residuals reveal."""
        return rows @ self._posterior[0] @ rows.T

    def offset_variance(self, position: float) -> float:
        """Return the variance of the offset of a rung at `position` that is not among those fitted."""
        return self._posterior[1] * float(self._step(np.array(position))) ** 2

    def _fitted(self, weights: np.ndarray, refine: bool) -> PowerLaw:
        """Fit the law by least squares. At a given exponent the law is linear, so only the exponent is searched."""
        from scipy.optimize import minimize_scalar

        centre, weights = float(self.positions.mean()), weights / weights.sum()
        mean, span = weights @ self.losses, max(self._span, 1)  # Rungs that nearly coincide must not overflow the law.

        def solve(decays: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            progress = _progress(self.positions - centre, np.asarray(decays)[..., None] / span)
            centred = progress - (progress @ weights)[..., None]
            steepness = centred @ (weights * (mean - self.losses)) / (centred**2 @ weights)
            squares = (self.losses - mean + steepness[..., None] * centred) ** 2 @ weights
            return squares, mean + steepness * (progress @ weights), steepness

        best = int(solve(_DECAYS)[0].argmin())
        decay = _DECAYS[best]
        if refine:
            bounds = _DECAYS[max(best - 1, 0)], _DECAYS[min(best + 1, len(_DECAYS) - 1)]
            decay = minimize_scalar(lambda at: solve(at)[0], bounds=bounds, method="bounded", options={"xatol": 1e-7}).x
        _, level, steepness = solve(decay)
        return PowerLaw(centre, float(level), float(steepness), float(decay / span))

    def _step(self, positions: np.ndarray) -> np.ndarray:
        """An offset scales with the fall between rungs, taken as the geometric mean of the local and the mean fall."""
        whole = self._rough.loss(self.positions[0]) - self._rough.loss(self.positions[-1])
        return self._spacing * np.sqrt(np.abs(self._rough.slope(positions) * whole / self._span))

    @cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges of the short stretches on which the slope's drift is constant, and the fitted loss at each."""
        beyond = np.geomspace(REACH / 100, REACH, _CELLS_BEYOND)
        inside = np.linspace(self.positions[0], self.positions[-1], _CELLS_INSIDE + 1)
        edges = np.concatenate([inside[0] - beyond[::-1], inside, inside[-1] + beyond])
        return edges, self.law.loss(edges)

    def _linearised(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Differentiate the loss at each position by the drift in each cell, and by the law's three parameters."""
        edges, losses = self._cells
        start, ends = (
            np.clip(loss, losses[1:], losses[:-1]) for loss in (self.law.level, self.law.loss(positions)[:, None])
        )
        bend = ends - start
        middles = ((edges[1:] + edges[:-1]) / 2 - self.law.position) / self._span
        return bend, np.column_stack(
            [np.ones(len(positions)), bend.sum(axis=1) / self.fall, bend @ middles / self.fall]
        )

    @cached_property
    def _observed(self) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives of the rungs' losses by the terms, which are each cell's drift and each rung's own error."""
        bend, basis = self._linearised(self.positions)
        return np.hstack([bend, np.eye(len(self.positions))]), basis

    @cached_property
    def _response(self) -> np.ndarray:
        """The derivatives of the fitted parameters by the terms."""
        (terms, basis), roots = self._observed, np.sqrt(self._weights)[:, None]
        return np.linalg.pinv(roots * basis) @ (roots * terms)

    @cached_property
    def _posterior(self) -> tuple[np.ndarray, float]:
        """The second moments of the terms given the residuals, and the expected square of the offsets' size."""
        (terms, basis), edges = self._observed, self._cells[0]
        middles = ((edges[1:] + edges[:-1]) / 2 - self.law.position) / self._spacing
        cells, unit = len(middles), np.zeros((3, terms.shape[1], terms.shape[1]))
        unit[0, :cells, :cells] = np.minimum.outer(abs(middles), abs(middles)) * (np.outer(middles, middles) > 0)
        unit[0, :cells, :cells] += _KINK * np.exp(-abs(np.subtract.outer(middles, middles)) / _KINK_LENGTH)
        unit[1, cells:, cells:] = np.diag(self._step(self.positions) ** 2)
        unit[2, cells:, cells:] = np.diag(self._noise)
        bends, offsets = (grid.ravel() for grid in np.meshgrid(_PRIOR, _PRIOR))
        change = self.law.exponent * self._spacing
        bend = np.hypot(_BEND, change * (_FLATTENING if change > 0 else _STEEPENING))
        sizes = np.column_stack([(bend * np.exp(bends)) ** 2, (_OFFSET * np.exp(offsets)) ** 2, np.ones(len(bends))])

        # Only the part of the residuals that no choice of parameters removes says anything about the terms.
        contrasts = np.linalg.svd(basis)[0][:, FEWEST_RUNGS:].T
        seen, residuals = contrasts @ terms, contrasts @ self.residuals
        cross = np.tensordot(sizes, unit @ seen.T, 1)
        precision = np.linalg.inv(seen @ cross)
        evidence = np.linalg.slogdet(precision)[1] - precision @ residuals @ residuals
        chances = special.softmax((evidence - bends**2 - offsets**2) / 2)
        gains = cross @ precision
        means = gains @ residuals
        explained = np.tensordot(chances[:, None, None] * gains, cross, ([0, 2], [0, 2]))
        moments = np.tensordot(chances @ sizes, unit, 1) - explained + (chances * means.T) @ means
        return moments, float(chances @ sizes[:, 1])
