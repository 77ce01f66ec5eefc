"""This module registers the built-in activations.

Their docstrings are their entries in docs/reference/catalogue.md. Each opens with the formula, where s is the sigmoid
and Phi the normal distribution function.

`slope=` declares the derivative as written on paper, which `check` compares with the one that training uses. A function
under `with_derivatives` returns its value, its derivative in z, and its derivative in each knob. Second derivatives
come from autodiff of that derivative, unless `curved` gives them in closed form. Wherever z meets a factor that
vanishes, z is clipped, so that an infinite input gives the limit.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid as s

from actbench.activations.declare import ACTIVATIONS, declare
from actbench.activations.definition import Knob, Recipe
from actbench.activations.numerics import (
    FAR,
    clipped,
    curved,
    expm1_excess,
    expm1_left,
    finite,
    log1p_unit,
    log_mean_exp,
    logistic,
    logistic_derivative,
    magnitude,
    normal,
    self_gated,
    wide,
    with_derivatives,
)
from actbench.activations.rational import rational, rational_derivative

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_ROOT_2PI, _CUBIC = math.sqrt(2 * math.pi), 0.044715
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_POLYNORM_EPSILON = 1e-6
_POSITIVE = (0, None)
Function = Callable[..., Array]
Rule = tuple[Array, ...]


def builtin(revision: int = 1, learn: bool = False, **declared: Any) -> Callable[[Function], Function]:
    """Return a decorator that registers a built-in. It also takes the arguments of `actbench.activation`.

    Increase `revision` when the function's results change, which gives its runs new IDs. With `learn`, its knobs are
    learned unless a config says otherwise.
    """

    def register(function: Function) -> Function:
        definition = dataclasses.replace(declare(function, **declared), revision=revision, learn=learn)
        ACTIVATIONS.builtin[definition.name] = definition
        return function

    return register


def alias(name: str, of: str, doc: str, **changes: Any) -> None:
    """Register `name` as the built-in `of`, with some fields of its definition changed."""
    ACTIVATIONS.builtin[name] = dataclasses.replace(ACTIVATIONS.builtin[of], name=name, alias_of=of, doc=doc, **changes)


@builtin(slope=jnp.ones_like, odd=True, monotonic=True, homogeneous=True)
def identity(z: Array) -> Array:
    """z."""
    return z


@builtin(slope=jnp.zeros_like, monotonic=True, bounds=(0, 1), jumps=(0,))
def step(z: Array) -> Array:
    """1 if z > 0, else 0.

    Its derivative is 0, so no gradient reaches the layers before it.
    """
    return jax.lax.stop_gradient(jnp.where(jnp.isnan(z), z, (z > 0).astype(z.dtype)))


@builtin(slope=lambda z: s(z) * s(-z), monotonic=True, bounds=(0, 1), slope_bounds=(0, 0.25))
@with_derivatives
def sigmoid(z: Array) -> Rule:
    """1 / (1 + e^-z)."""
    return logistic(z)[0], logistic_derivative(z)


@builtin(slope=lambda z: jnp.cosh(z) ** -2, odd=True, monotonic=True, bounds=(-1, 1), slope_bounds=(0, 1))
@with_derivatives
def tanh(z: Array) -> Rule:
    """2 s(2z) - 1.

    Numerics:
        The derivative is 4 s'(2z), since 1 - tanh^2 is zero in float32 beyond 9.
    """
    return jnp.tanh(z), 4 * logistic_derivative(2 * z)


@builtin(slope=lambda z: z > 0, zero_at_zero=True, monotonic=True, homogeneous=True, slope_bounds=(0, 1))
def relu(z: Array) -> Array:
    """max(0, z).

    The derivative at 0 is 0.
    """
    return jax.nn.relu(z)


@builtin(slope=lambda z, alpha: jnp.where(z > 0, 1, alpha), homogeneous=True, monotonic=lambda alpha: alpha >= 0)
@with_derivatives
def leaky_relu(z: Array, alpha: Any = 0.01) -> Rule:
    """z if z > 0, else alpha z."""
    derivative = jnp.where(z > 0, 1, alpha)
    return derivative * jnp.maximum(z, jnp.where(alpha == 0, -FAR, -jnp.inf)), derivative, jnp.where(z > 0, 0, z)


alias(
    "prelu",
    "leaky_relu",
    "z if z > 0, else alpha z.\n\nIt is `leaky_relu` with a learned alpha.",
    knobs={"alpha": Knob(0.25)},
    learn=True,
)


def _elu(z: Array, alpha: Any) -> Rule:
    left = jnp.where(z > 0, 0, z)
    drop = expm1_left(left)
    return jnp.where(z > 0, z, alpha * drop), jnp.where(z > 0, 1, alpha * jnp.exp(left)), drop


@builtin(
    ranges={"alpha": _POSITIVE},
    slope=lambda z, alpha: jnp.where(z > 0, 1, alpha * jnp.exp(z)),
    zero_at_zero=True,
    monotonic=True,
    bounds=lambda alpha: (-alpha, math.inf),
)
@with_derivatives
def elu(z: Array, alpha: Any = 1.0) -> Rule:
    """z if z > 0, else alpha (e^z - 1).

    Numerics:
        The derivative is e^z itself, since expm1(z) + 1 loses the tail.
    """
    return _elu(z, alpha)


@builtin(
    slope=lambda z: SELU_SCALE * jnp.where(z > 0, 1, SELU_ALPHA * jnp.exp(z)),
    recipe=Recipe("lecun", alpha_dropout=True),
    zero_at_zero=True,
    monotonic=True,
)
@with_derivatives
def selu(z: Array) -> Rule:
    """1.0507 elu(z, alpha=1.6733).

    The constants, kept to double precision, make mean 0 and variance 1 a stable fixed point under LeCun weights.
    """
    value, derivative, _ = _elu(z, SELU_ALPHA)
    return SELU_SCALE * value, SELU_SCALE * derivative


@builtin(ranges={"beta": _POSITIVE}, slope=lambda z, beta: s(beta * z), monotonic=True, slope_bounds=(0, 1))
@with_derivatives
def softplus(z: Array, beta: Any = 1.0) -> Rule:
    """log(1 + e^(beta z)) / beta.

    Numerics:
        It is computed as ReLU plus the excess over it, which needs no threshold.
    """
    u = beta * z
    size = magnitude(u)
    e = jnp.exp(-size)
    excess = log1p_unit(e) * (1 / beta)
    return jnp.where(u >= 0, z, 0) + excess, logistic(u)[0], -(excess + size * e / (1 + e) / beta) / beta


def _gelu_curvature(z: Array) -> Array:
    return normal(z)[1] * (2 - clipped(z) ** 2)


@builtin(slope=lambda z: jax.scipy.stats.norm.cdf(z) + z * jax.scipy.stats.norm.pdf(z), zero_at_zero=True)
@with_derivatives
def gelu(z: Array) -> Rule:
    """z Phi(z).

    This is the exact form.
    """
    cdf, density = normal(z)
    return jnp.maximum(z, -FAR) * cdf, curved(_gelu_curvature, z, cdf + clipped(z) * density)


def _gelu_tanh_derivative(z: Array) -> Array:
    t = jnp.tanh(2 / _ROOT_2PI * (z + _CUBIC * z**3))
    return (1 + t) / 2 + z * (1 - t**2) * (1 + 3 * _CUBIC * z**2) / _ROOT_2PI


def _gelu_tanh_curvature(z: Array) -> Array:
    near = clipped(z)
    bend = _CUBIC * near**2
    u, du = 4 / _ROOT_2PI * near * (1 + bend), 4 / _ROOT_2PI * (1 + 3 * bend)
    return logistic_derivative(u) * (8 / _ROOT_2PI * (1 + 6 * bend) - near * du**2 * jnp.tanh(u / 2))


@builtin(slope=_gelu_tanh_derivative, zero_at_zero=True)
@with_derivatives
def gelu_tanh(z: Array) -> Rule:
    """z (1 + tanh(sqrt(2 / pi) (z + 0.044715 z^3))) / 2.

    Numerics:
        It is computed through the sigmoid, which keeps the left tail, from an input clipped before its cube can
            overflow.
    """
    near = clipped(z)
    linear, bend = 4 / _ROOT_2PI * near, _CUBIC * near**2
    value, derivative = self_gated(z, linear * (1 + bend), linear * (1 + 3 * bend))
    return value, curved(_gelu_tanh_curvature, z, derivative)


def _silu_curvature(u: Array) -> Array:
    return logistic_derivative(u) * (2 - clipped(u) * jnp.tanh(u / 2))


def _swish(z: Array, u: Array) -> Rule:
    """Return the value and derivative of z s(u), where u is a multiple of z."""
    value, derivative = self_gated(z, u, clipped(u))
    return value, curved(_silu_curvature, u, derivative)


def _swish_derivative(z: Array, beta: float = 1.0) -> Array:
    return s(beta * z) * (1 + beta * z * s(-beta * z))


@builtin(slope=lambda z: _swish_derivative(z, 1.702), zero_at_zero=True)
@with_derivatives
def gelu_sigmoid(z: Array) -> Rule:
    """z s(1.702 z)."""
    return _swish(z, 1.702 * z)


@builtin(slope=_swish_derivative, zero_at_zero=True)
@with_derivatives
def silu(z: Array) -> Rule:
    """z s(z)."""
    return _swish(z, z)


@builtin(slope=_swish_derivative, zero_at_zero=True)
@with_derivatives
def swish(z: Array, beta: Any = 1.0) -> Rule:
    """z s(beta z).

    A beta of 0 gives z / 2, and a large one approaches ReLU.
    """
    held = finite(z)
    u = beta * held
    return *_swish(z, u), held * (held * logistic(u)[1])


def _mish_derivative(z: Array) -> Array:
    t = jnp.tanh(jax.nn.softplus(z))
    return t + z * (1 - t**2) * s(z)


def _mish_curvature(z: Array) -> Array:
    """Return Mish's second derivative.

    With p = s(z) and q = s(-z), the gate is p (1 + q) / (1 + q^2), and its derivative is 4 p q^2 / (1 + q^2)^2.
    """
    p, q = logistic(z)[0], logistic(-z)[0]
    gate = p * (1 + q) / (1 + q * q)
    return 4 * p * (q / (1 + q * q)) ** 2 * (2 + clipped(z) * (q - 2 * gate * p))


@builtin(slope=_mish_derivative, zero_at_zero=True)
@with_derivatives
def mish(z: Array) -> Rule:
    """z tanh(softplus(z)).

    Numerics:
        With n = e^z (e^z + 2) the gate is n / (n + 2), so one exponential does. Beyond 21 the gate is 1 in every dtype.
    """
    near = jnp.clip(z, -FAR, 21.0)
    e = jnp.exp(near)
    n = e * (e + 2)
    inverse = 1 / (n + 2)
    gate = jnp.where(z > 21, 1, n * inverse)
    derivative = gate + near * (4 * e * inverse) * ((e + 1) * inverse)
    return jnp.maximum(z, -FAR) * gate, curved(_mish_curvature, z, derivative)


@builtin(
    ranges={"omega": _POSITIVE},
    slope=lambda z, omega: omega * jnp.cos(omega * z),
    recipe=Recipe("siren"),
    odd=True,
    bounds=(-1, 1),
)
@with_derivatives
def sine(z: Array, omega: Any = 1.0) -> Rule:
    """sin(omega z).

    SIREN uses omega = 30.
    """
    phase = finite(omega * z)
    return jnp.sin(phase), omega * jnp.cos(phase), z * jnp.cos(phase)


@builtin(
    ranges={"a": (0, 1), "tau": _POSITIVE},
    slope=lambda z, a, tau: a + (1 - a) * s(z / tau),
    zero_at_zero=True,
    monotonic=True,
    slope_bounds=lambda a: (a, 1),
)
@with_derivatives
def smooth_leaky(z: Array, a: Any = 0.1, tau: Any = 1.0) -> Rule:
    """a z + (1 - a) tau (softplus(z / tau) - log 2).

    It is a design for teaching.

    Numerics:
        The bracket is computed as max(u, 0) + log((1 + e^-|u|) / 2) for u = z / tau, which does not cancel near 0.
    """
    u = z * (1 / tau)
    size = magnitude(u)
    e = jnp.exp(-size)
    dip = log_mean_exp(size)
    value = jnp.where(u >= 0, z, a * z) + (1 - a) * tau * dip
    return (
        value,
        a + (1 - a) * logistic(u)[0],
        jnp.where(u >= 0, 0, z) - tau * dip,
        (1 - a) * (dip + size * e / (1 + e)),
    )


@builtin(slope=lambda z: 2 * jnp.maximum(z, 0), zero_at_zero=True, monotonic=True)
@with_derivatives
def relu2(z: Array) -> Rule:
    """max(0, z)^2."""
    right = jax.nn.relu(z)
    return right * right, 2 * right


@builtin(slope=lambda z: jnp.where(jnp.abs(z) < 3, (2 * z + 3) / 6, z > 0), zero_at_zero=True)
@with_derivatives
def hard_swish(z: Array) -> Rule:
    """z clip(z + 3, 0, 6) / 6."""
    value = jnp.maximum(z, -3) * (jnp.clip(z + 3, 0, 6) / 6)
    return value, jnp.where(z <= -3, 0, jnp.where(z >= 3, 1, (z + 1.5) / 3))


@builtin(slope=lambda z, alpha: 1 + jnp.sin(2 * alpha * z), zero_at_zero=True, monotonic=True, slope_bounds=(0, 2))
@with_derivatives
def snake(z: Array, alpha: Any = 1.0) -> Rule:
    """z + sin^2(alpha z) / alpha.

    At alpha = 0 the function is z.
    """
    held = finite(z)
    phase = finite(alpha * held)
    sin, cos = jnp.sin(phase), jnp.cos(phase)
    ratio = jnp.where(alpha == 0, held, sin * (1 / jnp.where(alpha == 0, 1, alpha)))
    return z + sin * ratio, (sin + cos) ** 2, ratio * (2 * cos * z - ratio)


def _softmax_jacobian(z: Array) -> Array:
    p = jax.nn.softmax(z)
    return jnp.diag(p) - jnp.outer(p, p)


@builtin(kind="vector", slope=_softmax_jacobian, bounds=(0, 1))
def softmax(z: Array) -> Array:
    """e^z_i / sum_j e^z_j.

    It acts on the channels together.

    Numerics:
        The largest channel is the reference of the others, in value and in gradient, so the derivative p (1 - p) of a
            winning channel is the sum of the losers' and does not cancel.
    """
    x = z.astype(wide(z))
    winner = jax.nn.one_hot(jnp.argmax(x, axis=-1), x.shape[-1], dtype=bool)
    e = jnp.exp(jnp.where(winner & (x > -jnp.inf), 0, x - jnp.where(winner, x, 0).sum(axis=-1, keepdims=True)))
    return (e / e.sum(axis=-1, keepdims=True)).astype(z.dtype)


alias("glu", "sigmoid", "s(x W) * (x V).", gated=True)
alias("reglu", "relu", "relu(x W) * (x V).", gated=True)
alias("geglu", "gelu", "gelu(x W) * (x V).", gated=True)
alias("swiglu", "silu", "silu(x W) * (x V).", gated=True)
alias("bilinear", "identity", "(x W) * (x V).", gated=True)


@builtin(slope=lambda z, alpha: 2 * z * jnp.where(z > 0, 1, alpha**2), zero_at_zero=True)
@with_derivatives
def leaky_relu2(z: Array, alpha: Any = 0.5) -> Rule:
    """leaky_relu(z, alpha)^2.

    From nanochat's log of experiments. The square is positive on the left too.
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
@with_derivatives
def xielu(z: Array, p: Any = 0.8, n: Any = 0.8) -> Rule:
    """p z^2 + z / 2 if z > 0, else n (e^z - 1 - z) + z / 2.

    From Huang and Schlag, as in Apertus. Their code caps z at -1e-6 inside the exponential, which changes the value by
    at most 1e-6 n and makes the derivative at 0 negative. There is no such cap here.
    """
    left, right = jnp.where(z > 0, 0, z), jnp.where(z > 0, z, 0)
    # Near 0 the terms in z alone would cancel, and far from it those in n and 1/2.
    near, close, e = left > -0.5, jnp.maximum(left, -0.5), jnp.exp(left)
    excess = expm1_excess(close)
    value = jnp.where(near, n * excess + 0.5 * close, n * (e - 1) + (0.5 - n) * left)
    derivative = jnp.where(near, n * (excess + close) + 0.5, n * e + (0.5 - n))
    return (
        jnp.where(z > 0, right * (p * right + 0.5), value),
        jnp.where(z > 0, 2 * p * right + 0.5, derivative),
        right * right,
        jnp.where(near, excess, e - 1 - left),
    )


