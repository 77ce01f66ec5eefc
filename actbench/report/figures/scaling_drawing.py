"""Draws a ladder's figures. Arms differ in marker and dashes as well as in colour, so that they read in grey."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from actbench.report.figures.canvas import DASHES, GREY, LABEL_LENGTH, Key, ticks, with_legend, wrapped
from actbench.report.figures.palette import COLOURS
from actbench.report.figures.scaling import Mark, SizeChart, Track
from actbench.report.numbers import count
from actbench.report.table import printable

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_SHIFT = 0.016  # How far neighbouring arms are moved apart, as a share of the axis.
_CHARACTERS = 44  # How many characters of the rungs' names fit along the axis.
_FAR = 2.0  # The axis follows an interval to at most this many times the range of the estimates beyond them.


def against_size(chart: SizeChart) -> Figure:
    marks = [mark for track in chart.tracks for mark in track.marks]
    keys: list[Key] = [(_label(track), _pen(track)) for track in chart.tracks]
    if any(mark.hollow and mark.value for mark in marks):
        keys.append((chart.hollow, {"marker": "o", "ms": 5, "mfc": "white", "color": GREY, "ls": ""}))
    if any(mark.diverged for mark in marks):
        keys.append(("a run diverged", {"marker": "x", "ms": 5, "color": GREY, "ls": ""}))
    figure, axes = with_legend(chart.title, keys, above=0.16)
    framed = [mark for track in chart.frame or chart.tracks for mark in track.marks]
    _frame(axes, chart, framed)
    _name_rungs(axes, framed)
    if chart.parity:
        axes.axhline(1, color=GREY, lw=0.7, zorder=1.5)
    low, high = axes.get_xlim()
    for index, track in enumerate(chart.tracks):
        shift = (high / low) ** (_SHIFT * (index - (len(chart.tracks) - 1) / 2))
        _plot(axes, track, shift if chart.spread else 1)
        crosses = [mark.size * shift for mark in track.marks if mark.diverged]
        on_frame: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(crosses, [0.97] * len(crosses), "x", ms=5, color=track.style.colour, **on_frame)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    return figure


def _label(track: Track) -> str:
    """The remark is added after wrapping, so that a long name cannot push it out."""
    lost = sum(mark.diverged for mark in track.marks)
    remarks = [track.remark] * bool(track.remark) + [f"diverged on {count(lost, 'rung')}"] * bool(lost)
    name = wrapped(track.label, LABEL_LENGTH)
    if not remarks:
        return name
    remark = f"({', '.join(remarks)})"
    fits = len(name.rpartition("\n")[2]) + len(remark) < LABEL_LENGTH
    return f"{name} {remark}" if fits else f"{name}\n{remark}"


def _values(marks: Sequence[Mark]) -> np.ndarray:
    """The marks' means, lower ends and upper ends as three rows, with NaN for what is missing."""
    rows = [(mark.value.mean, mark.value.low, mark.value.high) if mark.value else (None,) * 3 for mark in marks]
    values = np.array(rows, float).reshape(-1, 3).T
    return np.where(np.isfinite(values), values, np.nan)


def _frame(axes: Axes, chart: SizeChart, marks: Sequence[Mark]) -> None:
    sizes, values = np.log([mark.size for mark in marks]), _values(marks)
    room = 0.09 * np.ptp(sizes) or 0.7
    axes.set(xscale="log", xlim=np.exp([sizes.min() - room, sizes.max() + room]))
    _powers(axes.xaxis)
    known = ~np.isnan(values[0])
    if not known.any():
        axes.set(yticks=[], autoscaley_on=False)
        return
    log = chart.log_y and bool((values[0, known] > 0).all())
    values = np.log(values) if log else values
    means = np.r_[values[0, known], [0.0] * chart.parity]
    # One very wide interval must not flatten the rest, so it runs off the figure instead.
    reach = max(_FAR * np.ptp(means), 2 * np.median(np.nan_to_num(values[2] - values[1])[known]))
    low = max(np.nanmin(np.r_[values.ravel(), means]), means.min() - reach)
    high = min(np.nanmax(np.r_[values.ravel(), means]), means.max() + reach)
    room = 0.07 * (high - low) or (0.3 if log else 0.05 * abs(high) or 1)
    limits = low - room, high + room * (1 + any(mark.diverged for mark in marks))
    axes.set(yscale="log" if log else "linear", ylim=np.exp(limits) if log else limits)
    ticks(axes.yaxis)
    if log and chart.parity and high - low < math.log(30):
        axes.yaxis.set_major_locator(_ratios(high - low))
    if log and not 1e-4 < math.exp(low) <= math.exp(high) < 1e5:
        _powers(axes.yaxis)


