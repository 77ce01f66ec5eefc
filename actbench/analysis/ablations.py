"""The effect of each ablation on each arm's score, and whether each verdict still holds under it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.comparisons import Comparison, pair, stops_of
from actbench.analysis.paired import corrected
from actbench.records import Study


@dataclass(frozen=True)
class Survival:
    """One candidate compared with one baseline twice: without any ablation (`written`), and under one."""

    written: Comparison
    ablated: Comparison

    @property
    def survives(self) -> bool | None:
        """Whether the ablation leaves the verdict unchanged.

        None if the original verdict is inconclusive, or if the ablation still lacks some of its seeds.
        """
        if self.written.test.verdict == "inconclusive" or self.ablated.test.pairs < len(self.ablated.candidate.seeds):
            return None
        return self.ablated.test.verdict == self.written.test.verdict


def place(cell: Cell) -> tuple[int, str | None, str, str]:
    """Return the key that matches an ablated cell with the same cell without the ablation."""
    return cell.arm.model_index, cell.arm.rung, cell.arm.activation, cell.stage


def effects(study: Study, groups: Sequence[ComparisonGroup], split: SplitName) -> Iterator[Comparison]:
    """Compare each ablated arm with the same arm without the ablation, which takes the role of the baseline.

    Holm's correction covers the arms of one comparison group.
    """
    written = {place(cell): cell for group in groups if group.ablation is None for cell in group.cells if cell.trial}
    for group in (group for group in groups if group.ablation is not None):
        cells = [cell for cell in group.cells if cell.trial and place(cell) in written]
        family = [pair(study, cell, written[place(cell)], split) for cell in cells]
        for effect, test in zip(
            family, corrected([effect.test for effect in family], stops_of(study, group.cells[0])), strict=True
        ):
            yield replace(effect, test=test)


def survivals(comparisons: Sequence[Comparison]) -> Iterator[Survival]:
    def key(comparison: Comparison) -> tuple[object, ...]:
        return place(comparison.candidate), place(comparison.baseline), comparison.split

    written = {key(comparison): comparison for comparison in comparisons if comparison.candidate.arm.ablation is None}
    for comparison in comparisons:
        if comparison.candidate.arm.ablation is not None and key(comparison) in written:
            yield Survival(written[key(comparison)], comparison)
