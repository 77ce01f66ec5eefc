"""The decision rule: from a comparison group's scores and costs to each candidate's finding.

It is the same for a study and for `judge`. A check applies where the score table holds its evidence.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Literal

from actbench.analysis.checks import Doubt, diverges_more, objection, outcome
from actbench.analysis.comparisons import Comparison, compare_group
from actbench.analysis.luck import CLAIMS, OnScores, Outcome, lacks_examples, on_scores, outcome_of
from actbench.analysis.paired import Estimate
from actbench.analysis.scores import Cell, ComparisonGroup, RunTimes, SplitName, Stop, grouped
from actbench.records import Cost

BETWEEN_PROCESSES = 0.1
"""How far a ratio moves from one process to the next, with the layout of memory, however many rounds each takes.

Its standard deviation was 2% to 8% among the quickstart's arms.
"""


def time_ratio(ours: Cost | None, theirs: Cost | None) -> Estimate | None:
    """Divide the median step times. The ratio has no interval if the profile did not keep its rounds.

    The interval is the sign test's for the median ratio within a round, which a few disturbed rounds do not move.
    """
    if isinstance(ours, RunTimes) and isinstance(theirs, RunTimes) and ours is not theirs:
        ours, theirs = ours.beside(theirs), theirs.beside(ours)
    if ours is None or theirs is None or not (ours.step_seconds and theirs.step_seconds):
        return None
    ratio, rounds = ours.step_seconds / theirs.step_seconds, min(len(ours.rounds), len(theirs.rounds))
    if rounds < 2:
        return Estimate(ratio)
    if ours is theirs:
        return Estimate(ratio, ratio, ratio)
    least, middle, most = map(math.log, ours.ratio_by_round(theirs))
    low = math.exp(middle - math.hypot(middle - least, BETWEEN_PROCESSES))
    high = math.exp(middle + math.hypot(most - middle, BETWEEN_PROCESSES))
    return Estimate(ratio, min(low, ratio), max(high, ratio))


def memory_ratio(ours: Cost | None, theirs: Cost | None) -> float | None:
    return ours.peak_bytes / theirs.peak_bytes if ours and theirs and ours.peak_bytes and theirs.peak_bytes else None


def side_of_limit(ratio: Estimate, limit: float | None) -> Literal["within", "over", "unsettled"]:
    """Say which side of the limit a ratio's whole interval lies on."""
    low, high = (ratio.mean if end is None else end for end in (ratio.low, ratio.high))
    return "within" if limit is None else "over" if low > limit else "within" if high <= limit else "unsettled"


Standing = Literal["confirmatory", "provisional", "exploratory", "imported"]
Finding = Literal["wins", "loses", "ties", "no better", "less stable", "too costly", "unsettled"]
Obstacle = Literal[
    "untuned",
    "unscored",
    "unfinished",
    "baseline invalid",
    "baseline missing",
    "edge",
    "own edge",
    "pairs",
    "examples missing",
    "unmeasured",
    "time unsettled",
]
Failure = Literal["invalid", "diverges", "time", "memory"]
Flag = Literal["gap", "own edge", "time unsettled", "diverges more"]
_OF_COST = ("time", "memory", "time unsettled", "unmeasured")


@dataclass(frozen=True)
class Reason:
    """One reason against a candidate, or for doubt. `value` is the measurement, and `limit` its threshold."""

    kind: Obstacle | Failure | Doubt | Flag
    baseline: Cell | None = None
    """The baseline in question. For a setting on the edge it is the arm that has it, which may be the candidate."""
    comparison: Comparison | None = None
    value: float | None = None
    limit: float | None = None
    ratio: Estimate | None = None
    """A cost's `value`, with its interval."""
    claim: Outcome | None = None
    """For a doubt, what the interval over seeds alone suggests."""
    unlucky: Cell | None = None
    """For a doubt, the arm whose poor tuning would explain that."""


@dataclass(frozen=True)
class CostRatio:
    """A candidate's step time and peak memory, each divided by a baseline's. One that was not measured is None."""

    baseline: Cell
    time: Estimate | None
    memory: float | None


