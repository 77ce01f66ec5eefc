"""The cross-entropy over a large vocabulary, in the form that moves the fewest bytes on a GPU.

The loss reads the logits once, and its gradient reads them once more. Neither stores a float32 array of their size.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LOWEST = np.finfo(np.float32).min


@jax.custom_jvp
def cross_entropy(logits: jax.Array, y: jax.Array, smoothing: Any = None) -> jax.Array:
    """Return each position's loss, which is computed in float32 and differentiated in the logits alone.

    Args:
        logits: An array of shape (positions, vocabulary).
        y: The target of each position.
        smoothing: The share of each target that is spread evenly over the vocabulary, if any.
    """
    expected = jnp.take_along_axis(logits, y[:, None], axis=-1)[:, 0].astype(jnp.float32)
    if smoothing is not None:
        expected = (1 - smoothing) * expected + smoothing * logits.mean(axis=-1, dtype=jnp.float32)
    return _log_sum_exp(logits.astype(jnp.float32)) - expected


@cross_entropy.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Write the derivative as predicted shares less wanted ones. Autodiff would start it from an array of zeros."""
    logits, y, smoothing = primals
    wanted = (y[:, None] == jnp.arange(logits.shape[1])[None]).astype(jnp.float32)
    if smoothing is not None:
        wanted = (1 - smoothing) * wanted + smoothing / logits.shape[1]
    logits = logits.astype(jnp.float32)
    errors = jnp.exp(logits - _log_sum_exp(logits)[:, None]) - wanted
    return cross_entropy(*primals), (errors * tangents[0]).sum(axis=-1)


@jax.custom_jvp
def _log_sum_exp(logits: jax.Array) -> jax.Array:
    """Find the largest logit and the sum of exponentials in one reduction, which rescales the sum as it goes."""

    def merged(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        (top, total), (other_top, other_total) = first, second
        factor = jnp.exp(-jnp.abs(top - other_top))
        total = jnp.where(top > other_top, total + other_total * factor, total * factor + other_total)
        return jnp.maximum(top, other_top), total

    # Two logits of minus infinity would have no difference.
    each = jnp.maximum(logits, _LOWEST), jnp.ones_like(logits)
    top, total = jax.lax.reduce(each, (_LOWEST, np.float32(0)), merged, (1,))
    return jnp.add(top, jnp.log(total))


@_log_sum_exp.defjvp
def _log_sum_exp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Serve a second derivative of the loss, which a user's optimiser may take."""
    result = _log_sum_exp(*primals)
    return result, (jnp.exp(primals[0] - result[:, None]) * tangents[0]).sum(axis=-1)
