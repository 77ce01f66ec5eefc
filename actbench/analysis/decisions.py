"""Decides whether each candidate has earned its place, and lists what stands against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.comparisons import Comparison
from actbench.analysis.costs import memory_ratio, side, time_ratio
from actbench.analysis.paired import Estimate
from actbench.analysis.tuning import edge, luck, runner_up_gap
from actbench.records import Study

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
