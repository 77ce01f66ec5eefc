"""Charts as data. Every figure of actbench is made of these, and `report.drawing` turns them into pictures."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from actbench.analysis.paired import Estimate
from actbench.report.figure_options import DEFAULT_WIDTH, FigureOptions

Values = Sequence[float | None] | np.ndarray
"""Numbers along an axis. None, or a value that is not finite, leaves a gap."""
Point = tuple[float, float]

# Okabe and Ito's colours for colour-blind readers, without their yellow, which is faint on white, and then three of
# Paul Tol's. With a black baseline, ten arms fit into one plot.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#999933", "#332288")
_MARKERS = ("s", "^", "D", "v", "P", "h", ">", "X", "<", "d", "p")
_MOST_IN_A_ROW, _LEAST_SHARED_WIDTH = 3, 2.7  # Charts stand side by side only if each gets so many inches.


@dataclass(frozen=True)
class Style:
    """The colour and the marker of one activation, which are the same in every figure."""

    colour: str
    marker: str = ""
    part: int | None = None
    """Which part shows the activation when a plot is split so that no colour repeats. None means every part."""


def style_of(index: int, count: int = len(COLOURS)) -> Style:
    """Return the style of one of `count` activations. If colours must repeat, the parts are about equally large."""
    part, colour = divmod(index, math.ceil(count / math.ceil(count / len(COLOURS))))
    return Style(COLOURS[colour], _MARKERS[index % len(_MARKERS)], part)


@dataclass(frozen=True)
class Series:
    """Points of one colour, with their intervals. A series with no label is left out of the legend."""

    label: str
    style: Style
    x: Values
    y: Values
    low: Values | None = None
    high: Values | None = None
    intervals: Literal["band", "bars", "both"] = "band"
    """How the intervals are drawn. An axis makes more room for bars than for bands."""
    joined: bool = True
    dashes: int = 0
    remark: str = ""
    """What the legend adds to the label, in brackets."""
    curve: tuple[Values, Values] | None = None
    """The x and y of a fitted curve, which is drawn in place of the line that would join the points."""
    outlined: bool = False
    """Whether the markers are transparent, so that points that nearly coincide show through each other."""
    marked_ends: bool = False
    """Whether the ends of a long curve have markers too, so that they show where curves coincide."""
    hollow: Sequence[bool] = ()
    """Which points are drawn hollow. `Plot.hollow` says what that means."""
    crosses: Sequence[Point] = ()
    """Where a run diverged. A cross whose y is NaN stands at the top of the plot."""
    rings: Sequence[Point] = ()
    """The points that tuning selected."""


def estimates(label: str, style: Style, x: Values, values: Iterable[Estimate | None], **options: Any) -> Series:
    """Make a series with bars from one estimate for each x. None leaves a gap."""
    ends = [(value.mean, value.low, value.high) if value else (None,) * 3 for value in values]
    y, low, high = np.array(ends, float).reshape(-1, 3).T
    return Series(label, style, x, y, low, high, **{"intervals": "bars", **options})


@dataclass(frozen=True)
class Axis:
    label: str = ""
    scale: Literal["linear", "log", "log if wide"] = "linear"
    """An axis whose values are not all positive is linear in any case. Wide means more than a factor of 5."""
    counts: bool = False
    """Whether the values are whole numbers."""
    include: tuple[float, ...] = ()
    """Values that the axis covers whatever the data."""
    ticks: Sequence[float] = ()
    least: float = -math.inf
    most: float = math.inf
    """The axis ends near these values at the furthest, and those beyond them run off the plot."""
    whole_intervals: bool = False
    """Whether the axis covers every interval. Otherwise a very wide one runs off the plot, and flattens nothing."""


@dataclass(frozen=True)
class Heatmap:
    """Values on a grid, in red and blue about a neutral value. Grey is a value that is missing."""

    x: Values
    y: Values
    values: np.ndarray
    """The values, of shape (len(y), len(x))."""
    factors: Mapping[float, str] = field(default_factory=dict)
    """If the values are factors about 1, the ticks of their logarithmic colour bar. Otherwise 0 is neutral."""


@dataclass(frozen=True)
class Histogram:
    """A distribution along the x axis, drawn faintly on a scale of its own."""

    edges: Sequence[float]
    shares: Sequence[float]


@dataclass(frozen=True)
class Plot:
    """Series on a pair of axes."""

    name: str
    """The name of its file, without a suffix."""
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    frame: Sequence[Series] = field(default=(), repr=False)
    """The series that set the limits, if not its own, so that the parts of a split plot have the same axes."""
    background: Heatmap | Histogram | None = None
    x_names: Mapping[str, float] = field(default_factory=dict)
    """Names to write above the plot, such as those of a ladder's rungs, with the x of each."""
    parity: bool = False
    """Whether the values are ratios, which are read against a line at 1."""
    levels: Sequence[float] = ()
    """The heights of other lines to read the values against."""
    dodge: bool = False
    """Whether to move the series a little apart sideways, because their marks would hide each other."""
    hollow: str = ""

    def split(self, parts: Sequence[Sequence[Series]]) -> list["Plot"]:
        """Return a plot for each part, numbered in its title if there are several."""
        if len(parts) == 1:
            return [replace(self, series=parts[0])]
        return [replace(self, title=f"{self.title} ({n}/{len(parts)})", series=part) for n, part in enumerate(parts, 1)]

    def split_by_colour(self) -> list["Plot"]:
        """Return as many plots, on the same axes, as keep each colour to one activation. An empty plot gives none."""
        shown = [series for series in self.series if has_marks(series)]
        numbers = sorted({series.style.part for series in shown if series.style.part is not None})
        parts = [[series for series in shown if series.style.part in (number, None)] for number in numbers]
        return replace(self, frame=shown).split(parts or [shown]) if shown else []


