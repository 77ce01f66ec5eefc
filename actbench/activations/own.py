"""The decorator that registers a user's activation, and the trial calls that classify and validate it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import Curve, precision
from actbench.activations.declare import ACTIVATIONS, declare
from actbench.activations.definition import Activation, Definition
from actbench.activations.knobs import Knob
from actbench.errors import InputError, brief
from actbench.plugins import calling_source
from actbench.usercode import at_line, remembered

_SAMPLE = np.linspace(-2.9, 3.4, 24).reshape(3, 8)
_SPREAD = np.sinh(np.linspace(-7.1, 7.2, 64))
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def activation(function: Callable[..., Any] | None = None, /, **declared: Any) -> Any:
    """Register a function under its own name, and return it unchanged. Its keywords are its knobs.

    The function takes one array. With `kind="gated"` it takes both projections of a gated unit, as f(g, u).

    All arguments are optional: `ranges={"a": (0, 1), "tau": (0, None)}` for the knobs; `kind="vector"`; `slope`, the
    derivative as a function of the same arguments; `recipe`; and the properties of `Claims`, which `check` tests.
    """
    if function is None:
        return functools.partial(activation, **declared)
    definition = dataclasses.replace(declare(function, **declared), source=calling_source())
    if built := {"gated": "gated units", "formula": "formulas"}.get(definition.name):
        raise InputError(f"{definition.name}(...) builds {built}, so an activation cannot have that name")
    ACTIVATIONS.add_own(definition.name, definition)
    return function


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
    plain = Activation(settled, {name: knob.default for name, knob in settled.knobs.items()})
    try:
        return dataclasses.replace(settled, kind="vector") if mixes(Curve(plain), axis=1) else settled
    except Exception:
        return settled  # `require_usable` reports the error later, at the knobs that the user asked for.


def _is_real(definition: Definition, name: str) -> bool:
    """Whether the function treats a keyword with an integer default as a real number.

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
    """Whether an output depends on the inputs beside it: other examples for axis 0, other channels for axis 1."""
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

    def raw(*inputs: jax.Array) -> Any:
        return definition.function(*inputs, **activation.options, **activation.knobs)

    def refusal(cause: str, error: Exception | None = None) -> InputError:
        file = definition.source.file if definition.source else ""
        return InputError(f"the activation {definition.name} ({file}{at_line(file, error)}) {cause}")

    with precision("float32"):
        try:
            result = jax.eval_shape(raw, *inputs)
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
        try:
            jax.eval_shape(jax.grad(lambda inputs: activation(*inputs).sum()), inputs)
        except Exception as error:
            raise refusal(f"cannot be differentiated: {brief(error)}", error) from error
    if activation.learn and not activation.can_trace(activation.learned):
        raise refusal("cannot learn its knobs, since it needs them as Python numbers. Use jax.numpy on them too.")
    if activation.per_channel:
        try:
            knobs = dict.fromkeys(activation.learned, jax.ShapeDtypeStruct((8,), jnp.float32))
            jax.eval_shape(activation, *inputs, **knobs)
        except Exception as error:
            raise refusal(f"cannot take one knob per channel: {brief(error)}", error) from error
    if activation.two_inputs:
        try:
            cause = _misuse_of_inputs(activation)
        except Exception as error:
            raise refusal(f"raised {brief(error)}", error) from error
        if cause:
            raise refusal(cause)


def _misuse_of_inputs(activation: Activation) -> str | None:
    """Why a function of two inputs is not a gated unit that works on each channel alone, or None if it is one."""
    curve = Curve(activation)
    if any(mixes(curve.section(axis, held), axis=1) for axis in (0, 1) for held in (0.7, -1.3)):
        return "mixes channels, which a function of two inputs may not. For a vector gate, write gated(NAME)."
    # A knob that starts at 0 may switch an input off until it is learned or tuned, so other knobs are tried too.
    moved = curve.at(**{name: knob.extremes[0] for name, knob in activation.definition.knobs.items()})
    parameters = list(inspect.signature(activation.definition.function).parameters)
    for axis in (0, 1):
        tables = (each.section(axis).value(_SPREAD[:, None], _SPREAD) for each in (curve, moved))
        if all(np.allclose(table, table[0], rtol=1e-12, atol=0) for table in tables):
            return (
                f"ignores its input {parameters[axis]}, so one projection would be wasted. Use both inputs, or take "
                'one and leave out kind="gated".'
            )
    return None
