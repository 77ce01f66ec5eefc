"""Speed-ups, and their trend with size. A speed-up is the compute that a baseline needs for a candidate's score.

Where both arms have a rung, the speed-up starts from their own difference there, and the curve only converts that
difference into compute. Whatever the rung does to both arms then cancels.

The interval is Fieller's, and covers both arms' seeds, the seeds behind the curve, and the curve's offsets and bends.
Measured times add their intervals in quadrature, as logarithms. A rung with one or two seeds pools its variance with
the nearest rungs. Where the baseline lacks the rung, or its FLOPs differ by a factor of 1.75 or more, the candidate's
score is read off the curve, with the curve's whole error.

No rung has a figure if the baseline has under three sound rungs, improves by under twice its standard error, or has a
misfit above 50%. One rung has none if a run diverged there, the baseline does not improve there, the score is beyond
the floor or a factor of 1,000 beyond the rungs, or an arm's score is perfect.

The trend is the least-squares slope of log speed-up against log FLOPs over at least three rungs. Holm's family for it
is every pair of a candidate and a baseline on one model's ladder.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from actbench.analysis.paired import Estimate, holm, t_quantile
from actbench.analysis.scaling_curve import (
    FEWEST_RUNGS,
    FREEDOM,
    REACH,
    Curve,
    Mean,
    Rung,
    Runs,
    Transform,
    gain,
    joint_freedom,
    mean_of,
    with_pooled_variance,
)

MOST_MISFIT = 0.5
_SAME_RUNG = math.log(1.75)  # Arms whose FLOPs differ by more are not taken to share the rung's offset.
EXACT_TIME = "the measured time has no interval, and counts as exact"
_FARTHEST = f"a factor of {math.exp(REACH):,.0f} in compute"
_NEAR = 1e-4  # Positions that are closer than this, in log FLOPs, count as one.


@dataclass(frozen=True)
class Fit:
    """A baseline's curve, or the reason why it has none that gives speed-ups."""

    baseline: str
    transform: Transform
    rungs: tuple[str, ...]
    """The rungs that were fitted, from small to large. One on which the baseline diverged is left out."""
    curve: Curve | None = None
    reason: str | None = None

    @property
    def exponent(self) -> float | None:
        return self.curve.law.exponent if self.curve else None

    @property
    def floor(self) -> float | None:
        """The score that the curve approaches, if it levels off. A few rungs determine it only loosely."""
        floor = self.curve.law.floor if self.curve else None
        return None if floor is None else float(self.transform.to_score(np.array(floor)))

    def score(self, flops: ArrayLike) -> np.ndarray:
        """Return the fitted score at these FLOPs, in the metric's own units."""
        assert self.curve is not None
        return self.transform.to_score(self.curve.law.loss(np.log(np.asarray(flops, np.float64))))


@dataclass(frozen=True, eq=False)
class Errors:
    """The error of the logarithm of a speed-up, in the parts that a trend has to combine differently."""

    variance: float
    """The variance that belongs to this rung alone."""
    freedom: float
    curve: np.ndarray
    """The error that comes from the curve, and so is shared between rungs, as a row for `Curve.covariance`."""


@dataclass(frozen=True)
class Speedup:
    """A candidate against a baseline on one rung. Above 1, the candidate saves compute or time."""

    activation: str
    baseline: str
    rung: str
    flops: float | None
    """The candidate's training FLOPs."""
    alpha: float
    compute: Estimate | None = None
    time: Estimate | None = None
    extrapolated: bool = False
    """Whether the candidate's score lies beyond those of the baseline's rungs."""
    reason: str | None = None
    """Why there is no figure."""
    note: str | None = None
    """What a reader has to know about a figure's interval."""
    errors: Errors | None = field(default=None, repr=False, compare=False)