def has_marks(series: Series) -> bool:
    return bool(series.crosses or np.isfinite(np.array(series.y, float)).any())


@dataclass(frozen=True)
class Interval:
    """One row of a forest plot."""

    label: str
    remark: str
    style: Style
    points: Sequence[float]
    estimate: Estimate
    outer: Estimate | None
    """A wider interval, which is drawn thin."""
    hollow: bool


@dataclass(frozen=True)
class Forest:
    """Differences with their intervals, one below the other, over a band from -`margin` to `margin`."""

    name: str
    title: str
    x_label: str
    rows: Sequence[Interval]
    margin: float


Chart = Plot | Forest


@dataclass(frozen=True)
class Panels:
    """A row of charts side by side, with one legend below them."""

    heading: str
    charts: Sequence[Chart]
    width: float = DEFAULT_WIDTH
    """The width of each chart in inches."""
    height: float | None = None
    """The height of the row in inches, with its titles and legend, unless those or a forest plot's rows need more."""
    titles: bool = True


def in_rows(headed: Iterable[tuple[str, Iterable[Chart]]], options: FigureOptions) -> list[Panels]:
    """Set the charts under each heading side by side, in rows that together have the size that `options` asks for.

    A row has one legend, so its charts have the same labelled series.
    """

    def legend(chart: Chart) -> set[tuple[str, str]]:
        return {(each.label, each.remark) for each in chart.series if each.label} if isinstance(chart, Plot) else set()

    most = min(_MOST_IN_A_ROW, max(1, int(options.width / _LEAST_SHARED_WIDTH))) if options.width else _MOST_IN_A_ROW
    rows = []
    for heading, charts in headed:
        alike = [list(group) for _, group in itertools.groupby(charts, legend)]
        own = [group[start : start + most] for group in alike for start in range(0, len(group), most)]
        rows += [(heading * (index == 0), row) for index, row in enumerate(own)]
    width = options.width / max(len(row) for _, row in rows) if options.width else DEFAULT_WIDTH
    height = options.height and options.height / len(rows)
    return [Panels(heading, row, width, height, options.titles) for heading, row in rows]
