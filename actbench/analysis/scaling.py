"""The analysis of one model's ladder: each baseline's curve, the speed-ups on each rung, and their trends."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from actbench.analysis.rungs import Rung, Transform
from actbench.analysis.speedups import Fit, Speedup, fit_baseline, speedups
from actbench.analysis.trends import Trend, settled, trend
from actbench.errors import InputError


@dataclass(frozen=True)
class Scaling:
    rungs: tuple[Rung, ...]
    transform: Transform
    fits: Mapping[str, Fit]
    speedups: tuple[Speedup, ...]
    """One for each candidate, baseline and rung, in that order."""
    trends: tuple[Trend, ...]
    """One for each candidate and baseline. Together they are the family of Holm's correction."""


def analyse_scaling(
    rungs: Sequence[Rung],
    candidates: Sequence[str],
    baselines: Sequence[str],
    transform: Transform,
    alpha: float = 0.05,
    resolution: float = 0,
) -> Scaling:
    """Compute the speed-ups and trends of one ladder. `resolution` is the smallest step of a score, as in `paired`."""
    _check(rungs)
    fits = {baseline: fit_baseline(rungs, baseline, transform) for baseline in baselines}
    found: list[Speedup] = []
    trends = []
    for candidate, fit in product(candidates, fits.values()):
        found += (own := speedups(rungs, candidate, fit, alpha, resolution))
        trends.append(trend(candidate, own, fit, alpha))
    return Scaling(tuple(rungs), transform, fits, tuple(found), tuple(settled(trends, alpha)))


def leave_one_out(
    rungs: Sequence[Rung], baseline: str, transform: Transform, alpha: float = 0.05
) -> tuple[Speedup, ...]:
    """Leave each of the baseline's rungs out of the fit in turn, and treat it as a candidate.

    The true speed-up is 1, so an interval that misses 1 shows a curve that is trusted too much. This needs four rungs.
    """
    _check(rungs)
    found = []
    for index, rung in enumerate(rungs):
        if baseline in rung.arms:
            fit = fit_baseline([*rungs[:index], *rungs[index + 1 :]], baseline, transform)
            found.append(replace(speedups(rungs, baseline, fit, alpha)[index], time=None))
    return tuple(found)


def _check(rungs: Sequence[Rung]) -> None:
    for name, count in Counter(rung.name for rung in rungs).items():
        if count > 1:
            raise InputError(f"{count} rungs are named {name!r}. Give each rung a name of its own")
    for rung in rungs:
        for name, runs in rung.arms.items():
            for quantity, value in (("FLOPs", runs.flops), ("seconds", runs.seconds.mean if runs.seconds else 1)):
                if not 0 < value < math.inf:
                    raise InputError(f"the {quantity} of {name} on rung {rung.name} must be above 0, and are {value!r}")
