"""A plain convolutional network, in one or two dimensions."""

import math
from typing import Any, Literal

import jax
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe, Natural
from actbench.errors import InputError
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, PerLayer, grid_shape, per_layer
from actbench.models.family import builtin

_MOST_GROWTHS = 3


def _widths(width: Any, depth: int, stride: Any, growth: int, **_: object) -> tuple[int, ...]:
    strides = per_layer("stride", stride, [1] * depth)
    growths = (sum(step > 1 for step in strides[1 : layer + 1]) for layer in range(depth))
    return per_layer("width", width, [growth ** min(count, _MOST_GROWTHS) for count in growths])


@builtin("cnn", layer_widths=_widths, spatial=True)
class CNN(nnx.Module):
    """`depth` convolutions and a linear head. The first has `width` channels; a later one with a stride grows them."""

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: PerLayer = 16,
        depth: Depth = 2,
        kernel: PerLayer = 3,
        stride: PerLayer = 2,
        padding: Maybe[Natural] = None,
        growth: Count = 2,
        pool: Literal["flatten", "mean"] = "flatten",
        norm: NormKind = "none",
        dropout: Fraction = 0.0,
        bias: bool = True,
    ) -> None:
        self.grid, self.pool = grid_shape(in_shape), pool
        kernels, strides = per_layer("kernel", kernel, [1] * depth), per_layer("stride", stride, [1] * depth)
        *sides, channels = self.grid
        self.hidden: nnx.List[Any] = nnx.List([])
        for size, step, n_out in zip(kernels, strides, _widths(width, depth, stride, growth), strict=True):
            added = size - 1 if padding is None else 2 * padding
            if min(sides) + added < size:
                raise InputError(
                    f"it does not suit this data: layer {len(self.hidden) + 1}'s kernel of {size} does not fit its "
                    f"input of {tuple(sides)}. Use fewer layers, a smaller stride or more padding."
                )
            ends = "SAME" if padding is None else padding
            self.hidden.append(act.conv(channels, n_out, size, step, padding=ends, bias=bias, norm=norm))
            sides, channels = [(side + added - size) // step + 1 for side in sides], n_out
        self.dropouts = nnx.List([act.dropout(dropout) for _ in range(depth)])
        self.head = act.linear(channels * (math.prod(sides) if pool == "flatten" else 1), out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), *self.grid)
        for unit, dropout in zip(self.hidden, self.dropouts, strict=True):
            x = dropout(unit(x))
        return self.head(x.reshape(len(x), -1) if self.pool == "flatten" else x.mean(range(1, x.ndim - 1)))
