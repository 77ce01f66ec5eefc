"""Paired t-tests over seeds, Holm's correction, the levels of a sequential design, and the verdicts that follow."""

import contextlib
import functools
import math
import sys
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from actbench.errors import InputError


@functools.cache
def z_boundaries(counts: tuple[int, ...], alpha: float) -> tuple[float, ...]:
    """Return the two-sided z boundary at each count of seeds, by Lan and DeMets's Pocock-type spending.

    By the share t of the last count, `alpha ln(1 + (e - 1) t)` has been spent.
    """
    shares, spent = np.array(counts) / counts[-1], _spending(counts, alpha)
    correlation = np.sqrt(np.minimum.outer(shares, shares) / np.maximum.outer(shares, shares))
    found = [_two_sided(spent[0])]
    for count in range(2, len(counts) + 1):
        found.append(_next_boundary(np.array(found), correlation[:count, :count], spent[count - 1], alpha))
    return tuple(found)


def _spending(counts: tuple[int, ...], alpha: float) -> np.ndarray:
    return np.diff(alpha * np.log1p((np.e - 1) * np.array(counts) / counts[-1]), prepend=0)


def spent_at(counts: tuple[int, ...], seeds: int, alpha: float) -> float:
    """Return the part of `alpha` that a design which may stop at `counts` spends on its test of `seeds` seeds."""
    return float(_spending(counts, alpha)[max(0, bisect_right(counts, seeds) - 1)])


@functools.cache
def nominal_level(counts: tuple[int, ...], seeds: float, alpha: float) -> float:
    """Return the p-value below which a test on `seeds` seeds is significant, in a design that may stop at `counts`."""
    if len(counts) == 1:
        return alpha
    boundary = z_boundaries(counts, alpha)[max(0, bisect_right(counts, seeds) - 1)]
    return float(f"{2 * NormalDist().cdf(-boundary):.4g}")  # The integration's error lies beyond these digits.


def _next_boundary(earlier: np.ndarray, correlation: np.ndarray, spent: float, alpha: float) -> float:
    """Find the boundary that is crossed, when no earlier one was, with probability `spent`."""
    from scipy import optimize, stats

    def excess(boundary: float) -> float:
        below = stats.multivariate_normal.cdf(
            [*earlier, -boundary],
            cov=correlation,
            lower_limit=[*-earlier, -np.inf],
            abseps=1e-4 * spent,
            maxpts=200_000,
            rng=np.random.default_rng(0),
        )
        return np.log(max(2 * below / spent, sys.float_info.min))

    try:
        return float(optimize.brentq(excess, _two_sided(alpha) - 0.01, _two_sided(spent) + 0.01, xtol=1e-5))
    except ValueError:  # The integral is lost in rounding. Bonferroni's boundary spends no more than `spent`.
        return _two_sided(spent)


def _two_sided(level: float) -> float:
    return -NormalDist().inv_cdf(level / 2)


Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
MOST_SEEDS = 1000
"""The largest number of seeds that is ever suggested."""
ROUNDING = 1e-13  # A difference below this fraction of the scores is treated as floating-point rounding.
SCORE_RANGE = "1e-100 to 1e100 in size"
"""What `is_in_range` accepts beside 0, for a message."""
_POWER = 0.8
_OUTLYING = 3
"""A mean of more than so many times the median is that of a few outliers."""


