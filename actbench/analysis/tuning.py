"""Diagnostics of an arm's tuning: a best rate at the grid's edge, selection noise, and sensitivity to the rate."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from actbench.analysis.boundaries import nominal_level
from actbench.analysis.cells import Cell
from actbench.analysis.comparisons import Comparison, stops_of
from actbench.analysis.paired import t_quantile
from actbench.analysis.selection import Selection
from actbench.records import RunRecord, Study


@dataclass(frozen=True)
class Sensitivity:
    """Learning-rate sensitivity (Wortsman et al. 2023).

    It is the mean over trials of min(loss, initial loss), minus the same quantity for the best trial.
    """

    value: float
    best_loss: float


def edge(selection: Selection) -> Literal["lowest", "highest", "only"] | None:
    """Say whether the best trial has the lowest, the highest or the only learning rate that was tried."""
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


def luck(
    study: Study, comparison: Comparison, seeds: int | None = None, tuning_seeds: float | None = None
) -> float | None:
    """Return the lead that chance alone would give a candidate with probability `alpha`.

    Chance covers the seeds, the test examples, and an unlucky tuning of the baseline. Tuning measures each trial's
    score with a standard error of the baseline's spread over seeds divided by the square root of the number of tuning
    seeds, so the selected trial may fall short of the best by about that much. More reported seeds do not shrink this
    term.

    Each candidate is another chance of a lucky win, so `alpha` is divided by the number of candidates. It is not
    divided by the number of baselines, because a candidate has to beat them all.

    `seeds` and `tuning_seeds` give the lead that it would be with so many, if the spreads stayed as they are.
    """
    test = comparison.test
    scores = list(comparison.baseline.values("val", study.manifest.metric).values())
    if test.spread is None or len(scores) < 2:
        return None
    seeds, sample, tail = seeds or test.pairs, comparison.sample, test.alpha / comparison.rivals
    # The test examples stay the same from count to count, so their term keeps alpha in a sequential design.
    level = nominal_level(stops_of(study, comparison.candidate), seeds, test.alpha)
    of_tuning = float(np.var(scores, ddof=1)) / (tuning_seeds or comparison.baseline.selection.seeds)
    return math.hypot(
        t_quantile(seeds - 1, level / comparison.rivals) * math.sqrt(test.spread**2 / seeds + of_tuning),
        t_quantile(sample.blocks - 1, tail) * math.sqrt(sample.variance) if sample else 0,
    )


def expected_best(selection: Selection) -> tuple[float, ...]:
    """Return the expected validation score of the best of k trials, for k = 1, 2, and so on.

    The k trials are drawn without replacement from those that were run.
    """
    scores = np.array([score.score for score in selection.screened])
    total, best = len(scores), []
    for drawn in range(1, total + 1):
        # The chance that the trial of each rank wins, built as a running product so that no binomial overflows.
        ranks = np.arange(total - drawn)
        chances = drawn / total * np.cumprod(np.r_[1.0, (total - drawn - ranks) / (total - 1 - ranks)])
        best.append(float(chances @ scores[: len(chances)]))
    return tuple(best)


def sensitivity(study: Study, cell: Cell) -> Sensitivity | None:
    """Compute the learning-rate sensitivity of the validation loss, or None until the arm's tuning has finished."""
    seeds = study.manifest.settings.tune.seeds
    losses = [
        fmean(_capped_loss(study.runs[score.trial.run_id(seed)]) for seed in seeds) for score in cell.selection.ranking
    ]
    return Sensitivity(max(0.0, fmean(losses) - min(losses)), min(losses)) if losses else None


def _capped_loss(run: RunRecord) -> float:
    return min(scores.metrics["loss"] for scores in (run.val, run.initial_val) if scores)
