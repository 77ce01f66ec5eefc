"""Ranks an arm's trials by their validation scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from actbench.records import Arm, RunRecord, Study, Trial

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
