"""Decides whether each candidate has earned its place, and how many seeds a sequential design needs for that.

It is replayed from the stored test scores each time, so it continues after any interruption with no state of its own.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName, group_of
from actbench.analysis.comparisons import Comparison
from actbench.analysis.paired import Estimate
from actbench.analysis.tuning import edge, luck, runner_up_gap
from actbench.records import Cost, Study

LEVEL = 0.01
"""Lower than a study's alpha, because a ratio that is near its limit is measured and tested up to four times."""
BETWEEN_PROCESSES = 0.1
"""How far a ratio moves from one process to the next, with the layout of memory, however many rounds each takes.

Its standard deviation was 2% to 8% among the quickstart's arms.
"""


def time_ratio(ours: Cost | None, theirs: Cost | None) -> Estimate | None:
    """The ratio of the median step times. It has no interval if the profile did not keep its rounds.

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


def side(ratio: Estimate, limit: float) -> Literal["within", "over", "unsettled"]:
    """Which side of the limit the whole interval lies on."""
    low, high = (ratio.mean if end is None else end for end in (ratio.low, ratio.high))
    return "over" if low > limit else "within" if high <= limit else "unsettled"


Outcome = Literal["earned", "not earned", "undecided"]
Evidence = Literal["confirmatory", "provisional", "exploratory", "imported"]
Finding = Literal["wins", "loses", "ties", "too costly", "less stable", "unsettled"]
Stop = Literal["found", "out of reach", "test split", "cap"]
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
    cell: Cell
    split: SplitName
    standing: Evidence
    comparisons: tuple[Comparison, ...]
    obstacles: tuple[Reason, ...]
    """Why there can be no decision yet."""
    failures: tuple[Reason, ...]
    """The conditions that are not met."""
    flags: tuple[Reason, ...]
    """Doubts that do not change the outcome."""
    changes: tuple[str, ...] = ()
    """What makes it exploratory: each way in which its question differs from a look's, as a clause."""
    stop: Stop | None = None
    """Why a sequential design gave it no more seeds."""

    @property
    def kinds(self) -> set[str]:
        return {reason.kind for reason in (*self.obstacles, *self.failures)}

    @property
    def has_all_scores(self) -> bool:
        return not self.kinds & {"pairs", "unfinished"}

    @property
    def finding(self) -> Finding:
        """The first of these that is shown. Nothing about scores is shown while some are still to come."""
        verdicts = {comparison.test.verdict for comparison in self.comparisons if self.has_all_scores}
        shown: dict[Finding, object] = {
            "loses": "worse" in verdicts,
            "ties": "equivalent" in verdicts,
            "less stable": self.has_all_scores and self.kinds & {"diverges", "invalid"},
            "too costly": self.kinds & {"time", "memory"},
            "wins": self.earned,
        }
        return next((finding for finding, is_shown in shown.items() if is_shown), "unsettled")

    @property
    def outcome(self) -> Outcome:
        return "undecided" if self.obstacles else "not earned" if self.failures else "earned"

    @property
    def earned(self) -> bool | None:
        """Whether the candidate earned its place.

        None if it is undecided, or has passed only on the validation split, since a place is earned on the test split.
        """
        if self.outcome == "undecided" or (self.outcome == "earned" and self.standing == "provisional"):
            return None
        return self.outcome == "earned"


def decide(
    study: Study, group: ComparisonGroup, split: SplitName, comparisons: Sequence[Comparison], changes: tuple[str, ...]
) -> Iterator[Decision]:
    """Decide on each candidate of `group`, which is a model's last stage, from its comparisons on `split`."""
    standing: Evidence = "provisional" if split == "val" else "exploratory" if changes else "confirmatory"
    for cell in group.candidates:
        own = tuple(comparison for comparison in comparisons if comparison.candidate is cell)
        failures = [Reason("invalid")] if cell.no_valid_setting else []
        failures += [finding for comparison in own for finding in _failures(study, comparison)]
        costs = [reason for baseline in group.baselines for reason in cost_reasons(study, cell, baseline)]
        failures += [reason for reason in costs if reason.kind != "time unsettled"]
        flags = [finding for comparison in own for finding in _flags(comparison)]
        flags += [Reason("own edge", cell)] if group.stage == "tuned" and edge(cell.selection) else []
        obstacles = list(_obstacles(study, group, cell, split, own))
        # A doubt about the time decides nothing for a candidate that fails anyway.
        if not any(reason.kind == "time" for reason in costs):
            (flags if failures else obstacles).extend(reason for reason in costs if reason.kind == "time unsettled")
        yield Decision(cell, split, standing, own, tuple(obstacles), tuple(failures), tuple(flags), changes)


def cost_reasons(study: Study, cell: Cell, baseline: Cell) -> Iterator[Reason]:
    """Where time is matched, a slower step is paid for in steps, and has no limit."""
    limits = study.manifest.settings.decision
    time, memory = time_ratio(cell.cost, baseline.cost), memory_ratio(cell.cost, baseline.cost)
    if time and not cell.arm.timing and (found := side(time, limits.max_time_ratio)) != "within":
        kind: Failure | Flag = "time" if found == "over" else "time unsettled"
        yield Reason(kind, baseline, None, time.mean, limits.max_time_ratio, time)
    if memory is not None and memory > limits.max_memory_ratio:
        yield Reason("memory", baseline, None, memory, limits.max_memory_ratio)


