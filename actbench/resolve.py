"""From an activation's name, as a config spells it, to the activation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.declare import FLAGS
from actbench.activations.definition import Activation, Definition, Recipe
from actbench.activations.own import require_usable, settle
from actbench.errors import InputError
from actbench.formulas.define import define
from actbench.specs import Spec, parse_spec


def resolve(text: str) -> Activation:
    """Read `name`, `name(knob=value, ...)`, `formula("...")` or `gated(...)`, fit to be traced and differentiated."""
    spec = parse_spec(text)
    try:
        activation = _gated(spec) if spec.name == "gated" else _plain(spec)
    except InputError as error:
        raise InputError(f"{_shortened(text)}: {error}" if text.strip() != spec.name else str(error)) from None
    require_usable(activation)
    return activation


def get_activation(text: str) -> Callable[..., jax.Array]:
    """The activation as a function of one array. A gated unit takes its two projections: f(x W, x V)."""
    activation = resolve(text)

    def plain(z: Any) -> jax.Array:
        return activation(z)

    def gated(gate: Any, value: Any = None) -> jax.Array:
        if value is None:
            raise InputError(f"{text} is a gated unit. Call it with both projections: f(x @ W, x @ V).")
        return activation(gate) * value

    function = gated if activation.gated else plain
    function.__name__, function.__doc__ = activation.definition.name, activation.definition.doc
    return function


def _shortened(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:97]}..."


def _plain(spec: Spec) -> Activation:
    if spec.name == "formula":
        definition, spec = define(spec)
    else:
        definition = settle(ACTIVATIONS.find(spec.name))
    if spec.args:
        example = next((f"{name}={knob.default:g}" for name, knob in definition.knobs.items()), None)
        raise InputError(f"name each knob, as in {spec.name}({example})" if example else f"{spec.name} has no knobs")
    given = dict(spec.kwargs)
    learn, per_channel = given.pop("learn", definition.learn), given.pop("per_channel", False)
    for name, flag in zip(FLAGS, (learn, per_channel), strict=True):
        if not isinstance(flag, bool):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    if learn and not definition.knobs:
        hint = ". A knob is a keyword with a float default" if definition.options else ""
        raise InputError(f"{spec.name} has no knobs to learn{hint}")
    if per_channel and not learn:
        raise InputError("per_channel=True needs learn=True: fixed knobs are the same in every channel")
    options = {name: _option(definition, name, given.pop(name)) for name in definition.options if name in given}
    changed = {name: value for name, value in options.items() if repr(value) != repr(definition.options[name])}
    defaults = {name: knob.default for name, knob in definition.knobs.items()}
    return Activation(definition, defaults, definition.gated, learn, per_channel, changed).with_knobs(given)


def _gated(spec: Spec) -> Activation:
    match spec.args:
        case (str() as text,):
            inner = parse_spec(text)
        case (Spec() as inner,):
            pass
        case _:
            raise InputError("gated takes one activation, as in gated(mish) or gated(swish(beta=2))")
    for name in inner.kwargs.keys() & spec.kwargs.keys():
        raise InputError(f"{name} is given twice")
    if inner.name == "gated" or (inner.name != "formula" and ACTIVATIONS.find(inner.name).gated):
        raise InputError(f"{inner.name} is already a gated unit")
    gate = _plain(Spec(inner.name, inner.args, {**inner.kwargs, **spec.kwargs}))
    # A recipe is derived for the function alone, and does not hold for a product with a second projection.
    definition = dataclasses.replace(gate.definition, recipe=Recipe())
    if written := definition.written:
        labels = {"name": written.name and f"gated({written.name})", "gated": True}
        definition = dataclasses.replace(definition, written=written.model_copy(update=labels))
    return dataclasses.replace(gate, definition=definition, gated=True)


def _option(definition: Definition, name: str, value: Any) -> Any:
    """The value, in one spelling, if it is of the default's type."""
    default = definition.options[name]
    items = value if isinstance(value, tuple) else (value,)
    if any(isinstance(item, Spec | tuple) or (isinstance(item, float) and not math.isfinite(item)) for item in items):
        raise InputError(f"{name} must be a finite number, a word, a boolean, None or a list of those")
    number = type(value) in (int, float)
    if type(default) is int and number:
        return int(value) if value == int(value) else value
    if type(default) in (bool, int, str) and value is not None and type(value) is not type(default):
        raise InputError(f"{name} must be of the same type as its default, {default!r}, not {value!r}")
    return value
