"""Whether a candidate has earned its place, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.comparisons import Comparison
from actbench.analysis.tuning import edge, luck, runner_up_gap
from actbench.records import Study

Outcome = Literal["earned", "not earned", "undecided"]
Evidence = Literal["confirmatory", "provisional", "exploratory"]
Obstacle = Literal[
    "untuned", "unscored", "unfinished", "baseline invalid", "edge", "pairs", "examples missing", "unmeasured"
]
Failure = Literal["invalid", "verdict", "examples", "luck", "diverges", "time", "memory"]
Flag = Literal["gap"]


@dataclass(frozen=True)
class Reason:
    """One reason against a candidate, or for doubt. `value` is the measurement, and `limit` its threshold."""

    kind: Obstacle | Failure | Flag
    baseline: Cell | None = None
    comparison: Comparison | None = None
    value: float | None = None
    limit: float | None = None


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
        failures += [finding for baseline in group.baselines for finding in _overruns(study, cell, baseline)]
        flags = tuple(finding for comparison in own for finding in _flags(comparison))
        obstacles = tuple(_obstacles(study, group, cell, split, own))
        yield Decision(cell, split, standing, own, obstacles, tuple(failures), flags, changes)


def cost_ratios(cell: Cell, baseline: Cell) -> tuple[float | None, float | None]:
    """Step time and peak memory, as multiples of the baseline's."""
    ours, theirs = cell.cost, baseline.cost
    if ours is None or theirs is None:
        return None, None
    return (
        ours.step_seconds / theirs.step_seconds if ours.step_seconds and theirs.step_seconds else None,
        ours.peak_bytes / theirs.peak_bytes if ours.peak_bytes and theirs.peak_bytes else None,
    )


def _obstacles(
    study: Study, group: ComparisonGroup, cell: Cell, split: SplitName, comparisons: Sequence[Comparison]
) -> Iterator[Reason]:
    seeds = len(study.manifest.settings.seeds)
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
    if any(None in cost_ratios(cell, baseline) for baseline in group.baselines):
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


def _overruns(study: Study, cell: Cell, baseline: Cell) -> Iterator[Reason]:
    limits = study.manifest.settings.decision
    time, memory = cost_ratios(cell, baseline)
    if time is not None and time > limits.max_time_ratio:
        yield Reason("time", baseline, None, time, limits.max_time_ratio)
    if memory is not None and memory > limits.max_memory_ratio:
        yield Reason("memory", baseline, None, memory, limits.max_memory_ratio)


def _flags(comparison: Comparison) -> Iterator[Reason]:
    gap, difference = runner_up_gap(comparison.baseline.selection), comparison.test.difference
    if comparison.test.verdict == "better" and gap is not None and difference is not None and difference < gap:
        yield Reason("gap", comparison.baseline, comparison, difference, gap)
