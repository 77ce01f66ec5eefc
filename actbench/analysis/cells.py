"""Groups a study's runs on the reported seeds by arm and stage, and then into the groups that are compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from actbench.analysis.paired import Estimate, estimate
from actbench.analysis.selection import Selection, current_look, finished, select
from actbench.records import Arm, Cost, Look, RunRecord, Scores, Study, Trial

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
    """The arms that are compared with each other: those of one model, in one stage of the study or of an ablation."""

    ablation: str | None
    model_index: int
    stage: ReportedStage
    cells: tuple[Cell, ...]
    baselines: tuple[Cell, ...]
    """The cells that are baselines, in the order of the config's `baselines`."""

    @property
    def model(self) -> str:
        return self.cells[0].arm.model

    @property
    def reference(self) -> bool:
        """Whether the model has no activation, like `linear`. Its score is shown for context and gets no verdict."""
        return self.cells[0].arm.reference

    @property
    def candidates(self) -> tuple[Cell, ...]:
        return tuple(cell for cell in self.cells if not (cell.arm.baseline or cell.arm.reference))


def asked_look(study: Study) -> Look | None:
    """Return the recorded look at the test set that matches the latest config.

    None means that this config has not been tested, so no test score may be shown. The look may have frozen
    other rules or grids, as long as it scored the same runs.
    """
    current = current_look(study) if study.looks else None
    if current is None:
        return None
    key = current.key
    alike = [look for look in study.looks if look.key == key]
    return next(filter(current.repeats, alike), alike[-1]) if alike else None


def gather(study: Study, look: Look | None) -> tuple[ComparisonGroup, ...]:
    """Build every comparison group, in the config's order, with a model's swap stage before its tuned stage."""
    by_key: dict[tuple[str | None, int, ReportedStage], list[Cell]] = {}
    for arm in study.manifest.arms:
        selection = select(study, arm)
        stages: tuple[ReportedStage, ...] = ("swap", "tuned") if arm.trials else ("swap",)
        for stage in stages:
            cell = _cell(study, look, arm, stage, selection)
            by_key.setdefault((arm.ablation, arm.model_index, stage), []).append(cell)
    places = {name: place for place, name in enumerate(study.manifest.settings.baselines)}
    groups = []
    for key, cells in by_key.items():
        baselines = [cell for cell in cells if cell.arm.baseline and not cell.arm.reference]
        baselines.sort(key=lambda cell: places.get(cell.arm.activation, places.get(cell.arm.name, len(places))))
        groups.append(ComparisonGroup(*key, tuple(cells), tuple(baselines)))
    return tuple(groups)


def _cell(study: Study, look: Look | None, arm: Arm, stage: ReportedStage, selection: Selection) -> Cell:
    trial = arm.swap if stage == "swap" else selection.winner
    ids = {seed: trial.run_id(seed) for seed in sorted(study.manifest.settings.seeds)} if trial else {}
    runs = {seed: record for seed, run_id in ids.items() if (record := finished(study, run_id))}
    tests = {seed: test for seed in runs if look and (test := study.tests.get((look.test_fingerprint, ids[seed])))}
    scores: dict[SplitName, dict[int, Scores]] = {
        "val": {seed: run.val for seed, run in runs.items() if run.val},
        "test": {seed: test.scores for seed, test in tests.items()},
    }
    diverged = sum(run.status == "diverged" or (seed in tests and tests[seed].diverged) for seed, run in runs.items())
    cost = study.profile.costs.get(arm.cost_key) if study.profile else None
    return Cell(arm, stage, trial, selection, runs, scores, diverged, cost)
