import jax.numpy as jnp
from flax import nnx

import actbench


class Gained(nnx.Module):
    def __init__(self, act, n_in, out_dim, width, shape):
        self.first, self.head = act.dense(n_in, width), act.linear(width, out_dim)
        self.gamma, self.mix = nnx.Param(jnp.ones(shape)), nnx.Param(jnp.eye(width))

    def __call__(self, x):
        return self.head((self.gamma[...] * self.first(x)) @ self.mix[...])


@actbench.model
def two_axis_gain(act, in_shape, out_dim, rngs, width=6):
    return Gained(act, in_shape[0], out_dim, width, (1, width))


@actbench.model
def one_axis_gain(act, in_shape, out_dim, rngs, width=6):
    return Gained(act, in_shape[0], out_dim, width, (width,))
