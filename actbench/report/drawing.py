"""Draws charts as SVG, PDF or PNG. It is the only module that uses Matplotlib.

Positions are computed in inches, because Matplotlib's automatic layout would draw each figure twice.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from actbench.report.charts import COLOURS, Axis, Chart, Forest, Heatmap, Histogram, Panels, Plot, Series, Values
from actbench.report.table import printable

_Key = tuple[str, dict[str, Any]]
"""An entry of a legend: its label, and the properties of its line."""
_TOP, _PLOT, _BELOW, _LINE, _RIGHT, _COLOUR_BAR = 0.28, 1.9, 0.45, 0.155, 0.17, 0.7
_LEFT, _FOREST_LEFT = 0.66, 1.12
_LABEL_LENGTH, _MOST_MARKERS = 46, 12
_GREY = "#555555"
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_DODGE = 0.016  # How far neighbouring series are moved apart, as a share of the axis.
_CHARACTERS = 44  # How many characters of `x_names` fit along the axis.
_FAR = 2.0  # An axis follows an interval to at most this many times the range of the estimates beyond them.
_SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "actbench",
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def draw(content: Chart | Sequence[Panels], format: str, live_text: bool = False) -> bytes:
    """Render an image. A user's own Matplotlib settings play no part.

    Args:
        content: One chart, which gets the width of one column of a paper, or rows of charts from top to bottom.
        format: svg, pdf or png.
        live_text: Whether an SVG keeps its labels as text instead of outlines.
    """
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    settings: Any = defaults | _SETTINGS | {"svg.fonttype": "none" if live_text else "path"}
    rows, stream = [Panels("", [content])] if isinstance(content, Plot | Forest) else content, io.BytesIO()
    with mpl.rc_context(settings), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = laid_out(rows)
        dpi = 200 if figure.get_figwidth() < 5 else 130
        figure.savefig(stream, format=format, dpi=dpi, metadata=_UNDATED.get(format))
    return stream.getvalue()


def laid_out(rows: Sequence[Panels]) -> Figure:
    """Make the figure. It grows downward from its top edge, and gets its height when the last row is known."""
    width = max(row.width * len(row.charts) for row in rows)
    figure, top, boxes, texts, legends = Figure(), 0.0, [], [], []
    for row in rows:
        if row.heading:
            texts.append((0.07, top + 0.1, heading := _wrapped(row.heading, int(14 * width)), 9.5))
            top += _TOP + _LINE * heading.count("\n")
        start = top
        titles = [_wrapped(chart.title, int(14.3 * row.width)) * row.titles for chart in row.charts]
        texts += [(index * row.width + 0.07, top + 0.06, title, 8.5) for index, title in enumerate(titles)]
        top += _TOP + _LINE * max(title.count("\n") for title in titles) if row.titles else 0.1
        top += 0.16 * any(isinstance(chart, Plot) and chart.x_names for chart in row.charts)
        plot = max(0.6, row.height - (top - start) - _BELOW - 0.4) if row.height else _PLOT
        heights = [plot if isinstance(chart, Plot) else float(_positions(chart)[-1]) + 0.14 for chart in row.charts]
        for index, (chart, height) in enumerate(zip(row.charts, heights, strict=True)):
            left = _LEFT if isinstance(chart, Plot) else _FOREST_LEFT
            right = _RIGHT + _COLOUR_BAR * (isinstance(chart, Plot) and isinstance(chart.background, Heatmap))
            boxes.append((chart, index * row.width + left, top + height, row.width - left - right, height))
        top += max(heights) + _BELOW + 0.02
        if keys := list({(key[0], key[1]["color"]): key for chart in row.charts for key in _keys(chart)}.values()):
            per_column = 1.75 if all(len(label) <= 20 for label, _ in keys) else 3.5
            columns = max(1, int(row.width * len(row.charts) / per_column))
            top += _LINE * -(-sum(label.count("\n") + 1 for label, _ in keys) // columns) + 0.06
            legends.append((keys, columns, top))
    figure.set_size_inches(width, top)
    for x, y, text, size in texts:
        figure.text(x / width, 1 - y / top, text, va="top", fontsize=size, fontweight="bold")
    for chart, x, bottom, wide, high in boxes:
        axes = figure.add_axes((x / width, 1 - bottom / top, wide / width, high / top))
        axes.xaxis.set_label_coords(0.5, -0.26 / high)
        if isinstance(chart, Plot):
            _plot(axes, chart, wide)
        else:
            _forest(axes, chart, wide, high)
    for keys, columns, bottom in legends:
        _legend(figure, keys, columns, 1 - bottom / top)
    return figure


def _wrapped(text: str, length: int = _LABEL_LENGTH) -> str:
    return textwrap.fill(printable(text), length, max_lines=3, placeholder="...")


def _keys(chart: Chart) -> list[_Key]:
    if isinstance(chart, Forest):
        return []
    marks: list[tuple[str, bool, dict[str, Any]]] = [
        ("selected", any(each.rings for each in chart.series), {"marker": "o", "ms": 8, "mfc": "none"}),
        (chart.hollow, any(any(each.hollow) for each in chart.series), {"marker": "o", "ms": 5, "mfc": "white"}),
        ("a run diverged", any(each.crosses for each in chart.series), {"marker": "x", "ms": 7}),
    ]
    keys = [(_label(series), _pen(series)) for series in chart.series if series.label]
    return keys + [(label, pen | {"color": _GREY, "ls": ""}) for label, is_used, pen in marks if label and is_used]


def _label(series: Series) -> str:
    """The remark is added after wrapping, so that a long name cannot push it out."""
    name = _wrapped(series.label)
    fits = len(name.rpartition("\n")[2]) + len(series.remark) + 2 < _LABEL_LENGTH
    return name + (" " if fits else "\n") + f"({series.remark})" if series.remark else name


def _legend(figure: Figure, keys: Sequence[_Key], columns: int, bottom: float) -> None:
    handles, layout = [Line2D([], [], **pen) for _, pen in keys], {"ncols": columns, "bbox_to_anchor": (0, bottom)}
    legend = figure.legend(
        handles, ["-"] * len(keys), loc="lower left", frameon=False, fontsize=7.5, labelspacing=0.4, **layout
    )
    for text, (label, _) in zip(legend.get_texts(), keys, strict=True):
        text.set_text(label)  # Given to `legend`, a label that starts with an underscore might be dropped.


def _floats(values: Values | None) -> np.ndarray:
    found = np.array(values, float)
    return np.where(np.isfinite(found), found, np.nan)


def _plot(axes: Axes, chart: Plot, width: float) -> None:
    axes.yaxis.set_label_coords(-0.507 / width, 0.5)
    framed, background = chart.frame or chart.series, chart.background
    if isinstance(background, Heatmap):
        _heatmap(axes, background, width)
    else:
        axes.grid(axis="y")
        x = [_floats(series.x) for series in framed]
        _frame(axes, "x", chart.x, np.tile(np.concatenate([[], *x, [*chart.x_names.values()]]), (3, 1)), chart)
        _frame(axes, "y", chart.y, np.hstack([np.empty((3, 0)), *map(_with_bars, framed)]), chart)
    axes.set(xlabel=chart.x.label, ylabel=chart.y.label)
    if isinstance(background, Histogram):
        heights = 0.95 * np.array(background.shares) / (max(background.shares) or 1)
        axes.stairs(
            heights, background.edges, fill=True, color=COLOURS[0], alpha=0.3, transform=axes.get_xaxis_transform()
        )
    if chart.x_names:
        _name_positions(axes, chart)
    if chart.parity:
        axes.axhline(1, color=_GREY, lw=0.7, zorder=1.5)
    low, high = axes.get_xlim()
    for index, series in enumerate(chart.series):
        _series(axes, series, (high / low) ** (_DODGE * (index - (len(chart.series) - 1) / 2)) if chart.dodge else 1)


def _with_bars(series: Series) -> np.ndarray:
    """Return y and the ends of the bars, of shape (3, points). Without bars, the ends are y itself."""
    has_bars = series.intervals != "band" and series.low is not None
    return np.array(
        [_floats(values) for values in ((series.y, series.low, series.high) if has_bars else [series.y] * 3)]
    )


def _frame(axes: Axes, name: str, axis: Axis, values: np.ndarray, chart: Plot) -> None:
    """Set the scale, limits and ticks of one axis, from the values and the ends of their bars, of shape (3, points)."""
    values = np.minimum(values[:, ~np.isnan(values[0])], axis.most)
    if not values.size:
        axes.set(**{f"{name}ticks": [], f"{name}lim": (0, 1)})
        return
    is_ratio, means = chart.parity and name == "y", np.r_[values[0], axis.include]
    means = np.r_[means, [1.0] * is_ratio]
    is_log = axis.scale != "linear" and means.min() > 0 and (axis.scale == "log" or means.max() > 5 * means.min())
    values, means = (_floats(np.log(values)), np.log(means)) if is_log else (values, means)
    # One very wide interval must not flatten the rest, so it runs off the plot instead.
    reach = max(_FAR * np.ptp(means), 2 * np.median(np.nan_to_num(values[2] - values[1])))
    low = max(np.nanmin(np.r_[values.ravel(), means]), means.min() - reach)
    high = min(np.nanmax(np.r_[values.ravel(), means]), means.max() + reach)
    room = (0.09 if name == "x" and chart.x_names else 0.06) * (high - low) or (
        0.5 if is_log else 0.05 * abs(high) or 1
    )
    has_top_cross = name == "y" and any(math.isnan(y) for series in chart.series for _, y in series.crosses)
    limits = np.array([low - room, high + room * (1 + has_top_cross)])
    axes.set(**{f"{name}scale": "log" if is_log else "linear"})
    axes.set(**{f"{name}lim": np.exp(limits) if is_log else limits})
    target = axes.xaxis if name == "x" else axes.yaxis
    if axis.ticks:
        target.set_ticks(axis.ticks)
    elif is_log:
        _log_ticks(target, is_ratio)
    else:
        fewest = 1 if axis.counts else 3
        target.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=axis.counts, min_n_ticks=fewest))


def _log_ticks(axis: mpl.axis.Axis, is_ratio: bool) -> None:
    """Place a few round ticks. Those of a ratio include 1."""
    low, high = axis.get_view_interval()
    subs: tuple[float, ...] = (1,) if high > 150 * low else (1, 3) if high > 20 * low else (1, 2, 5)
    if is_ratio and high < 30 * low:
        subs = (1, 1.5, 2, 3, 5, 7) if high < 10 * low else (1, 2, 5)
    is_narrow = high < (3 if is_ratio else 5) * low
    linear = ticker.MaxNLocator(5, steps=[1, 2, 5, 10]) if is_ratio else ticker.MaxNLocator(4)
    axis.set_major_locator(linear if is_narrow else ticker.LogLocator(subs=subs, numticks=7))
    is_plain = low > 3e-5 and high < 1e5
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}" if is_plain else _power(value)))
    axis.set_minor_locator(ticker.NullLocator())


def _power(value: float) -> str:
    """Write a number as in 3×10⁵, which needs none of Matplotlib's mathematical text."""
    digits, _, power = f"{value:.2e}".partition("e")
    return f"{float(digits):g}×" * (float(digits) != 1) + f"10{str(int(power)).translate(_RAISED)}"


