"""A residual convolutional network, in one or two dimensions.

It is the CIFAR network of He et al. (2016), without the activation after each addition. There a gated unit would
multiply the identity path, and the arms would differ in more than their activation.
"""

from typing import Any

import jax
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, PerLayer, grid_shape, per_layer
from actbench.models.family import builtin


class BasicBlock(nnx.Module):
    def __init__(self, shortcut: Any, inner: Any, dropout: Any, outer: Any) -> None:
        self.shortcut = nnx.data(shortcut)
        self.inner = inner
        self.dropout = dropout
        self.outer = outer

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x if self.shortcut is None else self.shortcut(x)) + self.outer(self.dropout(self.inner(x)))


def _multiples(depth: int, stages: int) -> list[int]:
    return [2 ** (block * min(stages, depth) // depth) for block in range(depth)]


def _hidden(hidden: Any, depth: int, stages: int, **_: object) -> tuple[int, ...]:
    return per_layer("hidden", hidden, _multiples(depth, stages))


@builtin("resnet", adjusts="hidden", layer_widths=_hidden, spatial=True, derived={"hidden": lambda width, **_: width})
class ResNet(nnx.Module):
    """A stem, `depth` blocks and a mean over positions. Each later stage halves the sides and doubles the channels."""

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count = 16,
        depth: Depth = 3,
        hidden: Maybe[PerLayer] = None,
        stages: Count = 3,
        kernel: Count = 3,
        norm: NormKind = "batch",
        dropout: Fraction = 0.0,
        bias: bool = True,
    ) -> None:
        assert hidden is not None
        self.grid = grid_shape(in_shape)
        # A normalisation at the end of a branch would undo the scale.
        scale = depth**-0.5 if norm == "none" else 1.0
        self.stem = act.conv(self.grid[-1], width, kernel, bias=bias, norm=norm)
        self.blocks: nnx.List[BasicBlock] = nnx.List([])
        n_in = width
        for multiple, n_hidden in zip(_multiples(depth, stages), _hidden(hidden, depth, stages), strict=True):
            n_out = width * multiple
            stride = n_out // n_in
            shortcut = act.linear_conv(n_in, n_out, 1, stride, bias=bias, norm=norm) if stride > 1 else None
            inner = act.conv(n_in, n_hidden, kernel, stride, bias=bias, norm=norm)
            outer = act.linear_conv(n_hidden, n_out, kernel, bias=bias, norm=norm, scale=scale)
            self.blocks.append(BasicBlock(shortcut, inner, act.dropout(dropout), outer))
            n_in = n_out
        self.head = act.linear(n_in, out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x.reshape(len(x), *self.grid))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(range(1, x.ndim - 1)))
