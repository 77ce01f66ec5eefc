"""The decision rule: from a comparison group's scores and costs to each candidate's finding.

It is the same for a study and for `judge`. A condition applies where the score table holds its evidence.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Literal

import numpy as np

from actbench.analysis.comparisons import Comparison, compare_group
from actbench.analysis.luck import luck
from actbench.analysis.paired import Estimate
from actbench.analysis.scores import Cell, ComparisonGroup, SplitName, Stop, grouped
from actbench.records import Cost

LEVEL = 0.01
"""The level of a time ratio's interval. It is low because a ratio near its limit is tested up to four times."""
BETWEEN_PROCESSES = 0.1
"""How far a ratio moves from one process to the next, with the layout of memory, however many rounds each takes.

Its standard deviation was 2% to 8% among the quickstart's arms.
"""


def time_ratio(ours: Cost | None, theirs: Cost | None) -> Estimate | None:
    """Divide the median step times. The ratio has no interval if the profile did not keep its rounds.

    The interval is the sign test's for the median ratio within a round, which a few disturbed rounds do not move.
    """
    if ours is None or theirs is None or not (ours.step_seconds and theirs.step_seconds):
        return None
    ratio, rounds = ours.step_seconds / theirs.step_seconds, min(len(ours.rounds), len(theirs.rounds))
    if rounds < 2:
        return Estimate(ratio)
    if ours is theirs:
        return Estimate(ratio, ratio, ratio)
    from scipy import special

    logs = np.sort(np.log(np.divide(ours.rounds[:rounds], theirs.rounds[:rounds])))
    outside = max(0, int(np.sum(special.bdtr(np.arange(rounds), rounds, 0.5) <= LEVEL / 2)) - 1)
    middle = float(np.median(logs))
    low = math.exp(middle - math.hypot(middle - logs[outside], BETWEEN_PROCESSES))
    high = math.exp(middle + math.hypot(logs[-1 - outside] - middle, BETWEEN_PROCESSES))
    return Estimate(ratio, min(low, ratio), max(high, ratio))


def memory_ratio(ours: Cost | None, theirs: Cost | None) -> float | None:
    return ours.peak_bytes / theirs.peak_bytes if ours and theirs and ours.peak_bytes and theirs.peak_bytes else None


def side_of_limit(ratio: Estimate, limit: float | None) -> Literal["within", "over", "unsettled"]:
    """Say which side of the limit a ratio's whole interval lies on."""
    low, high = (ratio.mean if end is None else end for end in (ratio.low, ratio.high))
    return "within" if limit is None else "over" if low > limit else "within" if high <= limit else "unsettled"


Standing = Literal["confirmatory", "provisional", "exploratory", "imported"]
Finding = Literal["wins", "loses", "ties", "too costly", "less stable", "unsettled"]
Obstacle = Literal[
    "untuned",
    "unscored",
    "unfinished",
    "baseline invalid",
    "baseline missing",
    "edge",
    "pairs",
    "examples missing",
    "unmeasured",
    "time unsettled",
]
Failure = Literal["invalid", "verdict", "examples", "luck", "diverges", "time", "memory"]
Flag = Literal["gap", "own edge", "time unsettled"]


@dataclass(frozen=True)
class Reason:
    """One reason against a candidate, or for doubt. `value` is the measurement, and `limit` its threshold."""

    kind: Obstacle | Failure | Flag
    baseline: Cell | None = None
    comparison: Comparison | None = None
    value: float | None = None
    limit: float | None = None
    ratio: Estimate | None = None
    """A cost's `value`, with its interval."""


@dataclass(frozen=True, eq=False)
class Decision:
    """What the scores show about one candidate, against all baselines."""

    cell: Cell
    split: SplitName
    standing: Standing
    comparisons: tuple[Comparison, ...]
    obstacles: tuple[Reason, ...]
    """Why there can be no win yet, whatever the scores."""
    failures: tuple[Reason, ...]
    """The conditions for a win that are not met."""
    flags: tuple[Reason, ...]
    """Doubts that do not change the finding."""
    changes: tuple[str, ...] = ()
    """Each way in which the question differs from a look's, as a clause. Any makes the finding exploratory."""

    @property
    def stop(self) -> Stop | None:
        return self.cell.stop

    @property
    def kinds(self) -> set[str]:
        """The kinds of all that stands against a win. It is empty if the candidate meets every condition."""
        return {reason.kind for reason in (*self.obstacles, *self.failures)}

    @property
    def has_all_scores(self) -> bool:
        return not self.kinds & {"pairs", "unfinished"}

    @property
    def finding(self) -> Finding:
        """The first finding below that is shown. Scores show nothing while some are still to come."""
        verdicts = {comparison.test.verdict for comparison in self.comparisons if self.has_all_scores}
        shown: dict[Finding, object] = {
            "loses": "worse" in verdicts,
            "ties": "equivalent" in verdicts,
            "less stable": self.has_all_scores and self.kinds & {"diverges", "invalid"},
            "too costly": self.kinds & {"time", "memory"},
            "wins": not self.kinds and self.split == "test",
        }
        return next((finding for finding, is_shown in shown.items() if is_shown), "unsettled")

    @property
    def lacks_examples(self) -> bool:
        """Whether only the uncertainty over test examples stands against a win, and that alone exceeds the lead."""
        blocked = [reason.comparison for reason in self.failures if reason.kind == "examples" and reason.comparison]
        is_alone = len(blocked) == len(self.failures)
        return is_alone and any((found.test.difference or 0) <= found.over_examples for found in blocked)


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
    costs = [reason for baseline in group.baselines for reason in _cost_reasons(cell, baseline)]
    failures = [Reason("invalid")] if cell.no_valid_setting else []
    failures += [reason for comparison in comparisons for reason in _failures(comparison)]
    failures += [reason for reason in costs if reason.kind != "time unsettled"]
    flags = [reason for comparison in comparisons for reason in _flags(comparison)]
    flags += [Reason("own edge", cell)] if cell.stage == "tuned" and cell.selection.edge else []
    obstacles = list(_obstacles(group, cell, split, comparisons))
    # A doubt about the time decides nothing for a candidate that fails anyway. Beside a time that is over the limit,
    # it is mentioned only if the user gave the times.
    if "costs" not in cell.rules.holds or not any(reason.kind == "time" for reason in costs):
        (flags if failures else obstacles).extend(reason for reason in costs if reason.kind == "time unsettled")
    if group.lacks_baseline:
        obstacles.append(Reason("baseline missing"))
    standing: Standing = "provisional" if split == "val" else "exploratory" if group.changes else "confirmatory"
    if "looks" not in cell.rules.holds:
        standing = "imported"
    return Decision(cell, split, standing, comparisons, tuple(obstacles), tuple(failures), tuple(flags), group.changes)


