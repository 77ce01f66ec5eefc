"""Ranks each arm's trials, and groups a study's reported runs by arm and stage into the groups that are compared."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.paired import Estimate, estimate
from actbench.records import Arm, Cost, Look, Place, RunRecord, Scores, Study, Trial

Stage = Literal["swap", "tune", "tuned"]


@dataclass(frozen=True)
class TrialScore:
    trial: Trial
    diverged: int
    score: float
    """The mean validation metric over the tuning seeds. Its sign is not flipped where lower is better."""


@dataclass(frozen=True)
class Selection:
    """An arm's trials, best first. It is empty until all of the arm's tuning runs have finished."""

    ranking: tuple[TrialScore, ...] = ()
    winner: Trial | None = None
    """The best trial. None while tuning is unfinished, and if every tuning run diverged."""
    seeds: int = 0
    """The number of tuning seeds on which the winner was chosen."""
    screened: tuple[TrialScore, ...] = ()
    """The ranking on `tune.seeds` alone, before leading trials got more."""


@dataclass(frozen=True)
class StageRun:
    stage: Stage
    arm: Arm
    trial: Trial
    seed: int

    @property
    def id(self) -> str:
        return self.trial.run_id(self.seed)


def finished(study: Study, run_id: str) -> RunRecord | None:
    """Return the run's record if it completed or diverged, and None if it is pending or crashed."""
    record = study.runs.get(run_id)
    return record if record and record.status != "crashed" else None


def rank(study: Study, trials: Sequence[Trial], seeds: Sequence[int]) -> Selection:
    """Rank the trials by fewest diverged seeds, then best mean validation score, then smallest rate and knobs."""
    metric, scores = study.manifest.metric, []
    for trial in trials:
        records = [record for seed in seeds if (record := finished(study, trial.run_id(seed)))]
        values = [record.val.metrics[metric] for record in records if record.val]
        if len(values) < len(seeds):
            return Selection()
        diverged = sum(record.status == "diverged" for record in records)
        scores.append(TrialScore(trial, diverged, math.fsum(values) / len(values)))
    sign = study.manifest.metric_definition.sign
    # Rounding makes equal accuracies tie even if their floating-point sums differ in the last bits.
    scores.sort(
        key=lambda s: (s.diverged, -sign * round(s.score, 12), s.trial.learning_rate, sorted(s.trial.knobs.items()))
    )
    winner = scores[0].trial if scores and scores[0].diverged < len(seeds) else None
    return Selection(tuple(scores), winner, len(seeds), tuple(scores))


SplitName = Literal["val", "test"]
ReportedStage = Literal["swap", "tuned"]


@dataclass(frozen=True, eq=False)
class Cell:
    """The results of one arm in one stage (swap or tuned), on the reported seeds."""

    arm: Arm
    stage: ReportedStage
    trial: Trial | None
    """The learning rate and knobs that the runs used.

    In the tuned stage it is None until tuning has finished, and stays None if every tuning run diverged.
    """
    selection: Selection
    seeds: tuple[int, ...]
    """The seeds that it is reported on, finished or not."""
    runs: Mapping[int, RunRecord]
    """The finished runs, by seed."""
    scores: Mapping[SplitName, Mapping[int, Scores]]
    diverged: int
    """The number of runs that diverged in training, or whose outputs on the test split were not finite."""
    cost: Cost | None

    @property
    def no_valid_setting(self) -> bool:
        return self.trial is None and bool(self.selection.ranking)

    def values(self, split: SplitName, metric: str) -> dict[int, float]:
        return {seed: scores.metrics[metric] for seed, scores in self.scores[split].items() if metric in scores.metrics}

    def estimate(self, split: SplitName, metric: str, alpha: float) -> Estimate | None:
        return estimate(list(self.values(split, metric).values()), alpha)


@dataclass(frozen=True, eq=False)
class ComparisonGroup:
    """The arms that are compared with each other: those of one model, rung and ablation, in one stage."""

    cells: tuple[Cell, ...]
    baselines: tuple[Cell, ...]
    """The cells that are baselines, in the order of the config's `baselines`."""

    @property
    def place(self) -> Place:
        return self.cells[0].arm.place

    @property
    def ablation(self) -> str | None:
        return self.place.ablation

    @property
    def rung(self) -> str | None:
        return self.place.rung

    @property
    def stage(self) -> ReportedStage:
        return self.cells[0].stage

    @property
    def setting(self) -> str:
        return self.cells[0].arm.setting

    @property
    def model(self) -> str:
        return self.cells[0].arm.model

    @property
    def reference(self) -> bool:
        """Whether the model has no activation, like `linear`. Its score is shown for context and gets no verdict."""
        return self.cells[0].arm.reference

    @property
    def is_faulty(self) -> bool:
        """Whether a fault of an earlier release made some arm's runs wrong. Nothing is then concluded in the group."""
        return any(cell.arm.fault for cell in self.cells)

    @property
    def candidates(self) -> tuple[Cell, ...]:
        return tuple(cell for cell in self.cells if not (cell.arm.baseline or cell.arm.reference))


def cell_of(study: Study, look: Look | None, arm: Arm, stage: ReportedStage, selection: Selection, count: int) -> Cell:
    """The arm's results on the first `count` of the study's seeds. Without a look it has no test scores."""
    trial, seeds = arm.swap if stage == "swap" else selection.winner, study.manifest.settings.seeds[:count]
    ids = {seed: trial.run_id(seed) for seed in sorted(seeds)} if trial else {}
    runs = {seed: record for seed, run_id in ids.items() if (record := finished(study, run_id))}
    tests = {seed: test for seed in runs if look and (test := study.tests.get((look.test_fingerprint, ids[seed])))}
    scores: dict[SplitName, dict[int, Scores]] = {
        "val": {seed: run.val for seed, run in runs.items() if run.val},
        "test": {seed: test.scores for seed, test in tests.items()},
    }
    diverged = sum(run.status == "diverged" or (seed in tests and tests[seed].diverged) for seed, run in runs.items())
    cost = study.profile.costs.get(arm.cost_key) if study.profile else None
    return Cell(arm, stage, trial, selection, seeds, runs, scores, diverged, cost)


def group_of(study: Study, cells: Sequence[Cell]) -> ComparisonGroup:
    by_arm = {id(cell.arm): cell for cell in cells}
    baselines = study.manifest.baselines(cell.arm for cell in cells)
    return ComparisonGroup(tuple(cells), tuple(by_arm[id(arm)] for arm in baselines))
