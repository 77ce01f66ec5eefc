"""From an activation's name, as a config spells it, to the activation."""

import inspect
from collections.abc import Callable
from typing import Any

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.definition import Activation, Definition, Knob
from actbench.plugins import calling_source
from actbench.specs import parse_spec


def resolve(text: str) -> Activation:
    spec = parse_spec(text)
    definition = ACTIVATIONS.find(spec.name)
    knobs = dict(spec.kwargs)
    learn = bool(knobs.pop("learn", False))
    defaults = {name: knob.default for name, knob in definition.knobs.items()}
    return Activation(definition, defaults, definition.gated, learn).with_knobs(knobs)


def get_activation(text: str) -> Callable[..., Any]:
    return resolve(text).__call__


def activation(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    knobs = {parameter.name: Knob(float(parameter.default)) for parameter in parameters}
    ACTIVATIONS.add_own(function.__name__, Definition(function.__name__, function, knobs, source=calling_source()))
    return function
