"""The Brier score, which rewards calibrated probabilities and not only the right class."""

import jax
import jax.numpy as jnp

import actbench


@actbench.metric(higher_is_better=False)
def brier(outputs, y):
    return jnp.square(jax.nn.softmax(outputs) - jax.nn.one_hot(y, outputs.shape[-1])).sum(axis=-1)
