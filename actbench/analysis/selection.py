"""Selects the best trial of each arm's tuning, and lists the runs of each stage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from actbench.records import Arm, Look, RunRecord, Study, TestedArm, Trial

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


def select(study: Study, arm: Arm) -> Selection:
    """Rank the arm's trials by fewest diverged seeds, then best mean validation score, then smallest rate and knobs."""
    metric, seeds = study.manifest.metric, study.manifest.settings.tune.seeds
    scores = []
    for trial in arm.trials:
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
    return Selection(tuple(scores), scores[0].trial if scores and scores[0].diverged < len(seeds) else None)


def stage_runs(study: Study) -> Iterator[StageRun]:
    """Yield each run once for each stage that it serves. An arm's tuned runs appear once it has a best trial."""
    settings = study.manifest.settings
    for arm in study.manifest.arms:
        yield from (StageRun("swap", arm, arm.swap, seed) for seed in settings.seeds)
        yield from (StageRun("tune", arm, trial, seed) for trial in arm.trials for seed in settings.tune.seeds)
        if winner := select(study, arm).winner:
            yield from (StageRun("tuned", arm, winner, seed) for seed in settings.seeds)


def current_look(study: Study) -> Look | None:
    """Describe the test-set evaluation that the latest config calls for, whether or not it has been done.

    Returns None if the data has no test split.
    """
    manifest, decision = study.manifest, study.manifest.settings.decision
    if manifest.data.test_fingerprint is None:
        return None
    arms = [
        TestedArm(
            stage=stage,
            runs={seed: trial.run_id(seed) for seed in manifest.settings.seeds},
            **arm.model_dump(include=set(TestedArm.model_fields)),
        )
        for arm in manifest.arms
        for stage, trial in (("swap", arm.swap), ("tuned", select(study, arm).winner))
        if trial
    ]
    return Look(
        test_fingerprint=manifest.data.test_fingerprint,
        metric=manifest.metric,
        margin=decision.margin,
        alpha=decision.alpha,
        arms=tuple(arms),
    ).frozen(manifest)
