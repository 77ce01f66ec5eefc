"""This module has the building blocks of the built-in activations.

They stay accurate in every dtype, in both tails and at infinity, and each uses one exponential.

tests/activations holds every built-in to these bounds against mpmath, for inputs of either sign from 1e-4 to 3e4:

- The value and the derivative have a relative error of at most 1e-4 in float32 and 2e-2 in bfloat16, for true results
  down to 1e-25, and of 3e-3 in float16, down to 6.1e-5. Below that floor the absolute error is under the floor.
- The second derivative has the same bounds in float32 and bfloat16. In float64 all three have 1e-12, down to 1e-280.
- Near a zero crossing of a result g, at a phase above 1,000, and for any second derivative, the error may be larger by
  3e-7 |z g'(z)| (1e-15 in float64), which is what rounding z would do.
- `polynorm` is held to the bounds relative to its largest entry, because its powers can cancel.

A result has its input's dtype, NaN gives NaN, and an overflow is infinite with the right sign. An infinite input gives
the limit, or a finite number in the range of a function that has none. A gated unit is NaN where one factor is 0 and
the other infinite, and `softmax` is NaN if several channels are at inf or all at -inf.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

FAR = 1e3
"""exp(-FAR) is zero in every dtype. Clipping an exponent here therefore changes no result, and avoids inf * 0."""


def with_derivatives(rule: Callable[..., tuple[Array, ...]]) -> Callable[..., Array]:
    """Make a function with a custom JVP from a rule that returns the value and the derivatives in z and in each knob.

    The rule runs in float32 or better, and the result has the input's dtype. Under `jit` the value and the slope share
    their work, and a fixed knob's derivative is never computed.
    """
    defaults = {name: parameter.default for name, parameter in list(inspect.signature(rule).parameters.items())[1:]}

    @jax.custom_jvp
    def core(z: Array, *knobs: Array) -> Array:
        with jax.named_scope(f"{rule.__module__}.{rule.__name__}"):  # The export to PyTorch knows the rule by this.
            return rule(z.astype(wide(z)), *knobs)[0].astype(z.dtype)

    @functools.partial(core.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        z, *knobs = primals
        _, *derivatives = rule(z.astype(wide(z)), *knobs)
        terms = [
            (derivative.astype(tangent.dtype) * tangent).astype(z.dtype)
            for derivative, tangent in zip(derivatives, tangents, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return core(*primals), functools.reduce(jnp.add, terms)

    @functools.wraps(rule)
    def function(z: Array, **knobs: Any) -> Array:
        return core(z, *(jnp.asarray(knob, wide(z)) for knob in {**defaults, **knobs}.values()))

    return function  # type: ignore[return-value]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def curved(curvature: Callable[[Array], Array], u: Array, derivative: Array) -> Array:
    """Return `derivative`, which must be a function of u alone, and make `curvature(u)` its own derivative.

    A derivative that is accurate can still cancel under autodiff. `curvature` is not even traced until a second
    derivative is taken, and autodiff goes through it for the higher ones.
    """
    return derivative


@curved.defjvp
def _(curvature: Callable[[Array], Array], primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    return curved(curvature, *primals), curvature(primals[0]) * tangents[0]


def wide(z: Array) -> Any:
    """Return the dtype to compute in: that of z, or float32 if z is in half precision."""
    return z.dtype if z.dtype.itemsize >= 4 else jnp.float32


def magnitude(u: Array) -> Array:
    """Return |u|, clipped at FAR. Its derivative at 0 is 1, which suits callers that branch on u >= 0."""
    return jnp.minimum(jnp.where(u >= 0, u, -u), FAR)


def clipped(u: Array) -> Array:
    """Clip u at FAR on both sides, for use beside a factor that vanishes exponentially in both tails."""
    return jnp.clip(u, -FAR, FAR)


def logistic(u: Array) -> tuple[Array, Array]:
    """Return the sigmoid and its derivative. The usual derivative, s (1 - s), rounds to zero in the right tail.

    The two share the exponential but not the division, because XLA writes a quotient to memory if it is used twice.
    """
    e = jnp.exp(-magnitude(u))
    return jnp.where(u >= 0, 1, e) / (1 + e), e / (1 + e) ** 2


def logistic_derivative(u: Array) -> Array:
    """Return the sigmoid's derivative, in a form whose own derivative does not cancel near 0."""
    return curved(lambda u: -logistic_derivative(u) * jnp.tanh(u / 2), u, logistic(u)[1])