@dataclass(frozen=True)
class Estimate:
    """A value and its confidence interval, if there is one."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def half_width(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2


@dataclass(frozen=True)
class Paired:
    """A paired t-test of candidate minus baseline, over seeds.

    With one pair there is no interval or p-value, and with no pairs there is no difference either.
    """

    pairs: int
    """The number of seeds that both arms have."""
    margin: float
    """The smallest difference that matters, in the units of the scores."""
    alpha: float
    """The significance level."""
    difference: float | None = None
    """The mean difference. It is positive if the candidate is better."""
    low: float | None = None
    """The lower end of the difference's confidence interval."""
    high: float | None = None
    """The upper end of that interval."""
    sd: float | None = None
    """The standard deviation of the paired differences, from which the interval is computed."""
    p: float | None = None
    """The two-sided p-value for a difference of 0."""
    p_equivalent: float | None = None
    """The p-value for equivalence: the larger of the two one-sided tests against the margin (TOST)."""
    p_holm: float | None = None
    """`p` after Holm's correction."""
    p_equivalent_holm: float | None = None
    """`p_equivalent` after Holm's correction."""
    p_inside: tuple[float, float] | None = None
    """The p-values for a difference under the margin, and over minus the margin. `corrected` adjusts them in place.

    Each is twice the one-sided value, so it is below `alpha` just when that end of the interval is inside the margin.
    """
    family: int = 1
    """The number of comparisons that Holm's correction covers."""
    level: float | None = None
    """In a sequential design, the nominal level of the count reached, which the interval has in place of `alpha`."""
    unpaired: tuple[int, int] | None = None
    """If the arms share no seeds, the number that each has. The test is then Welch's, and `pairs` is 0."""

    @property
    def estimate(self) -> Estimate | None:
        """The difference with its interval, as `mean`, `low` and `high`."""
        return None if self.difference is None else Estimate(self.difference, self.low, self.high)

    @property
    def verdict(self) -> Verdict:
        """`better` or `worse` if significant and at least the margin, `equivalent` if inside it, or `inconclusive`."""
        if self.difference is None or self.p_holm is None or self.p_equivalent_holm is None:
            return "inconclusive"
        if self.p_holm < self.alpha and reaches(self.difference, self.margin):
            return "better" if self.difference > 0 else "worse"
        return "equivalent" if self.p_equivalent_holm < self.alpha else "inconclusive"

    @property
    def seeds_needed(self) -> int | None:
        """An estimate of how many new seeds would give a verdict with 80% power, if the differences stay as observed.

        None if there is a verdict already, if their variance is unknown, or if 1,000 seeds would not be enough.
        """
        if self.verdict != "inconclusive" or self.difference is None or not self.sd:
            return None
        from scipy import special

        seeds = np.r_[2:30, 30:100:5, 100:300:20, 300 : MOST_SEEDS + 1 : 100]
        error, level, size = self.sd / np.sqrt(seeds), self.alpha / self.family, abs(self.difference)
        differs = np.maximum(self.margin, -special.stdtrit(seeds - 1, level / 2) * error)
        agrees = np.maximum(0, self.margin + special.stdtrit(seeds - 1, level) * error)
        power = special.ndtr((size - differs) / error) + special.ndtr((-size - differs) / error)
        power += special.ndtr((agrees - size) / error) - special.ndtr((-agrees - size) / error)
        enough = seeds[(power >= _POWER) & (seeds > min(self.unpaired or [self.pairs]))]
        return int(enough[0]) if enough.size else None


def compare(
    candidate: ArrayLike,
    baseline: ArrayLike,
    margin: float | str = "1%",
    alpha: float = 0.05,
    higher_is_better: bool | None = None,
) -> Paired:
    """Compare two arms' scores. Two pandas Series are paired by their index, and anything else by position.

    Args:
        candidate: The candidate's score on each seed, of shape (seeds,).
        baseline: The baseline's scores on the same seeds, of shape (seeds,).
        margin: The smallest difference that matters, in the units of the scores or as a share of the baseline's mean.
        alpha: The significance level.
        higher_is_better: Required. False for a loss or an error. As in a report, a positive difference is then still
            an improvement: it is the baseline minus the candidate.

    Returns:
        The paired t-test, with its `difference`, `low`, `high`, `p` and `verdict`.

    >>> mine, relu = [0.712, 0.698, 0.705, 0.721, 0.709], [0.701, 0.695, 0.690, 0.708, 0.702]
    >>> result = compare(mine, relu, higher_is_better=True)
    >>> round(result.difference, 4), round(result.p, 4), result.verdict
    (0.0098, 0.0104, 'better')
    """
    ours, theirs = _scores("candidate", candidate), _scores("baseline", baseline)
    if _is_series(candidate) and _is_series(baseline):
        theirs = theirs[_partners(candidate, baseline)]
    if len(ours) != len(theirs):
        raise InputError(f"scores are paired, but candidate has {len(ours)} and baseline has {len(theirs)}")
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise InputError(f"alpha must lie between 0 and 1, and is {alpha!r}")
    in_units, sign = _in_units(margin, float(theirs.mean())), 1 if direction(higher_is_better) else -1
    check_margin(margin, ours, theirs)
    return paired(sign * ours, sign * theirs, in_units, float(alpha))


def direction(higher_is_better: object) -> bool:
    """Check a user's direction. It has no default, because the wrong one turns a loss into a win."""
    if not isinstance(higher_is_better, bool | np.bool_):
        given = "not given" if higher_is_better is None else repr(higher_is_better)
        raise InputError(
            f"higher_is_better must be True or False, and is {given}. Pass higher_is_better=True for a score such as "
            "accuracy, or higher_is_better=False for a loss or an error."
        )
    return bool(higher_is_better)


def is_in_range(values: Any) -> Any:
    """Whether each value is 0, or of a size whose square neither overflows nor vanishes in a variance."""
    return (values == 0) | ((abs(values) >= 1e-100) & (abs(values) <= 1e100))