def _obstacles(
    study: Study, group: ComparisonGroup, cell: Cell, split: SplitName, comparisons: Sequence[Comparison]
) -> Iterator[Reason]:
    seeds = len(cell.seeds)
    unscored = split == "val" and not study.manifest.data.n_val
    if unscored:
        yield Reason("unscored")
    if group.stage == "swap":
        yield Reason("untuned")
    elif not all(arm.selection.ranking for arm in (cell, *group.baselines)):
        yield Reason("unfinished")
    for baseline in group.baselines if group.stage == "tuned" else ():
        if baseline.no_valid_setting:
            yield Reason("baseline invalid", baseline)
        elif edge(baseline.selection):
            yield Reason("edge", baseline)
    for comparison in comparisons:
        if comparison.test.pairs < seeds:
            yield Reason("pairs", comparison.baseline, comparison, comparison.test.pairs, seeds)
        elif split == "test" and comparison.test.verdict == "better" and comparison.sample is None:
            yield Reason("examples missing", comparison.baseline, comparison)
    if not all(ratio(cell.cost, other.cost) for other in group.baselines for ratio in (time_ratio, memory_ratio)):
        yield Reason("unmeasured")


def _failures(study: Study, comparison: Comparison) -> Iterator[Reason]:
    candidate, baseline, difference = comparison.candidate, comparison.baseline, comparison.test.difference
    if difference is None:
        return
    if comparison.test.verdict != "better":
        yield Reason("verdict", baseline, comparison)
    elif comparison.sample and not comparison.supported:
        yield Reason("examples", baseline, comparison)
    elif candidate.stage == "tuned" and (limit := luck(study, comparison)) is not None and difference <= limit:
        yield Reason("luck", baseline, comparison, difference, limit)
    if candidate.diverged > baseline.diverged:
        yield Reason("diverges", baseline, comparison, candidate.diverged, baseline.diverged)


def _flags(comparison: Comparison) -> Iterator[Reason]:
    gap, difference = runner_up_gap(comparison.baseline.selection), comparison.test.difference
    if comparison.test.verdict == "better" and gap is not None and difference is not None and difference < gap:
        yield Reason("gap", comparison.baseline, comparison, difference, gap)


_FOR_GOOD = {"edge", "baseline invalid", "invalid", "time", "memory"}
"""What stands against a win whatever further seeds show."""


@dataclass(frozen=True)
class Settlement:
    group: ComparisonGroup
    """Each arm on the seeds that it has reached."""
    decisions: tuple[Decision, ...] | None = None
    """Each as it stood when its candidate stopped. None unless a design with interim counts has run to its end."""
    waiting: bool = False
    """Whether the design has asked for scores that are still missing."""


def settle(
    study: Study,
    counts: Sequence[int],
    cells_at: Callable[[int], list[Cell]],
    decide: Callable[[ComparisonGroup], Iterable[Decision]],
    stop_of: Callable[[Decision], Stop | None],
) -> Settlement:
    """Go from count to count until every candidate has stopped. Baselines go on while any candidate does."""
    stopped: dict[int, Decision] = {}
    for count in counts:
        cells = [stopped[index].cell if index in stopped else cell for index, cell in enumerate(cells_at(count))]
        group = group_of(study, cells)
        if any(cell.trial and len(cell.scores["test"]) < len(cell.seeds) for cell in cells):
            return Settlement(group, waiting=True)
        for decision in decide(group):
            if (index := cells.index(decision.cell)) not in stopped and (stop := stop_of(decision)):
                stopped[index] = replace(decision, stop=stop)
        if len(stopped) == len(group.candidates):
            break
    return Settlement(group, tuple(stopped[index] for index in sorted(stopped)))


def stop_of(study: Study, decision: Decision) -> Stop | None:
    """Why a candidate needs no more seeds, or None if it does."""
    most, comparisons = study.manifest.seed_counts(decision.cell.arm)[-1], decision.comparisons
    left = most - len(decision.cell.seeds)
    # What else may be missing, such as a measurement of its cost, does not come with seeds.
    if decision.finding in ("loses", "ties") or not decision.failures:
        return "found"
    if lacks_examples(decision):
        return "test split"
    excess = max((decision.cell.diverged - found.baseline.diverged for found in comparisons), default=0)
    if not left:
        return "cap"
    if decision.kinds & _FOR_GOOD or excess > left or any(_is_hopeless(study, found, most) for found in comparisons):
        return "out of reach"
    return None


def lacks_examples(decision: Decision) -> bool:
    """Whether all that stands against it is the uncertainty over test examples, and that alone exceeds its lead."""
    blocked = [reason.comparison for reason in decision.failures if reason.kind == "examples" and reason.comparison]
    is_alone = all(reason.kind == "examples" for reason in decision.failures)
    return is_alone and any((found.test.difference or 0) <= found.over_examples for found in blocked)


def _is_hopeless(study: Study, comparison: Comparison, most: int) -> bool:
    """Whether the top of the interval is too small a lead for a win, and all seeds would give no other verdict."""
    test = comparison.test
    needed = max(test.margin, (comparison.candidate.stage == "tuned" and luck(study, comparison, most)) or 0)
    if test.high is None or test.high >= needed:
        return False
    return test.verdict == "better" or (test.seeds_needed or most + 1) > most
