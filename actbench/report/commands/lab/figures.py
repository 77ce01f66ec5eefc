"""The figures of `inspect` and `probe`."""

import io
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from actbench.errors import InputError
from actbench.records.lab import Inspection, Surface, Theory
from actbench.records.runs import ArmView, SiteView
from actbench.report.commands.lab.probe import label
from actbench.report.figures.palette import COLOURS

FORMATS = ("png", "svg", "pdf")
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 4),
    "grid.color": "#ececec",
    "legend.frameon": False,
    "text.parse_math": False,
    "axes.unicode_minus": False,
}
_MOST_HISTOGRAMS = 4


def check_path(path: Path) -> None:
    """Refuse a place that a figure cannot go to, before any work is done."""
    if path.suffix.lower().lstrip(".") not in FORMATS:
        raise InputError(f"--plot {path}: the name must end in {', '.join('.' + name for name in FORMATS)}")
    if path.is_dir():
        raise InputError(f"--plot {path}: that is a folder")


def save(draw: Callable[[Any], Figure], found: Sequence[Any], path: Path) -> None:
    stream = io.BytesIO()
    with mpl.rc_context(_STYLE), np.errstate(all="ignore"):
        draw(found).savefig(stream, format=path.suffix.lower().lstrip("."), dpi=130)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(stream.getvalue())
    except OSError as error:
        raise InputError(f"--plot {path}: {error.strerror}") from None