def _cost_reasons(cell: Cell, baseline: Cell) -> Iterator[Reason]:
    """Check the limits on cost. Where time is matched, a slower step is paid for in steps, and has no limit."""
    limits = cell.rules.decision
    time, memory = time_ratio(cell.cost, baseline.cost), memory_ratio(cell.cost, baseline.cost)
    if time and not cell.arm.matches_time and (found := side_of_limit(time, limits.max_time_ratio)) != "within":
        kind: Failure | Flag = "time" if found == "over" else "time unsettled"
        yield Reason(kind, baseline, None, time.mean, limits.max_time_ratio, time)
    if memory is not None and limits.max_memory_ratio and memory > limits.max_memory_ratio:
        yield Reason("memory", baseline, None, memory, limits.max_memory_ratio)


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
    for baseline in group.baselines if group.stage == "tuned" else ():
        if baseline.no_valid_setting:
            yield Reason("baseline invalid", baseline)
        elif baseline.selection.edge:
            yield Reason("edge", baseline)
    for found in comparisons:
        if found.test.pairs < found.planned_pairs:
            yield Reason("pairs", found.baseline, found, found.test.pairs, found.planned_pairs)
        elif found.needs_examples and found.test.verdict == "better" and found.sample is None:
            yield Reason("examples missing", found.baseline, found)
    ratios = (ratio(cell.cost, other.cost) for other in group.baselines for ratio in (time_ratio, memory_ratio))
    if "costs" in holds and not all(ratios):
        yield Reason("unmeasured")


def _failures(comparison: Comparison) -> Iterator[Reason]:
    candidate, baseline, difference = comparison.candidate, comparison.baseline, comparison.test.difference
    if difference is None:
        return
    if comparison.test.verdict != "better":
        yield Reason("verdict", baseline, comparison)
    elif comparison.sample and not comparison.supported:
        yield Reason("examples", baseline, comparison)
    elif (limit := luck(comparison)) is not None and difference <= limit:
        yield Reason("luck", baseline, comparison, difference, limit)
    # In a user's table, arms may have different numbers of seeds, so divergence is compared by its share.
    if candidate.diverged * len(baseline.seeds) > baseline.diverged * len(candidate.seeds):
        yield Reason("diverges", baseline, comparison, candidate.diverged, baseline.diverged)


def _flags(comparison: Comparison) -> Iterator[Reason]:
    gap, difference = comparison.baseline.selection.runner_up_gap, comparison.test.difference
    if comparison.test.verdict == "better" and gap is not None and difference is not None and difference < gap:
        yield Reason("gap", comparison.baseline, comparison, difference, gap)


_FOR_GOOD = {"edge", "baseline invalid", "invalid", "time", "memory"}
"""What stands against a win whatever further seeds show."""


def stop_of(decision: Decision) -> Stop | None:
    """Say why a sequential design gives this candidate no more seeds, or return None if it needs more."""
    most, comparisons = decision.cell.stops[-1], decision.comparisons
    left = most - len(decision.cell.seeds)
    # What else may be missing, such as a measurement of its cost, does not come with seeds.
    if decision.finding in ("loses", "ties") or not decision.failures:
        return "found"
    if decision.lacks_examples:
        return "test split"
    excess = max((decision.cell.diverged - found.baseline.diverged for found in comparisons), default=0)
    if not left:
        return "cap"
    if decision.kinds & _FOR_GOOD or excess > left or any(_is_hopeless(found, most) for found in comparisons):
        return "out of reach"
    return None


def _is_hopeless(comparison: Comparison, most: int) -> bool:
    """Whether the top of the interval is too small a lead for a win, and all seeds would give no other verdict."""
    test = comparison.test
    if test.high is None or test.high >= max(test.margin, luck(comparison, most) or 0):
        return False
    return test.verdict == "better" or (test.seeds_needed or most + 1) > most
