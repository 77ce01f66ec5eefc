"""Whether a speed-up grows, fades or holds with size: the slope of its logarithm against log FLOPs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from actbench.analysis.paired import Estimate, holm, t_quantile
from actbench.analysis.rungs import joint_freedom
from actbench.analysis.scaling_curve import FREEDOM
from actbench.analysis.speedups import Fit, Speedup

Direction = Literal["grows", "fades", "holds", "unsettled"]
FEWEST_SPEEDUPS = 3
_CURVE_FREEDOM = 3  # Offsets that happen to look like curvature leave no residuals and tilt the slope: a heavy tail.
HOLDS_WITHIN = 1.05
HOLDS_RULE = (
    "A speed-up holds if its slope's whole interval lies within a factor of "
    f"{HOLDS_WITHIN} either way for each tenfold of compute."
)


@dataclass(frozen=True)
class Trend:
    activation: str
    baseline: str
    alpha: float
    """The level of the slope's interval: the strictest of those of its rungs."""
    rungs: tuple[str, ...] = ()
    """The rungs that have a speed-up with an interval, from small to large. The trend says nothing of other sizes."""
    flops: tuple[float, float] | None = None
    """The candidate's FLOPs on the first and the last of those rungs."""
    extrapolated: bool = False
    """Whether any of those speed-ups is extrapolated."""
    slope: Estimate | None = None
    trend: Direction = "unsettled"
    reason: str | None = None
    """Why the trend is unsettled."""
    p: float | None = None
    p_holm: float | None = None
    family: int = 1
    """The number of trends that Holm's correction covers."""

    @property
    def per_tenfold(self) -> Estimate | None:
        """The factor by which the speed-up changes for each tenfold of compute."""
        if self.slope is None or self.slope.low is None or self.slope.high is None:
            return None
        return Estimate(*(10 ** min(end, 300) for end in (self.slope.mean, self.slope.low, self.slope.high)))


def trend(candidate: str, speedups: Sequence[Speedup], fit: Fit, alpha: float) -> Trend:
    """Fit a line to one candidate's speed-ups over one baseline. `settled` then gives it a direction."""
    points = [
        (each.flops, each.compute.mean, each.errors, each)
        for each in speedups
        if each.flops and each.compute and each.errors
    ]
    if fit.curve is None or len({point[0] for point in points}) < FEWEST_SPEEDUPS:
        reason = f"a trend needs speed-ups with intervals at {FEWEST_SPEEDUPS} sizes, and has {len(points)}"
        return Trend(candidate, fit.baseline, alpha, reason=fit.reason or reason)
    flops, values, errors, used = zip(*sorted(points, key=lambda point: point[0]), strict=True)
    x, y = (np.log(each) - np.log(each).mean() for each in (np.array(flops, float), np.array(values)))
    weights = x / (x @ x)
    slope = float(weights @ y)
    own = np.array([error.variance for error in errors])
    shared = fit.curve.covariance(np.array([error.curve for error in errors]))

    # Speed-ups that scatter about the line by more than their errors explain, as uneven tuning makes them, widen it.
    leftover = np.eye(len(x)) - 1 / len(x) - np.outer(x, weights)
    excess = max(0.0, y @ leftover @ y - np.trace(leftover @ (np.diag(own) + shared))) / (len(x) - 2)
    parts = [*(weights**2 * own), max(0.0, weights @ shared @ weights), excess * (weights @ weights)]
    freedom = joint_freedom(parts, [*(error.freedom for error in errors), _CURVE_FREEDOM, FREEDOM])
    error, level = max(math.sqrt(sum(parts)), 1e-12), min(each.alpha for each in used)
    half = t_quantile(freedom, level / 2) * error
    return Trend(
        candidate,
        fit.baseline,
        level,
        tuple(each.rung for each in used),
        (flops[0], flops[-1]),
        any(each.extrapolated for each in used),
        Estimate(slope, slope - half, slope + half),
        p=2 * float(special.stdtr(freedom, -abs(slope) / error)),
    )


def settled(family: Sequence[Trend], alpha: float) -> list[Trend]:
    """Apply Holm's correction over `family`, and give each trend its direction.

    A sequential design tests at a level below `alpha`, so its p-value is first scaled up by the same factor.
    """
    adjusted = holm([None if each.p is None else each.p * max(1, alpha / each.alpha) for each in family])
    found = [replace(each, p_holm=p, family=len(family)) for each, p in zip(family, adjusted, strict=True)]
    return [_with_direction(each, alpha) for each in found]


def _with_direction(found: Trend, alpha: float) -> Trend:
    change = found.per_tenfold
    if change is None or change.low is None or change.high is None or found.p_holm is None:
        return found
    has_no_change = change.low <= 1 <= change.high
    if found.p_holm < alpha and not has_no_change:
        return replace(found, trend="grows" if change.mean > 1 else "fades")
    if change.low >= 1 / HOLDS_WITHIN and change.high <= HOLDS_WITHIN:
        return replace(found, trend="holds")
    if has_no_change:
        return replace(found, reason="the slope's interval includes 0, and is too wide to say that the speed-up holds")
    return replace(found, reason=f"the slope is not significant after Holm's correction for {found.family} trends")
