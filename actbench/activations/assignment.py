"""An `Assignment` is an arm's choice of a function for each kind of site, and for each share of a model's depth."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from actbench.activations.definition import Activation
from actbench.errors import concerning, unknown

HIDDEN, NORM, GATE, ROUTER = SITES = ("hidden", "norm", "gate", "router")
"""The kinds of site that a model may declare. Every arm has a function for the first."""


@dataclass(frozen=True)
class Assignment:
    """What `sites(...)` and `layers(...)` spell. A plain activation is the assignment of it to the hidden sites.

    Each function is a *part*, whose label is its site, as in "norm", or its site and share, as in "hidden.1". A part's
    knobs are named after it, as in "norm.alpha". Those of the part "hidden" keep their own names.

    Attributes:
        functions: By site, in the order of `SITES`, the function for each equal share of the depth. A site that is
            left out stays as the model has it.
        name: The label that the user gave the arm for reports. It has no effect on any number.
    """

    functions: Mapping[str, tuple[Activation, ...]] = field(hash=False)
    name: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, arm: "Activation | Assignment") -> "Assignment":
        return arm if isinstance(arm, Assignment) else cls({HIDDEN: (arm,)}, arm.name)

    @property
    def hidden(self) -> tuple[Activation, ...]:
        return self.functions[HIDDEN]

    def label(self, site: str, share: int) -> str:
        return site if len(self.functions[site]) == 1 else f"{site}.{share}"

    @functools.cached_property
    def parts(self) -> dict[str, Activation]:
        """Each function by its label."""
        return {self.label(site, i): each for site, row in self.functions.items() for i, each in enumerate(row)}

    @functools.cached_property
    def reduced(self) -> "Assignment":
        """The same assignment in the fewest shares, as `layers(a, b)` is for `layers(a, a, b, b)`."""
        return dataclasses.replace(self, functions={site: _fewest(row) for site, row in self.functions.items()})

    @property
    def sole(self) -> Activation | None:
        """The activation whose plain name means the same as this assignment, if there is one."""
        return self.hidden[0] if len(self.reduced.parts) == 1 else None

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that affects results, as JSON, equal for every spelling. Run IDs hash it."""
        if self.sole:
            return self.sole.identity
        return {"name": "sites", "parts": {label: part.identity for label, part in self.reduced.parts.items()}}

    @property
    def knobs(self) -> dict[str, float]:
        return {_knob(label, name): value for label, part in self.parts.items() for name, value in part.knobs.items()}

    @property
    def traced_knobs(self) -> dict[str, float]:
        """The knobs that a compiled program takes as arguments."""
        parts = self.parts.items()
        return {_knob(label, name): value for label, part in parts for name, value in part.traced_knobs.items()}

    def knobs_of(self, label: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the values that are one part's, by the names that its function gives them."""
        return {name: values[key] for name in self.parts[label].knobs if (key := _knob(label, name)) in values}

    def with_knobs(self, knobs: Mapping[str, Any]) -> "Assignment":
        """Return the same assignment with some knobs changed, after checking all names and ranges."""
        for name in knobs.keys() - self.knobs.keys():
            raise unknown("knob", name, self.knobs)

        def changed(label: str) -> Activation:
            with concerning(label):
                return self.parts[label].with_knobs(self.knobs_of(label, knobs))

        rows = {site: [self.label(site, i) for i in range(len(row))] for site, row in self.functions.items()}
        return dataclasses.replace(self, functions={site: tuple(map(changed, row)) for site, row in rows.items()})


def _knob(label: str, name: str) -> str:
    return name if label == HIDDEN else f"{label}.{name}"


def _fewest(row: tuple[Activation, ...]) -> tuple[Activation, ...]:
    identities = [each.identity for each in row]
    runs = (run for run in range(len(row), 0, -1) if len(row) % run == 0)
    return row[
        :: next(run for run in runs if all(each == identities[i - i % run] for i, each in enumerate(identities)))
    ]
