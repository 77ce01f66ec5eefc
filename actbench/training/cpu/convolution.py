"""Convolutions as patches and a matrix product, for the CPU.

XLA's own CPU convolution is several times slower inside a loop, and slower still under `vmap`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from actbench.models.layers import times
from actbench.models.rewriting import replacing_convolutions
from actbench.training.cpu.patches import patches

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
