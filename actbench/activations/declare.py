"""This module turns a Python function and its author's declarations into a `Definition`.

`declare` reads the signature when the function is registered. A user's function is then tried on first use: `settle`
finds out what the signature leaves open, and `require_usable` refuses a function that no model could train with.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import Curve, precision
from actbench.activations.definition import Activation, Claims, Definition, Kind, Knob, Recipe
from actbench.errors import InputError, brief, unknown
from actbench.plugins import Registry, calling_source, remembered

ACTIVATIONS: Registry[Definition] = Registry("activation")
FLAGS = ("learn", "per_channel")
"""The arguments that every activation takes in a config, and that therefore cannot name a knob."""
SETTINGS = ("name", "shared", *FLAGS)
"""All such arguments. A function's own keyword takes precedence over those that are not among the `FLAGS`."""
BUILDERS = {
    "gated": "gated units",
    "formula": "formulas",
    "torch": "imports from PyTorch",
    "sites": "arms",
    "layers": "arms",
}
"""The names that make an activation or an arm from their arguments, and that therefore cannot name one."""
Ranges = Mapping[str, tuple[float | None, float | None]]

_CLAIMS = [claim.name for claim in dataclasses.fields(Claims)]
_CLAIMS_OF_TWO_INPUTS = ("zero_at_zero", "bounds", "slope_bounds", "jumps")
_SAMPLE = np.linspace(-2.9, 3.4, 24).reshape(3, 8)
_WIDE_SAMPLE = np.sinh(np.linspace(-7.1, 7.2, 64))
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def activation(function: Callable[..., Any] | None = None, /, **declared: Any) -> Any:
    """Register a function as an activation under its own name, which hides any built-in of that name.

    Use it as `@actbench.activation`, or as `@actbench.activation(...)` with declarations, all of which are optional.

    Args:
        function: A JAX function f(z, knob=default, ...) whose result has the shape and dtype of z, which is (...,
            channels). Keywords that it treats as real numbers are knobs, which can be tuned or learned.
        **declared: `ranges` gives knobs open intervals, as in {"a": (0, 1), "tau": (0, None)}. `kind` is "vector" for a
            function that mixes channels, or "gated" for f(g, u) of both projections of a gated unit. `slope` is the
            derivative as written on paper, with the function's arguments. `recipe` is a `Recipe`. The fields of
            `Claims`, such as `odd` and `bounds`, are properties for `check` to test.

    Returns:
        The function, unchanged.
    """
    if function is None:
        return functools.partial(activation, **declared)
    definition = dataclasses.replace(declare(function, **declared), source=calling_source())
    if built := BUILDERS.get(definition.name):
        raise InputError(f"{definition.name}(...) builds {built}, so an activation cannot have that name")
    ACTIVATIONS.add_own(definition.name, definition)
    return function