@builtin(
    learn=True,
    ranges={"p": _POSITIVE, "n": _POSITIVE},
    slope=lambda z, p, n: 2 * jnp.where(z > 0, p, n) * z + 0.5,
    zero_at_zero=True,
)
@with_derivatives
def xiprelu(z: Array, p: Any = 0.8, n: Any = 0.8) -> Rule:
    """(p if z > 0, else n) z^2 + z / 2.

    From Huang and Schlag.
    """
    bend = jnp.where(z > 0, p, n) * z
    return z * (bend + 0.5), 2 * bend + 0.5, jnp.where(z > 0, z * z, 0), jnp.where(z > 0, 0, z * z)


@builtin(learn=True, slope=lambda z, w0, w1, w2: jnp.where(z > 0, 3 * w0 * z**2 + 2 * w1 * z + w2, 0))
@with_derivatives
def polyrelu(z: Array, w0: Any = 1 / 3, w1: Any = 1 / 3, w2: Any = 1 / 3, b: Any = 0.0) -> Rule:
    """w0 r^3 + w1 r^2 + w2 r + b, with r = max(0, z).

    From Zhuo et al.'s PolyCom. The derivative at 0 is 0.
    """
    r = jax.nn.relu(z)
    held = jnp.where(w0 == 0, finite(r), r)
    value = r * (w2 + held * (w1 + held * w0)) + b
    derivative = jnp.where(z > 0, w2 + held * (2 * w1 + held * (3 * w0)), 0)
    return value, derivative, r**3, r**2, r, jnp.ones_like(r)