def inspection_figure(found: Sequence[Inspection]) -> Figure:
    """Six panels that all functions share, a row of surfaces for each gated unit, and a phase diagram for each."""
    theories = [(item.label, item.theory) for item in found if item.theory and item.theory.phases]
    surfaces = [(item.label, item.surface) for item in found if item.surface]
    rows = -(-len(theories) // 3)
    heights = [5.6 + 0.2 * -(-len(found) // 3), *[2.9] * len(surfaces), *[2.9 * rows] * bool(rows)]
    figure = Figure((11, sum(heights)), layout="constrained")
    top, *rest = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    value, slope, curvature, kernel, moment, correlation = top.subplots(2, 3).flat
    for index, item in enumerate(found):
        dashes, colour = divmod(index, len(COLOURS))
        style = {"color": COLOURS[colour], "linestyle": ("-", "--", ":", "-.")[dashes % 4]}
        shown = {"gated": " (shape: at u = 1)", "vector": " (one of two channels)"}.get(item.kind, "")
        name = textwrap.shorten(item.label, 40, placeholder="...") + shown
        value.plot(*_broken(item, item.curve.value, "jump"), label=name, **style)
        slope.plot(*_broken(item, item.curve.slope), **style)
        if item.curvature:
            curvature.plot(*_broken(item, item.curvature), **style)
        if item.theory:
            inits = {init.init: init for init in item.theory.inits}
            kernel.plot(np.degrees(item.theory.angles), _floats(item.theory.kernel), **style)
            moment.plot(np.log10(_floats(inits["he"].second_moments)), **style)
            correlation.plot(_floats(inits.get("critical", inits["matched"]).correlations), **style)
    for axes, title in ((value, "Value"), (slope, "Slope"), (curvature, "Curvature")):
        axes.set(title=title, xlabel="z, or g" if surfaces else "z")
    kernel.set(title="Kernel, for two unit inputs", xlabel="angle in degrees", xticks=range(0, 181, 45))
    moment.set(title="Second moment under init=he", xlabel="layer", ylabel="log10", xticks=range(0, 21, 5))
    correlation.set(title="Correlation under init=critical", xlabel="layer", xticks=range(0, 21, 5), ylim=(-0.03, 1.03))
    top.legend(loc="outside upper center", ncols=min(len(found), 3))
    for row, (name, surface) in zip(rest, surfaces, strict=False):
        _surfaces(row, name, surface)
    if theories:
        _phase_diagrams(rest[-1], theories, rows)
    return figure


def _surfaces(figure: SubFigure, name: str, surface: Surface) -> None:
    """The value and both partial derivatives of a gated unit, over the plane of its two projections."""
    figure.suptitle(name, x=0.01, ha="left", fontweight="bold", fontsize=9.5)
    tables = {"Value f(g, u)": surface.value, "Slope in g": surface.slope_g, "Slope in u": surface.slope_u}
    for axes, (title, table) in zip(figure.subplots(1, 3), tables.items(), strict=True):
        heights = np.ma.masked_invalid([_floats(row) for row in table])
        norm = CenteredNorm(halfrange=float(np.abs(heights).filled(0).max()) or 1.0)
        mesh = axes.pcolormesh(surface.axis, surface.axis, heights, norm=norm, cmap="RdBu_r", rasterized=True)
        if heights.count() and heights.max() > heights.min():
            axes.contour(surface.axis, surface.axis, heights, 8, colors="black", linewidths=0.4, alpha=0.5)
        axes.set(title=title, xlabel="g", ylabel="u", facecolor="#bbbbbb")
        axes.grid(False)
        figure.colorbar(mesh, ax=axes, pad=0.02)


def _broken(item: Inspection, series: Sequence[float | None], kind: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A curve with a gap at each break, so that no line joins the two sides."""
    z, y = np.array(item.curve.z), _floats(series)
    for found in item.anatomy.breaks if item.anatomy else ():
        if kind in (None, found.kind) and z[0] < found.z < z[-1]:
            y[np.argmin(np.abs(z - found.z))] = np.nan
    return z, y


def _phase_diagrams(figure: SubFigure, theories: Sequence[tuple[str, Theory]], rows: int) -> None:
    panels = list(figure.subplots(rows, 3, squeeze=False).flat)
    for axes, (name, theory) in zip(panels, theories, strict=False):
        phases = theory.phases
        assert phases is not None
        factors = np.array([_floats(row) for row in phases.gradient_factors]).clip(0.1, 10)
        mesh = axes.pcolormesh(
            phases.weight_variances,
            phases.bias_variances,
            factors,
            norm=LogNorm(0.5, 2),
            cmap="RdBu_r",
            rasterized=True,
        )
        axes.set(
            facecolor="#bbbbbb", xlabel="weight variance", ylabel="bias variance", title=textwrap.shorten(name, 40)
        )
        axes.set(xlim=(phases.weight_variances[0], phases.weight_variances[-1]), ylim=(0, phases.bias_variances[-1]))
        axes.grid(False)
        weight, bias, map_slope = (
            np.array([[e.weight_variance, e.bias_variance, e.map_slope] for e in phases.edge]).reshape(-1, 3).T
        )
        axes.plot(weight, np.where(map_slope <= 1, bias, np.nan), color="black")
        axes.plot(weight, np.where(map_slope > 1, bias, np.nan), color="black", linestyle=":")
        if theory.critical:
            point = theory.critical.weight_variance, theory.critical.bias_variance
            axes.plot(*point, "o", color="black", markerfacecolor="white", clip_on=False, zorder=3)
    for axes in panels[len(theories) :]:
        axes.set_axis_off()
    bar = figure.colorbar(mesh, ax=panels, label="squared gradient's factor per layer", extend="both", pad=0.01)
    bar.set_ticks([0.5, 1, 2], labels=["0.5 ordered", "1", "2 chaotic"])
    bar.minorticks_off()
    figure.suptitle(
        "Phase, from second moment 1. Line: edge of chaos, dotted where it repels. Circle: init=critical. "
        "Grey: the second moment grows without bound.",
        fontsize=9,
    )


def probe_figure(arms: Sequence[ArmView]) -> Figure:
    """A row per arm: its second moment and gradient by site, then some sites' inputs drawn over the curve."""
    columns = 2 + min(_MOST_HISTOGRAMS, max(len(arm.sites) for arm in arms))
    figure = Figure((2.4 * max(columns, 3), 2.3 * len(arms)), layout="constrained")
    for row, arm in zip(figure.subfigures(len(arms), 1, squeeze=False)[:, 0], arms, strict=True):
        row.suptitle(f"{label(arm)}, init={arm.init}", x=0.01, ha="left", fontweight="bold", fontsize=10)
        moment, gradient, *panels = row.subplots(1, columns)
        _by_site(moment, "log10 second moment", [site.second_moment for site in arm.sites], label="measured")
        if not arm.no_theory:
            theory = np.log10(_floats([site.predicted_second_moment for site in arm.sites]))
            moment.plot(np.arange(len(theory)) + 1, theory, "--", color="black", label="theory")
        median = np.log10(_floats([site.median_second_moment for site in arm.sites]))
        moment.plot(np.arange(len(median)) + 1, median, ":", color=COLOURS[0], label="median example")
        moment.legend(fontsize=7)
        _by_site(gradient, "log10 gradient norm", [site.grad_norm for site in arm.sites])
        for axes in (moment, gradient):
            # Less than a decade would magnify noise into a trend.
            low, high = axes.get_ylim()
            axes.set_ylim(min(low, (low + high - 1) / 2), max(high, (low + high + 1) / 2))
        picks = np.linspace(0, len(arm.sites) - 1, min(len(panels), len(arm.sites))).round().astype(int)
        for axes, pick in zip(panels, picks, strict=False):
            _histogram(axes, arm.sites[pick])
        for axes in panels[len(picks) :]:
            axes.set_axis_off()
    return figure


def _by_site(axes: Axes, title: str, values: Sequence[float | None], **style: Any) -> None:
    axes.plot(np.arange(len(values)) + 1, np.log10(_floats(values)), "o-", color=COLOURS[0], markersize=3, **style)
    axes.set(title=title, xlabel="site")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _histogram(axes: Axes, site: SiteView) -> None:
    axes.set(title=site.site + ("" if site.histogram else ": not finite"), xlabel="z")
    if site.histogram:
        behind = axes.twinx()
        behind.stairs(site.histogram.shares, site.histogram.edges, fill=True, color=COLOURS[0], alpha=0.3)
        behind.set_axis_off()
        axes.plot(site.histogram.edges, _floats(site.histogram.curve), color=COLOURS[1])


def _floats(values: Sequence[float | None]) -> np.ndarray:
    return np.array(values, float)
