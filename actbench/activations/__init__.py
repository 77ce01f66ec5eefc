"""Activation functions: the catalogue, users' own, and their mathematics."""

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.definition import Activation, Definition, Knob, Recipe
from actbench.activations.resolve import activation, get_activation, resolve

__all__ = ["ACTIVATIONS", "Activation", "Definition", "Knob", "Recipe", "activation", "get_activation", "resolve"]
