"""Decides which of an arm's functions goes to each site that a model declares, and refuses an arm that does not fit.

A site's *layers* are the declared blocks that hold it, or else its own declarations in the order of making. With
`layers(...)` in an arm, the model is first built with one plain activation, which shows how many there are.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actbench.activations import Activation
from actbench.activations.assignment import GATE, HIDDEN, NORM, ROUTER, SITES, Assignment
from actbench.errors import InputError
from actbench.models.init import Init, choose_rule
from actbench.models.layers import Site
from actbench.models.structure import DeclaredSite

_WHERE = {
    NORM: "A model has it wherever it normalises: give a built-in one norm=layer, or use act.norm in your own",
    GATE: "llama, transformer and vit have it, and your own model declares it with act.gate",
    ROUTER: "llama(experts=8, active=2) has it, and your own model declares it with act.router",
}


@dataclass(frozen=True)
class Placed:
    """One of an arm's functions at one of a model's sites.

    Attributes:
        knobs: The values of the function's knobs, which may be traced.
        init: The rule and the scales of the weights around the site.
    """

    kind: str
    channels: int
    activation: Activation
    knobs: Mapping[str, Any]
    init: Init

    def site(self) -> Site:
        return Site(self.activation, self.knobs, self.channels, self.kind)


class Placement:
    """Hands out an arm's functions to the sites of one model, as it declares them.

    Args:
        assignment: The arm's functions.
        knobs: The values of their knobs, by the assignment's names.
        init: The study's rule, for the weights that touch no hidden site.
        inits: The rule for each share of the hidden sites, if the arm has several.
        survey: The sites that the model declared when it was built before. Only `layers(...)` needs them.
    """

    def __init__(
        self,
        assignment: Assignment,
        knobs: Mapping[str, Any],
        init: Init,
        inits: Sequence[Init] = (),
        survey: Sequence[DeclaredSite] = (),
    ) -> None:
        self.assignment, self.init = assignment, init
        self._knobs, self._inits = knobs, inits
        self._layers = {site: _layers(survey, site) for site in assignment.functions}
        self._declared: collections.Counter[str] = collections.Counter()
        self._layer: collections.Counter[str] = collections.Counter()

    def place(self, site: DeclaredSite) -> Placed | None:
        """Return the function for the model's next site, or None if the arm leaves that site as it is."""
        if (row := self.assignment.functions.get(site.name)) is None:
            return None
        layers, share = self._layers[site.name], 0
        if len(row) > 1:
            if site.block is not None:
                self._layer[site.name] = layers.index(site.block)
            elif None in layers:
                self._layer[site.name] = self._declared[site.name]
            # Any other site lies before or after the blocks, and goes with the block that it follows or with the first.
            share = share_of(self._layer[site.name], len(layers), len(row))
        self._declared[site.name] += 1
        knobs = self.assignment.knobs_of(self.assignment.label(site.name, share), self._knobs)
        init = self._inits[share] if self._inits and site.name == HIDDEN else self.init
        return Placed(site.name, site.channels, row[share], knobs, init)


def arm_rule(asked: str, arm: Activation | Assignment) -> tuple[str, list[str]]:
    """Return an arm's initialisation rule, and notes on where that is not the rule asked for.

    If its hidden functions get different rules, the arm keeps the study's, and each applies around its own sites.
    """
    rules = dict(choose_rule(asked, each) for each in Assignment.of(arm).hidden)
    notes = [note + " in some layers" * (len(rules) > 1) for note in rules.values() if note]
    return asked if len(rules) > 1 else next(iter(rules)), notes


def share_of(layer: int, depth: int, shares: int) -> int:
    """Return the share that a layer lies in. Shares differ by at most one layer, and the first is never the smaller."""
    return layer * shares // depth


def _layers(survey: Sequence[DeclaredSite], name: str) -> list[int | None]:
    """Return the number of each block that holds the site. If there is none, return a None for each declaration."""
    blocks = [site.block for site in survey if site.name == name]
    return [block for block in dict.fromkeys(blocks) if block is not None] or blocks


def check_fit(assignment: Assignment, survey: Sequence[DeclaredSite]) -> None:
    """Refuse an arm that has a function for which a model with these sites has no place."""
    depths = {name: depth for name in SITES if (depth := len(_layers(survey, name)))}
    has = ", ".join(f"{name} (depth {depth})" for name, depth in depths.items())
    for name, row in assignment.functions.items():
        if cause := _misfit(name, row, [site for site in survey if site.name == name], depths.get(name, 0)):
            raise InputError(f"{cause}. The model's sites are: {has or 'none'}.")


def _misfit(name: str, row: Sequence[Activation], declared: Sequence[DeclaredSite], depth: int) -> str | None:
    if not declared:
        return f"the model has no {name} site" + (f". {_WHERE[name]}" if name in _WHERE else "")
    if name != HIDDEN and (gated := next((each for each in row if each.gated), None)):
        called = gated.definition.name if gated.definition.gated else f"gated({gated.definition.name})"
        return (
            f"{called} is a gated unit, which takes two inputs, and the {name} site has one. Use a plain function there"
        )
    if len(row) > 1 and any(site.is_unordered for site in declared):
        return (
            f"layers(...) cannot tell the depth of the model's {name} sites. Make its layers with act.blocks, outside "
            "any vmap or scan. A Linen model must call act.blocks once, and have every such site in those blocks"
        )
    if len(row) > depth:
        return f"layers(...) has {len(row)} functions for the {name} site, whose depth is {depth}. Give at most {depth}"
    return None


def uneven_shares(assignment: Assignment, survey: Sequence[DeclaredSite]) -> Iterator[str]:
    """Yield a note for each site whose layers cannot be divided equally among its functions."""
    for name, row in assignment.reduced.functions.items():
        if (depth := len(_layers(survey, name))) % len(row):
            counts = collections.Counter(share_of(layer, depth, len(row)) for layer in range(depth))
            yield f"unequal shares of the {name} site: {', '.join(map(str, counts.values()))} layers"
