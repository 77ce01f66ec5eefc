"""Draws charts as SVG, PDF or PNG, with Matplotlib.

Positions are computed in inches from the measured text, because Matplotlib's automatic layout would draw each figure
twice. Text has the same size in a figure of any size.
"""

import io
import math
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
from matplotlib.transforms import Affine2D, Transform

from actbench.report.charts import COLOURS, Axis, Chart, Forest, Heatmap, Histogram, Panels, Plot, Series, Values
from actbench.report.lettering import length, tick_labels, wrapped
from actbench.report.table import printable

_Key = tuple[str, dict[str, Any]]
"""An entry of a legend: its label, and the properties of its line."""
_HEADING, _TITLE, _LABEL, _TICK, _SMALL = 9.5, 8.5, 8, 7.5, 7  # Font sizes in points.
_EDGE, _LINE, _TICK_GAP = 0.05, 0.14, 0.11
_LEFT, _RIGHT, _BELOW, _COLOUR_BAR, _HANDLE = 0.58, 0.17, 0.29, 0.7, 0.34
_LEAST_PLOT, _USUAL_PLOT, _ASPECT = 0.7, 1.9, 0.4
_PRINT_DPI, _WIDEST_PRINT = 300, 8.5
_MOST_MARKERS, _SPARSE_MARKERS = 12, 4
_GREY = "#555555"
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))
_DODGE = 0.016  # How far neighbouring series are moved apart, as a share of the axis.
_FAR, _FAR_BAND = 2.0, 0.3  # An axis follows a bar, or a band, so many times the range of the estimates beyond them.
_SETTINGS: dict[Any, Any] = {
    "font.size": _LABEL,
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
    "xtick.labelsize": _TICK,
    "ytick.labelsize": _TICK,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "actbench",
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def draw(content: Chart | Sequence[Panels], format: str, live_text: bool = False, on_screen: bool = False) -> bytes:
    """Render an image. A user's own Matplotlib settings play no part.

    Args:
        content: One chart, which gets the width of one column of a paper, or rows of charts from top to bottom.
        format: svg, pdf or png.
        live_text: Whether an SVG keeps its labels as text instead of outlines.
        on_screen: Whether a PNG is for a screen. Otherwise it has the resolution of print, if it fits on a page.
    """
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    settings: Any = defaults | _SETTINGS | {"svg.fonttype": "none" if live_text else "path"}
    rows, stream = [Panels("", [content])] if isinstance(content, Plot | Forest) else content, io.BytesIO()
    with mpl.rc_context(settings), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = laid_out(rows)
        width = figure.get_figwidth()
        dpi = _PRINT_DPI if width <= _WIDEST_PRINT and not on_screen else 200 if width < 5 else 130
        figure.savefig(stream, format=format, dpi=dpi, metadata=_UNDATED.get(format))
    return stream.getvalue()


def laid_out(rows: Sequence[Panels]) -> Figure:
    """Make the figure. It grows downward from its top edge, and gets its height when the last row is known."""
    width = max(row.width * len(row.charts) for row in rows)
    figure, down, top, boxes = Figure(), Affine2D(), 0.0, []
    inches = down + figure.dpi_scale_trans  # From the top left corner.

    def heading(text: str, left: float, room: float, size: float) -> float:
        lines = wrapped(text, room - 2 * _EDGE, size, bold=True)
        figure.text(left + _EDGE, top + _EDGE, lines, transform=inches, va="top", fontsize=size, fontweight="bold")
        return size / 58 * (lines.count("\n") + 1) + _EDGE

    for row in rows:
        start = top
        top += heading(row.heading, 0, width, _HEADING) + _EDGE if row.heading else 0
        if row.titles:
            top += max(heading(chart.title, n * row.width, row.width, _TITLE) for n, chart in enumerate(row.charts))
        top += 0.08 + _LINE * any(isinstance(chart, Plot) and chart.x_names for chart in row.charts)
        below = _BELOW + _LINE * max(_x_label(chart, row.width).count("\n") + 1 for chart in row.charts)
        legend = _Legend(row.charts, row.width * len(row.charts))
        wanted = row.height and max(_LEAST_PLOT, row.height - (top - start) - below - legend.height)
        heights = [_height(chart, row.width, wanted) for chart in row.charts]
        for n, (chart, height) in enumerate(zip(row.charts, heights, strict=True)):
            axes = figure.add_axes((0, 0, 1, 1))
            left, wide = (
                _plot(axes, chart, row.width, height)
                if isinstance(chart, Plot)
                else _forest(axes, chart, row.width, height)
            )
            label = _x_label(chart, row.width)
            axes.set_xlabel(label)
            centre = min(left + wide / 2, row.width - _EDGE - length(label, _LABEL) / 2)
            axes.xaxis.set_label_coords((centre - left) / wide, -0.25 / height)
            boxes.append((axes, n * row.width + left, top + height, wide, height))
        top += max(heights) + below
        legend.draw(figure, inches, top)
        top += legend.height
    figure.set_size_inches(width, top)
    down.scale(1, -1).translate(0, top)
    for axes, left, bottom, wide, high in boxes:
        axes.set_position((left / width, 1 - bottom / top, wide / width, high / top))
    return figure


def _x_label(chart: Chart, width: float) -> str:
    return wrapped(chart.x.label if isinstance(chart, Plot) else chart.x_label, width - 2 * _EDGE, _LABEL)


def _height(chart: Chart, width: float, wanted: float | None) -> float:
    """Return the height of a chart's axes. A forest plot is never lower than its rows."""
    if isinstance(chart, Forest):
        return max(wanted or 0, float(_positions(chart, width)[-1]) + 0.14)
    return wanted or float(np.clip(_USUAL_PLOT, _ASPECT * width, 0.62 * width))


class _Legend:
    """The keys of a row of charts, centred in as many columns as fit. A long label gets a line below the columns."""

    def __init__(self, charts: Sequence[Chart], width: float) -> None:
        room = width - 2 * _EDGE
        found = (key for chart in charts if isinstance(chart, Plot) for key in _keys(chart, room - _HANDLE))
        keys = list({(label, pen["color"]): (label, pen) for label, pen in found}.values())
        long = [key for key in keys if _HANDLE + length(key[0], _TICK) > room / 2]
        together, bottom = _in_columns(keys, room, 0)
        above, middle = _in_columns([key for key in keys if key not in long], room, 0)
        below, end = _in_columns(long, room, middle)
        placed = above + below if end < bottom - _LINE / 2 else together
        left = (width - max((x + _HANDLE + length(label, _TICK) for x, _, (label, _) in placed), default=0)) / 2
        self._placed = [(left + x, y, key) for x, y, key in placed]
        self.height = min(end, bottom) + _EDGE * bool(keys)

    def draw(self, figure: Figure, inches: Transform, top: float) -> None:
        for left, y, (label, pen) in self._placed:
            xs = left + np.linspace(0, _HANDLE - 0.07, 3)
            figure.add_artist(Line2D(xs, [top + y + 0.065] * 3, transform=inches, markevery=[1], **pen))
            for number, line in enumerate(label.split("\n")):
                figure.text(left + _HANDLE, top + y + 0.1 + number * _LINE, line, transform=inches, fontsize=_TICK)


def _in_columns(keys: Sequence[_Key], room: float, top: float) -> tuple[list[tuple[float, float, _Key]], float]:
    """Set keys in the shortest columns that fit side by side. Return the corner of each key, and the bottom of all."""
    placed, left, bottom = [], 0.0, top
    for depth in range(1, len(keys) + 1):
        columns = [keys[start : start + depth] for start in range(0, len(keys), depth)]
        widths = [_HANDLE + max(length(label, _TICK) for label, _ in column) + _LINE for column in columns]
        if sum(widths) - _LINE <= room or len(columns) == 1:
            for column, width in zip(columns, widths, strict=True):
                ends = top + np.cumsum([0, *(_LINE * (label.count("\n") + 1) for label, _ in column)])
                placed += [(left, float(y), key) for y, key in zip(ends, column, strict=False)]
                left, bottom = left + width, max(bottom, float(ends[-1]))
            break
    return placed, bottom


def _keys(chart: Plot, room: float) -> list[_Key]:
    marks: list[tuple[str, bool, dict[str, Any]]] = [
        ("selected", any(each.rings for each in chart.series), {"marker": "o", "ms": 8, "mfc": "none"}),
        (chart.hollow, any(any(each.hollow) for each in chart.series), {"marker": "o", "ms": 5, "mfc": "white"}),
        ("a run diverged", any(each.crosses for each in chart.series), {"marker": "x", "ms": 7}),
    ]
    keys = [(_label(series, room), _pen(series)) for series in chart.series if series.label]
    return keys + [(label, pen | {"color": _GREY, "ls": ""}) for label, is_used, pen in marks if label and is_used]


def _label(series: Series, room: float) -> str:
    """The remark is added after wrapping, so that a long name cannot push it out."""
    name = wrapped(series.label, room, _TICK)
    if not series.remark:
        return name
    whole = f"{name} ({series.remark})"
    return whole if length(whole, _TICK) <= room else f"{name}\n{wrapped(f'({series.remark})', room, _TICK)}"


def _floats(values: Values | None) -> np.ndarray:
    found = np.array(values, float)
    return np.where(np.isfinite(found), found, np.nan)


def _plot(axes: Axes, chart: Plot, room: float, height: float) -> tuple[float, float]:
    """Draw a plot that has `room` inches of width in all, and return the left edge and the width of its axes."""
    framed, background = chart.frame or chart.series, chart.background
    if isinstance(background, Heatmap):
        axes.set(xlim=_floats(background.x)[[0, -1]], ylim=_floats(background.y)[[0, -1]])
    else:
        axes.grid(axis="y")
        x = [_floats(series.x) for series in framed]
        _frame(axes, "x", chart.x, np.tile(np.concatenate([[], *x, [*chart.x_names.values()]]), (3, 1)), chart)
        _frame(axes, "y", chart.y, np.hstack([np.empty((3, 0)), *map(_with_ends, framed)]), chart)
    # The label may reach past the bottom of the axes, where the labels of x leave room.
    label = wrapped(chart.y.label, height + 0.35, _LABEL)
    thick = _LINE * (label.count("\n") + 1) * bool(label)
    numbers = max((length(text, _TICK) for text in _ticks(axes.yaxis, chart.y, height, chart.parity)), default=0)
    left = max(_LEFT, _EDGE + thick + 0.03 + numbers + _TICK_GAP)
    width = max(_LEAST_PLOT / 2, room - left - _RIGHT - _COLOUR_BAR * isinstance(background, Heatmap))
    axes.set_ylabel(label)
    axes.yaxis.set_label_coords(
        (_EDGE + thick - left) / width, min(0.5, 1 - (length(label, _LABEL) / 2 - 0.04) / height)
    )
    _ticks(axes.xaxis, chart.x, width)
    if isinstance(background, Heatmap):
        _heatmap(axes, background, width)
    if isinstance(background, Histogram):
        heights = 0.95 * np.array(background.shares) / (max(background.shares) or 1)
        axes.stairs(
            heights, background.edges, fill=True, color=COLOURS[0], alpha=0.3, transform=axes.get_xaxis_transform()
        )
    if chart.x_names:
        _name_positions(axes, chart, width)
    for level in [1] if chart.parity else chart.levels:
        axes.axhline(level, color=_GREY, lw=0.7, zorder=1.5)
    low, high = axes.get_xlim()
    for index, series in enumerate(chart.series):
        shift = (high / low) ** (_DODGE * (index - (len(chart.series) - 1) / 2)) if chart.dodge else 1
        _series(axes, series, shift, index, len(chart.series))
    return left, width


def _with_ends(series: Series) -> np.ndarray:
    """Return y and the ends of its intervals, of shape (3, points). Without intervals, the ends are y itself."""
    ends = (series.y, series.y) if series.low is None else (series.low, series.high)
    return np.array([_floats(values) for values in (series.y, *ends)])


def _frame(axes: Axes, name: str, axis: Axis, values: np.ndarray, chart: Plot) -> None:
    """Set the scale and limits of one axis, from the values and the ends of their intervals, of shape (3, points)."""
    values = np.clip(values[:, ~np.isnan(values[0])], axis.least, axis.most)
    if not values.size:
        axes.set(**{f"{name}ticks": [], f"{name}lim": (0, 1)})
        return
    means = np.r_[values[0], axis.include, ([1.0] if chart.parity else list(chart.levels)) * (name == "y")]
    is_log = axis.scale != "linear" and means.min() > 0 and (axis.scale == "log" or means.max() > 5 * means.min())
    values, means = (_floats(np.log(values)), np.log(means)) if is_log else (values, means)
    # One very wide interval must not flatten the rest, so it runs off the plot instead.
    has_bars = any(series.intervals != "band" for series in chart.frame or chart.series)
    usual = np.median(np.nan_to_num(values[2] - values[1]))
    reach = max(_FAR * np.ptp(means), 2 * usual) if has_bars else max(_FAR_BAND * np.ptp(means), usual / 2)
    reach = math.inf if axis.whole_intervals else reach
    low = max(np.nanmin(np.r_[values.ravel(), means]), means.min() - reach)
    high = min(np.nanmax(np.r_[values.ravel(), means]), means.max() + reach)
    room = (0.09 if name == "x" and chart.x_names else 0.06) * (high - low) or (
        0.5 if is_log else 0.05 * abs(high) or 1
    )
    has_top_cross = name == "y" and any(math.isnan(y) for series in chart.series for _, y in series.crosses)
    limits = np.array([low - room, high + room * (1 + has_top_cross)])
    axes.set(**{f"{name}scale": "log" if is_log else "linear"})
    axes.set(**{f"{name}lim": np.exp(limits) if is_log else limits})


def _ticks(target: mpl.axis.Axis, axis: Axis, inches: float, is_ratio: bool = False) -> list[str]:
    """Place as many round ticks as have room for their labels on an axis of this length, and return the labels."""
    if isinstance(target.get_major_locator(), ticker.FixedLocator):  # The axis has no values.
        return []
    (low, high), is_log = target.get_view_interval(), target.get_scale() == "log"
    scaled, is_x = np.log if is_log else np.asarray, isinstance(target, mpl.axis.XAxis)
    choices = [axis.ticks] if axis.ticks else _log_ticks(low, high, is_ratio) if is_log else []
    for most in range(max(6, int(1.5 * inches)), 1, -1) if not choices else ():
        locator = ticker.MaxNLocator(
            most, steps=[1, 2, 5, 10], integer=axis.counts, min_n_ticks=1 if axis.counts else 2
        )
        choices.append(locator.tick_values(low, high))
    within = [[float(tick) for tick in choice if low <= tick <= high] for choice in choices]
    for ticks in (*within, within[-1][::2], within[-1][::3], within[-1][:1]):
        labels = tick_labels(ticks, is_log)
        at = inches * (scaled(ticks) - scaled(low)) / (scaled(high) - scaled(low))
        halves = np.array([length(label, _TICK) / 2 + 0.05 if is_x else 0.09 for label in labels])
        if (np.diff(at) >= halves[1:] + halves[:-1]).all():
            break
    if is_x and ticks and at[-1] + halves[-1] > inches + _RIGHT + 0.03:
        labels[-1] = ""
    target.set_ticks(ticks, labels)
    target.set_minor_locator(ticker.NullLocator())
    return labels


def _log_ticks(low: float, high: float, is_ratio: bool) -> list[Any]:
    """Return sets of round ticks, from the most to the fewest. Those of a ratio include 1."""
    if high < (3 if is_ratio else 5) * low:
        return [ticker.MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high) for most in (5, 4, 3, 2)]
    powers = np.arange(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    multiples = {(1, 1.5, 2, 3, 5, 7): 10 * is_ratio, (1, 2, 5): 30, (1, 3): 150}
    dense = [np.outer(10.0**powers, each).ravel() for each, widest in multiples.items() if high <= widest * low]
    strides = range(-(-len(powers) // 9), len(powers) // 3 + 2) if high > 20 * low else ()
    return dense + [10.0 ** powers[powers % stride == 0] for stride in strides]


def _name_positions(axes: Axes, chart: Plot, width: float) -> None:
    """Write each name above the plot, cut to the room between its neighbours. Names that are close share a label."""
    to_share, characters = axes.transScale + axes.transLimits, width / length("n", _SMALL)
    labels: dict[float, str] = {}
    for name, x in sorted(chart.x_names.items(), key=lambda item: item[1]):
        share = float(to_share.transform((x, 1))[0])
        share = next((other for other in labels if share - other < 3 / characters), share)
        labels[share] = f"{labels[share]}, {name}" if share in labels else name
    gaps = np.diff([-min(labels) - 0.2, *labels, 2 + 2 * _RIGHT / width - max(labels)])
    for (share, name), gap in zip(labels.items(), np.minimum(gaps[1:], gaps[:-1]), strict=True):
        text, most = printable(name), max(2, int(gap * characters) - 1)
        text = text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[-(most // 2) :]}"
        axes.text(share, 1.02, text, transform=axes.transAxes, ha="center", va="bottom", fontsize=_SMALL, color=_GREY)


def _pen(series: Series) -> dict[str, Any]:
    has_line = series.joined or series.curve
    # A marker on a line is small, unless it may be hollow. Those on a fitted curve must not hide other series.
    size = 3 if series.curve else (4.5 if series.hollow else 3.5) if has_line else 5.5 if series.outlined else 5
    return {
        "color": series.style.colour,
        "marker": series.style.marker,
        "ls": _DASHES[series.dashes % len(_DASHES)] if has_line else "",
        "ms": size,
        "mew": 0.9,
        "mfc": "none" if series.outlined else series.style.colour,
    }


def _series(axes: Axes, series: Series, shift: float, index: int, count: int) -> None:
    """Draw one of `count` series. A long curve gets a few markers, at places of its own, so that it reads in grey."""
    x, y, pen, colour = _floats(series.x) * shift, _floats(series.y), _pen(series), series.style.colour
    faint = 0.16 if count <= 3 else 0.1
    if series.low is not None and series.intervals != "bars":
        axes.fill_between(x, _floats(series.low), _floats(series.high), color=colour, alpha=faint, lw=0)
    if series.low is not None and series.intervals != "band":
        axes.vlines(x, _floats(series.low), _floats(series.high), color=colour, lw=0.9)

    def plot(x: Any, y: Any, **changes: Any) -> None:
        axes.plot(x, y, **{**pen, **changes})

    if series.curve:
        plot(*map(_floats, series.curve), marker="")
        plot(x, y, ls="", zorder=4)
    elif series.joined and len(x) > _MOST_MARKERS:
        places = (np.arange(_SPARSE_MARKERS) + (index + 0.5) / count) / _SPARSE_MARKERS
        plot(x, y, markevery=(places * len(x)).astype(int).tolist() + [0, len(x) - 1] * series.marked_ends)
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
                plot(at * shift, height, marker=marker, ms=8, mfc="none", clip_on=False)


def _heatmap(axes: Axes, found: Heatmap, width: float) -> None:
    values, x, y = np.ma.masked_invalid(found.values), _floats(found.x), _floats(found.y)
    half_range = float(np.abs(values).filled(0).max()) or 1.0
    norm = LogNorm(min(found.factors), max(found.factors)) if found.factors else CenteredNorm(halfrange=half_range)
    mesh = axes.pcolormesh(x, y, values, norm=norm, cmap="RdBu_r", rasterized=True)
    if not found.factors and values.count() and values.max() > values.min():
        axes.contour(x, y, values, 8, colors="black", linewidths=0.4, alpha=0.5)
    axes.set(facecolor="#bbbbbb")
    box = axes.inset_axes((1 + 0.08 / width, 0, 0.1 / width, 1))
    bar = axes.figure.colorbar(mesh, cax=box, extend="both" if found.factors else "neither")
    box.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    if found.factors:
        bar.set_ticks(list(found.factors), labels=list(found.factors.values()))
        bar.minorticks_off()


def _row_labels(chart: Forest, room: float) -> list[str]:
    """Only the first of an activation's rows has its label, which stands above the row."""
    labels = ["", *(row.label for row in chart.rows)]
    return [wrapped(label, room - 3 * _EDGE, _LABEL) * (label != before) for before, label in pairwise(labels)]


def _positions(chart: Forest, room: float) -> np.ndarray:
    """Return each row's distance from the top in inches."""
    lines = [label.count("\n") + 1 if label else 0 for label in _row_labels(chart, room)]
    return np.cumsum(_LINE * np.array(lines) + 0.19) - 0.09


def _forest(axes: Axes, chart: Forest, room: float, height: float) -> tuple[float, float]:
    """Draw a forest plot as `_plot` draws a plot. Spare height goes between the activations."""
    remarks = [wrapped(row.remark, 0.55 * room, _SMALL) for row in chart.rows]
    left = 2 * _EDGE + max(0.3, *(length(remark, _SMALL) for remark in remarks)) + _EDGE
    width, labels, positions = room - left - _RIGHT, _row_labels(chart, room), _positions(chart, room)
    groups = np.cumsum(list(map(bool, labels)))
    positions += (height - positions[-1] - 0.14) * (groups - 0.5) / max(1, groups[-1])
    axes.axvspan(-chart.margin, chart.margin, color="#e8e8e8", lw=0)
    axes.axvline(0, color=_GREY, lw=0.6)
    margin: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "x": (_EDGE - left) / width}
    for row, label, remark, y in zip(chart.rows, labels, remarks, positions, strict=True):
        colour, score = row.style.colour, row.estimate
        if label:
            axes.text(y=y - 0.07, s=label, va="bottom", bbox={"fc": "white", "ec": "none", "pad": 0.5}, **margin)
        axes.text(y=y, s=remark, va="center", fontsize=_SMALL, color=_GREY, linespacing=0.9, **margin)
        axes.plot(row.points, np.full(len(row.points), y + 0.06), "|", ms=4, mew=0.8, alpha=0.65, color=colour)
        for interval, weight in ((row.outer, 0.8), (score, 2.4)):
            if interval and interval.low is not None and interval.high is not None:
                axes.plot([interval.low, interval.high], [y] * 2, color=colour, lw=weight, solid_capstyle="butt")
        axes.plot(score.mean, y, row.style.marker, ms=5, color=colour, mfc="white" if row.hollow else colour)
    axes.use_sticky_edges = False
    axes.set(ylim=(height, 0), yticks=[], xlim=axes.get_xlim())
    axes.spines["left"].set_visible(False)
    _ticks(axes.xaxis, Axis(), width)
    return left, width
