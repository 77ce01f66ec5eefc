"""The text and the figures of `check`, `design`, `inspect` and `probe`."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np

from actbench.records import Record
from actbench.records.lab import (
    Anatomy,
    Bound,
    CheckReport,
    Design,
    Edge,
    Inspection,
    KnobRange,
    Level,
    Propagation,
    Surface,
    Tail,
    Theory,
)
from actbench.records.runs import TINY_SLOPE, ArmView, SiteView
from actbench.report.charts import COLOURS, Axis, Heatmap, Histogram, Panels, Plot, Series, Style, Values, style_of
from actbench.report.table import Column, Table, as_text, paragraph, tabulate

Entries = dict[str, str | list[str]]
"""One activation's entries in a table, by the name of their row. A list takes a line for each item."""
_LEVELS = get_args(Level)
_MOST_ITEMS = _MOST_HISTOGRAMS = 4
_BLACK = Style("#000000")


def as_json(found: Record | Sequence[Record]) -> str:
    data = found.model_dump(mode="json") if isinstance(found, Record) else [r.model_dump(mode="json") for r in found]
    return json.dumps(data, allow_nan=False)


def _number(value: float | None, digits: int = 6) -> str:
    return "n/a" if value is None else f"{value:.{digits}g}"


def check_text(report: CheckReport, width: int) -> str:
    levels = [finding.level for finding in report.findings]
    counts = [f"{n} {level}{'s' * (n > 1)}" for level in _LEVELS[:2] if (n := levels.count(level))]
    verdict = f"{report.label} {'passes' if report.passed else 'FAILS'}" + f": {', '.join(counts)}" * bool(counts)
    results = [[name, _result({f.level for f in report.findings if f.check == name})] for name in report.checks]
    parts = [as_text(Table(f"Checks of {report.label}", ["check", "result"], results, labels=2), width)]
    if report.accuracy:
        rows = [[a.dtype, _number(a.value, 2), _number(a.slope, 2), _number(a.tolerance)] for a in report.accuracy]
        header = ["type", "value", "slope", "allowed"]
        parts.append(as_text(Table("Largest relative error against float64", header, rows), width))
    for finding in sorted(report.findings, key=lambda finding: _LEVELS.index(finding.level)):
        parts.append(paragraph(f"{finding.level}: {finding.what}. {finding.cause}", width, "  "))
    return "\n\n".join([*parts, paragraph(f"{verdict}. {report.scope}", width)])


def _result(levels: set[str]) -> str:
    return "FAULT" if "fault" in levels else "warning" if "warning" in levels else "ok"


def design_text(found: Design, width: int) -> str:
    """Describe a designed activation. Lines that are meant to be copied are never wrapped."""
    knobs = ", ".join(f"{name} = {value:g}" for name, value in found.knobs.items())
    head = [f"f'(z) = {found.slope}", f"f(z)  = {found.formula}", *[f"with {knobs}"] * bool(knobs)]
    how = found.notes or ["This closed form agrees with quadrature."]
    moments = {"E[f(Z)]": found.gaussian.mean, "E[f(Z)^2]": found.gaussian.second_moment, "gain": found.gaussian.gain}
    column = _shape(found.anatomy) | {name: _number(value) for name, value in moments.items()}
    parts = [
        "\n".join(head),
        paragraph(" ".join(how), width),
        f"LaTeX: f(z) = {found.latex}",
        _side_by_side("Anatomy (numerical evidence, not proof)", ["f"], [column], width),
        check_text(found.check, width),
    ]
    if rows := [[item.asked, "holds" if item.holds else "FAILS", item.found] for item in found.requirements]:
        parts.append(as_text(Table("Requirements", ["asked", "result", "found"], rows, labels=3), width))
    return "\n\n".join([*parts, f"Paste this into a config's activations:\n\n'{found.activation}'"])


