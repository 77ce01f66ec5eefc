"""What the figures of a ladder show. `scaling_drawing` turns these descriptions into pictures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from actbench.analysis.ladder import Scaling
from actbench.analysis.paired import Estimate, estimate
from actbench.analysis.scaling_curve import Runs
from actbench.report import numbers
from actbench.report.figures.palette import Style

_MOST_CANDIDATES = 3  # More bands than this hide each other.
_SPREAD = "Arms are moved a little apart sideways."


@dataclass(frozen=True)
class Mark:
    """An arm's value on one rung."""

    rung: str
    size: float
    """The rung's FLOPs or parameters."""
    value: Estimate | None
    """None leaves a gap in the line."""
    hollow: bool = False
    diverged: bool = False


@dataclass(frozen=True)
class Track:
    label: str
    style: Style
    marks: Sequence[Mark]
    line: Literal["joined", "band", "none"] = "joined"
    """Whether a line joins the marks, and whether their intervals are a band or bars."""
    curve: tuple[Sequence[float], Sequence[float]] | None = None
    """The sizes and values of a fitted curve."""
    remark: str = ""


@dataclass(frozen=True)
class SizeChart:
    name: str
    """The chart's file name without a suffix."""
    title: str
    x_label: str
    y_label: str
    tracks: Sequence[Track]
    log_y: bool = False
    hollow: str = ""
    """What a hollow mark means."""
    parity: bool = False
    """Whether the values are ratios, which are read against a line at 1."""
    spread: bool = False
    """Whether to move the arms a little apart, because their marks would hide each other."""
    frame: Sequence[Track] = field(default=(), repr=False)
    """The tracks that set the axes, so that a chart split into several figures has the same axes in each."""


def score_charts(scaling: Scaling, styles: Mapping[str, Style], measure: str, alpha: float) -> list[SizeChart]:
    """Each arm's score against FLOPs, with each baseline's fitted curve. `measure` is such as "test loss"."""
    tracks = []
    for name in dict.fromkeys([*scaling.fits, *(trend.activation for trend in scaling.trends)]):
        own = [(rung.name, rung.arms[name]) for rung in scaling.rungs if name in rung.arms]
        track = Track(name, styles[name], [_score(rung, runs, alpha) for rung, runs in own if runs.scores], "none")
        if (fit := scaling.fits.get(name)) and fit.curve:
            flops = np.exp(np.linspace(fit.curve.places[0], fit.curve.places[-1], 60))
            remark = "badly fitted curve" if fit.reason else "fitted curve"
            track = replace(track, remark=remark, curve=(flops.tolist(), fit.score(flops).tolist()))
        tracks.append(track)
    return _sheets(SizeChart("scaling", "Quality against compute", "training FLOPs", measure, tracks))


def speedup_charts(scaling: Scaling, styles: Mapping[str, Style]) -> list[SizeChart]:
    """The speed-ups over each baseline against FLOPs, in compute and, where it was measured, in time."""
    return [chart for baseline in scaling.fits for chart in _speedups(scaling, styles, baseline)]


def rate_charts(marks: Mapping[str, Sequence[Mark]], styles: Mapping[str, Style], size: str) -> list[SizeChart]:
    """Each arm's best learning rate against `size`, such as "parameters". A hollow mark is at the grid's edge."""
    tracks = [Track(name, styles[name], own) for name, own in marks.items()]
    chart = SizeChart("best-rate", "Best learning rate against size", size, "learning rate", tracks)
    return _sheets(replace(chart, log_y=True, hollow="at the grid's edge", spread=True))


def activation_charts(marks: Mapping[str, Sequence[Mark]], styles: Mapping[str, Style], size: str) -> list[SizeChart]:
    """Each arm's largest absolute activation against `size`, such as "parameters"."""
    tracks = [Track(name, styles[name], own) for name, own in marks.items()]
    chart = SizeChart("largest-activation", "Largest activation against size", size, "largest |activation|", tracks)
    return _sheets(replace(chart, log_y=True, spread=True))


def captions(alpha: float) -> dict[str, str]:
    """The caption of each kind of chart, by the first word of its function's name."""
    level = numbers.level(alpha)
    return {
        "score": f"Means over seeds, with {level} intervals. The line is the baseline's fitted curve. A cross at the "
        "top marks a rung on which a run diverged.",
        "speedup": "Above 1, the candidate needs less than the baseline for its score. Bands join the rungs' "
        "intervals, which cover the seeds and the curve. A hollow mark lies beyond the baseline's rungs, and a gap is "
        "a rung with no figure.",
        "rate": "The rate that tuning selected on each rung.",
        "activation": f"The largest absolute activation on each rung. {_SPREAD}",
    }


def _score(rung: str, runs: Runs, alpha: float) -> Mark:
    """A diverged run's score would flatten the figure, and a mean without it would mislead, so neither is drawn."""
    scores = list(runs.scores.values())
    diverged = bool(runs.diverged) or not np.isfinite(scores).all()
    return Mark(rung, runs.flops, None if diverged else estimate(scores, alpha), diverged=diverged)


def _speedups(scaling: Scaling, styles: Mapping[str, Style], baseline: str) -> Iterator[SizeChart]:
    sizes = {rung.name: runs.flops for rung in scaling.rungs for runs in rung.arms.values()}
    for kind in ("compute", "time"):
        tracks = []
        for trend in (trend for trend in scaling.trends if trend.baseline == baseline):
            name = trend.activation
            marks = [
                Mark(each.rung, each.flops or sizes[each.rung], getattr(each, kind), each.extrapolated)
                for each in scaling.speedups
                if (each.activation, each.baseline) == (name, baseline) and each.rung in sizes
            ]
            tracks.append(Track(name, styles[name], marks, "band", remark=trend.trend if kind == "compute" else ""))
        title, label = f"{kind.capitalize()} speed-up over {baseline}", f"{kind} speed-up"
        chart = SizeChart(f"speedup-{kind}-{baseline}", title, "training FLOPs", label, tracks)
        shown = [track for track in tracks if _has_marks(track)]
        count = math.ceil(len(shown) / _MOST_CANDIDATES)
        parts = [shown[len(shown) * n // count : len(shown) * (n + 1) // count] for n in range(count)]
        yield from _numbered(replace(chart, log_y=True, hollow="extrapolated", parity=True, spread=True), parts)


def _has_marks(track: Track) -> bool:
    return any(mark.diverged or (mark.value and math.isfinite(mark.value.mean)) for mark in track.marks)


def _sheets(chart: SizeChart) -> list[SizeChart]:
    """Split a chart so that no colour is in one figure twice."""
    shown = [track for track in chart.tracks if _has_marks(track)]
    sheets: list[int | None] = [*sorted({track.style.sheet for track in shown if track.style.sheet is not None})]
    parts = [[track for track in shown if track.style.sheet in (sheet, None)] for sheet in sheets or [None]]
    return _numbered(replace(chart, frame=chart.tracks), parts if shown else [])


def _numbered(chart: SizeChart, parts: Sequence[Sequence[Track]]) -> list[SizeChart]:
    numbering = [f" ({number}/{len(parts)})" * (len(parts) > 1) for number in range(1, len(parts) + 1)]
    return [
        replace(chart, title=chart.title + number, tracks=part) for number, part in zip(numbering, parts, strict=True)
    ]
