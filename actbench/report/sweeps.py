"""The settings among which `judge` chose in a user's table, as rows and as a table."""

from collections.abc import Iterator
from typing import Any

from actbench.analysis.scores import ComparisonGroup
from actbench.report import numbers, wording
from actbench.report.numbers import MISSING
from actbench.report.table import Table


def rows(group: ComparisonGroup) -> Iterator[dict[str, Any]]:
    """Yield one row for each arm and setting, with each arm's chosen setting first."""
    for arm, choice in ((cell.arm, cell.choice) for cell in group.cells if cell.choice):
        for setting in choice.settings:
            is_chosen = setting is choice.settings[0]
            yield {
                "model": arm.model,
                "activation": arm.activation,
                "rung": arm.rung,
                "setting": dict(setting.values),
                "chosen": is_chosen,
                "validation": setting.score,
                "seeds": setting.seeds,
                "diverged": setting.diverged,
                "unfinished": setting.unfinished,
                "edges": [f"{name}: {edge}" for name, edge in choice.edges if is_chosen],
            }


def table(group: ComparisonGroup) -> Table:
    """Show each arm's chosen setting beside what it tried. The table has no rows if nothing was chosen."""
    choices = {cell.arm.name: cell.choice for cell in group.cells if cell.choice}
    if not (first := next(iter(choices.values()), None)):
        return Table("", [], [])
    entries = [
        [
            name,
            (str(choice.settings[0]) or MISSING) + " (edge)" * bool(choice.edges),
            "; ".join(map(" ".join, choice.spans.items())) or MISSING,
            f"{len(choice.tried):,}",
            numbers.figure(choice.settings[0].score, 4),
        ]
        for name, choice in choices.items()
    ]
    title = f"settings, chosen by the {'highest' if first.higher_is_better else 'lowest'} mean {first.column}"
    notes = ["Diverging on fewer seeds counts before the mean. Only the runs of the chosen setting are judged."]
    return Table(
        wording.titled(group, title), ["activation", "chosen", "among", "settings", first.column], entries, notes, 3
    )
