"""Activation functions: their definition, the built-in catalogue, users' own, and their knobs."""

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
