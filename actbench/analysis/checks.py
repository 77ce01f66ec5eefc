"""The checks that a claim about one comparison must pass. They are the same for a win, a loss and a tie.

Two arms may agree on every example of a small test split and still differ by the margin. For accuracy, AUC and macro
F1, a claim about the margin therefore adds the margin over the number of examples to the variance. That counts rows,
even where they come in groups.
"""

import math
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.comparisons import Comparison
from actbench.analysis.luck import Claim, Outcome, chance, outcome_of
from actbench.analysis.paired import Estimate, reaches, spent_at

Doubt = Literal["correction", "margin", "examples", "luck", "edge", "own edge", "missing seeds"]
"""A check that stops a claim which the interval over seeds supports."""


@dataclass(frozen=True)
class Objection:
    """The first check that a claim fails. `value` is the measurement, and `limit` its threshold."""

    kind: Literal["seeds"] | Doubt
    value: float | None = None
    limit: float | None = None


def objection(comparison: Comparison, claim: Claim) -> Objection | None:
    """Return the first check that the claim fails, or None if it is shown."""
    test, unlucky = comparison.test, claim.unlucky(comparison)
    half = test.estimate.half_width if test.estimate else None
    if test.difference is None or half is None or test.p_holm is None or test.p_inside is None:
        return Objection("seeds")
    distance = claim.distance(test.difference, test.margin)
    if distance <= half:
        return Objection("seeds")
    if not (claim.slack or reaches(distance, test.margin)):
        return Objection("margin", distance, test.margin)
    if (test.p_inside[claim.side > 0] if claim.slack else test.p_holm) >= test.alpha:
        return Objection("correction", test.family)
    if distance <= (joint := math.hypot(half, comparison.over_examples(test.alpha / 2, claim.slack))):
        return Objection("examples", distance, joint)
    if distance <= (limit := chance(comparison, claim)):
        is_luck = distance > chance(comparison, claim, tuning_seeds=math.inf) or test.family == 1
        return Objection("luck", distance, limit) if is_luck else Objection("correction", test.family)
    if unlucky.is_on_edge:
        return Objection("edge" if unlucky is comparison.baseline else "own edge")
    favoured = comparison.candidate if unlucky is comparison.baseline else comparison.baseline
    return Objection("missing seeds") if unlucky.arm.name in favoured.lacks_seeds_of else None


def outcome(comparison: Comparison, edges: bool = True) -> Outcome:
    """Return what a comparison shows after every check. Without `edges`, a setting on the edge stops nothing."""

    def holds(claim: Claim) -> bool:
        found = objection(comparison, claim)
        return found is None or (not edges and found.kind in ("edge", "own edge"))

    return outcome_of(holds)


def widened(comparison: Comparison) -> Estimate | None:
    """Return the difference with bounds that allow for seeds, test examples and each arm's luck in tuning.

    It is None if there is no interval over seeds, or if the test split is too small to give one over examples.
    """
    found = comparison.joint or comparison.test.estimate
    if found is None or found.half_width is None or math.isinf(comparison.over_examples(comparison.test.alpha / 2)):
        return None
    below, above = (max(found.half_width, chance(comparison, claim)) for claim in (Claim.AHEAD, Claim.BEHIND))
    return Estimate(found.mean, found.mean - below, found.mean + above)


def diverges_more(comparison: Comparison) -> bool:
    """Whether the candidate is shown to diverge more often than the baseline, by Fisher's exact test.

    Like any one-sided claim it has half of alpha, which is divided among the comparisons. Each count of a sequential
    design is tested at the share that it spends, so the error rate holds whatever the counts have in common.
    """
    from scipy import stats

    ours, theirs = comparison.candidate, comparison.baseline
    runs, others, diverged = len(ours.rows), len(theirs.rows), ours.diverged + theirs.diverged
    share = comparison.test.alpha / 2 / comparison.test.family
    p = stats.hypergeom.sf(ours.diverged - 1, runs + others, diverged, runs)
    return bool(p < spent_at(ours.stops, len(ours.seeds), share))
