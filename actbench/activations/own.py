"""Users' own activations: the decorator, and what must be found out by calling them."""

import dataclasses
import functools
import inspect
import traceback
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

_SAMPLE = np.linspace(-2.9, 3.4, 24).reshape(3, 8)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def activation(function: Callable[..., Any] | None = None, /, **declared: Any) -> Any:
    """Register a function of one array under its own name, and return it unchanged. Its keywords are its knobs.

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


@functools.lru_cache(maxsize=256)
def settle(definition: Definition) -> Definition:
    """A user's definition, completed by trying it. This waits until its whole file has run.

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
    plain = Activation(settled, {name: knob.default for name, knob in settled.knobs.items()})
    try:
        return dataclasses.replace(settled, kind="vector") if mixes(Curve(plain), axis=1) else settled
    except Exception:
        return settled  # `require_usable` names the cause, at the knobs that were asked for.


def _is_real(definition: Definition, name: str) -> bool:
    """Counts and integer powers are not: the first refuse a fraction, and the second are another, faster operation."""
    whole = definition.options[name]
    try:
        programs = [
            str(jax.make_jaxpr(functools.partial(definition.function, **{name: value}))(_SAMPLE))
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

    def raw(z: jax.Array) -> Any:
        return definition.function(z, **activation.options, **activation.knobs)

    def refusal(cause: str, error: Exception | None = None) -> InputError:
        file = definition.source.file if definition.source else ""
        frames = traceback.extract_tb(error.__traceback__) if error else []
        line = next((f", line {frame.lineno}" for frame in reversed(frames) if frame.filename == file), "")
        return InputError(f"the activation {definition.name} ({file}{line}) {cause}")

    with precision("float32"):
        try:
            result = jax.eval_shape(raw, z)
        except _NEEDS_VALUES as error:
            advice = "Use jax.numpy in place of NumPy or math, and jnp.where in place of `if` or a boolean mask"
            raise refusal(f"cannot be traced by JAX. {advice}. ({brief(error)})", error) from error
        except Exception as error:
            raise refusal(f"raised {brief(error)}", error) from error
        if not isinstance(result, jax.ShapeDtypeStruct):
            raise refusal(f"must return one array, not {type(result).__name__}")
        if result.shape != z.shape:
            advice = "An activation keeps it. For a gated unit, define the gate alone and write gated(NAME)"
            raise refusal(f"changes the shape, from {z.shape} to {result.shape}. {advice}.")
        if jnp.issubdtype(result.dtype, jnp.complexfloating):
            raise refusal("returns complex numbers")
        try:
            jax.eval_shape(jax.grad(lambda z: activation(z).sum()), z)
        except Exception as error:
            raise refusal(f"cannot be differentiated: {brief(error)}", error) from error
    if activation.learn and not activation.traceable_knobs:
        raise refusal("cannot learn its knobs, since it needs them as Python numbers. Use jax.numpy on them too.")
    if activation.per_channel:
        try:
            jax.eval_shape(activation, z, **dict.fromkeys(activation.knobs, jax.ShapeDtypeStruct((8,), jnp.float32)))
        except Exception as error:
            raise refusal(f"cannot take one knob per channel: {brief(error)}", error) from error
