"""The table and the rows that show whether a ranking depends on the recipe."""

from collections.abc import Iterator
from typing import Any

from actbench.analysis.cells import ComparisonGroup
from actbench.analysis.results import Analysis
from actbench.analysis.tuning import Dependence, dependence
from actbench.report import numbers, wording
from actbench.report.table import Strong, Table

_MOST_REVERSALS = 3


def table(results: Analysis, group: ComparisonGroup) -> Table:
    """One column per recipe. It has no rows unless several recipes were tried."""
    title = f"{group.setting}: validation {wording.metric_name(results.metric)} by recipe"
    if (found := dependence(results.study, group)) is None or len(group.cells) < 2:
        return Table(title, [], [])
    rows = []
    for cell in group.cells:
        entries = [(list(under.best).index(cell) + 1, under.best[cell]) for under in found.recipes]
        texts = [(rank, f"{numbers.figure(best.score, 4)} ({rank})") for rank, best in entries]
        rows.append([cell.arm.name, *(Strong(text) if rank == 1 else text for rank, text in texts)])
    key = "; ".join(f"{number}: {wording.recipe(under.recipe)}" for number, under in enumerate(found.recipes, 1))
    method = (
        "Each recipe had one learning rate"
        if results.study.manifest.settings.tune.trials
        else "Each entry is at its best rate"
    )
    notes = [
        *[conclusion(found)] * (not group.is_faulty),
        f"Recipe {key}. {method}, as a mean over the tuning seeds, with its rank.",
    ]
    return Table(title, ["activation", *(f"recipe {n}" for n in range(1, len(found.recipes) + 1))], rows, notes)


def conclusion(found: Dependence) -> str:
    if found.is_order_fixed:
        return "The ranking is the same under every recipe."
    if not found.reversals:
        return "The ranking changes with the recipe, but by no more than the margin or the noise of the tuning seeds."
    shown = [
        f"{each.leader.arm.name} beats {each.other.arm.name} under recipe {found.recipes.index(each.ahead) + 1} and "
        f"trails it under recipe {found.recipes.index(each.behind) + 1}"
        for each in found.reversals[:_MOST_REVERSALS]
    ]
    more = len(found.reversals) - len(shown)
    return f"The ranking depends on the recipe: {'; '.join(shown)}" + (f"; and {more} more." if more else ".")


def rows(results: Analysis) -> Iterator[dict[str, Any]]:
    """One row per arm and recipe."""
    for group in results.last_groups:
        found = dependence(results.study, group)
        for under in found.recipes if found else ():
            for rank, (cell, best) in enumerate(under.best.items(), 1):
                yield {
                    **wording.names(cell.arm),
                    "recipe": under.recipe,
                    "learning_rate": best.trial.learning_rate,
                    "score": best.score,
                    "diverged": best.diverged,
                    "rank": rank,
                    "ranking_depends_on_recipe": None if group.is_faulty else bool(found and found.reversals),
                }
