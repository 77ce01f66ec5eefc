"""Activation functions: their definition, the built-in catalogue, users' own, and their knobs."""

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.curve import sample_shape
from actbench.activations.declare import activation, describe_catalogue
from actbench.activations.definition import Activation, Claims, Definition, Knob, Recipe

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
