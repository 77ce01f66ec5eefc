"""Scaled dot-product attention. B is the batch, L the length, H the heads and K a head's width."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from actbench.models import kernels

Dropout = Callable[[jax.Array], jax.Array]


def attend(query: jax.Array, key: jax.Array, value: jax.Array, causal: bool, dropout: Dropout | None) -> jax.Array:
    """The three inputs and the result have the axes B, L, H and K. `dropout` acts on the attention weights."""
    _, length, _, head_width = query.shape
    kernel = kernels.current().attention(query.dtype, length, head_width, dropout is not None)
    if kernel != "unfused":
        return jax.nn.dot_product_attention(query, key, value, is_causal=causal, implementation=kernel)
    query_BxHxLxK, key_BxHxLxK, value_BxHxLxK = (part.swapaxes(1, 2) for part in (query, key, value))
    scores = jnp.matmul(query_BxHxLxK, key_BxHxLxK.mT, preferred_element_type=jnp.float32) * head_width**-0.5
    if causal:
        scores = jnp.where(jnp.tri(length, dtype=bool)[None, None], scores, -jnp.inf)
    weights = _softmax(scores).astype(value.dtype)
    return ((dropout(weights) if dropout else weights) @ value_BxHxLxK).swapaxes(1, 2)


@jax.custom_jvp
def _softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(scores)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """In terms of the result, so that the backward pass keeps one array and sums once."""
    shares = _softmax(*primals)
    return shares, shares * (tangents[0] - (shares * tangents[0]).sum(-1, keepdims=True))