@dataclass(frozen=True, eq=False)
class Decision:
    """What the scores show about one candidate, against all baselines."""

    cell: Cell
    split: SplitName
    standing: Standing
    comparisons: tuple[Comparison, ...]
    costs: tuple[CostRatio, ...]
    obstacles: tuple[Reason, ...]
    """The evidence that is missing. Any rules out a win."""
    failures: tuple[Reason, ...]
    """What is shown against the candidate, apart from its scores."""
    flags: tuple[Reason, ...]
    """Remarks that do not change the finding."""
    changes: tuple[str, ...] = ()
    """Each way in which the question differs from a look's, as a clause. Any makes the finding exploratory."""

    @property
    def stop(self) -> Stop | None:
        return self.cell.stop

    @property
    def kinds(self) -> set[str]:
        """The kinds of the obstacles, the failures and the doubts."""
        return {reason.kind for reason in (*self.obstacles, *self.failures, *self.doubts)}

    @property
    def has_all_scores(self) -> bool:
        return not any(reason.kind in ("pairs", "unfinished") for reason in self.obstacles)

    @cached_property
    def on_scores(self) -> OnScores | None:
        """What the scores show after every check, whatever the cost and the stability. Nothing, while some are due."""
        return on_scores(map(outcome, self.comparisons)) if self.has_all_scores else None

    @cached_property
    def finding(self) -> Finding:
        """The first finding below that is shown."""
        failed = {reason.kind for reason in self.failures}
        has_rival = any(not found.baseline.no_valid_setting for found in self.costs)
        is_unstable = ("invalid" in failed and has_rival) or ("diverges" in failed and not self.cell.is_on_edge)
        shown: dict[Finding, object] = {
            "loses": self.on_scores == "loses",
            "ties": self.on_scores == "ties",
            "less stable": self.has_all_scores and is_unstable,
            "too costly": failed & {"time", "memory"},
            "no better": self.on_scores == "no better",
            "wins": self.on_scores == "wins" and self.split == "test" and not (self.obstacles or failed),
        }
        return next((finding for finding, is_shown in shown.items() if is_shown), "unsettled")

    @cached_property
    def doubts(self) -> tuple[Reason, ...]:
        """Why the scores show less than their intervals over seeds suggest."""
        if not self.has_all_scores or self.on_scores in ("wins", "loses", "ties"):
            return ()
        on_record = (found for found in self.comparisons if found.has_examples or not found.needs_examples)
        found = [reason for comparison in on_record for reason in _doubts(comparison)]
        return tuple(reason for reason in found if not (self.on_scores and reason.claim in ("better", "no better")))

    @property
    def deciding(self) -> tuple[Comparison, ...]:
        """The comparisons that show a loss, a tie or no better. For any other finding, all of them."""
        own = (found for found in self.comparisons if on_scores([outcome(found)]) == self.finding)
        return tuple(own) if self.finding in ("loses", "ties", "no better") else self.comparisons

    @property
    def faster_than(self) -> tuple[CostRatio, ...]:
        """The costs against each baseline that it ties with, and whose step time it beats by the whole interval."""
        is_tie = self.finding == "ties" and not self.cell.arm.matches_time
        tied = [found.baseline for found in self.deciding if is_tie]
        return tuple(cost for cost in self.costs if cost.baseline in tied and cost.time and (cost.time.high or 1) < 1)

    @cached_property
    def lacks_examples(self) -> bool:
        """Whether the test split is too small for the scores to show anything, whatever the number of seeds."""
        is_on_record = self.has_all_scores and all(found.has_examples for found in self.comparisons)
        return is_on_record and not self.on_scores and lacks_examples(self.comparisons)

    @property
    def without_cost(self) -> "Decision":
        """The decision as it would be with no limit on cost."""
        obstacles, failures = (
            tuple(reason for reason in reasons if reason.kind not in _OF_COST)
            for reasons in (self.obstacles, self.failures)
        )
        return replace(self, obstacles=obstacles, failures=failures)


def decide(group: ComparisonGroup, split: SplitName) -> list[Decision]:
    """Decide on each candidate of a comparison group.

    A candidate that a sequential design stopped is decided among the other arms as they stood at that count of seeds.

    Args:
        group: The last stage of one model, rung and ablation.
        split: The split whose scores decide. A candidate can win only on the test split.
    """
    found: dict[Cell, Decision] = {}
    for count, cells in grouped(group.candidates, lambda cell: len(cell.seeds) if cell.stop else None).items():
        then = group.mapped(methodcaller("first", count)) if count else group
        found |= {decision.cell: decision for decision in decide_some(then, split, cells)}
    return [found[cell] for cell in group.candidates]


def decide_some(group: ComparisonGroup, split: SplitName, cells: Sequence[Cell]) -> list[Decision]:
    """Decide on some of the group's candidates, among all of its arms as they stand."""
    comparisons = grouped(compare_group(group, split, cells), lambda found: found.candidate)
    return [_decision(group, cell, split, tuple(comparisons.get(cell, ()))) for cell in cells]


def _decision(group: ComparisonGroup, cell: Cell, split: SplitName, comparisons: tuple[Comparison, ...]) -> Decision:
    costs = tuple(
        CostRatio(other, time_ratio(cell.cost, other.cost), memory_ratio(cell.cost, other.cost))
        for other in group.baselines
    )
    limits = [reason for cost in costs for reason in _cost_reasons(cell, cost)]
    excesses = [reason for comparison in comparisons for reason in _divergences(comparison)]
    failures = [Reason("invalid")] if cell.no_valid_setting else []
    failures += [reason for reason in (*excesses, *limits) if reason.kind in ("diverges", "time", "memory")]
    flags = [reason for comparison in comparisons for reason in _gaps(comparison)]
    flags += [reason for reason in excesses if reason.kind == "diverges more"]
    obstacles = list(_obstacles(group, cell, split, comparisons))
    obstacles += [Reason("unmeasured")] * any(reason.kind == "unmeasured" for reason in limits)
    shown = on_scores(map(outcome, comparisons))
    for edge, blocks in _edges(group, cell, comparisons, shown, "diverges" in {reason.kind for reason in failures}):
        if blocks or edge.kind == "own edge":
            (obstacles if blocks else flags).append(edge)
    is_in_the_way = shown == "wins" and not failures  # A doubt about the time can only stop a win.
    (obstacles if is_in_the_way else flags).extend(reason for reason in limits if reason.kind == "time unsettled")
    standing: Standing = "provisional" if split == "val" else "exploratory" if group.changes else "confirmatory"
    if "looks" not in cell.rules.holds:
        standing = "imported"
    reasons = tuple(obstacles), tuple(failures), tuple(flags)
    return Decision(cell, split, standing, comparisons, costs, *reasons, group.changes)


