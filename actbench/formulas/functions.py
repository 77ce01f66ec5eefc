"""The functions that a formula may call, and the value of a part that is constant."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from actbench.activations.catalogue import ACTIVATIONS, smooth_leaky, tanh
from actbench.activations.definition import Definition
from actbench.activations.numerics import FAR, log_mean_exp, magnitude, normal, with_slopes
from actbench.formulas.tree import Node


class Function(NamedTuple):
    on_floats: Callable[..., float]
    on_arrays: Callable[..., Array]


@with_slopes
def _expm1(u: Array) -> tuple[Array, ...]:
    """expm1 with the slope exp(u). JAX's own slope is expm1(u) + 1, which rounds to zero in the left tail."""
    return jnp.expm1(u), jnp.exp(u)


@with_slopes
def _asinh(u: Array) -> tuple[Array, ...]:
    return jnp.arcsinh(u), jax.lax.rsqrt(1 + u * u)


@with_slopes
def _sech(u: Array) -> tuple[Array, ...]:
    e = jnp.exp(-magnitude(u))
    value = 2 * e / (1 + e * e)
    return value, -value * jnp.tanh(u)


@with_slopes
def _logcosh(u: Array) -> tuple[Array, ...]:
    size = jnp.abs(u)
    near = jnp.log1p(2 * jnp.sinh(jnp.minimum(size, 1) / 2) ** 2)
    return jnp.where(size < 1, near, size + log_mean_exp(magnitude(2 * u))), tanh(u)


def _stepwise(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda u: float(function(u))


UNARY = {
    "exp": Function(math.exp, jnp.exp),
    "expm1": Function(math.expm1, _expm1),
    "log": Function(math.log, jnp.log),
    "log1p": Function(math.log1p, jnp.log1p),
    "log2": Function(math.log2, jnp.log2),
    "log10": Function(math.log10, jnp.log10),
    "sqrt": Function(math.sqrt, jnp.sqrt),
    "cbrt": Function(math.cbrt, jnp.cbrt),
    "abs": Function(abs, jnp.abs),
    "sign": Function(_stepwise(lambda u: (u > 0) - (u < 0)), jnp.sign),
    "floor": Function(_stepwise(math.floor), jnp.floor),
    "ceil": Function(_stepwise(math.ceil), jnp.ceil),
    "sin": Function(math.sin, jnp.sin),
    "cos": Function(math.cos, jnp.cos),
    "tan": Function(math.tan, jnp.tan),
    "asin": Function(math.asin, jnp.arcsin),
    "acos": Function(math.acos, jnp.arccos),
    "atan": Function(math.atan, jnp.arctan),
    "sinh": Function(math.sinh, jnp.sinh),
    "cosh": Function(math.cosh, jnp.cosh),
    "sech": Function(lambda u: 1 / math.cosh(u), _sech),
    "asinh": Function(math.asinh, _asinh),
    "acosh": Function(math.acosh, jnp.arccosh),
    "atanh": Function(math.atanh, jnp.arctanh),
    "erf": Function(math.erf, jax.lax.erf),
    "erfc": Function(math.erfc, jax.lax.erfc),
    "Phi": Function(lambda u: math.erfc(-u / math.sqrt(2)) / 2, with_slopes(normal)),
}
STABLE_FORMS: dict[str, Callable[..., Array]] = {
    "log_cosh": _logcosh,
    "centred_softplus": lambda u: smooth_leaky(jnp.maximum(u, -FAR), a=0.0, tau=1.0),
}
"""Functions that only the rewrite rules introduce. A formula cannot call them by name."""
ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("logistic", "expit", "sigma", "\N{GREEK SMALL LETTER SIGMA}"), "sigmoid"),
    **dict.fromkeys(("ndtr", "normcdf"), "Phi"),
    "ln": "log",
    "heaviside": "step",
    "maximum": "max",
    "minimum": "min",
    "clamp": "clip",
    "power": "pow",
}
CONSTANTS = {"pi": math.pi, "e": math.e}
_ON_FLOATS: dict[str, Callable[..., float]] = {
    **{name: function.on_floats for name, function in UNARY.items()},
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": math.pow,
    "neg": operator.neg,
    "max": max,
    "min": min,
}


def catalogue() -> dict[str, Definition]:
    """The built-in activations that are plain functions of one number."""
    return {
        name: found
        for name, found in ACTIVATIONS.builtin.items()
        if found.kind == "pointwise" and not (found.gated or found.learn)
    }


def constant_value(node: Node) -> float | None:
    """Evaluate a tree that holds only constants.

    The result is NaN if it is undefined, and None if the tree is not constant.
    """
    if node.op in ("number", "constant"):
        return CONSTANTS.get(node.value, node.value)
    values = []
    for arg in node.args if node.op in _ON_FLOATS else ():
        if (value := constant_value(arg)) is None:
            return None
        values.append(value)
    try:
        return _ON_FLOATS[node.op](*values) if values else None
    except (ArithmeticError, ValueError):
        return math.nan
