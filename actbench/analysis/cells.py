"""Turns a study's records into the rows and cells of its score table."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from actbench.analysis.jackknife import leave_out
from actbench.analysis.scores import (
    Cell,
    ComparisonGroup,
    Evidence,
    ReportedStage,
    Row,
    Rules,
    ScoredArm,
    Selection,
    Stage,
)
from actbench.records import Arm, Look, RunRecord, Study, Trial

_CACHED_VALUES = 2**23


@dataclass(frozen=True)
class StageRun:
    """One run that a stage of the study needs, whether or not it has been trained."""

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


class Reader:
    """Reads scores from a study's records. Test scores are read only if a look is given, and are that look's."""

    def __init__(self, study: Study, look: Look | None = None) -> None:
        manifest = study.manifest
        holds = frozenset(kind for kind in get_args(Evidence) if kind != "validation" or manifest.data.n_val)
        tune = manifest.settings.tune
        screening = len(tune.seeds) if tune.revision > 1 and len(tune.seed_counts) > 1 else None
        self.rules = Rules(manifest.metric_definition, manifest.settings.decision, holds, screening)
        self._study, self._fingerprint = study, look.test_fingerprint if look else None
        self._arms: dict[int, ScoredArm] = {}
        # A jackknife may have a value for each test example, so a large study keeps only those that it is comparing.
        in_use = (len(manifest.settings.baselines) + 2) * len(manifest.settings.seeds)
        kept = max(in_use, _CACHED_VALUES // max(1, manifest.data.n_test))
        self._jackknife = functools.lru_cache(kept)(functools.partial(_jackknife, study, self._fingerprint))

    def row(self, run: StageRun) -> Row:
        name = run.id
        record, done = self._study.runs.get(name), finished(self._study, name)
        test = None
        if done and self._fingerprint is not None and run.stage != "tune":
            test = self._study.tests.get((self._fingerprint, name))
        return Row(
            self._scored(run.arm),
            run.stage,
            run.seed,
            status=record.status if record else "pending",
            val=done.val if done else None,
            test=test.scores if test else None,
            diverged=bool((done and done.status == "diverged") or (test and test.diverged)),
            id=name,
            trial=run.trial,
            record=record,
        )

    def group(
        self, arms: Sequence[Arm], selections: Sequence[Selection], stage: ReportedStage, count: int
    ) -> ComparisonGroup:
        """Return the results of arms that are compared, on the first `count` of the study's seeds."""
        cells = {id(arm): self._cell(arm, found, stage, count) for arm, found in zip(arms, selections, strict=True)}
        baselines = self._study.manifest.baselines(arms)
        return ComparisonGroup(tuple(cells.values()), tuple(cells[id(arm)] for arm in baselines))

    def _cell(self, arm: Arm, selection: Selection, stage: ReportedStage, count: int) -> Cell:
        manifest, profile = self._study.manifest, self._study.profile
        trial, seeds = arm.swap if stage == "swap" else selection.winner, manifest.settings.seeds[:count]
        runs = [StageRun(stage, arm, trial, seed) for seed in sorted(seeds)] if trial else []
        rows = {run.seed: self.row(run) for run in runs if finished(self._study, run.id)}
        counts = manifest.seed_counts(arm)
        return Cell(
            self.rules,
            self._scored(arm),
            stage,
            seeds,
            rows,
            # Only an arm's last stage gets more seeds.
            stops=counts[:1] if stage == "swap" and arm.trials else counts,
            key=(trial.key, frozenset(manifest.seeds(arm))) if trial else None,
            cost=profile.costs.get(arm.cost_key) if profile else None,
            plan=arm,
            trial=trial,
            selection=selection,
            jackknife=lambda seed: self._jackknife(rows[seed].id),
        )

    def _scored(self, arm: Arm) -> ScoredArm:
        if id(arm) not in self._arms:
            self._arms[id(arm)] = ScoredArm(
                name=arm.name,
                activation=arm.activation,
                model=arm.model,
                written_model=self._study.manifest.settings.models[arm.model_index],
                group_key=arm.group_key,
                baseline=arm.baseline,
                model_key=arm.model_key,
                activation_key=arm.activation_key,
                steps=arm.steps,
                total_flops=arm.total_flops,
                params=arm.params,
                reference=arm.reference,
                matches_time=bool(arm.timing),
                fault=arm.fault,
            )
        return self._arms[id(arm)]


def _jackknife(study: Study, fingerprint: str | None, run_id: str) -> np.ndarray | None:
    """Compute a run's test metric with each block of examples left out in turn, if its examples are on record."""
    metric = study.manifest.metric_definition
    columns = None if fingerprint is None else metric.needed(study.test_examples(fingerprint, run_id))
    return leave_out(metric, columns, study.manifest.data.task == "language") if columns else None
