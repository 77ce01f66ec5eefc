"""The transformers with learned positions: the causal one, laid out like GPT-2, and the vision transformer."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe
from actbench.errors import InputError
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, grid_shape
from actbench.models.blocks import BlockConfig, Trunk, four_times_width
from actbench.models.family import builtin


@builtin("transformer", adjusts="hidden", derived={"hidden": four_times_width})
class Transformer(nnx.Module):
    """A causal language model with learned positions, laid out like GPT-2.

    Sites: hidden, norm, gate.

    Args:
        width: The width of the residual stream.
        heads: The number of attention heads, which must divide `width`.
        hidden: The width of a feed-forward block with a pointwise activation. `None` is 4 times `width`.
        context: The number of tokens in a sequence.
        tied: Use the token embedding as the output layer.
        dropout: The dropout rate on the embeddings and on each branch's output.
        attention_dropout: The dropout rate on the attention weights. Above 0, training uses no fused kernel.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count,
        depth: Depth,
        heads: Count,
        hidden: Maybe[Count],
        context: Count,
        tied: bool,
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
        attention_dropout: Fraction,
    ) -> None:
        assert hidden is not None
        self.context = context
        self.tokens = act.embedding(out_dim, width, head=tied)
        self.positions = act.embedding(context, width)
        self.dropout = act.dropout(dropout, plain=True)
        self.trunk = Trunk(
            act, BlockConfig(width, depth, hidden, norm, dropout, bias, heads, context, attention_dropout)
        )
        self.head = nnx.data(None if tied else act.head(width, out_dim, bias=bias))

    def __call__(self, tokens_BxL: jax.Array) -> jax.Array:
        if (length := tokens_BxL.shape[1]) > self.context:
            raise InputError(f"a sequence of {length} tokens is longer than context={self.context}")
        x_BxLxD = self.trunk(self.dropout(self.tokens(tokens_BxL) + self.positions(jnp.arange(length)[None])))
        return self.tokens.attend(x_BxLxD) if self.head is None else self.head(x_BxLxD)


@builtin("vit", adjusts="hidden", spatial=True, derived={"hidden": four_times_width})
class ViT(nnx.Module):
    """A vision transformer for signals or images, with learned positions and a mean over the patches.

    Sites: hidden, norm, gate.

    Args:
        width: The width of the residual stream.
        heads: The number of attention heads, which must divide `width`.
        hidden: The width of a feed-forward block with a pointwise activation. `None` is 4 times `width`.
        patch: The side of a patch. `None` takes each side's largest divisor up to its square root: 4 for 28 or 32.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count,
        depth: Depth,
        heads: Count,
        hidden: Maybe[Count],
        patch: Maybe[Count],
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
    ) -> None:
        assert hidden is not None
        *sides, channels = grid_shape(in_shape)
        if patch and any(side % patch for side in sides):
            choices = ", ".join(map(str, _divisors(math.gcd(*sides))))
            raise InputError(f"patch={patch} does not divide an input of {tuple(sides)}. Choose from: {choices}.")
        self.patch = tuple(patch or max(size for size in _divisors(side) if size**2 <= side) for side in sides)
        self.counts = tuple(side // size for side, size in zip(sides, self.patch, strict=True))
        self.embed = act.linear(math.prod(self.patch) * channels, width, bias=bias)
        self.positions = act.embedding(math.prod(self.counts), width)
        self.trunk = Trunk(act, BlockConfig(width, depth, hidden, norm, dropout, bias, heads))
        self.head = act.head(width, out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x_BxLxD = self.embed(self.patches(x)) + self.positions(jnp.arange(math.prod(self.counts))[None])
        return self.head(self.trunk(x_BxLxD).mean(1))

    def patches(self, x: jax.Array) -> jax.Array:
        """Return each patch as one row, in reading order, with shape (batch, patches, values)."""
        x = x.reshape(len(x), *(size for pair in zip(self.counts, self.patch, strict=True) for size in pair), -1)
        last = x.ndim - 1
        return x.transpose(0, *range(1, last, 2), *range(2, last, 2), last).reshape(len(x), math.prod(self.counts), -1)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if not number % divisor]
