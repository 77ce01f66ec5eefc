"""What an arm's trials say beyond their winner."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from actbench.analysis.cells import Cell
from actbench.analysis.comparisons import Comparison
from actbench.analysis.paired import t_quantile
from actbench.analysis.selection import Selection
from actbench.records import RunRecord, Study


@dataclass(frozen=True)
class Sensitivity:
    """The mean over the trials of min(loss, initial loss), minus the best trial's (Wortsman et al. 2023)."""

    value: float
    best_loss: float


def edge(selection: Selection) -> Literal["lowest", "highest", "only"] | None:
    """Which end of the rates tried the winner is at, if any. This holds for a grid and for quasi-random trials."""
    if selection.winner is None:
        return None
    rates = [score.trial.learning_rate for score in selection.ranking]
    if min(rates) == max(rates):
        return "only"
    rate = selection.winner.learning_rate
    return "lowest" if rate == min(rates) else "highest" if rate == max(rates) else None


def runner_up_gap(selection: Selection) -> float | None:
    """The distance in validation score between the two best trials."""
    return abs(selection.ranking[0].score - selection.ranking[1].score) if len(selection.ranking) > 1 else None


def luck(study: Study, comparison: Comparison) -> float | None:
    """The win that seeds, test examples and an unlucky tuning of the baseline give in a share `alpha` of studies.

    Tuning knows each trial's score only to the baseline's seed spread over the root of the number of tuning seeds, so
    the setting that it chose may fall short of the best by about that. More reported seeds do not shrink this term.
    Each candidate is another chance of a lucky win, so they divide `alpha` among them. Baselines do not, because a
    candidate has to beat them all.
    """
    test, settings = comparison.test, study.manifest.settings
    scores = list(comparison.baseline.values("val", study.manifest.metric).values())
    if test.spread is None or len(scores) < 2:
        return None
    variance = test.spread**2 / test.pairs + float(np.var(scores, ddof=1)) / len(settings.tune.seeds)
    sample, tail = comparison.sample, test.alpha / comparison.rivals
    return math.hypot(
        t_quantile(test.pairs - 1, tail) * math.sqrt(variance),
        t_quantile(sample.blocks - 1, tail) * math.sqrt(sample.variance) if sample else 0,
    )


def expected_best(selection: Selection) -> tuple[float, ...]:
    """The mean validation score of the winner among 1, 2, ... trials, drawn from those tried without replacement."""
    scores = np.array([score.score for score in selection.ranking])
    total, best = len(scores), []
    for drawn in range(1, total + 1):
        # The chance that the trial of each rank wins, built as a running product so that no binomial overflows.
        ranks = np.arange(total - drawn)
        chances = drawn / total * np.cumprod(np.r_[1.0, (total - drawn - ranks) / (total - 1 - ranks)])
        best.append(float(chances @ scores[: len(chances)]))
    return tuple(best)


def sensitivity(study: Study, cell: Cell) -> Sensitivity | None:
    """On the validation loss. None until the arm's tuning has finished."""
    seeds = study.manifest.settings.tune.seeds
    losses = [
        fmean(_capped_loss(study.runs[score.trial.run_id(seed)]) for seed in seeds) for score in cell.selection.ranking
    ]
    return Sensitivity(max(0.0, fmean(losses) - min(losses)), min(losses)) if losses else None


def _capped_loss(run: RunRecord) -> float:
    return min(scores.metrics["loss"] for scores in (run.val, run.initial_val) if scores)
