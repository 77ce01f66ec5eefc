"""An arm's time and memory as multiples of a baseline's. Time is measured, so it has an interval."""

import math
from typing import Literal

import numpy as np

from actbench.analysis.paired import Estimate
from actbench.records import Cost

LEVEL = 0.01
"""Lower than a study's alpha, because a ratio that is near its limit is measured and tested up to four times."""
BETWEEN_PROCESSES = 0.1
"""How far a ratio moves from one process to the next, with the layout of memory, however many rounds each takes.

Its standard deviation was 2% to 8% among the quickstart's arms.
"""


def time_ratio(ours: Cost | None, theirs: Cost | None) -> Estimate | None:
    """The ratio of the median step times. It has no interval if the profile did not keep its rounds.

    The interval is the sign test's for the median ratio within a round, which a few disturbed rounds do not move.
    """
    if ours is None or theirs is None or not (ours.step_seconds and theirs.step_seconds):
        return None
    ratio, rounds = ours.step_seconds / theirs.step_seconds, min(len(ours.rounds), len(theirs.rounds))
    if rounds < 2:
        return Estimate(ratio)
    if ours is theirs:
        return Estimate(ratio, ratio, ratio)
    from scipy import special

    logs = np.sort(np.log(np.divide(ours.rounds[:rounds], theirs.rounds[:rounds])))
    outside = max(0, int(np.sum(special.bdtr(np.arange(rounds), rounds, 0.5) <= LEVEL / 2)) - 1)
    middle = float(np.median(logs))
    low = math.exp(middle - math.hypot(middle - logs[outside], BETWEEN_PROCESSES))
    high = math.exp(middle + math.hypot(logs[-1 - outside] - middle, BETWEEN_PROCESSES))
    return Estimate(ratio, min(low, ratio), max(high, ratio))


def memory_ratio(ours: Cost | None, theirs: Cost | None) -> float | None:
    return ours.peak_bytes / theirs.peak_bytes if ours and theirs and ours.peak_bytes and theirs.peak_bytes else None


def side(ratio: Estimate, limit: float) -> Literal["within", "over", "unsettled"]:
    """Which side of the limit the whole interval lies on."""
    low, high = (ratio.mean if end is None else end for end in (ratio.low, ratio.high))
    return "over" if low > limit else "within" if high <= limit else "unsettled"
