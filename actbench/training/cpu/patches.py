"""Cutting images or sequences into overlapping windows, and adding the windows' gradients back up."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

Sizes = tuple[int, ...]


def patches(x: jax.Array, window: Sizes, strides: Sizes, dilations: Sizes) -> jax.Array:
    """From (batch, *positions, channels) to (batch, *windows, taps * channels). A tap is one place in a window."""
    cut = functools.partial(_cut, window=window, strides=strides, dilations=dilations)
    if max(strides, default=1) == 1 or not jax.eval_shape(cut, x).size:
        return cut(x)
    shape = x.shape

    def add_up(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        """Sum the gradients of the taps that read each position. Autodiff would pad every slice, which is slow."""
        taps = gradient.reshape(shape[0], -1, shape[-1])
        found = [
            jnp.where((row >= 0)[None, :, None], taps.at[:, row.clip(0)].get(mode="promise_in_bounds"), 0)
            for row in _readers(shape[1:-1], window, strides, dilations)
        ]
        return (functools.reduce(jnp.add, found).reshape(shape),)

    strided = jax.custom_vjp(lambda x: cut(x))
    strided.defvjp(lambda x: (cut(x), None), add_up)
    return strided(x)


def _cut(x: jax.Array, window: Sizes, strides: Sizes, dilations: Sizes) -> jax.Array:
    """Cut the windows one axis at a time, so that a window of 7 by 7 takes 14 slices and not 49."""
    for axis in reversed(range(len(window))):
        x = _windows(x, axis + 1, window[axis], strides[axis], dilations[axis])
    return x


def _windows(x: jax.Array, axis: int, size: int, stride: int, dilation: int) -> jax.Array:
    """Every window along one axis, with its taps side by side in the last axis."""
    count = max(0, (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1)
    if not count:
        return jnp.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 : -1], size * x.shape[-1]), x.dtype)
    span = (count - 1) * stride + 1
    taps = [jax.lax.slice_in_dim(x, tap * dilation, tap * dilation + span, stride, axis) for tap in range(size)]
    return jnp.concatenate(taps, axis=-1)


def _readers(sides: Sizes, window: Sizes, strides: Sizes, dilations: Sizes) -> np.ndarray:
    """A table whose column for each position lists the indices of the taps that read it, padded with -1."""
    positions = np.arange(math.prod(sides)).reshape(sides)
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True))
    steps = tuple(slice(None, None, step) for step in (*strides, *dilations))
    read = np.lib.stride_tricks.sliding_window_view(positions, spans)[steps].ravel()
    taps = np.argsort(read, kind="stable")
    ranks = np.arange(len(taps)) - np.searchsorted(read[taps], read[taps])
    table = np.full((ranks.max() + 1, positions.size), -1, np.int32)
    table[ranks, read[taps]] = taps
    return table
