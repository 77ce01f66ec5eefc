"""Whether the ranking of a group's arms depends on the recipe, from its tuning runs."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from actbench.analysis.cells import Cell, ComparisonGroup
from actbench.analysis.comparisons import pair
from actbench.analysis.paired import t_quantile
from actbench.analysis.selection import TrialScore
from actbench.records import Study


@dataclass(frozen=True, eq=False)
class UnderRecipe:
    recipe: Mapping[str, JsonValue]
    best: Mapping[Cell, TrialScore]
    """Each arm's best trial with this recipe, from the best arm to the worst."""


@dataclass(frozen=True)
class Reversal:
    """`leader` beats `other` under one recipe, and `other` beats it under another, both by more than noise."""

    leader: Cell
    other: Cell
    ahead: UnderRecipe
    behind: UnderRecipe


@dataclass(frozen=True)
class Dependence:
    recipes: tuple[UnderRecipe, ...]
    reversals: tuple[Reversal, ...]

    @property
    def is_order_fixed(self) -> bool:
        return len({tuple(found.best) for found in self.recipes}) == 1


def dependence(study: Study, group: ComparisonGroup) -> Dependence | None:
    """None unless the group's tuning has finished and tried several recipes."""
    if not all(cell.selection.screened for cell in group.cells):
        return None
    sign, recipes = study.manifest.metric_definition.sign, []
    tried = [score.trial.recipe for score in group.cells[0].selection.screened]
    for recipe in {repr(trial.recipe): trial.recipe for trial in group.cells[0].arm.trials}.values():
        if recipe in tried:
            best = {c: next(s for s in c.selection.screened if s.trial.recipe == recipe) for c in group.cells}
            order = sorted(best, key=lambda cell: (best[cell].diverged, -sign * best[cell].score))
            recipes.append(UnderRecipe(recipe, {cell: best[cell] for cell in order}))
    if len(recipes) < 2:
        return None
    pairs, reversals = list(itertools.combinations(group.cells, 2)), []
    for one, other in pairs:
        leads = {found: sign * (found.best[one].score - found.best[other].score) for found in recipes}
        ahead, behind = max(leads, key=leads.__getitem__), min(leads, key=leads.__getitem__)
        if min(leads[ahead], -leads[behind]) > _noise(study, one, other, len(pairs) * math.perm(len(recipes), 2)):
            reversals.append(Reversal(one, other, ahead, behind))
    return Dependence(tuple(recipes), tuple(reversals))


def _noise(study: Study, one: Cell, other: Cell, chances: int) -> float:
    """The margin, or the lead that the tuning seeds alone could give, by the two arms' spread on the reported seeds."""
    test = pair(study, one, other, "val").test
    if test.spread is None:
        return math.inf
    error = test.spread / math.sqrt(len(study.manifest.settings.tune.seeds))
    # A reversal needs two chance events, so each may be as likely as the root of its share of alpha.
    return max(test.margin, t_quantile(test.pairs - 1, math.sqrt(test.alpha / chances)) * error)
