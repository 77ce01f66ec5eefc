"""Activation functions: the catalogue, users' own, and their mathematics."""

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.checks import check, vet
from actbench.activations.definition import Activation, Claims, Definition, Recipe
from actbench.activations.describe import describe_catalogue, sample_shape
from actbench.activations.inspection import inspect
from actbench.activations.knobs import Knob
from actbench.activations.own import activation
from actbench.activations.resolve import get_activation, resolve
from actbench.activations.theory import critical_point

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "Claims",
    "Definition",
    "Knob",
    "Recipe",
    "activation",
    "check",
    "critical_point",
    "describe_catalogue",
    "get_activation",
    "inspect",
    "resolve",
    "sample_shape",
    "vet",
]
