"""How far chance may move a difference: through the seeds, the test examples, and luck in tuning.

Every finding rests on one-sided claims about the true difference. A claim holds if the estimate is further from its
boundary than chance explains. The same allowances say what more seeds, or more tuning seeds, would show.

The distance must exceed sqrt(t^2 (s^2/n + b^2/k) + u^2 v). Here s is the standard deviation of the n paired
differences, k the number of tuning seeds, and v the jackknife's variance. b is the standard deviation of the validation
score of the arm whose poor tuning would explain the claim. t and u are one-sided Student quantiles at alpha, divided by
the number of candidates for a win and by the number of comparisons otherwise. In a sequential design t takes the
nominal level.

A design that may add tuning seeds halves alpha here, because it adds them after seeing the leads. They go to the
leading trials only, so with k0 seeds at first, 1/k becomes 1/(4 k0) + 3/(4 k).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Literal

import numpy as np

from actbench.analysis.comparisons import Comparison
from actbench.analysis.paired import nominal_level, reaches, t_quantile
from actbench.analysis.scores import Cell
from actbench.config.fields import MAX_RUNS

Outcome = Literal["better", "worse", "equivalent", "no better", "inconclusive"]
"""What one comparison shows once it has faced every check."""
OnScores = Literal["wins", "loses", "ties", "no better"]
"""The findings that rest on scores alone."""
_LASTING = 0.25  # Chosen by scripts/calibrate.py: with 0, equal arms won in 6% of studies that tuned a warm-up.
_PLAUSIBLE = np.linspace(-2, 2, 17)  # The true lead may be this many standard errors from its estimate.
_ROUND_COUNTS = (5, *(size * unit for unit in (1, 10) for size in (10, 15, 20, 30, 40, 60, 80)), 1000)
_FOUR_IN_FIVE = 0.84  # An estimate falls short by more than this many standard errors one time in five.


class Claim(Enum):
    """A one-sided claim about a candidate's true lead.

    `side` is 1 if the lead is claimed to be above the boundary, and -1 if below. The boundary is 0, or with `slack` the
    margin on the other side of 0.
    """

    AHEAD = 1, False
    BEHIND = -1, False
    UNDER_MARGIN = -1, True
    OVER_MINUS_MARGIN = 1, True

    def __init__(self, side: int, slack: bool) -> None:
        self.side, self.slack = side, slack

    def distance(self, lead: float, margin: float) -> float:
        """Return how far a lead is from the boundary. It is positive on the side that is claimed."""
        return self.side * lead + self.slack * margin

    def unlucky(self, comparison: Comparison) -> Cell:
        """Return the arm whose poor tuning would make this claim look true."""
        return comparison.baseline if self.side > 0 else comparison.candidate


CLAIMS: dict[Outcome, tuple[Claim, ...]] = {
    "better": (Claim.AHEAD,),
    "worse": (Claim.BEHIND,),
    "equivalent": (Claim.UNDER_MARGIN, Claim.OVER_MINUS_MARGIN),
    "no better": (Claim.UNDER_MARGIN,),
}
"""The claims that each outcome needs, with the sharper outcomes first."""


def outcome_of(holds: Callable[[Claim], bool]) -> Outcome:
    """Return the sharpest outcome whose claims all hold."""
    return next((outcome for outcome, claims in CLAIMS.items() if all(map(holds, claims))), "inconclusive")


def on_scores(outcomes: Iterable[Outcome]) -> OnScores | None:
    """Combine a candidate's outcomes. A win needs every baseline, and the other findings need only one."""
    found = set(outcomes)
    needs: dict[OnScores, Outcome] = {"loses": "worse", "ties": "equivalent", "no better": "no better"}
    return "wins" if found == {"better"} else next((name for name, each in needs.items() if each in found), None)


def chance(
    comparison: Comparison, claim: Claim, seeds: float | None = None, tuning_seeds: float | None = None
) -> float:
    """Return the distance from a claim's boundary that seeds, test examples and tuning rarely give by chance.

    The chance is `alpha`, divided by the number of chances. A win has one for each candidate, since it needs every
    baseline, and the other findings have one for each comparison. A design that adds tuning seeds after seeing the
    leads has twice as many, as has an arm with a head start from being chosen on its reported seeds.

    Args:
        comparison: A candidate against a baseline, with a known variance.
        claim: What is claimed of the candidate's lead.
        seeds: The number of reported seeds to assume, if not the present one. Variances are taken to stay as they are.
        tuning_seeds: The number of tuning seeds to assume, in the same way. Infinity leaves luck in tuning out.
    """
    test, sample, unlucky = comparison.test, comparison.sample, claim.unlucky(comparison)
    if sample is None and unlucky.tuning_variance is None:
        return 0
    seeds = seeds or comparison.seeds
    head_start = 0 if tuning_seeds == math.inf else _head_start(comparison, unlucky)
    chances = comparison.rivals if claim is Claim.AHEAD else test.family
    chances *= 2 if unlucky.rules.screening_seeds or head_start else 1
    of_tuning = _tuning_variance(unlucky, tuning_seeds or unlucky.tuning_seeds)
    level = nominal_level(comparison.candidate.stops, seeds, test.alpha)
    return head_start + math.hypot(
        t_quantile(seeds - 1, level / chances) * math.sqrt((test.sd or 0) ** 2 / seeds + of_tuning),
        # The test examples stay the same from count to count, so their term keeps alpha in a sequential design.
        comparison.over_examples(test.alpha / chances, claim.slack) if sample else 0,
    )


