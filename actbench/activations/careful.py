"""Parts of formulas that stay accurate in every dtype and in both tails, at one exponential each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

FAR = 1e3
"""exp(-FAR) is zero in every dtype, so an exponent can stop here, and a product with it never becomes inf * 0."""


def with_slopes(rule: Callable[..., tuple[Array, ...]]) -> Callable[..., Array]:
    """Make a function of a rule that returns the value, the slope, and the derivative in each knob.

    The rule runs in float32 or better, and the result has the input's dtype. Under `jit` the value and the slope share
    their work, and a fixed knob's derivative is never computed.
    """
    defaults = {name: parameter.default for name, parameter in list(inspect.signature(rule).parameters.items())[1:]}

    @jax.custom_jvp
    def core(z: Array, *knobs: Array) -> Array:
        return rule(z.astype(wide(z)), *knobs)[0].astype(z.dtype)

    @functools.partial(core.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        z, *knobs = primals
        _, *slopes = rule(z.astype(wide(z)), *knobs)
        terms = [
            (slope.astype(tangent.dtype) * tangent).astype(z.dtype)
            for slope, tangent in zip(slopes, tangents, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return core(*primals), functools.reduce(jnp.add, terms)

    @functools.wraps(rule)
    def function(z: Array, **knobs: Any) -> Array:
        return core(z, *(jnp.asarray(knob, wide(z)) for knob in {**defaults, **knobs}.values()))

    return function  # type: ignore[return-value]


def wide(z: Array) -> Any:
    """The dtype to compute in."""
    return z.dtype if z.dtype.itemsize >= 4 else jnp.float32


def magnitude(u: Array) -> Array:
    """|u|, up to FAR. At 0 it takes the branch of u > 0, as its callers do, so their derivatives are right there."""
    return jnp.minimum(jnp.where(u >= 0, u, -u), FAR)


def logistic(u: Array) -> tuple[Array, Array]:
    """The sigmoid and its slope. The usual s (1 - s) loses the right tail."""
    e = jnp.exp(-magnitude(u))
    larger = 1 / (1 + e)
    return jnp.where(u >= 0, larger, e * larger), e * larger * larger


def finite(u: Array) -> Array:
    """A product that may have overflowed, held at the largest number instead."""
    largest = jnp.finfo(u.dtype).max
    return jnp.clip(u, -largest, largest)
