"""The families made of dense layers: the affine model, the multilayer perceptron and the residual MLP."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, PerLayer, per_layer
from actbench.models.blocks import BlockConfig, Trunk, four_times_width
from actbench.models.family import builtin


@builtin("linear", has_sites=False)
class Linear(nnx.Module):
    """One affine map of the flattened input. It has no activation, so it is a reference row with no finding.

    Args:
        norm: The normalisation of the input.
        dropout: The dropout rate of the input.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
    ) -> None:
        self.norm = act.norm(norm, math.prod(in_shape), bias)
        self.dropout = act.dropout(dropout, plain=True)
        self.head = act.head(math.prod(in_shape), out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(self.norm(x.reshape(len(x), -1))))


def _widths(width: int | tuple[int, ...], depth: int, **_: object) -> tuple[int, ...]:
    return per_layer("width", width, [1] * depth)


@builtin("mlp", layer_widths=_widths)
class MLP(nnx.Module):
    """A multilayer perceptron on the flattened input. With `sine(omega=30)` on a picture it is SIREN.

    Sites: hidden, norm.

    Args:
        width: The units of every hidden layer, or of each, as in `(200, 50)`.
        depth: The number of hidden layers.
        dropout: The dropout rate after each activation.
        skip: Add each hidden layer's input to its output, from the second layer on.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: PerLayer,
        depth: Depth,
        dropout: Fraction,
        norm: NormKind,
        bias: bool,
        skip: bool,
    ) -> None:
        sizes = [math.prod(in_shape), *_widths(width, depth)]
        self.skip = skip
        self.hidden: nnx.List[Any] = nnx.List([])
        self.dropouts: nnx.List[Any] = nnx.List([])
        for pair in itertools.pairwise(sizes):
            self.hidden.append(act.dense(*pair, bias=bias, norm=norm))
            self.dropouts.append(act.dropout(dropout))
        self.head = act.head(sizes[-1], out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer, (unit, dropout) in enumerate(zip(self.hidden, self.dropouts, strict=True)):
            y = dropout(unit(x))
            shared = min(x.shape[1], y.shape[1])
            x = y + jnp.pad(x[:, :shared], ((0, 0), (0, y.shape[1] - shared))) if self.skip and layer else y
        return self.head(x)


@builtin("resmlp", adjusts="hidden", derived={"hidden": four_times_width})
class ResMLP(nnx.Module):
    """Residual feed-forward blocks on a projection of the flattened input.

    Sites: hidden, norm.

    Args:
        width: The width of the residual stream.
        hidden: The width of a feed-forward block with a pointwise activation. `None` is 4 times `width`.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count,
        depth: Depth,
        hidden: Maybe[Count],
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
    ) -> None:
        assert hidden is not None
        self.embed = act.linear(math.prod(in_shape), width, bias=bias)
        self.trunk = Trunk(act, BlockConfig(width, depth, hidden, norm, dropout, bias))
        self.head = act.head(width, out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.trunk(self.embed(x.reshape(len(x), -1))))
