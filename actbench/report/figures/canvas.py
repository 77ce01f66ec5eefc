"""The frame, legend and ticks that all figures share.

Positions are computed in inches, because Matplotlib's automatic layout would draw each figure twice.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from actbench.report.table import printable

Key = tuple[str, dict[str, Any]]
"""An entry of a legend: its label, and the properties of its line."""
WIDTH, _TOP, PLOT, _BELOW, LINE = 3.5, 0.28, 1.9, 0.45, 0.155
LABEL_LENGTH = 46
GREY = "#555555"
DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))


def canvas(title: str, left: float, plot: float, footer: float, above: float = 0) -> tuple[Figure, Axes]:
    lines = wrapped(title, 50)
    height = _TOP + LINE * lines.count("\n") + above + plot + _BELOW + footer
    figure = Figure((WIDTH, height))
    figure.text(0.02, 1 - 0.06 / height, lines, va="top", fontsize=8.5, fontweight="bold")
    axes = figure.add_axes((left / WIDTH, (_BELOW + footer) / height, 1 - (left + 0.17) / WIDTH, plot / height))
    return figure, axes


def wrapped(text: str, length: int) -> str:
    return textwrap.fill(printable(text), length, max_lines=3, placeholder="...")


def ticks(axis: Axis, counts: bool = False) -> None:
    if axis.get_scale() != "log":
        axis.set_major_locator(
            ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=counts, min_n_ticks=1 if counts else 3)
        )
        return
    low, high = axis.get_view_interval()
    subs = (1,) if high > 300 * low else (1, 3) if high > 20 * low else (1, 2, 5)
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=6) if high > 4 * low else ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def with_legend(title: str, keys: Sequence[Key], above: float = 0) -> tuple[Figure, Axes]:
    """A figure with one plot, and a legend below it. `above` is room in inches between the title and the plot."""
    columns = 2 if all(len(label) <= 20 for label, _ in keys) else 1
    rows = -(-sum(label.count("\n") + 1 for label, _ in keys) // columns)
    figure, axes = canvas(title, 0.66, PLOT, LINE * rows + 0.08, above)
    axes.xaxis.set_label_coords(0.5, -0.26 / PLOT)
    axes.yaxis.set_label_coords(-0.19, 0.5)
    axes.grid(axis="y")
    handles = [Line2D([], [], **pen) for _, pen in keys]
    legend = figure.legend(
        handles, ["-"] * len(keys), loc="lower left", ncols=columns, frameon=False, fontsize=7.5, labelspacing=0.4
    )
    for text, (label, _) in zip(legend.get_texts(), keys, strict=True):
        text.set_text(label)  # Given to `legend`, a label that starts with an underscore might be dropped.
    return figure, axes
