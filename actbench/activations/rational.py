"""The rational activation: a ratio of two polynomials whose coefficients are learned. `catalogue` registers it."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from actbench.activations.numerics import with_derivatives

Coefficients = tuple[Array, ...]


def rational_derivative(z: Array, **knobs: float) -> Array:
    """Return the derivative by the quotient rule, for `check` to compare with."""
    top, bottom = ([(int(name[1]), value) for name, value in knobs.items() if name[0] == side] for side in "ab")
    p, dp = sum(a * z**k for k, a in top), sum(k * a * z ** (k - 1) for k, a in top if k)
    q = 1 + sum(jnp.abs(b * z**k) for k, b in bottom)
    dq = jnp.sign(z) * sum(k * jnp.abs(b * z ** (k - 1)) for k, b in bottom)
    return (dp * q - p * dq) / q**2


@with_derivatives
def rational(
    z: Array,
    a0: Any = 0.02979278,
    a1: Any = 0.6183735,
    a2: Any = 2.323309,
    a3: Any = 3.051936,
    a4: Any = 1.48542,
    a5: Any = 0.2510245,
    b1: Any = 1.141955,
    b2: Any = 4.39316,
    b3: Any = 0.8714712,
    b4: Any = 0.3471966,
) -> tuple[Array, ...]:
    """(a0 + a1 z + ... + a5 z^5) / (1 + |b1 z| + ... + |b4 z^4|).

    Molina et al.'s Pade activation unit, which has no pole. It starts at their fit to leaky ReLU on [-3, 3], and is far
    from that beyond. With shared=True it is Delfosse et al.'s recurrent rational. It goes on as a straight line where
    z^5 could overflow, which in float32 is beyond 2.6 million.
    """
    limit = float(jnp.finfo(z.dtype).max) ** (1 / 6)
    x, stretch = jnp.clip(z, -limit, limit), jnp.maximum(jnp.abs(z) * (1 / limit), 1)
    top, bottom = (a0, a1, a2, a3, a4, a5), tuple(map(jnp.abs, (b1, b2, b3, b4)))
    ratio, inverse = _ratio_and_inverse(x, top, bottom)
    value, size = ratio * stretch, jnp.abs(x)
    in_top = [x**k * inverse * stretch for k in range(len(top))]
    in_bottom = [-jnp.sign(b) * (size**k * inverse) * value for k, b in enumerate((b1, b2, b3, b4), 1)]
    return value, _derivative(x, top, bottom), *in_top, *in_bottom


def _polynomial(x: Array, coefficients: Sequence[Any]) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _ratio_and_inverse(x: Array, top: Coefficients, bottom: Coefficients) -> tuple[Array, Array]:
    inverse = 1 / _polynomial(jnp.abs(x), (1, *bottom))
    return _polynomial(x, top) * inverse, inverse


def _plain_derivative(x: Array, top: Coefficients, bottom: Coefficients) -> Array:
    ratio, inverse = _ratio_and_inverse(x, top, bottom)
    of_top = _polynomial(x, [k * a for k, a in enumerate(top[1:], 1)])
    of_bottom = jnp.sign(x) * _polynomial(jnp.abs(x), [k * b for k, b in enumerate(bottom, 1)])
    return (of_top - ratio * of_bottom) * inverse


_derivative = jax.custom_jvp(_plain_derivative)


@_derivative.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    in_knobs = jax.jvp(functools.partial(_plain_derivative, primals[0]), primals[1:], tangents[1:])[1]
    return _derivative(*primals), _curvature(*primals) * tangents[0] + in_knobs


def _curvature(x: Array, top: Coefficients, bottom: Coefficients) -> Array:
    """Return the second derivative as one polynomial in |x| over the cube of the denominator.

    Its highest terms cancel, which autodiff would leave to rounding. Here their whole-number factors add up to 0.
    Beyond 1, both sides are divided by x^12, which could overflow.
    """
    sign = jnp.where(x < 0, -1, 1).astype(x.dtype)
    factors: tuple[Any, ...] = (1, *bottom)
    is_far, degree = sign * x > 1, len(bottom)
    near, far = jnp.where(is_far, 1, sign * x), 1 / jnp.where(is_far, sign * x, 1)
    by_power: dict[int, Any] = collections.defaultdict(int)
    for (i, a), (j, k) in itertools.product(
        enumerate(top), itertools.combinations_with_replacement(range(degree + 1), 2)
    ):
        if count := sum((i - m) * (i + m - 1 - 2 * n) for m, n in {(j, k), (k, j)}):
            by_power[i + j + k - 2] += count * a * factors[j] * factors[k] * sign ** (i % 2)
    above = sum(term * near**power * far ** (3 * degree - power) for power, term in by_power.items())
    below = sum(factor * near**power * far ** (degree - power) for power, factor in enumerate(factors))
    return jnp.divide(above, below) / below / below
