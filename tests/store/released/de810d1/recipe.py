import jax.numpy as jnp
import optax

import actbench


@actbench.activation
def bent(z, c=0.5):
    return z + c * (jnp.sqrt(z**2 + 1) - 1)


@actbench.optimizer
def lion(learning_rate, b1=0.9, weight_decay=0.0):
    return optax.lion(learning_rate, b1, weight_decay=weight_decay)


@actbench.loss
def small_logits(model, x, y, penalty=0.01):
    logits = model(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y) + penalty * (logits**2).mean(axis=-1)