def check_margin(
    margin: float | str, candidate: np.ndarray, baseline: np.ndarray, name: str = "the baseline", fix: str = ""
) -> None:
    """Refuse a margin with which any two arms would tie.

    Scores of both signs are not checked, since their size is then no measure of a difference.

    Args:
        margin: A number, or a percentage of the baseline's mean.
        candidate: The candidate's scores, without those of runs that are known to have diverged.
        baseline: The baseline's, likewise.
        name: What a message calls the baseline.
        fix: How the user can mark a run as diverged, if there is a way.
    """
    scores, mean = np.r_[candidate, baseline], abs(float(baseline.mean()))
    if scores.min() < 0 < scores.max():
        return
    ours, theirs = (float(np.median(np.abs(arm))) for arm in (candidate, baseline))
    if isinstance(margin, str) and 0 < _OUTLYING * theirs < mean:
        raise InputError(
            f"a margin of {margin} is a share of {name}'s mean, {mean:.3g}, which a score of "
            f"{baseline[np.abs(baseline).argmax()]:g} lifts far above its median of {theirs:.3g}. "
            + (f"{fix} if it diverged, or give" if fix else "Give")
            + f" the margin in the units of the scores, such as {_in_units(margin, theirs):.2g}."
        )
    if 0 < (size := max(ours, theirs)) <= _in_units(margin, mean):
        raise InputError(
            f"the margin of {margin} exceeds the scores, which are near {theirs or size:.2g} for {name}, so any two "
            f"arms would tie. Give a margin in their units, such as {size / 100:.1g}, or a share of them, such as 1%."
        )


def paired(candidate: np.ndarray, baseline: np.ndarray, margin: float, alpha: float, resolution: float = 0) -> Paired:
    """Run the test of `compare` without validating the input. `resolution` is the smallest step of a score.

    Accuracies on a small split can differ by the same amount on every seed by chance, which would give an interval of
    zero width. The standard deviation is then set to what it would be if one seed were off by one step.
    """
    n = len(candidate)
    if n == 0:
        return Paired(0, margin, alpha)
    differences = candidate - baseline
    # A seed on which both arms have one huge score, as diverged runs do, adds no rounding to the others.
    noise = ROUNDING * np.abs([candidate, baseline])[:, differences != 0].max(initial=0)
    mean = math.fsum(differences) / n
    mean = mean if abs(mean) > noise else 0.0
    if n == 1:
        return Paired(1, margin, alpha, mean)
    sd = float(differences.std(ddof=1))
    sd = sd if sd > noise else resolution / math.sqrt(n)
    return _t_test(Paired(n, margin, alpha, sd=sd), mean, sd / math.sqrt(n), n - 1)


def can_pair(candidate: Collection[Any], baseline: Collection[Any]) -> bool:
    """Whether arms with these seeds are paired. They are unless that loses an interval that their own seeds give."""
    return len(set(candidate) & set(baseline)) >= min(2, len(candidate), len(baseline))


def welch(candidate: np.ndarray, baseline: np.ndarray, margin: float, alpha: float) -> Paired:
    """Run Welch's test, which gives the verdicts of `paired` for arms whose seeds are unrelated."""
    test = Paired(0, margin, alpha, unpaired=(len(candidate), len(baseline)))
    mean, sizes = float(candidate.mean() - baseline.mean()), np.array(test.unpaired)
    mean = mean if abs(mean) > ROUNDING * max(np.abs(candidate).max(), np.abs(baseline).max()) else 0.0
    if sizes.min() < 2:
        return replace(test, difference=mean)
    variances = np.array([candidate.var(ddof=1), baseline.var(ddof=1)]) / sizes
    total = float(variances.sum())
    freedom = 1 / float(np.sum((variances / total) ** 2 / (sizes - 1))) if total else 1
    # Further seeds are estimated from the standard deviation of a difference between two runs.
    return _t_test(replace(test, sd=math.sqrt(variances @ sizes)), mean, math.sqrt(total), freedom)


def _t_test(test: Paired, mean: float, error: float, freedom: float) -> Paired:
    from scipy import special  # `status` needs no SciPy.

    if error:
        p = 2 * float(special.stdtr(freedom, -abs(mean) / error))
        under, over = (float(special.stdtr(freedom, (lead - test.margin) / error)) for lead in (mean, -mean))
    else:
        p, (under, over) = float(mean == 0), (float(lead >= 0 and reaches(lead, test.margin)) for lead in (mean, -mean))
    half, agrees = t_quantile(freedom, test.alpha / 2) * error, max(under, over)
    return replace(
        test,
        difference=mean,
        low=mean - half,
        high=mean + half,
        p=p,
        p_equivalent=agrees,
        p_holm=p,
        p_equivalent_holm=agrees,
        p_inside=(min(1.0, 2 * under), min(1.0, 2 * over)),
    )