builtin(learn=True, slope=rational_derivative)(rational)


def _dyt_derivative(z: Array, alpha: float) -> Array:
    return alpha * jnp.cosh(alpha * z) ** -2


@builtin(learn=True, slope=_dyt_derivative, odd=True, bounds=(-1, 1))
@with_derivatives
def dyt(z: Array, alpha: Any = 0.5) -> Rule:
    """tanh(alpha z).

    Zhu et al.'s Dynamic Tanh, for the norm site, which adds its gain and bias.
    """
    held = finite(z)
    derivative = 4 * logistic_derivative(2 * clipped(alpha * held))
    return jnp.tanh(alpha * held), alpha * derivative, held * derivative


def _derf_derivative(z: Array, alpha: float, shift: float) -> Array:
    return alpha * _ERF_SLOPE * jnp.exp(-((alpha * z + shift) ** 2))


@builtin(learn=True, slope=_derf_derivative, bounds=(-1, 1))
@with_derivatives
def derf(z: Array, alpha: Any = 0.5, shift: Any = 0.0) -> Rule:
    """erf(alpha z + shift).

    Chen et al.'s Dynamic erf, for the norm site, which adds its gain and bias.
    """
    held = finite(z)
    u = clipped(alpha * held + shift)
    derivative = _ERF_SLOPE * jnp.exp(-u * u)
    return jax.lax.erf(u), alpha * derivative, held * derivative, derivative


