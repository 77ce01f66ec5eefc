"""The overall table: activations down the side, tasks across the top, and a mean rank."""

from collections.abc import Iterator, Sequence
from typing import Any

from actbench.analysis.across import RESAMPLES, Pooled, TaskScore
from actbench.analysis.paired import Estimate
from actbench.analysis.scores import bracketed
from actbench.report import numbers
from actbench.report.numbers import MISSING
from actbench.report.table import Strong, Table, listing

_Row = dict[str, Any]


def rows(found: Pooled | None) -> Iterator[_Row]:
    """Yield one row for each activation and task, at full precision."""
    for row in found.table if found else ():
        for task, cell in row.cells.items():
            yield {
                "activation": row.activation,
                "task": task,
                "score": cell and cell.mean,
                "sd": cell and cell.sd,
                "seeds": cell.seeds if cell else 0,
                "finding": cell and cell.finding,
                "mean_rank": row.mean_rank,
            }


def beside(arms: Sequence[_Row], overall: Sequence[_Row]) -> list[_Row]:
    """Add the overall table's figures to the rows of a table's arms, for the format that has only one kind of row."""
    own = {
        (row["task"], row["activation"]): {key: row[key] for key in ("sd", "finding", "mean_rank")} for row in overall
    }
    return [arm | own.get((bracketed(arm["model"], arm["rung"]), arm["activation"]), {}) for arm in arms]


def table(found: Pooled, better: str) -> Table:
    """Make the table. `better` is the direction in which the scores improve."""
    ranks = {standing.activation: numbers.with_bounds(standing.rank, "") for standing in found.standings}
    entries = [
        [
            row.activation + "*" * (row.activation in found.baselines),
            *map(_entry, row.cells.values()),
            ranks.get(row.activation, MISSING),
        ]
        for row in found.table
    ]
    notes = [
        "* Baseline. The mean over seeds ± their standard deviation, and the finding on that task, which is not "
        "corrected for the number of tasks. The ranks are by mean score, and 1 is best. In brackets are "
        f"{numbers.level(found.alpha)} intervals from {RESAMPLES:,} resamples of each task's seeds, which hold for "
        "these tasks only."
    ]
    if found.left_out:
        notes.append(f"Not ranked, for lack of scores in some task: {listing(found.left_out)}.")
    title = f"Across {len(found.tasks)} tasks: scores, where {better} is better"
    return Table(title, ["activation", *found.tasks, "mean rank"], entries, notes)


def _entry(cell: TaskScore | None) -> str:
    if cell is None:
        return "no runs"
    spread = Estimate(cell.mean) if cell.sd is None else Estimate(cell.mean, cell.mean - cell.sd, cell.mean + cell.sd)
    text = numbers.plus_minus(spread) + f", {cell.finding}" * bool(cell.finding)
    return Strong(text) if cell.finding == "wins" else text
