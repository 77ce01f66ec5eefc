"""Turns a Python function, and what its author declares about it, into a `Definition`."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, get_args

from actbench.activations.definition import Claims, Definition, Kind, Recipe
from actbench.activations.knobs import Knob
from actbench.errors import InputError, unknown
from actbench.plugins import Registry

ACTIVATIONS: Registry[Definition] = Registry("activation")
FLAGS = ("learn", "per_channel")
Ranges = Mapping[str, tuple[float | None, float | None]]

_CLAIMS = [claim.name for claim in dataclasses.fields(Claims)]
_CLAIMS_OF_TWO_INPUTS = ("zero_at_zero", "bounds", "slope_bounds", "jumps")


def declare(
    function: Callable[..., Any],
    *,
    ranges: Ranges | None = None,
    kind: Kind = "pointwise",
    slope: Callable[..., Any] | None = None,
    recipe: Recipe = Recipe(),  # noqa: B008
    **claims: Any,
) -> Definition:
    """Build the definition.

    Keywords with a float default, a `float` annotation or a range are knobs, and the rest are options.
    """
    if not callable(function) or not hasattr(function, "__name__"):
        raise InputError(
            f"an activation is a named function, not {function!r}. Write @actbench.activation above a def."
        )
    name, ranges = function.__name__, ranges or {}
    if kind not in get_args(Kind):
        raise unknown("kind of activation", str(kind), get_args(Kind))
    if slope is not None and not callable(slope):
        raise InputError(f"the slope of {name} must be a function of the input and the knobs")
    _check_claims(name, claims, kind)
    knobs, options = {}, {}
    for parameter in _keywords(function, kind):
        default = parameter.default
        real = isinstance(default, Real) and not isinstance(default, bool) and math.isfinite(default)
        asked = parameter.name in ranges or parameter.annotation in (float, "float")
        if real and (asked or not isinstance(default, Integral)):
            knobs[parameter.name] = ranged_knob(parameter.name, default, ranges.get(parameter.name, (None, None)))
        else:
            options[parameter.name] = default
    for stray in ranges.keys() - knobs.keys():
        raise unknown(f"{name} knob", stray, knobs)
    doc = inspect.cleandoc(function.__doc__ or "")
    return Definition(
        name,
        function,
        knobs,
        options,
        kind,
        kind == "gated",
        slope=slope,
        claims=Claims(**claims),
        doc=doc,
        recipe=recipe,
    )


def _keywords(function: Callable[..., Any], kind: Kind) -> list[inspect.Parameter]:
    """The parameters that follow the inputs, after checking the signature."""
    name, parameters = function.__name__, list(inspect.signature(function).parameters.values())
    if kind == "gated":
        required = [p for p in parameters[:2] if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
        if len(required) < 2:
            raise InputError(
                f'{name} has kind="gated", so its first two arguments must be the projections, without defaults: '
                f"def {name}(g, u, ...)"
            )
    elif not parameters:
        raise InputError(f"{name} must take the input as its first argument")
    named = [p for p in parameters[1 + (kind == "gated") :] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for parameter in named:
        if parameter.default is parameter.empty:
            second = kind != "gated" and parameter is parameters[1]
            hint = '. If it is a second input, write @actbench.activation(kind="gated")' * second
            raise InputError(f"give {parameter.name} of {name} a default: only an input goes without one{hint}")
        if parameter.name in FLAGS:
            raise InputError(f"{parameter.name} is a setting of every activation. Rename that of {function.__name__}.")
    return named


def knobs_to_learn(learn: Any, owner: str, knobs: Collection[str], options: Collection[str] = ()) -> tuple[str, ...]:
    """Read the value of `learn=`: True, False, a knob's name or a list of names. The result has the knobs' order."""
    names = tuple(knobs) if learn is True else () if learn is False else (learn,) if isinstance(learn, str) else learn
    if not (isinstance(names, tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"learn must be True or False, or the names of knobs as in learn=[a, b], not {learn!r}")
    if learn and not knobs:
        raise InputError(
            f"{owner} has no knobs to learn" + ". A knob is a keyword with a float default" * bool(options)
        )
    for name in names:
        if name in options:
            raise InputError(f"learn: {name} of {owner} is an option, not a real knob. Give it a float default.")
        if name not in knobs:
            raise InputError(f"learn: {unknown(f'{owner} knob', name, knobs)}")
    return tuple(name for name in knobs if name in names)


def ranged_knob(name: str, default: Any, ends: Any, called: str | None = None) -> Knob:
    match ends:
        case (Real() | None as low, Real() | None as high):
            knob = Knob(
                float(default), -math.inf if low is None else float(low), math.inf if high is None else float(high)
            )
            knob.check(called or f"the default of {name}", default)
            return knob
    raise InputError(f"the range of {name} must be (low, high), with None for no bound, not {ends!r}")


def _check_claims(name: str, claims: Mapping[str, Any], kind: Kind) -> None:
    for key, claim in claims.items():
        if key not in _CLAIMS:
            raise unknown("argument of @activation", key, [*_CLAIMS, "ranges", "kind", "slope", "recipe"])
        if kind == "gated" and claim and key not in _CLAIMS_OF_TWO_INPUTS:
            raise InputError(f"{name} has two inputs, so it can declare {', '.join(_CLAIMS_OF_TWO_INPUTS)}, not {key}")
        numbers = isinstance(claim, tuple | list) and all(isinstance(item, Real) for item in claim)
        if key.endswith("bounds"):
            sound, form = numbers and len(claim) == 2, "(low, high)"
        else:
            sound, form = (
                (numbers, "a list of inputs") if key == "jumps" else (isinstance(claim, bool), "True or False")
            )
        if not (sound or callable(claim)):
            raise InputError(
                f"{key} of {name} must be {form}, or a function of the knobs that returns it, not {claim!r}"
            )
