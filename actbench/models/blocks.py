"""The residual blocks of the resmlp, vit and transformer families, which normalise before each branch."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from actbench.errors import InputError
from actbench.models.act import Act

FEED_FORWARD = "feed_forward"
"""Names the feed-forward branches in parameter paths and in a jaxpr, so that a budget can match those alone."""


def four_times_width(width: int, **_: object) -> int:
    return 4 * width


@dataclass(frozen=True)
class BlockConfig:
    width: int
    depth: int
    hidden: int
    norm: str
    dropout: float
    bias: bool
    heads: int | None = None
    """The number of attention heads, or None for blocks without attention."""
    context: int | None = None
    """The length of a causal sequence, or None if every position may see all others."""
    attention_dropout: float = 0.0

    @property
    def branch_scale(self) -> float:
        """The factor on each branch's last weights, with which all branches together add about as much as one."""
        return (self.depth * (2 if self.heads else 1)) ** -0.5

    def norm_layer(self, act: Act) -> Any:
        return act.norm(self.norm, self.width, self.bias, positions=self.context)


class FeedForward(nnx.Module):
    def __init__(self, act: Act, config: BlockConfig) -> None:
        self.up = act.dense(config.width, config.hidden, bias=config.bias, activated=False)
        self.down = act.linear(config.hidden, config.width, bias=config.bias, scale=config.branch_scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        with jax.named_scope(FEED_FORWARD):
            return self.down(self.up(x))


class Attention(nnx.Module):
    def __init__(self, act: Act, config: BlockConfig, heads: int) -> None:
        if config.width % heads:
            raise InputError(f"heads={heads} must divide width={config.width}")
        self.heads = heads
        self.causal = config.context is not None
        self.attend = act.attention(config.width // heads)
        self.qkv = act.linear(config.width, 3 * config.width, bias=config.bias)
        self.gate = act.gate(config.width, config.width)
        self.out = act.linear(config.width, config.width, bias=config.bias, scale=config.branch_scale)
        # A layer takes a key even at a rate of 0, which would change the masks of all the dropout after it.
        rate = config.attention_dropout
        self.dropout: Any = nnx.data(act.dropout(rate, plain=True) if rate else None)

    def __call__(self, x_BxLxD: jax.Array) -> jax.Array:
        batch, length, _ = x_BxLxD.shape
        query, key, value = (part.reshape(batch, length, self.heads, -1) for part in self.qkv.split(x_BxLxD, 3))
        dropout = None if self.dropout is None or self.dropout.deterministic else self.dropout
        heads_BxLxD = self.attend(query, key, value, self.causal, dropout).reshape(x_BxLxD.shape)
        return self.out(self.gate(heads_BxLxD, x_BxLxD))


class Block(nnx.Module):
    """An optional attention branch and a feed-forward branch.

    Dropout acts on each branch's output. That has the same shape in all arms, so they also share their masks.
    """

    def __init__(self, act: Act, config: BlockConfig) -> None:
        self.attention = nnx.data(Attention(act, config, config.heads) if config.heads else None)
        self.attention_norm: Any = nnx.data(config.norm_layer(act) if config.heads else None)
        self.feed_forward = FeedForward(act, config)
        self.norm = config.norm_layer(act)
        self.dropout = act.dropout(config.dropout, plain=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.attention is not None:
            x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.feed_forward(self.norm(x)))


class Trunk(nnx.Module):
    """The blocks, followed by a last normalisation."""

    def __init__(self, act: Act, config: BlockConfig) -> None:
        self.blocks = act.blocks(config.depth, lambda _: Block(act, config))
        self.norm = config.norm_layer(act)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.blocks(x))