def _polynorm_jacobian(z: Array, w0: float, w1: float, w2: float) -> Array:
    def of_power(k: int) -> Array:
        size = jnp.sqrt(jnp.mean(z ** (2 * k)) + _POLYNORM_EPSILON)
        return k * (jnp.diag(z ** (k - 1)) / size - jnp.outer(z**k, z ** (2 * k - 1)) / (len(z) * size**3))

    return w0 * of_power(3) + w1 * of_power(2) + w2 * of_power(1)


@builtin(learn=True, kind="vector", slope=_polynorm_jacobian)
def polynorm(z: Array, w0: Any = 1 / 3, w1: Any = 1 / 3, w2: Any = 1 / 3, b: Any = 0.0) -> Array:
    """w0 N(z^3) + w1 N(z^2) + w2 N(z) + b, with N(v) = v / sqrt(mean(v^2) + 1e-6).

    From Zhuo et al.'s PolyCom. The mean is over the channels.

    Numerics:
        The channels are first divided by the largest, since z^6 would overflow.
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


def _clamped_swiglu_derivatives(g: Array, u: Array, limit: float, alpha: float) -> Rule:
    c = jnp.minimum(g, limit)
    in_c = s(alpha * c) * (1 + alpha * c * s(-alpha * c))
    return (g < limit) * in_c * (jnp.clip(u, -limit, limit) + 1), c * s(alpha * c) * (jnp.abs(u) < limit)


@builtin(
    kind="gated",
    ranges={"limit": _POSITIVE, "alpha": _POSITIVE},
    slope=_clamped_swiglu_derivatives,
    zero_at_zero=True,
)
def clamped_swiglu(g: Array, u: Array, limit: Any = 7.0, alpha: Any = 1.702) -> Array:
    """c s(alpha c) (clip(u, -limit, limit) + 1), with c = min(g, limit).

    From gpt-oss. An input exactly at the limit passes its gradient on, as in PyTorch.
    """
    gate, value, limit = (jnp.asarray(x, wide(g)) for x in (g, u, limit))
    value = jnp.where(value > limit, limit, jnp.where(value < -limit, -limit, value))
    return (swish(jnp.where(gate > limit, limit, gate), beta=alpha) * (value + 1)).astype(g.dtype)


def _situ_glu_derivatives(g: Array, u: Array, beta1: float, beta2: float) -> Rule:
    gate = beta1 * jnp.tanh(g / beta1) * s(g)
    in_g = s(g) / jnp.cosh(g / beta1) ** 2 + gate * s(-g)
    return in_g * beta2 * jnp.tanh(u / beta2), gate / jnp.cosh(u / beta2) ** 2


@builtin(
    kind="gated",
    ranges={"beta1": _POSITIVE, "beta2": _POSITIVE},
    slope=_situ_glu_derivatives,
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