def inspection_text(found: Sequence[Inspection], width: int) -> str:
    """Describe activations side by side, with one column for each."""
    sections: dict[str, list[Entries]] = {
        "As declared": [{"kind": item.kind, "knobs": [*map(_knob, item.knobs)]} for item in found],
        "Shape (numerical evidence, not proof)": [
            _shape(item.anatomy, "g" if item.anatomy_in_u else "z") if item.anatomy else {} for item in found
        ],
        "Shape in u, at g = 1 (numerical evidence, not proof)": [
            _shape(item.anatomy_in_u, "u") if item.anatomy_in_u else {} for item in found
        ],
        "Across channels (numerical evidence)": [
            {"holds": [*item.vector_facts]} if item.kind == "vector" or item.vector_facts else {} for item in found
        ],
        "Under a standard normal input (numerical integration)": [
            {name.replace("_", " "): _number(value) for name, value in item.gaussian} for item in found
        ],
        "In a wide plain network, from second moment q = 1; w and b are the variances of weights and biases": [
            _theory(item.theory) if item.theory else {} for item in found
        ],
    }
    names = [item.label for item in found]
    formulas = [f"{item.label}: {item.formula}" for item in found if item.formula]
    notes = [f"{item.label}: {note}" for item in found for note in item.notes] + [found[0].evidence]
    tables = [_side_by_side(title, names, columns, width) for title, columns in sections.items() if any(columns)]
    before, after = ("\n".join(paragraph(line, width, "  ") for line in lines) for lines in (formulas, notes))
    return "\n\n".join(filter(None, [before, *tables, after]))


def _side_by_side(title: str, names: Sequence[str], columns: Sequence[Entries], width: int) -> str:
    shown = [(name, column) for name, column in zip(names, columns, strict=True) if column]
    rows = []
    for label in dict.fromkeys(label for _, column in shown for label in column):
        entries = [column.get(label, "n/a") or "none" for _, column in shown]
        lines = ([entry] if isinstance(entry, str) else entry for entry in entries)
        rows += [list(row) for row in itertools.zip_longest([label], *lines, fillvalue="")]
    # Row names would get lines of their own in a table that is too wide, so it is split here instead.
    sizes = [max(map(len, column)) + 2 for column in zip(["", *(name for name, _ in shown)], *rows, strict=True)]
    groups: list[list[int]] = [[]]
    for index in range(1, len(sizes)):
        if groups[-1] and sum(sizes[i] for i in (0, *groups[-1], index)) - 2 > width:
            groups.append([])
        groups[-1].append(index)
    tables: list[str] = []
    for group in groups:
        part = [row for full in rows if any(row := [full[i] for i in (0, *group)])]
        header = ["", *(shown[i - 1][0] for i in group)]
        tables.append(as_text(Table("" if tables else title, header, part, labels=len(header)), width))
    return "\n".join(tables)


def _knob(knob: KnobRange) -> str:
    ends = "" if knob.low is None and knob.high is None else f" in {_interval(knob.low, knob.high)}"
    return f"{knob.name}={knob.value:g}{ends}" + ", learned" * knob.learned


def _shape(parts: Anatomy, variable: str = "z") -> Entries:
    def breaks(kind: str) -> list[str]:
        return _few([f"at {b.z:.6g}: {b.left:.4g} to {b.right:.4g}" for b in parts.breaks if b.kind == kind])

    def slope(bound: Bound) -> str:
        one_sided = any(bound.z is not None and abs(bound.z - b.z) < 1e-6 for b in parts.breaks)
        return _bound(bound).replace(" at ", " beside ") if one_sided else _bound(bound)

    return {
        "domain": "all reals" if parts.domain == ((None, None),) else _few([_interval(*ends) for ends in parts.domain]),
        "minimum": _bound(parts.range[0]),
        "maximum": _bound(parts.range[1]),
        "turning points": _few([f"{point.value:.6g} at {point.z:.6g}" for point in parts.turning_points]),
        "f(0)": _number(parts.value_at_zero),
        "slope at 0": _number(parts.slope_at_zero),
        "least slope": slope(parts.slope_range[0]),
        "greatest slope": slope(parts.slope_range[1]),
        "corners (slopes)": breaks("corner"),
        "jumps (values)": breaks("jump"),
        "peak curvature": _bound(parts.curvature_peak) if parts.curvature_peak.value != 0 else "0",
        "inflections": _few([_number(z) for z in parts.inflections]),
        "towards -inf": _tail(parts.left, variable),
        "towards +inf": _tail(parts.right, variable),
        "saturates": [
            f"{word} {tail.saturates_from:.4g}"
            for word, tail in (("below", parts.left), ("above", parts.right))
            if tail.saturates_from is not None
        ],
        "symmetry": (parts.symmetry or "none found").replace("z", variable),
        "homogeneous": "no" if parts.homogeneity is None else f"of degree {parts.homogeneity:g}",
        "monotonic": parts.monotonicity or "no",
    }


