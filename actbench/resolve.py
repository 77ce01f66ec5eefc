"""This module turns the text that spells an arm in a config into an `Activation`, or an `Assignment` of several."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from actbench.activations.assignment import HIDDEN, SITES, Assignment
from actbench.activations.declare import BUILDERS, knobs_to_learn, require_usable, settle
from actbench.activations.definition import Activation, Definition, Recipe
from actbench.errors import InputError, unknown
from actbench.formulas.define import define
from actbench.specs import Spec, parse_spec
from actbench.translation import Imports

MAX_NAME = 60
_ARMS = ("sites", "layers")
_EXAMPLE = "sites(hidden=layers(relu2, swiglu), norm=dyt)"


def resolve_arm(text: str, imports: Imports | None = None) -> Activation | Assignment:
    """Read `sites(...)`, `layers(...)`, or any spelling of one activation, and check each function.

    `imports` finds PyTorch activations. By default their files are named from the current folder.

    Spellings:
        NAME(knob=value, ...): A built-in activation or one of your own. A knob is one of its parameters.
        formula("z * sigmoid(a * z)", a=1.5): A formula in `z`, or a gated unit in `g` and `u`. `ranges={"a": (0,
            None)}` bounds its knobs.
        torch("FILE.py:CLASS", argument=value, ...): A PyTorch module or function, translated to JAX.
        gated(A): The gated unit `A(x W) * (x V)`.
        sites(hidden=A, norm=B, gate=C, router=D): `A` as the activation and, optionally, `B` in place of each
            normalisation, `C` as a gate on attention's output, and `D` to score experts.
        layers(A, B, ...): One activation for each equal share of the model's depth.

    Keywords:
        name: The label in tables and figures. It changes no run ID.
        learn: `True` learns all knobs at each site, `[a]` only those listed, and `False` none.
        per_channel: `True` learns a value for each channel.
        shared: `True` learns one value for all sites of a kind together.
    """
    spec, imports = parse_spec(text), imports or Imports()
    try:
        arm = _assignment(spec, imports) if spec.name in _ARMS else _activation(spec, imports)
    except InputError as error:
        shown = text if len(text) <= 100 else f"{text[:97]}..."
        raise InputError(f"{shown}: {error}" if text.strip() != spec.name else str(error)) from None
    for activation in Assignment.of(arm).parts.values():
        require_usable(activation)
    return arm


def resolve(text: str, imports: Imports | None = None) -> Activation:
    """Read `name`, `name(knob=value, ...)`, `formula("...")`, `torch("...")` or `gated(...)`, and check it.

    An arm that amounts to one of those, such as `sites(hidden=swiglu)`, gives that.
    """
    assignment = Assignment.of(resolve_arm(text, imports))
    if assignment.sole is None:
        raise InputError(f"{text} puts several functions into a model. Give one: {', '.join(spelled_parts(text))}.")
    return dataclasses.replace(assignment.sole, name=assignment.name)


def spelled_parts(text: str) -> list[str]:
    """Return the spelling of each distinct function in an arm's spelling."""
    if (spec := parse_spec(text)).name not in _ARMS:
        return [text]
    return list(dict.fromkeys(each.text for row in _rows(spec).values() for each in row))


def _assignment(spec: Spec, imports: Imports) -> Assignment:
    found = Assignment({site: tuple(_activation(each, imports) for each in row) for site, row in _rows(spec).items()})
    return dataclasses.replace(found, name=_label(spec.kwargs.get("name")) or (found.sole.name if found.sole else None))


def _rows(spec: Spec) -> dict[str, list[Spec]]:
    """Return the functions that `sites(...)` or `layers(...)` lists, by site and then by share of the depth."""
    if spec.name == "layers":
        return {HIDDEN: _row(spec)}
    given = {key: value for key, value in spec.kwargs.items() if key != "name" and value is not None}
    for key in given.keys() - SITES:
        raise unknown("site", key, SITES)
    if len(spec.args) + (HIDDEN in given) != 1:
        raise InputError(f"give one function for the hidden site, and name each other site, as in {_EXAMPLE}")
    given |= zip((HIDDEN,), spec.args, strict=False)
    return {site: _row(_function(given[site])) for site in SITES if site in given}


def _row(spec: Spec) -> list[Spec]:
    if spec.name != "layers":
        return [spec]
    if not spec.args or spec.kwargs.keys() - {"name"}:
        raise InputError("layers takes one activation for each equal share of the depth, as in layers(relu2, swiglu)")
    return list(map(_function, spec.args))


def _function(value: Any) -> Spec:
    if not isinstance(value, str | Spec):
        raise InputError(f"{value!r} is no activation. Write an arm as in {_EXAMPLE}")
    return parse_spec(value) if isinstance(value, str) else value


def _activation(spec: Spec, imports: Imports) -> Activation:
    activation = _gated(spec, imports) if spec.name == "gated" else _plain(spec, imports)
    if written := activation.definition.written:
        written = written.model_copy(update={"name": activation.name, "gated": activation.gated})
        return dataclasses.replace(activation, definition=dataclasses.replace(activation.definition, written=written))
    return activation


