"""The convolutional families, in one or two dimensions: a plain network and a residual one.

The residual one is the CIFAR network of He et al. (2016), without the activation after each addition. A gated unit
there would multiply the identity path, and the arms would differ in more than their activation.
"""

import itertools
import math
from typing import Any, Literal

import jax
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe, Natural
from actbench.errors import InputError
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, PerLayer, Widths, grid_shape, per_layer, stage_of_blocks
from actbench.models.family import builtin
from actbench.models.pooling import max_pooled

_MOST_GROWTHS = 3


def _widths(width: Any, depth: int, stride: Any, growth: int, **_: object) -> tuple[int, ...]:
    strides = per_layer("stride", stride, [1] * depth)
    growths = (sum(step > 1 for step in strides[1 : layer + 1]) for layer in range(depth))
    return per_layer("width", width, [growth ** min(count, _MOST_GROWTHS) for count in growths])


@builtin("cnn", layer_widths=_widths, spatial=True)
class CNN(nnx.Module):
    """A plain convolutional network for signals or images.

    Sites: hidden, norm.

    Args:
        width: The channels of the first convolution, or of each.
        depth: The number of convolutions.
        kernel: The kernel size of every convolution, or of each.
        stride: The stride of every convolution, or of each.
        padding: The zeros added at each edge. `None` keeps the size before the stride.
        growth: The factor on the channels at each strided layer after the first, applied at most three times.
        pool: How the last feature map reaches the head: whole (`flatten`), or as its `mean` over positions. With
            `max` it goes whole, and `stride` is the window of a max-pooling after each unstrided convolution.
        dropout: The dropout rate after each activation.
        head: The widths of dense layers before the output. Budget matching leaves them as they are.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: PerLayer,
        depth: Depth,
        kernel: PerLayer,
        stride: PerLayer,
        padding: Maybe[Natural],
        growth: Count,
        pool: Literal["flatten", "mean", "max"],
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
        head: Widths,
    ) -> None:
        self.grid, self.pool = grid_shape(in_shape), pool
        kernels, strides = per_layer("kernel", kernel, [1] * depth), per_layer("stride", stride, [1] * depth)
        self.windows = strides if pool == "max" else (1,) * depth
        *sides, channels = self.grid
        self.hidden: nnx.List[Any] = nnx.List([])
        self.dropouts: nnx.List[Any] = nnx.List([])
        widths = _widths(width, depth, stride, growth)
        for size, step, window, n_out in zip(kernels, strides, self.windows, widths, strict=True):
            added = size - 1 if padding is None else 2 * padding
            if min(sides) + added < size + window - 1:
                pooling = f", with its pooling of {window}," * (window > 1)
                raise InputError(
                    f"it does not suit this data: layer {len(self.hidden) + 1}'s kernel of {size}{pooling} does not "
                    f"fit its input of {tuple(sides)}. Use fewer layers, a smaller stride or more padding."
                )
            ends, step = "SAME" if padding is None else padding, step // window
            self.hidden.append(act.conv(channels, n_out, size, step, padding=ends, bias=bias, norm=norm))
            self.dropouts.append(act.dropout(dropout))
            sides, channels = [((side + added - size) // step + 1) // window for side in sides], n_out
        sizes = [channels * (1 if pool == "mean" else math.prod(sides)), *head]
        for pair in itertools.pairwise(sizes):
            self.hidden.append(act.dense(*pair, bias=bias, norm=norm))
            self.dropouts.append(act.dropout(dropout))
        self.head = act.head(sizes[-1], out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, layers = x.reshape(len(x), *self.grid), list(zip(self.hidden, self.dropouts, strict=True))
        for (unit, dropout), window in zip(layers, self.windows, strict=False):
            x = dropout(max_pooled(unit, x, window))
        x = x.mean(range(1, x.ndim - 1)) if self.pool == "mean" else x.reshape(len(x), -1)
        for unit, dropout in layers[len(self.windows) :]:
            x = dropout(unit(x))
        return self.head(x)


class BasicBlock(nnx.Module):
    def __init__(self, shortcut: Any, inner: Any, dropout: Any, outer: Any) -> None:
        self.shortcut = nnx.data(shortcut)
        self.inner = inner
        self.dropout = dropout
        self.outer = outer

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x if self.shortcut is None else self.shortcut(x)) + self.outer(self.dropout(self.inner(x)))


def _multiples(depth: int, stages: int) -> list[int]:
    return [2**stage for stage in stage_of_blocks(depth, stages)]


def _hidden(hidden: Any, depth: int, stages: int, **_: object) -> tuple[int, ...]:
    return per_layer("hidden", hidden, _multiples(depth, stages))


@builtin("resnet", adjusts="hidden", layer_widths=_hidden, spatial=True, derived={"hidden": lambda width, **_: width})
class ResNet(nnx.Module):
    """A ResNet for signals or images, with no activation after its additions, and a mean over positions at its end.

    Sites: hidden, norm.

    Args:
        width: The channels of the first stage.
        depth: The number of blocks, each of two convolutions. `depth=9` gives the layers of ResNet-20.
        hidden: The channels inside a block of the first stage, or inside each block. `None` is `width`.
        stages: The number of stages. Each later one halves the sides and doubles the channels.
        kernel: The kernel size.
        dropout: The dropout rate after the activation in each block.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count,
        depth: Depth,
        hidden: Maybe[PerLayer],
        stages: Count,
        kernel: Count,
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
    ) -> None:
        assert hidden is not None
        self.grid = grid_shape(in_shape)
        # A normalisation at the end of a branch would undo the scale.
        scale = depth**-0.5 if norm == "none" else 1.0
        self.stem = act.conv(self.grid[-1], width, kernel, bias=bias, norm=norm)
        channels = [width * multiple for multiple in (1, *_multiples(depth, stages))]
        hiddens = _hidden(hidden, depth, stages)

        def block(index: int) -> BasicBlock:
            n_in, n_hidden, n_out = channels[index], hiddens[index], channels[index + 1]
            stride = n_out // n_in
            shortcut = act.linear_conv(n_in, n_out, 1, stride, bias=bias, norm=norm) if stride > 1 else None
            inner = act.conv(n_in, n_hidden, kernel, stride, bias=bias, norm=norm)
            outer = act.linear_conv(n_hidden, n_out, kernel, bias=bias, norm=norm, scale=scale)
            return BasicBlock(shortcut, inner, act.dropout(dropout), outer)

        self.blocks = act.blocks(depth, block)
        self.head = act.head(channels[-1], out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.blocks(self.stem(x.reshape(len(x), *self.grid)))
        return self.head(x.mean(range(1, x.ndim - 1)))