def fit_baseline(rungs: Sequence[Rung], baseline: str, transform: Transform) -> Fit:
    """Fit the baseline's curve to the rungs on which it has scores and did not diverge."""
    trained = [rung for rung in rungs if baseline in rung.arms and rung.arms[baseline].scores]
    usable = [rung for rung in trained if not _diverged(rung.arms[baseline], transform)]
    usable.sort(key=lambda rung: rung.arms[baseline].flops)
    fit = Fit(baseline, transform, tuple(rung.name for rung in usable))
    positions = [math.log(rung.arms[baseline].flops) for rung in usable]
    if (sizes := int((np.diff(positions, prepend=-np.inf) > _NEAR).sum())) < FEWEST_RUNGS:
        reason = f"a curve needs {FEWEST_RUNGS} rungs of different compute, and {baseline} has {sizes}"
        lost = ", ".join(rung.name for rung in trained if rung.name not in fit.rungs)
        return replace(fit, reason=f"{reason} besides {lost}, where it diverged" if lost else reason)
    means = [mean_of(list(transform.losses(rung.arms[baseline]).values())) for rung in usable]
    curve = Curve(positions, with_pooled_variance(means, positions))
    if not curve.falls:
        return replace(fit, reason=f"more compute does not help {baseline}: it does not clearly improve up the ladder")
    if (curve.misfit or 0) > MOST_MISFIT:
        reason = f"the curve fits {baseline} badly: its rungs lie off it by {curve.misfit:.0%} of the step between them"
        return replace(fit, curve=curve, reason=reason)
    return replace(fit, curve=curve)


def speedups(rungs: Sequence[Rung], candidate: str, fit: Fit, alpha: float, resolution: float = 0) -> list[Speedup]:
    """Compute the candidate's speed-up over one baseline on each rung. `resolution` is a score's smallest step."""
    obstacles = {rung.name: _obstacle(rung, candidate, fit) for rung in rungs}
    ready = [rung for rung in rungs if not obstacles[rung.name]]
    anchored = [rung for rung in ready if _shares_rung(rung, candidate, fit)]
    losses = {rung.name: fit.transform.losses(rung.arms[candidate]) for rung in ready}

    def pooled(own: Sequence[Rung], means: Sequence[Mean]) -> dict[str, Mean]:
        positions = [math.log(rung.arms[candidate].flops) for rung in own]
        return {rung.name: mean for rung, mean in zip(own, with_pooled_variance(means, positions), strict=True)}

    levels = pooled(ready, [mean_of(list(losses[rung.name].values())) for rung in ready])
    gains = pooled(
        anchored,
        [gain(losses[rung.name], fit.transform.losses(rung.arms[fit.baseline]), resolution) for rung in anchored],
    )
    found = []
    for rung in rungs:
        runs = rung.arms.get(candidate)
        level = runs.alpha if runs and runs.alpha else alpha
        blank = Speedup(candidate, fit.baseline, rung.name, runs.flops if runs else None, level)
        if obstacles[rung.name]:
            found.append(replace(blank, reason=obstacles[rung.name]))
        elif rung.name in gains:
            found.append(_timed(_from_gain(blank, fit, gains[rung.name]), rung))
        else:
            found.append(_timed(_from_level(blank, fit, levels[rung.name]), rung))
    return found


def _diverged(runs: Runs, transform: Transform) -> int:
    return max(runs.diverged, sum(not math.isfinite(loss) for loss in transform.losses(runs).values()))


def _obstacle(rung: Rung, candidate: str, fit: Fit) -> str | None:
    """Say what rules out a speed-up on this rung, before any is computed."""
    for name in (candidate, fit.baseline):
        if (runs := rung.arms.get(name)) and runs.scores:
            if count := _diverged(runs, fit.transform):
                return f"{name} diverged in {count} of {max(count, len(runs.scores))} runs on this rung"
            if fit.transform.best is not None and min(runs.scores.values()) >= fit.transform.best:
                return f"{name} has the best possible score on this rung, which more compute cannot improve"
        elif name == candidate:
            return f"{name} has no scores on this rung"
    return fit.reason


