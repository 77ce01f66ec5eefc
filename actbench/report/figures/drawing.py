"""Draws charts as SVG, PDF or PNG, at the width of one column of a paper."""

import io
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from actbench.report.figures.canvas import DASHES, GREY, LABEL_LENGTH, LINE, WIDTH, canvas, ticks, with_legend, wrapped
from actbench.report.figures.charts import Chart, Forest, Lines, Series
from actbench.report.figures.scaling import SizeChart
from actbench.report.figures.scaling_drawing import against_size

_MOST_MARKERS = 12
_SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "actbench",
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def draw(chart: Chart, format: str, live_text: bool = False) -> bytes:
    """Render the chart as an image. With `live_text`, an SVG keeps its labels as text instead of outlines."""
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    settings: Any = defaults | _SETTINGS | {"svg.fonttype": "none" if live_text else "path"}
    stream = io.BytesIO()
    with mpl.rc_context(settings), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _figure(chart).savefig(stream, format=format, dpi=200, metadata=_UNDATED.get(format))
    return stream.getvalue()


def _figure(chart: Chart) -> Figure:
    if isinstance(chart, SizeChart):
        return against_size(chart)
    return _forest(chart) if isinstance(chart, Forest) else _lines(chart)


def _lines(chart: Lines) -> Figure:
    keys = [(wrapped(series.label, LABEL_LENGTH), _pen(series)) for series in chart.series]
    if any(series.rings for series in chart.series):
        keys.append(("selected", {"marker": "o", "ms": 8, "mfc": "none", "color": GREY, "ls": ""}))
    if any(series.crosses for series in chart.series):
        keys.append(("a run diverged", {"marker": "x", "ms": 7, "color": GREY, "ls": ""}))
    figure, axes = with_legend(chart.title, keys)

    framed = chart.frame or chart.series
    x, y = (np.concatenate([np.asarray(getattr(series, name), float) for series in framed]) for name in "xy")
    log_y = "y" in chart.log and bool((y > 0).all()) and y.max() > 5 * y.min()
    axes.set(xscale="log" if "x" in chart.log else "linear", yscale="log" if log_y else "linear")
    axes.update_datalim(np.c_[x, y][np.isfinite(y)])
    for series in framed:
        if not series.joined and series.low is not None and series.high is not None:
            axes.update_datalim([(series.x[0], series.low[0]), (series.x[0], series.high[0])])
    if chart.shares:
        axes.update_datalim([(x[0], 0), (x[0], 0.05)])
    axes.margins(0.06)
    axes.autoscale_view()
    axes.set_autoscale_on(False)  # A wide band around one early point must not flatten the curves.
    for series in chart.series:
        _plot(axes, series)
    ticks(axes.xaxis, chart.counts)
    ticks(axes.yaxis)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    return figure


def _pen(series: Series) -> dict[str, Any]:
    return {
        "color": series.style.colour,
        "marker": series.style.marker if len(series.x) <= _MOST_MARKERS or not series.joined else "",
        "ls": DASHES[series.dashes] if series.joined else "",
        "ms": 3.5 if series.joined else 5,
    }


def _plot(axes: Axes, series: Series) -> None:
    colour = series.style.colour
    if series.low is not None and series.high is not None:
        if series.joined:
            axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.15, lw=0)
        else:
            axes.vlines(series.x, series.low, series.high, color=colour, lw=1.1)
    axes.plot(series.x, series.y, **_pen(series))
    for points, marker in ((series.crosses, "x"), (series.rings, "o")):
        if points:
            axes.plot(*zip(*points, strict=True), marker=marker, ms=8, mfc="none", color=colour, ls="")


def _forest(chart: Forest) -> Figure:
    labels: Sequence[str] = [row.label for row in chart.rows]
    opens = [label != before for before, label in pairwise([None, *labels])]
    heights = [
        LINE * (wrapped(label, LABEL_LENGTH).count("\n") + 1) * new for label, new in zip(labels, opens, strict=True)
    ]
    places = np.cumsum([height + 0.2 for height in heights]) - 0.1
    plot = float(places[-1]) + 0.14
    figure, axes = canvas(chart.title, 1.12, plot, 0.02)
    axes.axvspan(-chart.margin, chart.margin, color="#e8e8e8", lw=0)
    axes.axvline(0, color=GREY, lw=0.6)
    margin: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "x": -1.05 / (WIDTH - 1.29)}
    for row, place, height in zip(chart.rows, places, heights, strict=True):
        colour, score = row.style.colour, row.estimate
        if height:
            label = wrapped(row.label, LABEL_LENGTH)
            axes.text(y=place - 0.08, s=label, va="bottom", bbox={"fc": "white", "ec": "none", "pad": 0.5}, **margin)
        axes.text(y=place, s=row.remark, va="center", fontsize=7, color=GREY, **margin)
        axes.plot(row.points, np.full(len(row.points), place + 0.06), "|", ms=4, mew=0.8, alpha=0.65, color=colour)
        for interval, weight in ((row.outer, 0.8), (score, 2.4)):
            if interval and interval.low is not None and interval.high is not None:
                axes.plot([interval.low, interval.high], [place] * 2, color=colour, lw=weight, solid_capstyle="butt")
        axes.plot(score.mean, place, row.style.marker, ms=5, color=colour, mfc="white" if row.hollow else colour)
    axes.set(ylim=(plot, 0), yticks=[], xlabel=chart.x_label)
    axes.use_sticky_edges = False
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_label_coords(0.5, -0.26 / plot)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
    return figure
