"""Whether a candidate has earned its place, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.cells import Cell, Panel, Split
from actbench.analysis.comparisons import Comparison
from actbench.analysis.tuning import edge, luck, runner_up_gap
from actbench.records import Study

Outcome = Literal["earned", "not earned", "undecided"]
Standing = Literal["confirmatory", "provisional", "exploratory"]
Obstacle = Literal[
    "untuned", "unscored", "unfinished", "baseline invalid", "edge", "pairs", "examples missing", "unmeasured"
]
Failure = Literal["invalid", "verdict", "examples", "luck", "diverges", "time", "memory"]
Flag = Literal["gap"]


@dataclass(frozen=True)
class Finding:
    """One thing that stands between a candidate and its place. `value` is what was seen, against `limit`."""

    kind: Obstacle | Failure | Flag
    baseline: Cell | None = None
    comparison: Comparison | None = None
    value: float | None = None
    limit: float | None = None


@dataclass(frozen=True, eq=False)
class Decision:
    cell: Cell
    split: Split
    standing: Standing
    comparisons: tuple[Comparison, ...]
    obstacles: tuple[Finding, ...]
    """Why there can be no decision yet."""
    failures: tuple[Finding, ...]
    """The conditions that are not met."""
    flags: tuple[Finding, ...]
    """Doubts that do not change the outcome."""

    @property
    def outcome(self) -> Outcome:
        return "undecided" if self.obstacles else "not earned" if self.failures else "earned"

    @property
    def earned(self) -> bool | None:
        """A place is earned only on the test split, so a provisional success is None, like an undecided case."""
        if self.outcome == "undecided" or (self.outcome == "earned" and self.standing == "provisional"):
            return None
        return self.outcome == "earned"


def decide(study: Study, panel: Panel, split: Split, comparisons: Sequence[Comparison]) -> Iterator[Decision]:
    """One decision for each candidate of a model's last stage, from that panel's comparisons on `split`."""
    standing: Standing = "provisional" if split == "val" else "exploratory" if len(study.looks) > 1 else "confirmatory"
    for cell in panel.candidates:
        own = tuple(comparison for comparison in comparisons if comparison.candidate is cell)
        failures = [Finding("invalid")] if cell.no_valid_setting else []
        failures += [finding for comparison in own for finding in _failures(study, comparison)]
        failures += [finding for baseline in panel.baselines for finding in _overruns(study, cell, baseline)]
        flags = tuple(finding for comparison in own for finding in _flags(comparison))
        yield Decision(
            cell, split, standing, own, tuple(_obstacles(study, panel, cell, split, own)), tuple(failures), flags
        )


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
    study: Study, panel: Panel, cell: Cell, split: Split, comparisons: Sequence[Comparison]
) -> Iterator[Finding]:
    seeds = len(study.manifest.settings.seeds)
    unscored = split == "val" and not study.manifest.data.n_val
    if unscored:
        yield Finding("unscored")
    if panel.stage == "swap":
        yield Finding("untuned")
    elif not all(arm.selection.ranking for arm in (cell, *panel.baselines)):
        yield Finding("unfinished")
    for baseline in panel.baselines if panel.stage == "tuned" else ():
        if baseline.no_valid_setting:
            yield Finding("baseline invalid", baseline)
        elif edge(baseline.selection):
            yield Finding("edge", baseline)
    for comparison in comparisons:
        if comparison.test.pairs < seeds:
            yield Finding("pairs", comparison.baseline, comparison, comparison.test.pairs, seeds)
        elif split == "test" and comparison.test.verdict == "better" and comparison.sample is None:
            yield Finding("examples missing", comparison.baseline, comparison)
    if any(None in cost_ratios(cell, baseline) for baseline in panel.baselines):
        yield Finding("unmeasured")


def _failures(study: Study, comparison: Comparison) -> Iterator[Finding]:
    candidate, baseline, difference = comparison.candidate, comparison.baseline, comparison.test.difference
    if difference is None:
        return
    if comparison.test.verdict != "better":
        yield Finding("verdict", baseline, comparison)
    elif comparison.sample and not comparison.supported:
        yield Finding("examples", baseline, comparison)
    elif candidate.stage == "tuned" and (limit := luck(study, comparison)) is not None and difference <= limit:
        yield Finding("luck", baseline, comparison, difference, limit)
    if candidate.diverged > baseline.diverged:
        yield Finding("diverges", baseline, comparison, candidate.diverged, baseline.diverged)


def _overruns(study: Study, cell: Cell, baseline: Cell) -> Iterator[Finding]:
    limits = study.manifest.settings.decision
    time, memory = cost_ratios(cell, baseline)
    if time is not None and time > limits.max_time_ratio:
        yield Finding("time", baseline, None, time, limits.max_time_ratio)
    if memory is not None and memory > limits.max_memory_ratio:
        yield Finding("memory", baseline, None, memory, limits.max_memory_ratio)


def _flags(comparison: Comparison) -> Iterator[Finding]:
    gap, difference = runner_up_gap(comparison.baseline.selection), comparison.test.difference
    if comparison.test.verdict == "better" and gap is not None and difference is not None and difference < gap:
        yield Finding("gap", comparison.baseline, comparison, difference, gap)