def _name_positions(axes: Axes, chart: Plot) -> None:
    """Write each name above the plot, cut to the room between its neighbours. Names that are close share a label."""
    to_share = axes.transScale + axes.transLimits
    labels: dict[float, str] = {}
    for name, x in sorted(chart.x_names.items(), key=lambda item: item[1]):
        share = float(to_share.transform((x, 1))[0])
        share = next((other for other in labels if share - other < 3 / _CHARACTERS), share)
        labels[share] = f"{labels[share]}, {name}" if share in labels else name
    gaps = np.diff([-min(labels) - 0.2, *labels, 2.1 - max(labels)])
    for (share, name), gap in zip(labels.items(), np.minimum(gaps[1:], gaps[:-1]), strict=True):
        text, length = printable(name), max(2, int(gap * _CHARACTERS) - 1)
        text = text if len(text) <= length else f"{text[: (length - 1) // 2]}…{text[-(length // 2) :]}"
        axes.text(share, 1.02, text, transform=axes.transAxes, ha="center", va="bottom", fontsize=7, color=_GREY)


def _pen(series: Series) -> dict[str, Any]:
    has_line = series.joined or series.curve
    # A marker on a line is small, unless it may be hollow. Those on a fitted curve must not hide other series.
    size = 3 if series.curve else (4.5 if series.hollow else 3.5) if has_line else 5.5 if series.outlined else 5
    return {
        "color": series.style.colour,
        "marker": series.style.marker if len(series.x) <= _MOST_MARKERS or not series.joined else "",
        "ls": _DASHES[series.dashes % len(_DASHES)] if has_line else "",
        "ms": size,
        "mew": 0.9,
        "mfc": "none" if series.outlined else series.style.colour,
    }


