"""Scaled dot-product attention. B is the batch, L the length, H the heads and K a head's width."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from actbench.errors import InputError
from actbench.models import kernels

Dropout = Callable[[jax.Array], jax.Array]


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, causal: bool = False, dropout: Dropout | None = None
) -> jax.Array:
    """The three inputs and the result have the axes B, L, H and K. `dropout` acts on the attention weights.

    Keys and values may have fewer heads than queries. Each of theirs then serves a group of neighbouring query heads.
    """
    batch, length, heads, head_width = query.shape
    if heads % key.shape[2]:
        raise InputError(f"the {key.shape[2]} heads of the keys and values must divide the {heads} of the queries")
    kernel = kernels.current().attention(query.dtype, length, head_width, dropout is not None)
    if kernel != "unfused":
        return jax.nn.dot_product_attention(query, key, value, is_causal=causal, implementation=kernel)
    query_BxHxLxK, key_BxHxLxK, value_BxHxLxK = (part.swapaxes(1, 2) for part in (query, key, value))
    # A group's queries stand one below another, so that its keys and values are not copied for each of them.
    grouped = query_BxHxLxK.reshape(batch, key.shape[2], -1, head_width)
    scores = jnp.matmul(grouped, key_BxHxLxK.mT, preferred_element_type=jnp.float32) * head_width**-0.5
    if causal:
        visible = jnp.tri(length, dtype=bool)
        scores = jnp.where(jnp.concatenate([visible] * (heads // key.shape[2]))[None, None], scores, -jnp.inf)
    weights = _softmax(scores).astype(value.dtype)
    mixed = (dropout(weights) if dropout else weights) @ value_BxHxLxK
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2)


@jax.custom_jvp
def _softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(scores)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """In terms of the result, so that the backward pass keeps one array and sums once."""
    shares = _softmax(*primals)
    return shares, shares * (tangents[0] - (shares * tangents[0]).sum(-1, keepdims=True))
