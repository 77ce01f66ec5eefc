"""Budget matching: the width, or the number of steps, at which an arm costs what the plain model costs."""

import bisect
import dataclasses
from dataclasses import dataclass

import jax

from actbench.activations import Activation, Definition
from actbench.config import BudgetSettings
from actbench.errors import InputError
from actbench.models.counting import Counts, count
from actbench.models.network import Blueprint, Network

PLAIN = Activation(Definition("plain", lambda z: z), {})
"""Stands for any pointwise activation without learned knobs, so that the reference depends on no arm."""


@dataclass(frozen=True)
class Match:
    blueprint: Blueprint
    counts: Counts
    steps: int
    mismatch: float
    params_mismatch: float
    flops_mismatch: float


class Budget:
    """The budget that one model, as written, sets for its arms."""

    def __init__(self, written: Blueprint, batch: jax.ShapeDtypeStruct, steps: int, settings: BudgetSettings) -> None:
        self._plain = dataclasses.replace(written, activation=PLAIN)
        self._batch = batch
        self._steps = steps
        self._settings = settings
        self.reference = self._count(self._plain)

    def match(self, arm: Blueprint) -> Match:
        """The arm at its matched size. Beyond the tolerance it is refused."""
        settings, reference = self._settings, self.reference
        by_steps = settings.match != "none" and settings.adjust == "steps"
        by_width = settings.match != "none" and not by_steps
        sized = self._nearest(arm, self._amount(self._plain)) if by_width else arm
        counts = self._count(sized)
        params, flops = counts.params / reference.params - 1, counts.flops / max(reference.flops, 1) - 1
        steps, mismatch = self._steps, flops if settings.match == "flops" else params
        if by_steps:
            steps = max(1, round(self._steps / (1 + flops)))
            mismatch = (1 + flops) * steps / self._steps - 1
        if settings.match != "none" and abs(mismatch) > settings.tolerance:
            quantity = "training FLOPs" if by_steps else {"params": "parameters", "flops": "FLOPs"}[settings.match]
            mend = "Train for more steps" if by_steps else self._mend(arm)
            raise InputError(
                f"the budget cannot be matched: at best its {quantity} differ by {mismatch:+.1%}, beyond "
                f"budget.tolerance ({settings.tolerance:g}). {mend}, or raise the tolerance."
            )
        return Match(sized, counts, steps, mismatch, params, flops)

    def _count(self, blueprint: Blueprint) -> Counts:
        return count(Network(blueprint), self._batch)

    def _amount(self, blueprint: Blueprint) -> int:
        return self._count(blueprint).flops if self._settings.match == "flops" else Network(blueprint).size

    def _nearest(self, arm: Blueprint, target: int) -> Blueprint:
        """A pointwise arm keeps its width. A gated one is larger at any width, so its match lies at or below it."""
        width = arm.model.width
        if not arm.activation.gated or width is None:
            return arm
        above = bisect.bisect_left(range(width), target, lo=1, key=lambda w: self._amount(_at(arm, w)))
        return min((_at(arm, w) for w in (max(above - 1, 1), above)), key=lambda b: abs(self._amount(b) - target))

    def _mend(self, arm: Blueprint) -> str:
        width, name = arm.model.width, arm.model.family.adjusts
        if width is None:
            return f"Give the model a `{name}` argument, set budget.adjust='steps'"
        for wider in (*range(width + 1, width + 9), *(width * 2**doubling for doubling in range(1, 11))):
            target = self._amount(_at(self._plain, wider))
            if abs(self._amount(self._nearest(_at(arm, wider), target)) / target - 1) <= self._settings.tolerance:
                return f"Write {name}={wider}, which would match"
        return "No width near it would match. Set budget.match='none'"


def _at(blueprint: Blueprint, width: int) -> Blueprint:
    return dataclasses.replace(blueprint, model=blueprint.model.with_width(width))
