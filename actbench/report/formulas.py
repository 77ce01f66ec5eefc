"""The formulas of a study's arms, as each format shows them."""

from typing import NamedTuple

from actbench.records import Manifest
from actbench.records.manifest import Formula


class Shown(NamedTuple):
    name: str
    """As in the tables."""
    formula: Formula

    @property
    def remark(self) -> str:
        role = "the gate of a gated unit" if self.formula.inputs == "z" else "g and u are the unit's two projections"
        return "; ".join(filter(None, [self.formula.knobs, role * self.formula.gated]))

    @property
    def latex(self) -> str:
        return f"f({self.formula.inputs}) = {self.formula.latex}"

    @property
    def line(self) -> str:
        return f"{self.name}: f({self.formula.inputs}) = {self.formula.text}" + (
            f" ({self.remark})" if self.remark else ""
        )


def spellings(manifest: Manifest) -> list[str]:
    """A sentence for each named arm that is not a formula, which says what the name stands for."""
    named = (arm for arm in manifest.arms if arm.given_name and not arm.formula)
    return list(dict.fromkeys(f"{arm.name} is {arm.activation}." for arm in named))


def formulas(manifest: Manifest) -> list[Shown]:
    return [Shown(*pair) for pair in {arm.name: arm.formula for arm in manifest.arms if arm.formula}.items()]