def _cost_reasons(cell: Cell, cost: CostRatio) -> Iterator[Reason]:
    """Check the limits that the user set. Where time is matched, a slower step is paid for in steps, and has none."""
    rules, time, memory = cell.rules, cost.time, cost.memory
    most_time = None if cell.arm.matches_time else rules.decision.max_time_ratio
    most_memory = rules.decision.max_memory_ratio
    if time and (side := side_of_limit(time, most_time)) != "within":
        yield Reason("time" if side == "over" else "time unsettled", cost.baseline, None, time.mean, most_time, time)
    if memory and most_memory and memory > most_memory:
        yield Reason("memory", cost.baseline, None, memory, most_memory)
    if "costs" in rules.holds and ((most_time and not time) or (most_memory and not memory)):
        yield Reason("unmeasured")


def _obstacles(
    group: ComparisonGroup, cell: Cell, split: SplitName, comparisons: Sequence[Comparison]
) -> Iterator[Reason]:
    holds = cell.rules.holds
    if split == "val" and "validation" not in holds:
        yield Reason("unscored")
    if group.stage == "swap":
        yield Reason("untuned")
    elif "tuning" in holds and not all(arm.selection.ranking for arm in (cell, *group.baselines)):
        yield Reason("unfinished")
    yield from (Reason("baseline invalid", baseline) for baseline in group.baselines if baseline.no_valid_setting)
    if group.lacks_baseline:
        yield Reason("baseline missing")
    for found in comparisons:
        if found.test.pairs < found.planned_pairs:
            yield Reason("pairs", found.baseline, found, found.test.pairs, found.planned_pairs)
        elif found.needs_examples and not found.has_examples:
            yield Reason("examples missing", found.baseline, found)


def _edges(
    group: ComparisonGroup, cell: Cell, comparisons: Sequence[Comparison], shown: OnScores | None, is_unstable: bool
) -> Iterator[tuple[Reason, bool]]:
    """Yield each arm whose setting is on the edge, and whether that blocks a finding that the scores show or may show.

    A better setting for a baseline could undo a win, and one for the candidate any other finding.
    """
    if not (on_edge := [arm for arm in (*group.baselines, cell) if arm.is_on_edge]):
        return
    otherwise = on_scores(outcome(found, edges=False) for found in comparisons)
    for arm in on_edge:
        if arm is cell:
            yield Reason("own edge", arm), otherwise != "wins" or is_unstable
        else:
            yield Reason("edge", arm), shown is None and otherwise in ("wins", "ties", None)


def _divergences(comparison: Comparison) -> Iterator[Reason]:
    candidate, baseline = comparison.candidate, comparison.baseline
    # In a user's table, arms may have different numbers of seeds, so divergence is compared by its share.
    if candidate.diverged * len(baseline.rows) > baseline.diverged * len(candidate.rows):
        is_shown = diverges_more(comparison) and candidate.arm.name not in baseline.lacks_seeds_of
        kind: Failure | Flag = "diverges" if is_shown else "diverges more"
        yield Reason(kind, baseline, comparison, candidate.diverged, baseline.diverged)


def _doubts(comparison: Comparison) -> Iterator[Reason]:
    """Yield the check that stops each outcome which the interval over seeds suggests, each kind of check once."""
    objections = {claim: objection(comparison, claim) for claims in CLAIMS.values() for claim in claims}
    shown, seen = outcome_of(lambda claim: objections[claim] is None), set()
    for suggested, claims in CLAIMS.items():
        failed = [(claim, found) for claim in claims if (found := objections[claim])]
        if suggested == shown:
            return
        if any(found.kind == "seeds" for _, found in failed):
            continue
        claim, first = failed[0]
        if first.kind != "seeds" and first.kind not in seen:
            seen.add(first.kind)
            arm = claim.unlucky(comparison)
            about = arm if first.kind == "own edge" else comparison.baseline
            yield Reason(first.kind, about, comparison, first.value, first.limit, claim=suggested, unlucky=arm)


def _gaps(comparison: Comparison) -> Iterator[Reason]:
    gap, difference = comparison.baseline.selection.runner_up_gap, comparison.test.difference
    if comparison.test.verdict == "better" and gap is not None and difference is not None and difference < gap:
        yield Reason("gap", comparison.baseline, comparison, difference, gap)