def _few(items: list[str]) -> list[str]:
    """Keep the middle items of a long list, which are those nearest to 0 if the function repeats."""
    start = max(0, (len(items) - _MOST_ITEMS) // 2)
    return items[start : start + _MOST_ITEMS] + ["and more"] * (len(items) > _MOST_ITEMS)


def _interval(low: float | None, high: float | None) -> str:
    return f"({'-inf' if low is None else _number(low)}, {'inf' if high is None else _number(high)})"


def _bound(bound: Bound) -> str:
    if bound.value is None:
        return "unbounded"
    return f"approaches {bound.value:.6g}" if bound.z is None else f"{bound.value:.6g} at {bound.z:.6g}"


def _tail(tail: Tail, z: str) -> str:
    if isinstance(tail.limit, float):
        return _number(tail.limit)
    if tail.asymptote is None:
        return "no limit" if tail.limit == "none" else f"{tail.limit}, no asymptote"
    slope, intercept = tail.asymptote
    line = {1.0: z, -1.0: f"-{z}"}.get(slope, f"{slope:.6g} {z}")
    return f"like {line}" + (f" {'-+'[intercept > 0]} {abs(intercept):.6g}" if intercept else "")


def _theory(theory: Theory) -> Entries:
    column: Entries = {
        "kernel at 0, 90, 180°": ", ".join(_number(theory.kernel[i], 3) for i in (0, len(theory.kernel) // 2, -1)),
        f"edge at b={theory.bias_variance:g}": _few([f"w={e.weight_variance:.6g}" for e in theory.edges]),
        "edge with map slope 1": [*map(_variances, theory.marginal_edges)],
    }
    if theory.critical is None:
        column["init=critical"] = "none: uses matched"
    for init in theory.inits:
        if init.init != "lecun":
            column |= _propagation(init)
    if not theory.has_kernel:
        column |= {row: "not computed" for row in column if re.search("kernel|correlation|depth scale", row)}
    return dict(sorted(column.items(), key=lambda row: "critical" in row[0]))


def _variances(point: Edge | Propagation) -> str:
    return f"w={point.weight_variance:.6g}, b={point.bias_variance:.5g}"


def _propagation(found: Propagation) -> Entries:
    points = [f"{p.second_moment:.3g} {p.stability} ({p.slope:.3g})" for p in found.fixed_points]
    factor = "" if found.gradient_factor is None else f" ({found.gradient_factor:.3g})"
    layers = len(found.second_moments) - 1
    scale = "infinite" if found.phase == "critical" else _number(found.depth_scale, 3)
    rows: Entries = {
        "fixed q (map slope)": "every q (1)" if found.every_point_fixed else _few(points),
        f"q after {layers} layers": _number(found.second_moments[-1], 3),
        "correlation, from 0": _number(found.correlations[-1], 3),
        "phase (gradient²)": found.phase + factor,
        "depth scale": scale,
    }
    return {f"init={found.init}": _variances(found)} | {f"{found.init}: {name}": entry for name, entry in rows.items()}


def probe_text(arms: Sequence[ArmView], width: int) -> str:
    """Tabulate each arm's sites at initialisation."""
    legend = (
        "Moments are of each site's input z, and theory is E[z²] at infinite width. Dead: units whose slope is 0 on "
        f"every example. Saturated: inputs with a slope under {TINY_SLOPE:g}. Sparse: outputs that are exactly 0. "
        "Gradient: the norm of the mean loss's gradient in z."
    )
    moments = {"mean": "mean", "variance": "variance", "E[z²]": "second_moment", "theory": "predicted_second_moment"}
    columns = [
        Column("site", "site"),
        *(Column(header, field, partial(_number, digits=3)) for header, field in moments.items()),
        *(Column(name, name, "{:.0%}".format) for name in ("dead", "saturated", "sparse")),
        Column("gradient", "grad_norm", partial(_number, digits=2)),
    ]
    parts = []
    for arm in arms:
        notes = [*arm.problems] or ["No problem found at initialisation."]
        notes += [f"No prediction: {arm.no_theory}."] if arm.no_theory else []
        title = f"{_label(arm)}: init={arm.init}, seed {arm.seed}, {arm.examples} examples"
        parts.append(as_text(tabulate(title, map(vars, arm.sites), columns, notes), width))
    return "\n\n".join([*parts, paragraph(legend, width)])


def _label(arm: ArmView) -> str:
    within = "".join(f" [{name}]" for name in (arm.rung, arm.ablation) if name)
    return f"{arm.name or arm.activation} in {arm.model}{within}"


def inspection_panels(found: Sequence[Inspection]) -> list[Panels]:
    """Lay out six plots that all functions share, the surfaces of each gated unit, and each one's phase diagram."""
    value, slope, curvature, kernel, moment, correlation = (list[Series]() for _ in range(6))
    for index, item in enumerate(found):
        style = style_of(index)
        remark = {"gated": "shape at u = 1", "vector": "one of two channels"}.get(item.kind, "")
        line = partial(Series, item.label, Style(style.colour), dashes=style.part or 0, remark=remark)
        value.append(line(*_broken(item, item.curve.value, "jump")))
        slope.append(line(*_broken(item, item.curve.slope)))
        curvature += [line(*_broken(item, item.curvature))] if item.curvature else []
        if item.theory:
            inits = {init.init: init for init in item.theory.inits}
            moments, correlations = inits["he"].second_moments, inits.get("critical", inits["matched"]).correlations
            kernel.append(line(np.degrees(item.theory.angles), item.theory.kernel))
            moment.append(line(range(len(moments)), _log10(moments)))
            correlation.append(line(range(len(correlations)), correlations))
    z, layer = Axis("z, or g" if any(item.surface for item in found) else "z"), Axis("layer", counts=True)
    shapes = {"Value": value, "Slope": slope, "Curvature": curvature}
    depth = [
        Plot("", "Kernel, for two unit inputs", Axis("angle in degrees", ticks=range(0, 181, 45)), Axis(), kernel),
        Plot("", "Second moment under init=he", layer, Axis("log10"), moment),
        Plot("", "Correlation under init=critical", layer, Axis(include=(0, 1)), correlation),
    ]
    rows = [Panels("", [Plot("", title, z, Axis(), series) for title, series in shapes.items()])]
    rows += [Panels("", depth)] * bool(kernel)
    rows += [Panels(item.label, _surfaces(item.surface)) for item in found if item.surface]
    phases = [plot for item in found if item.theory for plot in _phase_diagram(item.label, item.theory)]
    heading = (
        "Phase, from second moment 1: the squared gradient's factor per layer. Grey: the second moment grows without "
        "bound."
    )
    return rows + [Panels(heading * (start == 0), phases[start : start + 3]) for start in range(0, len(phases), 3)]


def _broken(item: Inspection, values: Values, kind: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Leave a gap in a curve at each break, so that no line joins the two sides."""
    z, y = np.array(item.curve.z), np.array(values, float)
    for found in item.anatomy.breaks if item.anatomy else ():
        if kind in (None, found.kind) and z[0] < found.z < z[-1]:
            y[np.argmin(np.abs(z - found.z))] = np.nan
    return z, y


def _log10(values: Values) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.log10(np.array(values, float))


def _surfaces(surface: Surface) -> list[Plot]:
    """Plot the value and both partial derivatives of a gated unit, over the plane of its two projections."""
    tables = {"Value f(g, u)": surface.value, "Slope in g": surface.slope_g, "Slope in u": surface.slope_u}
    return [
        Plot("", title, Axis("g"), Axis("u"), (), background=Heatmap(surface.axis, surface.axis, np.array(rows, float)))
        for title, rows in tables.items()
    ]


def _phase_diagram(name: str, theory: Theory) -> Iterator[Plot]:
    if (phases := theory.phases) is None:
        return
    factors, ticks = (
        np.array(phases.gradient_factors, float).clip(0.1, 10),
        {0.5: "0.5\nordered", 1: "1", 2: "2\nchaotic"},
    )
    weights = [point.weight_variance for point in phases.edge]
    attracts = [point.bias_variance if point.map_slope <= 1 else None for point in phases.edge]
    repels = [point.bias_variance if point.map_slope > 1 else None for point in phases.edge]
    series = [
        Series("edge of chaos", _BLACK, weights, attracts),
        Series("edge that repels", _BLACK, weights, repels, dashes=2),
    ]
    if point := theory.critical:
        at = [point.weight_variance], [point.bias_variance]
        series.append(Series("init=critical", Style("#000000", "o"), *at, joined=False, outlined=True, hollow=[True]))
    background = Heatmap(phases.weight_variances, phases.bias_variances, factors, ticks)
    yield Plot("", name, Axis("weight variance"), Axis("bias variance"), series, background=background)


def probe_panels(arms: Sequence[ArmView]) -> list[Panels]:
    """Lay out a row for each arm: its second moment and gradient by site, then some sites' inputs over the curve."""
    rows = []
    for arm in arms:
        moments = [_by_site(arm, "second_moment", "measured", Style(COLOURS[0], "o"))]
        moments += [_by_site(arm, "predicted_second_moment", "theory", _BLACK, dashes=1)] * (not arm.no_theory)
        moments.append(_by_site(arm, "median_second_moment", "median example", Style(COLOURS[0]), dashes=2))
        gradients = [_by_site(arm, "grad_norm", "measured", Style(COLOURS[0], "o"))]
        picks = np.linspace(0, len(arm.sites) - 1, min(_MOST_HISTOGRAMS, len(arm.sites))).round().astype(int)
        plots = [_over_sites("log10 second moment", moments), _over_sites("log10 gradient norm", gradients)]
        rows.append(Panels(f"{_label(arm)}, init={arm.init}", plots + [_inputs(arm.sites[i]) for i in picks], 2.6))
    return rows


def _by_site(arm: ArmView, field: str, label: str, style: Style, **options: Any) -> Series:
    values = _log10([getattr(site, field) for site in arm.sites])
    return Series(label, style, range(1, len(values) + 1), values, **options)


def _over_sites(title: str, series: Sequence[Series]) -> Plot:
    """The axis spans at least a decade, since less would magnify noise into a trend."""
    values = [value for each in series for value in np.array(each.y, float) if np.isfinite(value)]
    middle = (min(values, default=0) + max(values, default=0)) / 2
    return Plot("", title, Axis("site", counts=True), Axis(include=(middle - 0.5, middle + 0.5)), series)


def _inputs(site: SiteView) -> Plot:
    plot = Plot("", site.site, Axis("z"), Axis(), ())
    if (found := site.histogram) is None:
        return replace(plot, title=f"{site.site}: not finite")
    curve = Series("activation, over a histogram of its inputs", Style(COLOURS[1]), found.edges, found.curve)
    return replace(plot, series=[curve], background=Histogram(found.edges, found.shares))
