"""From a Python function and what its author declares to an entry of the registry."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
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


def declare(
    function: Callable[..., Any],
    *,
    ranges: Ranges | None = None,
    kind: Kind = "pointwise",
    slope: Callable[..., Any] | None = None,
    recipe: Recipe = Recipe(),  # noqa: B008
    **claims: Any,
) -> Definition:
    """Keywords with a float default, a `float` annotation or a range are knobs. The others are options."""
    if not callable(function) or not hasattr(function, "__name__"):
        raise InputError(
            f"an activation is a named function, not {function!r}. Write @actbench.activation above a def."
        )
    name, ranges = function.__name__, ranges or {}
    if kind not in get_args(Kind):
        raise unknown("kind of activation", str(kind), get_args(Kind))
    if slope is not None and not callable(slope):
        raise InputError(f"the slope of {name} must be a function of the input and the knobs")
    _check_claims(name, claims)
    knobs, options = {}, {}
    for parameter in _keywords(function):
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
        name, function, knobs, options, kind, slope=slope, claims=Claims(**claims), doc=doc, recipe=recipe
    )


def _keywords(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise InputError(f"{function.__name__} must take the input as its first argument")
    named = [p for p in parameters[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for parameter in named:
        if parameter.default is parameter.empty:
            raise InputError(f"give {parameter.name} of {function.__name__} a default: only the input goes without one")
        if parameter.name in FLAGS:
            raise InputError(f"{parameter.name} is a setting of every activation. Rename that of {function.__name__}.")
    return named


def ranged_knob(name: str, default: Any, ends: Any, called: str | None = None) -> Knob:
    match ends:
        case (Real() | None as low, Real() | None as high):
            knob = Knob(
                float(default), -math.inf if low is None else float(low), math.inf if high is None else float(high)
            )
            knob.check(called or f"the default of {name}", default)
            return knob
    raise InputError(f"the range of {name} must be (low, high), with None for no bound, not {ends!r}")


def _check_claims(name: str, claims: Mapping[str, Any]) -> None:
    for key, claim in claims.items():
        if key not in _CLAIMS:
            raise unknown("argument of @activation", key, [*_CLAIMS, "ranges", "kind", "slope", "recipe"])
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
