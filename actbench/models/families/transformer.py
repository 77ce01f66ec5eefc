"""The causal transformer, laid out like GPT-2."""

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe
from actbench.errors import InputError
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind
from actbench.models.blocks import BlockConfig, Trunk, four_times_width
from actbench.models.family import builtin


@builtin("transformer", adjusts="hidden", derived={"hidden": four_times_width})
class Transformer(nnx.Module):
    """A language model of `depth` blocks over `context` tokens, with learned positions."""

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count = 128,
        depth: Depth = 4,
        heads: Count = 4,
        hidden: Maybe[Count] = None,
        context: Count = 64,
        tied: bool = True,
        norm: NormKind = "layer",
        dropout: Fraction = 0.0,
        bias: bool = True,
        attention_dropout: Fraction = 0.0,
    ) -> None:
        assert hidden is not None
        self.context = context
        self.tokens = act.embedding(out_dim, width)
        self.positions = act.embedding(context, width)
        self.dropout = act.dropout(dropout, plain=True)
        self.trunk = Trunk(
            act, BlockConfig(width, depth, hidden, norm, dropout, bias, heads, context, attention_dropout)
        )
        self.head = nnx.data(None if tied else act.linear(width, out_dim, bias=bias))

    def __call__(self, tokens_BxL: jax.Array) -> jax.Array:
        if (length := tokens_BxL.shape[1]) > self.context:
            raise InputError(f"a sequence of {length} tokens is longer than context={self.context}")
        x_BxLxD = self.trunk(self.dropout(self.tokens(tokens_BxL) + self.positions(jnp.arange(length)[None])))
        return self.tokens.attend(x_BxLxD) if self.head is None else self.head(x_BxLxD)