def get_activation(text: str) -> Callable[..., jax.Array]:
    """Return an activation as a JAX function.

    Args:
        text: The activation as a config spells it, such as "gelu", "swish(beta=2)" or 'formula("z * tanh(z)")'.

    Returns:
        A function f(z) of an array of any shape, whose result has that shape. A vector activation acts on the last
            axis. A gated unit is a function of both projections, f(x @ W, x @ V). Knobs that a study would learn stay
            at their initial values.

    Raises:
        InputError: The text is no activation, or a knob is outside its range.
    """
    activation = resolve(text)

    def plain(z: Any) -> jax.Array:
        return activation(z)

    def gated(gate: Any, value: Any = None) -> jax.Array:
        if value is None:
            raise InputError(f"{text} is a gated unit. Call it with both projections: f(x @ W, x @ V).")
        return activation(gate, value)

    function = gated if activation.gated else plain
    function.__name__, function.__doc__ = activation.definition.name, activation.definition.doc
    return function


def _plain(spec: Spec, imports: Imports) -> Activation:
    """Resolve a name, a formula or an import, with its knobs, options, label and choice of learned knobs."""
    if spec.name in _ARMS:
        raise InputError(f"{spec.name}(...) cannot stand for one function. The parts of an arm nest as in {_EXAMPLE}")
    if spec.name == "formula":
        definition, spec = define(spec)
    elif spec.name == "torch":
        definition, spec = imports.define(spec)
    else:
        definition = settle(imports.find(spec.name))
    if spec.args:
        example = next((f"{name}={knob.default:g}" for name, knob in definition.knobs.items()), None)
        raise InputError(f"name each knob, as in {spec.name}({example})" if example else f"{spec.name} has no knobs")
    given = dict(spec.kwargs)
    label = None if _has_keyword(definition, "name") else _label(given.pop("name", None))
    learned = knobs_to_learn(given.pop("learn", definition.learn), spec.name, definition.knobs, definition.options)
    divisible = set(learned) - set(definition.scalars)
    per_channel = given.pop("per_channel", definition.per_channel and bool(divisible))
    shared = False if _has_keyword(definition, "shared") else given.pop("shared", False)
    for name, flag in (("per_channel", per_channel), ("shared", shared)):
        if not isinstance(flag, bool):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    if shared and not learned:
        raise InputError("shared=True needs learn=True: fixed knobs are the same at every site")
    if shared and per_channel:
        raise InputError("shared=True needs per_channel=False, since sites may differ in their number of channels")
    if per_channel and not learned:
        raise InputError("per_channel=True needs learn=True: fixed knobs are the same in every channel")
    if per_channel and not divisible:
        raise InputError(f"{' and '.join(learned)} cannot have a value for each channel. Leave out per_channel.")
    options = {name: _option(definition, name, given.pop(name)) for name in definition.options if name in given}
    changed = {name: value for name, value in options.items() if repr(value) != repr(definition.options[name])}
    activation = Activation(definition, definition.defaults, definition.gated, learned, per_channel, changed, label)
    return dataclasses.replace(activation, shared=shared).with_knobs(given)


def _has_keyword(definition: Definition, name: str) -> bool:
    """Return whether the function has a keyword of this name. One called `name` takes precedence over the label."""
    return name in definition.knobs or name in definition.options


def _label(name: Any) -> str | None:
    if name is not None and not (isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= MAX_NAME):
        raise InputError(f"name must be one line of 1 to {MAX_NAME} characters, in quotes")
    return name and name.strip()


def _gated(spec: Spec, imports: Imports) -> Activation:
    """Resolve `gated(...)`. Keywords beside the inner activation are passed on to it, except for the unit's label."""
    match spec.args:
        case (str() as text,):
            inner = parse_spec(text)
        case (Spec() as inner,):
            pass
        case _:
            raise InputError("gated takes one activation, as in gated(mish) or gated(swish(beta=2))")
    if inner.name == "gated":
        raise InputError("gated is already a gated unit")
    outer = dict(spec.kwargs)
    takes_name = inner.name not in BUILDERS and _has_keyword(imports.find(inner.name), "name")
    # In gated(formula(...), name=...), the name belongs to the formula unless that has one already.
    is_inner = (takes_name or inner.name == "formula") and "name" not in inner.kwargs
    label = None if is_inner else _label(outer.pop("name", None))
    for name in inner.kwargs.keys() & outer.keys():
        raise InputError(f"{name} is given twice")
    gate = _plain(Spec(inner.name, inner.args, {**inner.kwargs, **outer}), imports)
    if gate.gated:
        advice = ": it takes both projections, g and u. Leave out gated(...)." * gate.two_inputs
        raise InputError(f"{inner.name} is already a gated unit{advice}")
    # A recipe is derived for the function alone, and does not hold for a product with a second projection.
    definition = dataclasses.replace(gate.definition, recipe=Recipe())
    label = label or (gate.name and f"gated({gate.name})")
    return dataclasses.replace(gate, definition=definition, gated=True, name=label)


def _option(definition: Definition, name: str, value: Any) -> Any:
    """Check that an option's value has the type of its default, and normalise it so that 2.0 and 2 give one run ID."""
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