def estimate(values: Sequence[float] | np.ndarray, alpha: float) -> Estimate | None:
    """Return the mean over seeds with Student's interval, or None if there are no values."""
    n = len(values)
    if n < 2:
        return Estimate(float(values[0])) if n else None
    if np.ptp(values) == 0:
        return Estimate(float(values[0]), float(values[0]), float(values[0]))
    mean = math.fsum(values) / n
    half = t_quantile(n - 1, alpha / 2) * float(np.std(values, ddof=1)) / math.sqrt(n)
    return Estimate(mean, mean - half, mean + half)


@functools.lru_cache(4096)
def t_quantile(freedom: float, tail: float) -> float:
    """Return the value that Student's t exceeds with probability `tail`."""
    from scipy import special

    return -float(special.stdtrit(freedom, tail))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Return Holm's adjusted p-values. A test without a p-value still counts in the size of the family."""
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(sorted((p, index) for index, p in enumerate(p_values) if p is not None)):
        adjusted[index] = highest = max(highest, min(1.0, (len(p_values) - rank) * p))
    return adjusted


def corrected(family: Sequence[Paired], counts: tuple[int, ...] = (0,)) -> list[Paired]:
    """Apply Holm's correction over `family`, to each kind of p-value on its own.

    In a design that may stop at `counts`, each test spends its share of alpha over them (Maurer and Bretz 2013). Its
    p-values are first multiplied by that share over the nominal level, so the results are compared with alpha itself.
    """

    def scaled(test: Paired, p: float | None) -> float | None:
        share = test.alpha / len(family)
        return p and p * (share / nominal_level(counts, test.pairs, share))

    differs = holm([scaled(test, test.p) for test in family])
    agrees = holm([scaled(test, test.p_equivalent) for test in family])
    ends = (holm([scaled(test, test.p_inside[end] if test.p_inside else None) for test in family]) for end in (0, 1))
    inside = [None if under is None or over is None else (under, over) for under, over in zip(*ends, strict=True)]
    return [
        replace(test, p_holm=p, p_equivalent_holm=p_equivalent, p_inside=p_inside, family=len(family))
        for test, p, p_equivalent, p_inside in zip(family, differs, agrees, inside, strict=True)
    ]


def reaches(difference: float, margin: float) -> bool:
    """Whether a difference is at least as large as the margin, up to rounding."""
    return abs(difference) >= margin * (1 - 1e-9)


def _in_units(margin: object, score: float) -> float:
    """Check a user's margin, and convert a percentage of the baseline's mean score."""
    size, unit = margin, 1.0
    if isinstance(margin, str) and margin.strip().endswith("%"):
        with contextlib.suppress(ValueError):
            size, unit = float(margin.strip()[:-1]), abs(score) / 100
    if not (isinstance(size, Real) and 0 <= float(size) < math.inf):
        raise InputError(f'margin must be a number or a percentage such as "1%", zero or above, and is {margin!r}')
    return float(size) * unit


def _scores(name: str, values: ArrayLike) -> np.ndarray:
    try:
        scores = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a list of numbers, one for each seed") from None
    if scores.ndim != 1 or not scores.size:
        raise InputError(f"{name} must be a list of numbers, one for each seed, and has shape {scores.shape}")
    if not np.isfinite(scores).all():
        raise InputError(f"{name} has a score that is not finite. Give a diverged run a constant predictor's score")
    if (wrong := ~is_in_range(scores)).any():
        raise InputError(
            f"{name} has the score {scores[wrong][0]:g}, outside {SCORE_RANGE}. Give a diverged run a constant "
            "predictor's score, or rescale the scores"
        )
    return scores


def _is_series(values: object) -> bool:
    """No Series can exist before pandas is imported, so this does not import it."""
    return "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].Series)


def _partners(candidate: Any, baseline: Any) -> np.ndarray:
    """For each score in the candidate's Series, find the position of the baseline's score with the same label."""
    ours, theirs = candidate.index, baseline.index
    if set(ours.names) == set(theirs.names) and 1 < ours.nlevels == theirs.nlevels == len(set(ours.names)):
        theirs = theirs.reorder_levels(ours.names)
    ours, theirs = ours.to_flat_index(), theirs.to_flat_index()

    def refusal(cause: str, labels: list[Any]) -> InputError:
        listed = ", ".join(map(repr, labels[:5])) + f" and {len(labels) - 5} more" * (len(labels) > 5)
        return InputError(
            f"two Series are paired by their index, but {cause} {listed}. Index both by the same seeds, as "
            '.set_index("seed") does, or pass .to_numpy() to pair them by position'
        )

    for name, index in (("candidate", ours), ("baseline", theirs)):
        if index.has_duplicates:
            raise refusal(f"that of {name} repeats", index[index.duplicated()].unique().tolist())
    for name, index, other in (("candidate", ours, theirs), ("baseline", theirs, ours)):
        if alone := index[other.get_indexer(index) < 0].tolist():
            raise refusal(f"only that of {name} has", alone)
    return theirs.get_indexer(ours)