def _ratios(extent: float) -> ticker.Locator:
    """Ticks that include 1, for a logarithmic axis whose ends are the factor exp(`extent`) apart."""
    if extent < math.log(2.5):
        return ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
    return ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if extent < math.log(10) else (1, 2, 5))


def _powers(axis: Axis) -> None:
    """Label a logarithmic axis as in 3×10⁵, which needs none of Matplotlib's mathematical text."""

    def label(value: float, _: object) -> str:
        digits, _, power = f"{value:.2e}".partition("e")
        factor = f"{float(digits):g}×" if float(digits) != 1 else ""
        return f"{factor}10{str(int(power)).translate(_RAISED)}"

    low, high = axis.get_view_interval()
    subs = (1,) if high > 120 * low else (1, 3) if high > 15 * low else (1, 2, 5)
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=7) if high > 5 * low else ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.FuncFormatter(label))
    axis.set_minor_locator(ticker.NullLocator())


def _name_rungs(axes: Axes, marks: Sequence[Mark]) -> None:
    """Write each rung's name above the plot, cut to the room between its neighbours. Close rungs share a label."""
    low, high = np.log(axes.get_xlim())
    centres = {name: geometric_mean(m.size for m in marks if m.rung == name) for name in {m.rung: 0 for m in marks}}
    labels: dict[float, str] = {}
    for name in sorted(centres, key=centres.__getitem__):
        place = (math.log(centres[name]) - low) / (high - low)
        place = next((other for other in labels if place - other < 3 / _CHARACTERS), place)
        labels[place] = f"{labels[place]}, {name}" if place in labels else name
    gaps = np.diff([-min(labels) - 0.2, *labels, 2.1 - max(labels)])
    for (place, name), gap in zip(labels.items(), np.minimum(gaps[1:], gaps[:-1]), strict=True):
        text, length = printable(name), max(2, int(gap * _CHARACTERS) - 1)
        text = text if len(text) <= length else f"{text[: (length - 1) // 2]}…{text[-(length // 2) :]}"
        axes.text(place, 1.02, text, transform=axes.transAxes, ha="center", va="bottom", fontsize=7, color=GREY)


def _pen(track: Track) -> dict[str, Any]:
    colour = track.style.colour
    dashes = DASHES[1 + COLOURS.index(colour) % (len(DASHES) - 1)] if colour in COLOURS else "-"
    pen = {"color": colour, "marker": track.style.marker, "ms": 4.5, "mew": 0.9, "ls": dashes, "lw": 1.1}
    if track.curve:
        return pen | {"ms": 3}
    # Scores on one rung are close and cannot be moved apart, so their outlines must show through each other.
    return pen | {"ls": "", "mfc": "none", "ms": 5.5, "mew": 0.8} if track.line == "none" else pen


def _plot(axes: Axes, track: Track, shift: float) -> None:
    marks = sorted(track.marks, key=lambda mark: mark.size)
    x, (y, low, high) = np.array([mark.size for mark in marks]) * shift, _values(marks)
    pen, colour = _pen(track), track.style.colour
    if track.line == "band":
        axes.fill_between(x, low, high, color=colour, alpha=0.13, lw=0)
    axes.vlines(x, low, high, color=colour, lw=0.8)
    if track.curve or track.line != "none":
        line: dict[str, Any] = {**pen, "marker": ""}
        axes.plot(*(track.curve or (x, y)), **line)
    hollow = np.array([mark.hollow for mark in marks], bool)
    for chosen, face in ((~hollow, pen.get("mfc", colour)), (hollow, "white")):
        dots: dict[str, Any] = {**pen, "ls": "", "mfc": face, "zorder": 4 if track.curve else 3}
        axes.plot(x[chosen], y[chosen], **dots)