def _shares_rung(rung: Rung, candidate: str, fit: Fit) -> bool:
    return (
        rung.name in fit.rungs
        and abs(math.log(rung.arms[candidate].flops / rung.arms[fit.baseline].flops)) < _SAME_RUNG
    )


def _from_gain(blank: Speedup, fit: Fit, lead: Mean) -> Speedup:
    """Follow the curve from the baseline's own rung until it has fallen by the candidate's lead."""
    assert fit.curve is not None
    curve, index = fit.curve, fit.rungs.index(blank.rung)
    position, loss = float(curve.positions[index]), curve.losses[index]
    blank = replace(blank, extrapolated=_beyond(curve, loss - lead.value))
    smaller, larger = curve.losses[curve.positions < position - _NEAR], curve.losses[curve.positions > position + _NEAR]
    no_help = f"more compute does not help {fit.baseline}"
    if smaller.size and loss >= smaller.min():
        return replace(blank, reason=f"{no_help}: a smaller rung scores at least as well")
    if lead.value > 0 and larger.size and loss <= larger.min():
        return replace(blank, reason=f"{no_help}: no larger rung scores better")
    if not _within_reach(curve, reached := position + curve.law.distance(position, lead.value)):
        return _out_of_reach(blank)

    # The relative error of the curve's fall between the two positions. With no lead, it is that of the slope.
    other = reached if abs(reached - position) > _NEAR else position + _NEAR
    fall = float(curve.law.loss(position) - curve.law.loss(other))
    relative = (curve.error_at(position) - curve.error_at(other)) / fall
    doubt = t_quantile(FREEDOM, blank.alpha / 2) ** 2 * float(curve.covariance(relative))
    if doubt >= 1:
        reason = f"it is not clear that more compute helps {fit.baseline} here: its curve is too flat or too uneven"
        return replace(blank, reason=reason)
    if not lead.freedom:
        return _figure(blank, curve, lead, [reached])
    # Fieller's interval for a ratio. It leaves out a fall of 0 exactly where the rung's own t-test does.
    half = t_quantile(lead.freedom, blank.alpha / 2) * lead.error
    root = math.sqrt(doubt * lead.value**2 + (1 - doubt) * half**2)
    ends = [position + curve.law.distance(position, (lead.value + side * root) / (1 - doubt)) for side in (-1, 1)]
    slope = float(curve.law.slope(reached))
    errors = Errors((lead.error / slope) ** 2, lead.freedom, relative * lead.value / slope)
    return _figure(replace(blank, errors=errors), curve, lead, [reached, *ends])


def _from_level(blank: Speedup, fit: Fit, loss: Mean) -> Speedup:
    """Read the candidate's loss off the curve. No offset cancels, so the interval has to include one."""
    assert fit.curve is not None
    assert blank.flops is not None
    curve, law, own = fit.curve, fit.curve.law, math.log(blank.flops)
    note = f"{fit.baseline} has no rung of this size, so the figure rests on its curve alone"
    blank = replace(blank, extrapolated=_beyond(curve, loss.value), note=note)
    if blank.extrapolated and loss.value < curve.losses.min() < curve.losses[-1]:
        return replace(blank, note=None, reason=f"more compute does not help {fit.baseline} beyond its best rung")
    if not _within_reach(curve, reached := law.position + law.distance(law.position, law.level - loss.value)):
        return _out_of_reach(blank)
    if not loss.freedom:
        return _figure(blank, curve, loss, [reached])
    # The curve's error differs along the interval, so take the larger of those at the estimate and at 1.
    row = max(curve.error_at(reached), curve.error_at(own), key=lambda each: float(curve.covariance(each)))
    offset = curve.offset_variance(own)
    half = math.hypot(
        t_quantile(loss.freedom, blank.alpha / 2) * loss.error,
        t_quantile(FREEDOM, blank.alpha / 2) * math.sqrt(float(curve.covariance(row)) + offset),
    )
    slope = float(law.slope(reached))
    errors = Errors((loss.error**2 + offset) / slope**2, loss.freedom, -row / slope)
    ends = [reached + law.distance(reached, side * half) for side in (-1, 1)]
    return _figure(replace(blank, errors=errors), curve, loss, [reached, *ends])


