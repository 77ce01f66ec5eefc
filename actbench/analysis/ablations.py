"""What each ablation does to each arm, and to each verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.comparisons import Comparison, pair
from actbench.analysis.paired import corrected
from actbench.records import Study


@dataclass(frozen=True)
class Survival:
    """One candidate against one baseline, in the study as written and under an ablation."""

    written: Comparison
    ablated: Comparison

    @property
    def survives(self) -> bool | None:
        """None if there was no verdict to survive, or the ablation's runs are unfinished."""
        if self.written.test.verdict == "inconclusive" or self.ablated.test.pairs < self.written.test.pairs:
            return None
        return self.ablated.test.verdict == self.written.test.verdict


def place(cell: Cell) -> tuple[int, str, str]:
    """What an ablation's cell shares with the one that it varies."""
    return cell.arm.model_index, cell.arm.activation, cell.stage


def effects(study: Study, groups: Sequence[ComparisonGroup], split: SplitName) -> Iterator[Comparison]:
    """Each ablated arm as the candidate, against itself as written. Holm's family is the group's arms."""
    written = {place(cell): cell for group in groups if group.ablation is None for cell in group.cells if cell.trial}
    for group in (group for group in groups if group.ablation is not None):
        cells = [cell for cell in group.cells if cell.trial and place(cell) in written]
        family = [pair(study, cell, written[place(cell)], split) for cell in cells]
        for effect, test in zip(family, corrected([effect.test for effect in family]), strict=True):
            yield replace(effect, test=test)


def survivals(comparisons: Sequence[Comparison]) -> Iterator[Survival]:
    def key(comparison: Comparison) -> tuple[object, ...]:
        return place(comparison.candidate), place(comparison.baseline), comparison.split

    written = {key(comparison): comparison for comparison in comparisons if comparison.candidate.arm.ablation is None}
    for comparison in comparisons:
        if comparison.candidate.arm.ablation is not None and key(comparison) in written:
            yield Survival(written[key(comparison)], comparison)
