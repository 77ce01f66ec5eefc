"""The multilayer perceptron."""

import math
from typing import Annotated

import jax
from flax import nnx
from pydantic import Field

from actbench.config.fields import Count, Fraction
from actbench.models.act import Act
from actbench.models.family import builtin

Depth = Annotated[Count, Field(le=1024)]


class MLP(nnx.Module):
    def __init__(self, act: Act, n_in: int, n_out: int, width: int, depth: int, dropout: float) -> None:
        self.hidden = nnx.List([act.dense(width if layer else n_in, width) for layer in range(depth)])
        self.dropouts = nnx.List([act.dropout(dropout) for _ in range(depth)])
        self.head = act.linear(width, n_out)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for unit, dropout in zip(self.hidden, self.dropouts, strict=True):
            x = dropout(unit(x))
        return self.head(x)


@builtin("mlp")
def mlp(
    act: Act,
    in_shape: tuple[int, ...],
    out_dim: int,
    rngs: nnx.Rngs,
    width: Count = 100,
    depth: Depth = 2,
    dropout: Fraction = 0.0,
) -> MLP:
    """`depth` hidden layers of `width` units on the flattened input."""
    return MLP(act, math.prod(in_shape), out_dim, width, depth, dropout)
