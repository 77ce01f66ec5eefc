"""Activations and models of a user's own, for the tests of the export to PyTorch."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import actbench


@actbench.activation(ranges={"top": (None, 9)})
def corners(z, top=2.0):
    """JAX gives half a slope at a tie, and abs a slope of 1 at 0."""
    capped = jnp.minimum(jnp.maximum(z, 0), top)
    return capped + 0.3 * jnp.abs(z) + jnp.clip(z, -3, -1) + jax.nn.relu6(z) + jax.nn.leaky_relu(z)


@actbench.activation
def library(z):
    smooth = jax.nn.softplus(z) + jax.nn.mish(z) + jax.nn.gelu(z, approximate=False) + jax.nn.elu(z)
    return smooth + jax.nn.log_sigmoid(z) + jax.nn.soft_sign(z) + actbench.get_activation("xielu")(z) / 100


@actbench.activation
def rounded(z, step=0.5):
    return z + jax.lax.stop_gradient(step * jnp.round(z / step) + jax.lax.round(z) + z % 3 - z)


@jax.custom_vjp
def _spike(z, width):
    return (z > 0).astype(z.dtype)


_spike.defvjp(
    lambda z, width: (_spike(z, width), (z, width)),
    lambda kept, grad: (grad / (1 + (kept[0] / kept[1]) ** 2), jnp.sum(grad * jnp.tanh(kept[0]))),
)


@actbench.activation
def surrogate(z, width=2.0):
    return _spike(z, jnp.asarray(width))


relu = jax.custom_jvp(jax.nn.relu)
relu.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


@actbench.activation
def relu_in_name_only(z):
    return relu(z)


@actbench.activation
def rooted(z):
    root = jax.lax.fori_loop(0, 3, lambda _, y: (y + (1 + z * z) / y) / 2, 1 + jnp.abs(z))
    return root + jnp.cbrt(1 + z * z) + jax.lax.clamp(-1.0, z, 1.0)


@actbench.activation
def tabled(z):
    return jnp.interp(z, np.linspace(-4, 4, 33), np.sin(np.linspace(-4, 4, 33)))


@actbench.activation
def rational(z, a=0.5, b=0.25):
    return jnp.polyval(jnp.array([0.01, 0.0, 1.0, 0.2]), z) * a / (1 + b * z * z)


@actbench.activation(kind="vector")
def normed(z):
    return jax.nn.softmax(z / 50) * (z - z.mean(-1, keepdims=True)) / jnp.sqrt(1 + z.var(-1)[..., None])


@actbench.activation(kind="vector")
def paired(z):
    pairs = jnp.sort(z.reshape(*z.shape[:-1], -1, 2), axis=-1).reshape(z.shape)
    first, second = jnp.split(pairs, 2, axis=-1)
    return jnp.concatenate(
        [jnp.tanh(second), first[..., ::-1] + first[..., 1:2] * first[..., 0, None] / 100], -1
    ) / math.sqrt(z.shape[-1])


@actbench.activation(kind="gated")
def crossed(g, u, mix=0.5):
    return jnp.maximum(g, mix * u) * jnp.tanh(u)


@actbench.activation
def looping(z):
    return z * jax.lax.stop_gradient(
        jax.lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, jax.lax.stop_gradient(z)) * 0 + 1
    )


@actbench.activation
def noisy(z):
    return z + jax.random.normal(jax.random.key(0), z.shape[-1:])


@actbench.activation(kind="vector")
def second_axis(z):
    return z - z.mean(axis=1, keepdims=True)


@actbench.activation
def awkward(z, training=1.0, torch=2.0, F=3.0, grad=4.0):
    '''"""); raise SystemExit  # \\N{x} \\ \r \x00 ""'''
    dtype = z * training
    channels = jnp.tanh(dtype * torch)
    return channels * F + grad * dtype


class Stacked(nnx.Module):
    def __init__(self, act, inputs, outputs, width):
        self.first = act.linear(inputs, width)
        self.layers = nnx.vmap(lambda _: act.dense(width, width))(jnp.arange(2))
        self.head = act.head(width, outputs)

    def __call__(self, x):
        each = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(each(self.first(x), self.layers))


@actbench.model
def stacked(act, in_shape, out_dim, rngs, width=4):
    return Stacked(act, in_shape[0], out_dim, width)


@actbench.model
def in_linen(act, in_shape, out_dim, rngs, width=4):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = act.dense(in_shape[0], width, name="wide")(x)
            return act.head(3, out_dim)(act.dense(width, 3, name="narrow")(x))

    return Model()
