"""Luck in tuning: how far a few tuning seeds may mislead the choice of a trial, and when more are needed."""

import math
from collections.abc import Sequence

import numpy as np

from actbench.analysis.comparisons import Comparison
from actbench.analysis.paired import nominal_level, t_quantile


def luck(comparison: Comparison, seeds: int | None = None, tuning_seeds: float | None = None) -> float | None:
    """Return the lead that chance alone would give a candidate with probability `alpha`.

    Chance covers the seeds, the test examples, and an unlucky tuning of the baseline. Tuning measures each trial's
    score with a standard error of the baseline's standard deviation over seeds divided by the square root of the number
    of tuning seeds, so the selected trial may fall short of the best by about that much. More reported seeds do not
    shrink this term.

    Each candidate is another chance of a lucky win, so `alpha` is divided by the number of candidates. It is not
    divided by the number of baselines, because a candidate has to beat them all.

    Args:
        comparison: A candidate against a baseline.
        seeds: The number of reported seeds to assume, if not the present one. Variances are taken to stay as they are.
        tuning_seeds: The number of tuning seeds to assume, in the same way.

    Returns:
        The lead in the metric's units, or None if the baseline was not tuned here or a variance is unknown.
    """
    test, baseline = comparison.test, comparison.baseline
    scores = list(baseline.values("val").values())
    if baseline.stage != "tuned" or test.sd is None or len(scores) < 2:
        return None
    seeds, sample, tail = seeds or test.pairs, comparison.sample, test.alpha / comparison.rivals
    # The test examples stay the same from count to count, so their term keeps alpha in a sequential design.
    level = nominal_level(comparison.candidate.stops, seeds, test.alpha)
    of_tuning = float(np.var(scores, ddof=1)) / (tuning_seeds or baseline.selection.seeds)
    return math.hypot(
        t_quantile(seeds - 1, level / comparison.rivals) * math.sqrt(test.sd**2 / seeds + of_tuning),
        t_quantile(sample.blocks - 1, tail) * math.sqrt(sample.variance) if sample else 0,
    )


def needs_tuning_seeds(comparisons: Sequence[Comparison]) -> bool:
    """Whether a candidate leads every baseline by enough for all of `seeds`, but not for the luck in tuning too.

    Its lead on the test split may be smaller, so a standard error is taken off it for the second condition.
    """
    falls_short = False
    for found in comparisons:
        test, most = found.test, found.candidate.stops[-1]
        with_tuning, without = luck(found, most), luck(found, most, math.inf)
        if test.difference is None or test.sd is None or with_tuning is None or without is None:
            return False
        if test.difference < max(test.margin, without):
            return False
        falls_short |= test.difference - test.sd / math.sqrt(test.pairs) <= with_tuning and without < with_tuning
    return falls_short