def _series(axes: Axes, series: Series, shift: float) -> None:
    x, y, pen, colour = _floats(series.x) * shift, _floats(series.y), _pen(series), series.style.colour
    if series.low is not None and series.intervals != "bars":
        axes.fill_between(x, _floats(series.low), _floats(series.high), color=colour, alpha=0.15, lw=0)
    if series.low is not None and series.intervals != "band":
        axes.vlines(x, _floats(series.low), _floats(series.high), color=colour, lw=0.9)

    def plot(x: Any, y: Any, **changes: Any) -> None:
        axes.plot(x, y, **{**pen, **changes})

    if series.curve:
        plot(*map(_floats, series.curve), marker="")
        plot(x, y, ls="", zorder=4)
    else:
        plot(x, y)
    if any(series.hollow):
        hollow = np.array(series.hollow)
        plot(x[hollow], y[hollow], ls="", mfc="white", zorder=3, clip_on=False)
    for points, marker in ((series.crosses, "x"), (series.rings, "o")):
        for at, height in points:
            if math.isnan(height):
                plot(at * shift, 0.97, marker=marker, ms=5, transform=axes.get_xaxis_transform(), clip_on=False)
            else:
                plot(at * shift, height, marker=marker, ms=8, mfc="none")


def _heatmap(axes: Axes, found: Heatmap, width: float) -> None:
    values, x, y = np.ma.masked_invalid(found.values), _floats(found.x), _floats(found.y)
    half_range = float(np.abs(values).filled(0).max()) or 1.0
    norm = LogNorm(min(found.factors), max(found.factors)) if found.factors else CenteredNorm(halfrange=half_range)
    mesh = axes.pcolormesh(x, y, values, norm=norm, cmap="RdBu_r", rasterized=True)
    if not found.factors and values.count() and values.max() > values.min():
        axes.contour(x, y, values, 8, colors="black", linewidths=0.4, alpha=0.5)
    axes.set(facecolor="#bbbbbb", xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    box = axes.inset_axes((1 + 0.08 / width, 0, 0.1 / width, 1))
    bar = axes.figure.colorbar(mesh, cax=box, extend="both" if found.factors else "neither")
    for axis in (axes.xaxis, axes.yaxis, box.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    if found.factors:
        bar.set_ticks(list(found.factors), labels=list(found.factors.values()))
        bar.minorticks_off()


def _row_labels(chart: Forest) -> list[str]:
    """Only the first of an activation's rows has its label, which stands above the row."""
    labels = ["", *(row.label for row in chart.rows)]
    return [_wrapped(label) * (label != before) for before, label in pairwise(labels)]


def _positions(chart: Forest) -> np.ndarray:
    """Return each row's distance from the top in inches."""
    lines = [label.count("\n") + 1 if label else 0 for label in _row_labels(chart)]
    return np.cumsum(_LINE * np.array(lines) + 0.2) - 0.1


def _forest(axes: Axes, chart: Forest, width: float, height: float) -> None:
    axes.axvspan(-chart.margin, chart.margin, color="#e8e8e8", lw=0)
    axes.axvline(0, color=_GREY, lw=0.6)
    margin: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "x": -1.05 / width}
    for row, label, y in zip(chart.rows, _row_labels(chart), _positions(chart), strict=True):
        colour, score = row.style.colour, row.estimate
        if label:
            axes.text(y=y - 0.08, s=label, va="bottom", bbox={"fc": "white", "ec": "none", "pad": 0.5}, **margin)
        axes.text(y=y, s=row.remark, va="center", fontsize=7, color=_GREY, **margin)
        axes.plot(row.points, np.full(len(row.points), y + 0.06), "|", ms=4, mew=0.8, alpha=0.65, color=colour)
        for interval, weight in ((row.outer, 0.8), (score, 2.4)):
            if interval and interval.low is not None and interval.high is not None:
                axes.plot([interval.low, interval.high], [y] * 2, color=colour, lw=weight, solid_capstyle="butt")
        axes.plot(score.mean, y, row.style.marker, ms=5, color=colour, mfc="white" if row.hollow else colour)
    axes.set(ylim=(height, 0), yticks=[], xlabel=chart.x_label)
    axes.use_sticky_edges = False
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
