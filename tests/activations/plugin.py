"""Activations as users write them: sound, careless and broken."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from actbench import activation


@activation(monotonic=True, zero_at_zero=True, slope_bounds=(0.2, 1))
def kinked(z):
    right = jnp.where(z <= 0.613, z, 0.613 + 0.5 * (z - 0.613))
    return jnp.where(z < -1.37, -1.37 + 0.2 * (z + 1.37), right)


@activation
def close_corners(z):
    return jax.nn.relu(z - 0.3) - 0.5 * jax.nn.relu(z - 0.3007)


@activation
def rectified_sine(z):
    return jnp.abs(jnp.sin(z))


@activation
def threshold(z):
    return jnp.where(z <= 1.234, 0, z)


@activation
def single_inside(z):
    x = z.astype(jnp.float32)
    return (x * (0.5 + 0.5 * jax.lax.erf(x / math.sqrt(2)))).astype(z.dtype)


@activation
def shifted_softplus(z):
    return jax.nn.softplus(z) - math.log(2)


@activation
def with_pole(z, alpha=1.0):
    return z + jnp.sin(alpha * z) ** 2 / alpha


@activation
def exponential(z):
    return jnp.exp(z)


@activation
@jax.custom_vjp
def reverse_only(z):
    return jnp.tanh(z)


reverse_only.defvjp(lambda z: (jnp.tanh(z), z), lambda z, g: (g * (1 - jnp.tanh(z) ** 2),))


@activation
def centred(z):
    return z - z.mean(-1, keepdims=True)


@activation
def keywords(z, a=1, n=2, times=1, negate=False, inner="tanh", cap=None):
    for _ in range(times):
        z = getattr(jnp, inner)(z)
    y = (-a if negate else a) * z**n
    return y if cap is None else jnp.minimum(y, cap)


@activation
def branching(z, a=0.5):
    return jnp.tanh(z) if a > 1 else jnp.maximum(z, a * z)


@activation(ranges={"tau": (0, None)})
def tempered(z, tau=1.0):
    return tau * jax.nn.softplus(z / tau)


@activation
def hand_elu(z):
    return jnp.where(z > 0, z, jnp.exp(z) - 1)


@activation
def half_gelu(z):
    return jax.nn.gelu(z)


@activation
def usual_silu(z):
    return z * jax.nn.sigmoid(z)


@activation
def quotient_mish(z):
    x = z.astype(jnp.float32)
    e = jnp.exp(jnp.minimum(x, 20))
    return (x * (e * (e + 2) / (e * (e + 2) + 2))).astype(z.dtype)


@activation
def zero_at_infinity(z):
    return jnp.where(jnp.isinf(z), 0, jax.nn.relu(z))


@activation
def late_ceiling(z):
    return jnp.clip(z.astype(jnp.float32), -1e12, 1e12).astype(z.dtype)


@activation
def usual_softmax(z):
    return jax.nn.softmax(z)


@activation
def logarithm(z):
    return jnp.log(z)


@activation
def promoting(z):
    return jax.nn.softplus(z) - np.log(2)


@activation
def hiding(z):
    return jnp.where(z > 0, z, 0)


@activation
def cancelling_kinks(z):
    return jax.nn.relu(z - 1.7) - jax.nn.relu(1.7 - z)


@activation
@jax.custom_jvp
def slightly_off(z):
    return jnp.tanh(z)


slightly_off.defjvps(lambda tangent, y, z: tangent * (1 - y * y) * 1.001)


@activation
def frozen_knob(z, a=0.5):
    return jnp.maximum(z, jax.lax.stop_gradient(a) * z)


@activation(odd=True, monotonic=True, bounds=(0, math.inf), slope_bounds=(0, 1), slope=jax.nn.sigmoid, jumps=[2])
def boastful(z):
    return jax.nn.silu(z)


@activation
def naive_softmax(z):
    return jnp.exp(z) / jnp.exp(z).sum(-1, keepdims=True)


@activation
def detached_mean(z):
    return z - jax.lax.stop_gradient(z.mean(-1, keepdims=True))


@activation
def across_batch(z):
    return z - z.mean(0)


@activation
def doubling(z):
    return jnp.concatenate([z, -z], axis=-1)


@activation
def with_if(z):
    return z if z.sum() > 0 else 0 * z


@activation
def with_numpy(z):
    return np.tanh(z)


@activation
def raising(z):
    return z * {}["gain"]


@activation
def silent(z):
    jnp.tanh(z)
