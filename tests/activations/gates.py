"""Activations of two inputs, sound and faulty, and some with unusual keywords."""

import jax
import jax.numpy as jnp

import actbench

gated = actbench.activation(kind="gated")
s = jax.nn.sigmoid


@actbench.activation(kind="gated", slope=lambda g, u: (s(g) * (1 + g * s(-g)) * u, g * s(g)), zero_at_zero=True)
def restated(g, u):
    """silu(g) u."""
    return jax.nn.silu(g) * u


@actbench.activation(kind="gated", ranges={"limit": (0, None)})
def clamped(g, u, limit=7.0, alpha=1.702):
    c = jnp.minimum(g, limit)
    return c * s(alpha * c) * (jnp.clip(u, -limit, limit) + 1)


@gated
def branching(g, u, a=1.0, b=2):
    return jnp.tanh(a * g) * (u if b > 1 else -u)


@gated
def switched_off(g, u, a=0.0):
    return jax.nn.silu(g) * (1 + a * u)


@actbench.activation
def by_name(z, name="tanh"):
    return getattr(jnp, name)(z)


@gated
def joined(g, u):
    return jnp.concatenate([g, u], axis=-1)


@gated
def pair(g, u):
    return g, u


@gated
def comparing(g, u):
    return g > u


@gated
def raising(g, u):
    raise KeyError("no such table")


@gated
def without_up(gate, up):
    return jax.nn.silu(gate) + 0 * up


@gated
def without_gate(gate, up):
    return up


@gated
def normalised(g, u):
    return g * (u - u.mean(axis=-1, keepdims=True))


@gated
def detached_u(g, u):
    return jnp.tanh(g) * jnp.where(g < 0, jax.lax.stop_gradient(u), u)


@gated
def detached_g(g, u):
    return g * jax.lax.stop_gradient(s(g)) * u


@gated
def overflowing_u(g, u):
    return jnp.tanh(g) * jnp.where(u > 0, u, jnp.exp(u) - 1)


@gated
def hiding_u(g, u):
    return g * jnp.where(u > 0, u, 0)


@gated
def singular(g, u):
    return g * u / jnp.sqrt(g * g + u * u)


@gated
def detached_knob(g, u, a=1.0):
    return g * jnp.tanh(jax.lax.stop_gradient(a) * u)


@actbench.activation(kind="gated", slope=lambda g, u: (u, 2 * g), bounds=(0, float("inf")))
def boastful(g, u):
    return g * u
