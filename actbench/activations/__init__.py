"""This package defines activation functions and their knobs, and holds the built-in ones and users' own.

`definition` has the types, `declare` makes them from Python functions, `catalogue` has the built-ins, and `curve`
evaluates any of them on NumPy arrays. An `assignment` puts several at the sites of one model.
"""

from actbench.activations.assignment import Assignment
from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.curve import sample_shape
from actbench.activations.declare import activation, describe_catalogue
from actbench.activations.definition import Activation, Claims, Definition, Knob, Recipe

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "Assignment",
    "Claims",
    "Definition",
    "Knob",
    "Recipe",
    "activation",
    "describe_catalogue",
    "sample_shape",
]
