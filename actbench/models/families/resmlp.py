"""A residual MLP: a transformer's feed-forward blocks, without attention."""

import math

import jax
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind
from actbench.models.blocks import BlockConfig, Trunk, four_times_width
from actbench.models.family import builtin


@builtin("resmlp", adjusts="hidden", derived={"hidden": four_times_width})
class ResMLP(nnx.Module):
    """`depth` residual feed-forward blocks on a projection of the flattened input."""

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count = 64,
        depth: Depth = 2,
        hidden: Maybe[Count] = None,
        norm: NormKind = "layer",
        dropout: Fraction = 0.0,
        bias: bool = True,
    ) -> None:
        assert hidden is not None
        self.embed = act.linear(math.prod(in_shape), width, bias=bias)
        self.trunk = Trunk(act, BlockConfig(width, depth, hidden, norm, dropout, bias))
        self.head = act.linear(width, out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.trunk(self.embed(x.reshape(len(x), -1))))
