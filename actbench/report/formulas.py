"""The formulas of a study's arms, as each format shows them."""

from typing import NamedTuple

from actbench.records import Manifest
from actbench.records.formula import Formula


class Shown(NamedTuple):
    name: str
    """As in the tables."""
    formula: Formula

    @property
    def remark(self) -> str:
        return "; ".join(filter(None, [self.formula.knobs, "the gate of a gated unit" * self.formula.gated]))

    @property
    def line(self) -> str:
        return f"{self.name}: f(z) = {self.formula.text}" + (f" ({self.remark})" if self.remark else "")


def formulas(manifest: Manifest) -> list[Shown]:
    return [Shown(*pair) for pair in {arm.name: arm.formula for arm in manifest.arms if arm.formula}.items()]