def _figure(blank: Speedup, curve: Curve, noise: Mean, positions: Sequence[float]) -> Speedup:
    """Complete a speed-up from the log FLOPs that the baseline needs, followed by the ends of their interval if any."""
    assert blank.flops is not None
    if not all(_within_reach(curve, position) for position in positions):
        reason = f"the interval has no end within {_FARTHEST} of {blank.baseline}'s rungs"
        return replace(blank, reason=reason, note=None, errors=None)
    notes = [blank.note] if blank.note else []
    notes += ["one seed gives no interval"] * (not noise.freedom)
    notes += ["the variance over seeds is pooled with that of the nearest rungs"] * noise.borrowed
    outside = not curve.positions[0] - 1e-9 <= positions[0] <= curve.positions[-1] + 1e-9
    compute = Estimate(*(math.exp(position - math.log(blank.flops)) for position in positions))
    return replace(blank, compute=compute, extrapolated=blank.extrapolated or outside, note="; ".join(notes) or None)


def _beyond(curve: Curve, loss: float) -> bool:
    return not curve.losses.min() <= loss <= curve.losses.max()


def _within_reach(curve: Curve, position: float) -> bool:
    return bool(curve.positions[0] - REACH <= position <= curve.positions[-1] + REACH)


def _out_of_reach(blank: Speedup) -> Speedup:
    reason = f"{blank.baseline}'s curve does not reach this score within {_FARTHEST} of its rungs"
    return replace(blank, extrapolated=True, reason=reason, note=None)


def _timed(found: Speedup, rung: Rung) -> Speedup:
    """Add the time speed-up: the compute speed-up, times the ratio of the arms' FLOPs per second on this rung."""
    ours, theirs = rung.arms[found.activation], rung.arms.get(found.baseline)
    if not (found.compute and ours.seconds and theirs and theirs.seconds):
        return found
    mean = found.compute.mean * (ours.flops / ours.seconds.mean) / (theirs.flops / theirs.seconds.mean)
    if found.compute.half_width is None:
        return replace(found, time=Estimate(mean))
    compute = found.compute
    if ours.seconds.half_width is None or theirs.seconds.half_width is None:
        found = replace(found, note=f"{found.note}; {EXACT_TIME}" if found.note else EXACT_TIME)
    down, up = zip(_log_widths(compute), _log_widths(theirs.seconds), _log_widths(ours.seconds)[::-1], strict=True)
    return replace(found, time=Estimate(mean, mean / math.exp(math.hypot(*down)), mean * math.exp(math.hypot(*up))))


def _log_widths(value: Estimate) -> tuple[float, float]:
    """Return how far the interval reaches down and up, as logarithms. A value with no interval counts as exact."""
    if value.low is None or value.high is None:
        return 0.0, 0.0
    up = math.log(value.high / value.mean)
    return math.log(value.mean / value.low) if value.low > 0 else up, up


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
    """How a candidate's compute speed-up over one baseline changes with size: its slope in log-log coordinates."""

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
    """Fit a line to one candidate's speed-ups over one baseline. `with_directions` then names it."""
    points = [(each.flops, each.compute.mean, each.errors, each) for each in speedups if each.compute and each.errors]
    if fit.curve is None or len({point[0] for point in points}) < FEWEST_SPEEDUPS:
        reason = f"a trend needs speed-ups with intervals at {FEWEST_SPEEDUPS} sizes, and has {len(points)}"
        return Trend(candidate, fit.baseline, alpha, reason=fit.reason or reason)
    flops, values, errors, used = zip(*sorted(points, key=lambda point: point[0] or 0), strict=True)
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


def with_directions(family: Sequence[Trend], alpha: float) -> list[Trend]:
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
