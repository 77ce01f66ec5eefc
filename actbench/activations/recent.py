"""The built-in activations of recent language models, written as those of `catalogue` are.

Released configs may use these names as labels of their own, so the names are not reserved.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid as s

from actbench.activations import catalogue
from actbench.activations.catalogue import Rule, sigmoid, swish, tanh
from actbench.activations.numerics import FAR, expm1_excess, finite, wide, with_slopes

builtin = functools.partial(catalogue.builtin, reserved=False)
_POSITIVE = (0, None)
_POLYNORM_EPSILON = 1e-6


@builtin(slope=lambda z, alpha: 2 * z * jnp.where(z > 0, 1, alpha**2), zero_at_zero=True)
@with_slopes
def leaky_relu2(z: Array, alpha: Any = 0.5) -> Rule:
    """leaky_relu(z, alpha)^2.

    Any alpha. The square is positive on the left too. From nanochat's log of experiments.
    """
    leak = jnp.where(z > 0, 1, alpha)
    root = leak * jnp.where(alpha == 0, jnp.maximum(z, -FAR), z)
    return root * root, 2 * leak * root, jnp.where(z > 0, 0, 2 * root * z)


@builtin(
    learn=True,
    ranges={"p": _POSITIVE, "n": (0.5, None)},
    slope=lambda z, p, n: jnp.where(z > 0, 2 * p * z, n * jnp.expm1(z)) + 0.5,
    zero_at_zero=True,
)
@with_slopes
def xielu(z: Array, p: Any = 0.8, n: Any = 0.8) -> Rule:
    """p z^2 + z / 2 if z > 0, else n (e^z - 1 - z) + z / 2.

    From Huang and Schlag, as in Apertus. Their code caps z at -1e-6 inside the exponential, which changes the value by
    at most 1e-6 n and makes the slope at 0 negative. There is no such cap here.
    """
    left, right = jnp.where(z > 0, 0, z), jnp.where(z > 0, z, 0)
    # Near 0 the terms in z alone would cancel, and far from it those in n and 1/2.
    near, close, e = left > -0.5, jnp.maximum(left, -0.5), jnp.exp(left)
    excess = expm1_excess(close)
    value = jnp.where(near, n * excess + 0.5 * close, n * (e - 1) + (0.5 - n) * left)
    slope = jnp.where(near, n * (excess + close) + 0.5, n * e + (0.5 - n))
    return (
        jnp.where(z > 0, right * (p * right + 0.5), value),
        jnp.where(z > 0, 2 * p * right + 0.5, slope),
        right * right,
        jnp.where(near, excess, e - 1 - left),
    )


@builtin(
    learn=True,
    ranges={"p": _POSITIVE, "n": _POSITIVE},
    slope=lambda z, p, n: 2 * jnp.where(z > 0, p, n) * z + 0.5,
    zero_at_zero=True,
)
@with_slopes
def xiprelu(z: Array, p: Any = 0.8, n: Any = 0.8) -> Rule:
    """(p if z > 0, else n) z^2 + z / 2.

    From Huang and Schlag.
    """
    bend = jnp.where(z > 0, p, n) * z
    return z * (bend + 0.5), 2 * bend + 0.5, jnp.where(z > 0, z * z, 0), jnp.where(z > 0, 0, z * z)


@builtin(learn=True, slope=lambda z, w0, w1, w2: jnp.where(z > 0, 3 * w0 * z**2 + 2 * w1 * z + w2, 0))
@with_slopes
def polyrelu(z: Array, w0: Any = 1 / 3, w1: Any = 1 / 3, w2: Any = 1 / 3, b: Any = 0.0) -> Rule:
    """w0 r^3 + w1 r^2 + w2 r + b, with r = max(0, z).

    From Zhuo et al.'s PolyCom. The slope at 0 is 0.
    """
    r = jax.nn.relu(z)
    held = jnp.where(w0 == 0, finite(r), r)
    value = r * (w2 + held * (w1 + held * w0)) + b
    slope = jnp.where(z > 0, w2 + held * (2 * w1 + held * (3 * w0)), 0)
    return value, slope, r**3, r**2, r, jnp.ones_like(r)


def _polynorm_jacobian(z: Array, w0: float, w1: float, w2: float) -> Array:
    def of_power(k: int) -> Array:
        size = jnp.sqrt(jnp.mean(z ** (2 * k)) + _POLYNORM_EPSILON)
        return k * (jnp.diag(z ** (k - 1)) / size - jnp.outer(z**k, z ** (2 * k - 1)) / (len(z) * size**3))

    return w0 * of_power(3) + w1 * of_power(2) + w2 * of_power(1)


@builtin(learn=True, kind="vector", slope=_polynorm_jacobian)
def polynorm(z: Array, w0: Any = 1 / 3, w1: Any = 1 / 3, w2: Any = 1 / 3, b: Any = 0.0) -> Array:
    """w0 N(z^3) + w1 N(z^2) + w2 N(z) + b, with N(v) = v / sqrt(mean(v^2) + 1e-6).

    From Zhuo et al.'s PolyCom. The mean is over the channels. They are first divided by the largest, since z^6 would
    overflow.
    """
    dtype = wide(z)
    x = finite(z.astype(dtype))
    # The result is the same for any unit, so it takes no gradient. Its upper limit keeps 1 / unit a normal number.
    unit = jnp.clip(jnp.abs(jax.lax.stop_gradient(x)).max(axis=-1, keepdims=True), 1, float(jnp.finfo(dtype).max) / 64)
    x = x * (inverse := 1 / unit)
    cubic, square, linear = (
        jnp.asarray(weight, dtype)
        * jax.lax.rsqrt(jnp.mean(x ** (2 * k), axis=-1, keepdims=True) + _POLYNORM_EPSILON * inverse ** (2 * k))
        for weight, k in ((w0, 3), (w1, 2), (w2, 1))
    )
    return (x * (linear + x * (square + x * cubic)) + jnp.asarray(b, dtype)).astype(z.dtype)


def _clamped_swiglu_slopes(g: Array, u: Array, limit: float, alpha: float) -> Rule:
    c = jnp.minimum(g, limit)
    in_c = s(alpha * c) * (1 + alpha * c * s(-alpha * c))
    return (g < limit) * in_c * (jnp.clip(u, -limit, limit) + 1), c * s(alpha * c) * (jnp.abs(u) < limit)


@builtin(kind="gated", ranges={"limit": _POSITIVE, "alpha": _POSITIVE}, slope=_clamped_swiglu_slopes, zero_at_zero=True)
def clamped_swiglu(g: Array, u: Array, limit: Any = 7.0, alpha: Any = 1.702) -> Array:
    """c s(alpha c) (clip(u, -limit, limit) + 1), with c = min(g, limit).

    From gpt-oss. An input exactly at the limit passes its gradient on, as in PyTorch.
    """
    gate, value, limit = (jnp.asarray(x, wide(g)) for x in (g, u, limit))
    value = jnp.where(value > limit, limit, jnp.where(value < -limit, -limit, value))
    return (swish(jnp.where(gate > limit, limit, gate), beta=alpha) * (value + 1)).astype(g.dtype)


def _situ_glu_slopes(g: Array, u: Array, beta1: float, beta2: float) -> Rule:
    gate = beta1 * jnp.tanh(g / beta1) * s(g)
    in_g = s(g) / jnp.cosh(g / beta1) ** 2 + gate * s(-g)
    return in_g * beta2 * jnp.tanh(u / beta2), gate / jnp.cosh(u / beta2) ** 2


@builtin(
    kind="gated",
    ranges={"beta1": _POSITIVE, "beta2": _POSITIVE},
    slope=_situ_glu_slopes,
    zero_at_zero=True,
    bounds=lambda beta1, beta2: (-beta1 * beta2, beta1 * beta2),
)
def situ_glu(g: Array, u: Array, beta1: Any = 4.0, beta2: Any = 25.0) -> Array:
    """beta1 tanh(g / beta1) s(g) beta2 tanh(u / beta2).

    SwiGLU with a soft cap on each projection, as in TransformerEngine.
    """
    gate, value, beta1, beta2 = (jnp.asarray(x, wide(g)) for x in (g, u, beta1, beta2))
    return (beta1 * tanh(gate / beta1) * sigmoid(gate) * (beta2 * tanh(value / beta2))).astype(g.dtype)


@builtin(kind="gated", slope=lambda g, u: ((g > 0) * jnp.maximum(u, 0), jnp.maximum(g, 0) * (u > 0)), zero_at_zero=True)
def drelu(g: Array, u: Array) -> Array:
    """max(0, g) max(0, u).

    From TurboSparse.
    """
    return jax.nn.relu(g) * jax.nn.relu(u)