def declare(
    function: Callable[..., Any],
    *,
    ranges: Ranges | None = None,
    kind: Kind = "pointwise",
    slope: Callable[..., Any] | None = None,
    recipe: Recipe = Recipe(),  # noqa: B008
    **claims: Any,
) -> Definition:
    """Check a function's signature and declarations, and return its definition.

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
        raise InputError(f"slope of {name} must be its derivative, as a function of the input and the knobs")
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
    gated, claimed = kind == "gated", Claims(**claims)
    return Definition(name, function, knobs, options, kind, gated, slope=slope, claims=claimed, doc=doc, recipe=recipe)


def _keywords(function: Callable[..., Any], kind: Kind) -> list[inspect.Parameter]:
    """Return the parameters that follow the inputs, after checking the signature."""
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
            raise InputError(f"{parameter.name} is a setting of every activation. Rename that of {name}.")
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
    """Return a knob with the range `ends`, given as (low, high). `called` is what a message calls its default."""
    match ends:
        case (Real() | None as low, Real() | None as high):
            limits = {key: float(end) for key, end in (("low", low), ("high", high)) if end is not None}
            knob = Knob(float(default), **limits)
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
        elif key == "jumps":
            sound, form = numbers, "a list of inputs"
        else:
            sound, form = isinstance(claim, bool), "True or False"
        if not (sound or callable(claim)):
            raise InputError(
                f"{key} of {name} must be {form}, or a function of the knobs that returns it, not {claim!r}"
            )


@remembered
def settle(definition: Definition) -> Definition:
    """Complete a user's definition by calling its function. This happens on first use, once its whole file has run.

    A keyword with an integer default becomes a knob if the function treats it as a real number, and a function whose
    outputs depend on other channels is a vector activation.
    """
    if definition.source is None:
        return definition
    parameters = inspect.signature(definition.function).parameters
    reals = {
        name: Knob(float(default))
        for name, default in definition.options.items()
        if type(default) is int and parameters[name].annotation not in (int, "int") and _is_real(definition, name)
    }
    options = {name: default for name, default in definition.options.items() if name not in reals}
    settled = dataclasses.replace(definition, knobs={**definition.knobs, **reals}, options=options)
    if settled.kind == "gated":
        return settled
    plain = Activation(settled, settled.defaults)
    try:
        return dataclasses.replace(settled, kind="vector") if mixes(Curve(plain), axis=1) else settled
    except Exception:
        return settled  # `require_usable` reports the error later, at the knobs that the user asked for.


def _is_real(definition: Definition, name: str) -> bool:
    """Return whether the function treats a keyword with an integer default as a real number.

    A count raises an error when given a fraction. An integer exponent traces to another, faster operation than a real
    one.
    """
    whole, inputs = definition.options[name], [_SAMPLE for _ in definition.inputs]
    try:
        programs = [
            str(jax.make_jaxpr(functools.partial(definition.function, **{name: value}))(*inputs))
            for value in (whole, whole + 0.5)
        ]
    except Exception:
        return False
    return programs[0].count(" pow ") == programs[1].count(" pow ")


def mixes(curve: Curve, axis: int) -> bool:
    """Return whether an output depends on other examples, for axis 0, or on other channels, for axis 1."""
    changed = _SAMPLE.copy()
    changed.swapaxes(0, axis)[1::2] = 4.1 - 1.7 * changed.swapaxes(0, axis)[1::2]
    before, after = (curve.rows(z).swapaxes(0, axis)[::2] for z in (_SAMPLE, changed))
    return not np.allclose(before, after, rtol=1e-6, atol=0, equal_nan=True)


def require_usable(activation: Activation) -> None:
    """Refuse a user's function that a model cannot use, and name the cause."""
    definition = activation.definition
    if definition.source is None:
        return
    z = jax.ShapeDtypeStruct((3, 8), jnp.float32)
    inputs = [z for _ in definition.inputs]
    refusal = functools.partial(definition.source.refusal, f"the activation {definition.name}")

    def attempt(failure: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise refusal(f"{failure} {brief(error)}", error) from error

    with precision("float32"):
        try:
            result = jax.eval_shape(activation.function, *inputs)
        except _NEEDS_VALUES as error:
            advice = "Use jax.numpy in place of NumPy or math, and jnp.where in place of `if` or a boolean mask"
            raise refusal(f"cannot be traced by JAX. {advice}. ({brief(error)})", error) from error
        except Exception as error:
            raise refusal(f"raised {brief(error)}", error) from error
        if not isinstance(result, jax.ShapeDtypeStruct):
            raise refusal(f"must return one array, not {type(result).__name__}")
        if result.shape != z.shape:
            advice = "It must return the shape of each input"
            if not activation.two_inputs:
                advice = 'An activation keeps it. For a gated unit, write gated(NAME), or f(g, u) with kind="gated"'
            raise refusal(f"changes the shape, from {z.shape} to {result.shape}. {advice}.")
        if jnp.issubdtype(result.dtype, jnp.complexfloating):
            raise refusal("returns complex numbers")
        if activation.two_inputs and not jnp.issubdtype(result.dtype, jnp.floating):
            raise refusal(f"must return floating-point numbers, not {result.dtype}")
        attempt("cannot be differentiated:", jax.eval_shape, jax.grad(lambda inputs: activation(*inputs).sum()), inputs)
    if activation.learn and not activation.can_trace(activation.learned):
        raise refusal("cannot learn its knobs, since it needs them as Python numbers. Use jax.numpy on them too.")
    if activation.per_channel:
        knobs = dict.fromkeys(activation.learned, jax.ShapeDtypeStruct((8,), jnp.float32))
        attempt("cannot take one knob per channel:", jax.eval_shape, activation, *inputs, **knobs)
    if activation.two_inputs and (cause := attempt("raised", _misuse_of_inputs, activation)):
        raise refusal(cause)


def _misuse_of_inputs(activation: Activation) -> str | None:
    """Say why a function of two inputs is no gated unit that works on each channel alone, or return None."""
    curve = Curve(activation)
    if any(mixes(curve.section(axis, held), axis=1) for axis in (0, 1) for held in (0.7, -1.3)):
        return "mixes channels, which a function of two inputs may not. For a vector gate, write gated(NAME)."
    # A knob that starts at 0 may switch an input off until it is learned or tuned, so other knobs are tried too.
    moved = curve.at(**{name: knob.extremes[0] for name, knob in activation.definition.knobs.items()})
    parameters = list(inspect.signature(activation.definition.function).parameters)
    for axis in (0, 1):
        tables = (each.section(axis).value(_WIDE_SAMPLE[:, None], _WIDE_SAMPLE) for each in (curve, moved))
        if all(np.allclose(table, table[0], rtol=1e-12, atol=0) for table in tables):
            return (
                f"ignores its input {parameters[axis]}, so one projection would be wasted. Use both inputs, or take "
                'one and leave out kind="gated".'
            )
    return None


def describe_catalogue() -> list[dict[str, str]]:
    """Describe every activation, with the built-in ones first."""
    return [describe(settle(definition)) for definition in ACTIVATIONS.values()]


def describe(definition: Definition) -> dict[str, str]:
    """Return the name, kind, knobs and formula of an activation, as text for a listing."""
    knobs = [
        f"{name}={knob.default:g}" + (f" ({knob.rule(name)})" if knob.is_bounded else "")
        for name, knob in definition.knobs.items()
    ]
    options = [f"{name}={default!r}" for name, default in definition.options.items()]
    formula = definition.formula
    if definition.kind == "gated" and not formula.startswith("f("):
        formula = f"f(g, u) = {formula}" if formula else "f(g, u)"
    return {
        "name": definition.name,
        "kind": "gated" if definition.gated else definition.kind,
        "knobs": ", ".join(knobs + options + ["learned"] * definition.learn),
        "formula": formula,
    }
