"""Which trial wins an arm's tuning, and so which runs each stage holds."""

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
    """The mean validation metric over the tuning seeds, in the metric's own direction."""


@dataclass(frozen=True)
class Selection:
    """An arm's trials, best first. It is empty until all of the arm's tuning runs have finished."""

    ranking: tuple[TrialScore, ...] = ()
    winner: Trial | None = None
    """None also where every tuning run diverged: the arm has no valid setting."""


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
    """The run's record if it is a result. A crash is none."""
    record = study.runs.get(run_id)
    return record if record and record.status != "crashed" else None


def select(study: Study, arm: Arm) -> Selection:
    """Rank by fewest diverged seeds, then best mean validation score, then smallest learning rate and knobs."""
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
    # Rounding makes equal accuracies tie, whichever seeds they were summed from.
    scores.sort(
        key=lambda s: (s.diverged, -sign * round(s.score, 12), s.trial.learning_rate, sorted(s.trial.knobs.items()))
    )
    return Selection(tuple(scores), scores[0].trial if scores and scores[0].diverged < len(seeds) else None)


def stage_runs(study: Study) -> Iterator[StageRun]:
    """Every run that is known so far, once for each stage that it serves."""
    settings = study.manifest.settings
    for arm in study.manifest.arms:
        yield from (StageRun("swap", arm, arm.swap, seed) for seed in settings.seeds)
        yield from (StageRun("tune", arm, trial, seed) for trial in arm.trials for seed in settings.tune.seeds)
        if winner := select(study, arm).winner:
            yield from (StageRun("tuned", arm, winner, seed) for seed in settings.seeds)


def current_look(study: Study) -> Look | None:
    """The question that the latest config puts to the test set, whether or not it has been asked."""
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
    )
