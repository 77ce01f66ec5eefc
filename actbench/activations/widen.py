"""Runs a function in float64 even if it casts to float32 inside, as careful half-precision code does.

The checks use float64 as their reference. Without widening, the reference would share the float32 errors that it is
meant to reveal.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")


def widened(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Wrap the function so that float32 operations run in float64.

    Custom derivatives are lost, so differentiate first.
    """

    def wide_function(*args: Any) -> jax.Array:
        traced = jax.make_jaxpr(function)(*args)
        if "f32[" in str(traced):
            try:
                return _run(traced, jax.tree.leaves(args))[0]
            except Exception:
                pass  # Loops and bit casts cannot be widened. `Curve.epsilon` then reports float32's precision.
        return function(*args)

    return wide_function


def _run(program: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *args], strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, Literal) else values[variable]
        return jnp.asarray(value, jnp.float64) if variable.aval.dtype == jnp.float32 else value

    for equation in jaxpr.eqns:
        inputs, primitive = [read(variable) for variable in equation.invars], equation.primitive
        if primitive.name in _CALLS:
            outputs = _run(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)
        elif primitive.name == "bitcast_convert_type" or any(hasattr(p, "eqns") for p in equation.params.values()):
            raise TypeError(f"cannot widen {primitive.name}")
        else:
            outputs = primitive.bind(*inputs, **{name: _wider(value) for name, value in equation.params.items()})
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _wider(parameter: Any) -> Any:
    return np.dtype("float64") if isinstance(parameter, np.dtype) and parameter == np.float32 else parameter
