"""Activation functions: their definition, the built-in catalogue, users' own, and their knobs."""

import importlib
from typing import Any

from actbench.activations import catalogue  # noqa: F401  It registers its activations.
from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.declare import activation
from actbench.activations.definition import Activation, Claims, Definition, Knob, Recipe
from actbench.activations.describe import describe_catalogue, sample_shape

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "Claims",
    "Definition",
    "Knob",
    "Recipe",
    "activation",
    "describe_catalogue",
    "sample_shape",
]

_MOVED = {
    **dict.fromkeys(("check", "critical_point", "inspect", "vet"), "actbench.lab"),
    **dict.fromkeys(("get_activation", "resolve"), "actbench.resolve"),
}
"""Names that a release exported from this package, and that programs may therefore still import from it."""


def __getattr__(name: str) -> Any:
    if name not in _MOVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MOVED[name]), name)
