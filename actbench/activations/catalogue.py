"""The built-in activations."""

import math

import jax
import jax.numpy as jnp

from actbench.activations.definition import Definition, Knob
from actbench.plugins import Registry

ACTIVATIONS: Registry[Definition] = Registry("activation")


def identity(z: jax.Array) -> jax.Array:
    return z


def relu(z: jax.Array) -> jax.Array:
    return jax.nn.relu(z)


def tanh(z: jax.Array) -> jax.Array:
    return jnp.tanh(z)


def gelu(z: jax.Array) -> jax.Array:
    return jax.nn.gelu(z, approximate=False)


def silu(z: jax.Array) -> jax.Array:
    return jax.nn.silu(z)


def smooth_leaky(z: jax.Array, a: float, tau: float) -> jax.Array:
    return (a * z + (1 - a) * tau * (jax.nn.softplus(z / tau) - math.log(2))).astype(z.dtype)


for _function in (identity, relu, tanh, gelu, silu):
    ACTIVATIONS.builtin[_function.__name__] = Definition(_function.__name__, _function)
ACTIVATIONS.builtin["swiglu"] = Definition("swiglu", silu, gated=True)
ACTIVATIONS.builtin["smooth_leaky"] = Definition(
    "smooth_leaky", smooth_leaky, {"a": Knob(0.1, 0, 1), "tau": Knob(1.0, 0)}
)
