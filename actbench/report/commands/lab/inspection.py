"""The result of `inspect` as text, with one column per activation."""

import itertools
import re
from collections.abc import Sequence

from actbench.records.lab import Anatomy, Bound, Edge, Inspection, KnobRange, Propagation, Tail, Theory
from actbench.report import terminal
from actbench.report.commands.lab import number
from actbench.report.table import Table

Column = dict[str, str | list[str]]
"""Entries by their row's name. A list takes a line per item."""
_MOST_ITEMS = 4


def inspection_text(found: Sequence[Inspection], width: int) -> str:
    sections: dict[str, list[Column]] = {
        "As declared": [{"kind": item.kind, "knobs": [*map(_knob, item.knobs)]} for item in found],
        "Shape (numerical evidence, not proof)": [
            shape(item.anatomy, "g" if item.anatomy_in_u else "z") if item.anatomy else {} for item in found
        ],
        "Shape in u, at g = 1 (numerical evidence, not proof)": [
            shape(item.anatomy_in_u, "u") if item.anatomy_in_u else {} for item in found
        ],
        "Across channels (numerical evidence)": [
            {"holds": [*item.vector_facts]} if item.kind == "vector" or item.vector_facts else {} for item in found
        ],
        "Under a standard normal input (numerical integration)": [
            {name.replace("_", " "): number(value) for name, value in item.gaussian} for item in found
        ],
        "In a wide plain network, from second moment q = 1; w and b are the variances of weights and biases": [
            _theory(item.theory) if item.theory else {} for item in found
        ],
    }
    names = [item.label for item in found]
    formulas = [f"{item.label}: {item.formula}" for item in found if item.formula]
    notes = [f"{item.label}: {note}" for item in found for note in item.notes] + [found[0].evidence]
    tables = [side_by_side(title, names, columns, width) for title, columns in sections.items() if any(columns)]
    before, after = ("\n".join(terminal.paragraph(line, width, "  ") for line in lines) for lines in (formulas, notes))
    return "\n\n".join(filter(None, [before, *tables, after]))


def side_by_side(title: str, names: Sequence[str], columns: Sequence[Column], width: int) -> str:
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
        tables.append(terminal.table(Table("" if tables else title, header, part, labels=len(header)), width))
    return "\n".join(tables)


def _knob(knob: KnobRange) -> str:
    ends = "" if knob.low is None and knob.high is None else f" in {_interval(knob.low, knob.high)}"
    return f"{knob.name}={knob.value:g}{ends}" + ", learned" * knob.learned


def shape(parts: Anatomy, variable: str = "z") -> Column:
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
        "f(0)": number(parts.value_at_zero),
        "slope at 0": number(parts.slope_at_zero),
        "least slope": slope(parts.slope_range[0]),
        "greatest slope": slope(parts.slope_range[1]),
        "corners (slopes)": breaks("corner"),
        "jumps (values)": breaks("jump"),
        "peak curvature": _bound(parts.curvature_peak) if parts.curvature_peak.value != 0 else "0",
        "inflections": _few([number(z) for z in parts.inflections]),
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
    """The middle ones of a long list, which are those nearest to 0 if the function repeats."""
    start = max(0, (len(items) - _MOST_ITEMS) // 2)
    return items[start : start + _MOST_ITEMS] + ["and more"] * (len(items) > _MOST_ITEMS)


def _interval(low: float | None, high: float | None) -> str:
    return f"({'-inf' if low is None else number(low)}, {'inf' if high is None else number(high)})"


def _bound(bound: Bound) -> str:
    if bound.value is None:
        return "unbounded"
    return f"approaches {bound.value:.6g}" if bound.z is None else f"{bound.value:.6g} at {bound.z:.6g}"


def _tail(tail: Tail, z: str) -> str:
    if isinstance(tail.limit, float):
        return number(tail.limit)
    if tail.asymptote is None:
        return "no limit" if tail.limit == "none" else f"{tail.limit}, no asymptote"
    slope, intercept = tail.asymptote
    line = {1.0: z, -1.0: f"-{z}"}.get(slope, f"{slope:.6g} {z}")
    return f"like {line}" + (f" {'-+'[intercept > 0]} {abs(intercept):.6g}" if intercept else "")


def _theory(theory: Theory) -> Column:
    column: Column = {
        "kernel at 0, 90, 180°": ", ".join(number(theory.kernel[i], 3) for i in (0, len(theory.kernel) // 2, -1)),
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


def _propagation(found: Propagation) -> Column:
    points = [f"{p.second_moment:.3g} {p.stability} ({p.slope:.3g})" for p in found.fixed_points]
    factor = "" if found.gradient_factor is None else f" ({found.gradient_factor:.3g})"
    layers = len(found.second_moments) - 1
    scale = "infinite" if found.phase == "critical" else number(found.depth_scale, 3)
    rows: Column = {
        "fixed q (map slope)": "every q (1)" if found.every_point_fixed else _few(points),
        f"q after {layers} layers": number(found.second_moments[-1], 3),
        "correlation, from 0": number(found.correlations[-1], 3),
        "phase (gradient²)": found.phase + factor,
        "depth scale": scale,
    }
    return {f"init={found.init}": _variances(found)} | {f"{found.init}: {name}": entry for name, entry in rows.items()}
