"""The multilayer perceptron."""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.config.fields import Fraction
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, PerLayer, per_layer
from actbench.models.family import builtin


def _widths(width: int | tuple[int, ...], depth: int, **_: object) -> tuple[int, ...]:
    return per_layer("width", width, [1] * depth)


@builtin("mlp", layer_widths=_widths)
class MLP(nnx.Module):
    """`depth` hidden layers of `width` units on the flattened input."""

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: PerLayer = 100,
        depth: Depth = 2,
        dropout: Fraction = 0.0,
        norm: NormKind = "none",
        bias: bool = True,
        skip: bool = False,
    ) -> None:
        sizes = [math.prod(in_shape), *_widths(width, depth)]
        self.skip = skip
        self.hidden = nnx.List([act.dense(*pair, bias=bias, norm=norm) for pair in itertools.pairwise(sizes)])
        self.dropouts = nnx.List([act.dropout(dropout) for _ in range(depth)])
        self.head = act.linear(sizes[-1], out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer, (unit, dropout) in enumerate(zip(self.hidden, self.dropouts, strict=True)):
            y = dropout(unit(x))
            shared = min(x.shape[1], y.shape[1])
            x = y + jnp.pad(x[:, :shared], ((0, 0), (0, y.shape[1] - shared))) if self.skip and layer else y
        return self.head(x)