def _head_start(comparison: Comparison, unlucky: Cell) -> float:
    """Return how much more the other arm gained from being chosen on the seeds that it is reported on.

    A study tunes on other seeds. In a user's sweep, the arm with more settings to choose from gains more.
    """
    lucky = comparison.candidate if unlucky is comparison.baseline else comparison.baseline
    return max(0, lucky.choice.optimism - unlucky.choice.optimism) if lucky.choice and unlucky.choice else 0


def _tuning_variance(cell: Cell, seeds: float) -> float:
    """Return the square of how far the arm's selected trial may fall short of its best setting.

    That is about the standard error with which tuning measured a trial, and more reported seeds do not shrink it. Seeds
    that tuning adds go only to the trials that led at first, and make the grid no finer, so a part of it outlasts them.
    """
    if not cell.tuning_variance or math.isinf(seeds):
        return 0
    return cell.tuning_variance * (_LASTING / (cell.rules.screening_seeds or seeds) + (1 - _LASTING) / seeds)


def luck(comparison: Comparison, seeds: int | None = None, tuning_seeds: float | None = None) -> float | None:
    """Return the lead that a win must exceed, or None if the baseline was not tuned here or a variance is unknown."""
    if comparison.test.sd is None or comparison.baseline.tuning_variance is None:
        return None
    return chance(comparison, Claim.AHEAD, seeds, tuning_seeds)


def projected(
    comparisons: Sequence[Comparison], seeds: float | None = None, tuning_seeds: float | None = None, shift: float = 0
) -> OnScores | None:
    """Return what one candidate's scores would show if their means and variances stayed as they are.

    Args:
        comparisons: The candidate against each baseline.
        seeds: The number of reported seeds to assume, which is the cap unless another is given.
        tuning_seeds: The number of tuning seeds to assume, if not the present one.
        shift: A number of standard errors over the present seeds, which is added to every lead.
    """
    return _projection(comparisons, seeds, tuning_seeds)(shift)


def needs_tuning_seeds(comparisons: Sequence[Comparison]) -> bool:
    """Whether more tuning seeds would change a candidate's finding at the cap of seeds, for some plausible lead."""
    now, with_more = _projection(comparisons, None, None), _projection(comparisons, None, MAX_RUNS)
    return any(now(shift) != with_more(shift) for shift in _PLAUSIBLE.tolist())


def tuning_seeds_needed(comparisons: Sequence[Comparison], most: int) -> int | None:
    """Double the tuning seeds, up to `most`, until the cap of seeds would give a finding.

    Returns None if it would give one already, or if no such count would.
    """
    count = min((found.baseline.selection.seeds for found in comparisons), default=0)
    if not count or projected(comparisons):
        return None
    doubled = (count << times for times in range(1, (most // count).bit_length()))
    return next((more for more in doubled if projected(comparisons, None, more)), None)


def seeds_needed(comparisons: Sequence[Comparison], most: int) -> int | None:
    """Return a round number of seeds, up to `most`, that would give a finding four times in five. None if none do."""
    count = min((found.seeds for found in comparisons), default=0)
    for more in (seeds for seeds in _ROUND_COUNTS if 0 < count < seeds <= most):
        shown, shift = _projection(comparisons, more, None), _FOUR_IN_FIVE * math.sqrt(count / more)
        if shown(-shift) and shown(0) and shown(shift):
            return more
    return None


def lacks_examples(comparisons: Sequence[Comparison]) -> bool:
    """Whether no number of seeds could give a finding, wherever in their intervals over seeds the leads lie."""
    if not comparisons or not all(found.needs_examples and found.test.sd is not None for found in comparisons):
        return False
    first, shown = comparisons[0], _projection(comparisons, math.inf, math.inf)
    reach = t_quantile(first.seeds - 1, (first.test.level or first.test.alpha) / 2)
    return not (shown(-reach) or shown(reach))


def _projection(
    comparisons: Sequence[Comparison], seeds: float | None, tuning_seeds: float | None
) -> Callable[[float], OnScores | None]:
    """Return `projected` as a function of its shift."""
    each = [_projected_outcome(found, seeds or found.candidate.stops[-1], tuning_seeds) for found in comparisons]
    return lambda shift: on_scores(outcome(shift) for outcome in each)


def _projected_outcome(found: Comparison, seeds: float, tuning_seeds: float | None) -> Callable[[float], Outcome]:
    test, stops = found.test, found.candidate.stops
    difference, sd = test.difference, test.sd
    if difference is None or sd is None:
        return lambda shift: "inconclusive"

    def over_seeds(alpha: float) -> float:
        return t_quantile(seeds - 1, nominal_level(stops, seeds, alpha) / 2) * sd / math.sqrt(seeds)

    alone, corrected = over_seeds(test.alpha), over_seeds(test.alpha / test.family)
    needed = {
        claim: max(
            corrected,
            math.hypot(alone, found.over_examples(test.alpha / 2, claim.slack)),
            chance(found, claim, seeds, tuning_seeds),
        )
        for claim in Claim
    }

    def outcome(shift: float) -> Outcome:
        lead = difference + shift * sd / math.sqrt(found.seeds)
        matters = reaches(lead, test.margin)
        return outcome_of(lambda claim: (claim.slack or matters) and claim.distance(lead, test.margin) > needed[claim])

    return outcome
