"""The result of `design` as text."""

from actbench.records.lab import Design
from actbench.report import terminal
from actbench.report.commands.lab import number
from actbench.report.commands.lab.check import check_text
from actbench.report.commands.lab.inspection import shape, side_by_side
from actbench.report.table import Table


def design_text(found: Design, width: int) -> str:
    """Lines that are meant to be copied are never wrapped."""
    knobs = ", ".join(f"{name} = {value:g}" for name, value in found.knobs.items())
    head = [f"f'(z) = {found.slope}", f"f(z)  = {found.formula}", *[f"with {knobs}"] * bool(knobs)]
    how = found.notes or ["This closed form agrees with quadrature."]
    moments = {"E[f(Z)]": found.gaussian.mean, "E[f(Z)^2]": found.gaussian.second_moment, "gain": found.gaussian.gain}
    column = shape(found.anatomy) | {name: number(value) for name, value in moments.items()}
    parts = [
        "\n".join(head),
        terminal.paragraph(" ".join(how), width),
        f"LaTeX: f(z) = {found.latex}",
        side_by_side("Anatomy (numerical evidence, not proof)", ["f"], [column], width),
        check_text(found.check, width),
    ]
    if rows := [[item.asked, "holds" if item.holds else "FAILS", item.found] for item in found.requirements]:
        parts.append(terminal.table(Table("Requirements", ["asked", "result", "found"], rows, labels=3), width))
    return "\n\n".join([*parts, f"Paste this into a config's activations:\n\n'{found.activation}'"])
