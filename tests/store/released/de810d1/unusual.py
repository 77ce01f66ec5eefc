import jax
import jax.numpy as jnp
from flax import nnx

import actbench


class Experts(nnx.Module):
    def __init__(self, width, hidden, rngs):
        self.stack = nnx.Param(jax.random.normal(rngs.params(), (2, width, hidden)) / width**0.5)

    def __call__(self, x):
        chosen = x[:, :2].argmax(1)
        order = jnp.argsort(chosen)
        return jax.lax.ragged_dot(x[order], self.stack[...], jnp.bincount(chosen, length=2))[jnp.argsort(order)]


@actbench.model
def experts(act, in_shape, out_dim, rngs, width=6):
    return nnx.Sequential(act.dense(in_shape[0], width), Experts(width, 16, rngs), act.linear(16, out_dim))


@actbench.model
def plain(act, in_shape, out_dim, rngs, width=6):
    return nnx.Sequential(act.dense(in_shape[0], width), act.linear(width, out_dim))
