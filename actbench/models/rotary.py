"""Rotary positions (Su et al. 2021), with each channel paired to the one half a head further on, as in Llama."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError


def rotary(x: jax.Array, base: float = 10_000.0, frequencies: Sequence[float] | None = None) -> jax.Array:
    """Turn queries or keys, with the axes (batch, length, heads, head width), by angles that grow with the position.

    Pair i turns by base^(-2i / head width) radians per position, or by `frequencies[i]` if those are given.
    """
    if x.ndim != 4 or x.shape[-1] % 2:
        raise InputError(f"rotary positions take (batch, length, heads, an even head width), and got {x.shape}")
    cos, sin = _tables(x.shape[1], tuple(frequencies or rotary_frequencies(x.shape[-1], base)))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def rotary_frequencies(head_width: int, base: float) -> list[float]:
    return [base ** (-channel / head_width) for channel in range(0, head_width, 2)]


@functools.lru_cache(maxsize=8)
def _tables(length: int, frequencies: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Constants that all layers share. Computed in the program, each sine would be taken again for every head."""
    angles = np.outer(np.arange(length), frequencies)[None, :, None]
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
