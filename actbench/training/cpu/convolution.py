"""Convolutions as patches and a matrix product, for the CPU.

XLA's own CPU convolution is several times slower inside a loop, and slower still under `vmap`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.models.layers import times
from actbench.models.rewriting import replacing_convolutions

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


_FEW_TAPS = 16


def by_patches(lhs: jax.Array, rhs: jax.Array, **conv: Any) -> jax.Array:
    """The result of `lax.conv_general_dilated` with these parameters, computed as patches times the kernel."""
    if conv["batch_group_count"] != 1:  # Only the gradient of a grouped convolution has them.
        return jax.lax.conv_general_dilated_p.bind(lhs, rhs, **conv)
    (batch, channel, *spatial), (out, feature, *window), out_spec = conv["dimension_numbers"]
    x, kernel = lhs.transpose(batch, *spatial, channel), rhs.transpose(*window, feature, out)
    padding = [(*ends, gap - 1) for ends, gap in zip(conv["padding"], conv["lhs_dilation"], strict=True)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    x = patches(x, kernel.shape[:-2], conv["window_strides"], conv["rhs_dilation"])
    *positions, _ = x.shape
    *_, per_group, n_out = kernel.shape
    groups, options = conv["feature_group_count"], {"precision": conv["precision"]}
    options["preferred_element_type"] = conv["preferred_element_type"] or lhs.dtype
    if groups == 1 and 0 < x.shape[-1] <= _FEW_TAPS and options["preferred_element_type"] == x.dtype == jnp.float32:
        y = _short_product(x, kernel.reshape(-1, n_out))
    elif groups == 1:
        y = jnp.dot(x.reshape(math.prod(positions), x.shape[-1]), kernel.reshape(-1, n_out), **options)
    else:
        taps = math.prod(kernel.shape[:-2])
        x = x.reshape(math.prod(positions), taps, groups, per_group)
        y = jnp.einsum("ntgi,tigo->ngo", x, kernel.reshape(taps, per_group, groups, -1), **options)
    y = y.reshape(*positions, n_out)
    return jnp.moveaxis(y, range(y.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))


@jax.custom_jvp
def _short_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix` as a sum of rows, for the few rows of a first layer. XLA can fuse that with the activation."""
    rows = jax.lax.broadcast_to_rank(matrix, x.ndim)
    return sum((x[..., tap : tap + 1] * rows[..., tap : tap + 1, :] for tap in range(len(matrix))), jnp.float32(0))


_short_product.defjvps(lambda dx, _, x, m: times(dx, m), lambda dm, _, x, m: times(x, dm))

TO_PATCHES = replacing_convolutions(by_patches)
