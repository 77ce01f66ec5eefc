import jax.numpy as jnp
from flax import linen

import actbench


@actbench.activation
def softsign(z, c=1.0):
    return z / (1 + jnp.abs(z) / c)


@actbench.model
def linen_net(act, in_shape, out_dim, rngs, width=12):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = act.dense(in_shape[0], width)(x)
            x = linen.BatchNorm(use_running_average=not train, momentum=0.8)(x)
            return linen.Dense(out_dim)(x)

    return Net()