def self_gated(z: Array, u: Array, z_du: Array) -> tuple[Array, Array]:
    """Return the value and the derivative of z sigmoid(u), for a function u of z. `z_du` is z du/dz, kept finite."""
    e = jnp.exp(-magnitude(u))
    top = jnp.where(u >= 0, 1, e)
    return jnp.where(u <= -FAR, 0, z) * top / (1 + e), (top * (1 + e) + z_du * e) / (1 + e) ** 2


def finite(u: Array) -> Array:
    """Clip infinities to the largest finite number of the dtype."""
    largest = jnp.finfo(u.dtype).max
    return jnp.clip(u, -largest, largest)


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Array], Array]:
    """Interpolate the function by a polynomial at Chebyshev points. The fits below have relative errors under 3e-7.

    In float32 a polynomial is much cheaper than the library's special function. float64 still uses the library's.
    """
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    coefficients = series.convert(kind=np.polynomial.Polynomial).coef.tolist()
    return lambda x: functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


_EXPM1_RATIO = _fit(lambda x: math.expm1(x) / x, -0.5, 0, 5)
_EXPM1_EXCESS = _fit(lambda x: (math.expm1(x) - x) / x**2, -0.5, 0, 5)
_LOG1P_RATIO = _fit(lambda x: math.log1p(x) / x, 0, 1, 8)
_LOG_MEAN_RATIO = _fit(lambda x: math.log1p(math.expm1(-x) / 2) / x, 0, 0.5, 5)
_NORMAL_TAIL = _fit(lambda t: math.erfc(x := (1 / t - 1) / 0.3 / math.sqrt(2)) * math.exp(x * x) / (2 * t), 0.18, 1, 8)


def expm1_left(x: Array) -> Array:
    """Return e^x - 1 for x <= 0."""
    if x.dtype == jnp.float64:
        return jnp.expm1(x)
    return jnp.where(x > -0.5, x * _EXPM1_RATIO(jnp.maximum(x, -1)), jnp.exp(x) - 1)


def expm1_excess(x: Array) -> Array:
    """Return e^x - 1 - x for -0.5 <= x <= 0."""
    return jnp.expm1(x) - x if x.dtype == jnp.float64 else x * x * _EXPM1_EXCESS(x)


def log1p_unit(x: Array) -> Array:
    """Return log(1 + x) for 0 <= x <= 1."""
    return jnp.log1p(x) if x.dtype == jnp.float64 else x * _LOG1P_RATIO(x)


def log_mean_exp(x: Array) -> Array:
    """Return log((1 + e^-x) / 2) for 0 <= x <= FAR, without cancellation near 0."""
    if x.dtype == jnp.float64:
        return jnp.log1p(jnp.expm1(-x) / 2)
    return jnp.where(x < 0.5, x * _LOG_MEAN_RATIO(x), log1p_unit(jnp.exp(-x)) - math.log(2))


def normal(z: Array) -> tuple[Array, Array]:
    """Return the normal distribution function and density. The usual (1 + erf) / 2 loses the left tail."""
    size = magnitude(z)
    e = jnp.exp(-0.5 * size * size)
    t = 1 / (1 + 0.3 * size)
    tail = jax.lax.erfc(size * math.sqrt(0.5)) / 2 if z.dtype == jnp.float64 else e * t * _NORMAL_TAIL(t)
    return jnp.where(z >= 0, 1 - tail, tail), e * (1 / math.sqrt(2 * math.pi))
