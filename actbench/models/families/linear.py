"""The affine model, which shows what the data gives without any activation."""

import math

import jax
from flax import nnx

from actbench.config.fields import Fraction
from actbench.models.act import Act
from actbench.models.arguments import NormKind
from actbench.models.family import builtin


@builtin("linear", has_sites=False)
class Linear(nnx.Module):
    """One affine map of the flattened input: a reference row, with no verdict."""

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        norm: NormKind = "none",
        dropout: Fraction = 0.0,
        bias: bool = True,
    ) -> None:
        self.norm = act.norm(norm, math.prod(in_shape), bias)
        self.dropout = act.dropout(dropout, plain=True)
        self.head = act.linear(math.prod(in_shape), out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(self.norm(x.reshape(len(x), -1))))
