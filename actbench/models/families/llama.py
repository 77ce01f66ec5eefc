"""The Llama family. It is made of `act`'s layers alone, so a copy of it can be the start of a user's own model."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from actbench.config.fields import Count, Fraction, Many, Maybe, NonNegative, Positive
from actbench.errors import InputError
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind
from actbench.models.blocks import FEED_FORWARD, four_times_width
from actbench.models.experts import BALANCE
from actbench.models.family import builtin


@dataclass(frozen=True)
class LlamaConfig:
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    context: int
    qk_norm: bool
    norm: str
    norm_epsilon: float
    rope_base: float
    rope_frequencies: tuple[float, ...]
    dropout: float
    bias: bool
    experts: int | None
    active: int
    balance: float
    branch_scale: float
    """The factor on each branch's last weights, with which all branches together add about as much as one."""

    def norm_layer(self, act: Act) -> Any:
        return act.norm(self.norm, self.width, self.bias, epsilon=self.norm_epsilon, positions=self.context)

    def feed_forward(self, act: Act) -> Any:
        if self.experts is None:
            return FeedForward(act, self)
        sizes = self.width, self.hidden, self.experts, self.active
        return act.experts(*sizes, self.balance, bias=self.bias, scale=self.branch_scale)


class Attention(nnx.Module):
    def __init__(self, act: Act, config: LlamaConfig) -> None:
        self.config = config
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.query = act.linear(config.width, queries, bias=config.bias)
        self.key = act.linear(config.width, keys, bias=config.bias)
        self.value = act.linear(config.width, keys, bias=config.bias)
        self.gate = act.gate(config.width, queries)
        self.out = act.linear(queries, config.width, bias=config.bias, scale=config.branch_scale)
        kind = "rms" if config.qk_norm else "none"
        self.query_norm = act.norm(kind, config.head_width, epsilon=config.norm_epsilon)
        self.key_norm = act.norm(kind, config.head_width, epsilon=config.norm_epsilon)
        self.attend = act.attention(config.head_width)

    def __call__(self, x_BxLxD: jax.Array) -> jax.Array:
        config, rows = self.config, x_BxLxD.shape[:2]
        query, key, value = (
            project(x_BxLxD).reshape(*rows, -1, config.head_width) for project in (self.query, self.key, self.value)
        )
        query = Act.rotary(self.query_norm(query), config.rope_base, config.rope_frequencies)
        key = Act.rotary(self.key_norm(key), config.rope_base, config.rope_frequencies)
        heads_BxLxQ = self.attend(query, key, value, causal=True).reshape(*rows, -1)
        return self.out(self.gate(heads_BxLxQ, x_BxLxD))


class FeedForward(nnx.Module):
    def __init__(self, act: Act, config: LlamaConfig) -> None:
        self.up = act.dense(config.width, config.hidden, bias=config.bias)
        self.down = act.linear(config.hidden, config.width, bias=config.bias, scale=config.branch_scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.up(x))


class Block(nnx.Module):
    def __init__(self, act: Act, config: LlamaConfig) -> None:
        self.attention_norm = config.norm_layer(act)
        self.attention = Attention(act, config)
        self.norm = config.norm_layer(act)
        self.feed_forward = config.feed_forward(act)
        self.dropout = act.dropout(config.dropout, plain=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        normalised = self.norm(x)
        with jax.named_scope(FEED_FORWARD):
            branch = self.feed_forward(normalised)
        return x + self.dropout(branch)


@builtin(
    "llama",
    adjusts="hidden",
    derived={
        "hidden": four_times_width,
        "kv_heads": lambda heads, **_: heads,
        "active": lambda experts, **_: experts and min(2, experts),
        "balance": lambda experts, **_: experts and BALANCE,
    },
)
class Llama(nnx.Module):
    """A causal language model with rotary positions and grouped key-value heads, and optionally a mixture of experts.

    Sites: hidden, norm, gate, router.

    Args:
        width: The width of the residual stream.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which must divide `heads`. `None` is `heads`.
        hidden: The width of a feed-forward block with a pointwise activation. `None` is 4 times `width`. A gated unit
            is narrowed to match, so 3072 gives SwiGLU 2048.
        context: The number of tokens in a sequence.
        tied: Use the token embedding as the output layer.
        qk_norm: Apply RMSNorm to each head's queries and keys, before the rotary positions.
        head_width: The width of a head, which must be even. `None` is `width / heads`.
        rope_base: The base of the rotary positions' frequencies.
        rope_frequencies: Each pair of channels' radians per position, in place of those from `rope_base`.
        norm_epsilon: The number that a normalisation adds to the variance.
        pretrained: A name on the Hugging Face Hub, or a folder, whose weights every run starts from. The checkpoint
            then sets the architecture, and all arms must be gated. It needs the `llm` extra.
        experts: The number of experts in each feed-forward block, each of width `hidden`. The router site needs it.
        active: The number of experts that each token meets. `None` is 2.
        balance: The weight of the experts' load-balancing loss. `None` is 0.01.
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
        kv_heads: Maybe[Count],
        hidden: Maybe[Count],
        context: Count,
        qk_norm: bool,
        tied: bool,
        head_width: Maybe[Count],
        rope_base: Positive,
        rope_frequencies: Many[Positive],
        norm: NormKind,
        norm_epsilon: Positive,
        dropout: Fraction,
        bias: bool,
        pretrained: Maybe[str],
        experts: Maybe[Count],
        active: Maybe[Count],
        balance: Maybe[NonNegative],
    ) -> None:
        """`pretrained` has decided the other arguments by now. Its weights replace the drawn ones when a run starts."""
        assert hidden is not None
        assert kv_heads is not None
        if experts is None and (active or balance):
            raise InputError("active and balance belong to a mixture of experts. Give experts=8, or leave them out.")
        config = LlamaConfig(
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            head_width=_head_width(width, heads, kv_heads, head_width, rope_frequencies),
            hidden=hidden,
            context=context,
            qk_norm=qk_norm,
            norm=norm,
            norm_epsilon=norm_epsilon,
            rope_base=rope_base,
            rope_frequencies=rope_frequencies,
            dropout=dropout,
            bias=bias,
            experts=experts,
            active=active or 1,
            balance=BALANCE if balance is None else balance,
            branch_scale=(2 * depth) ** -0.5,
        )
        self.tokens = act.embedding(out_dim, width, head=tied)
        self.blocks = act.blocks(depth, lambda _: Block(act, config))
        self.norm = config.norm_layer(act)
        self.head = nnx.data(None if tied else act.head(width, out_dim, bias=False))

    def __call__(self, tokens_BxL: jax.Array) -> jax.Array:
        x_BxLxD = self.norm(self.blocks(self.tokens(tokens_BxL)))
        return self.tokens.attend(x_BxLxD) if self.head is None else self.head(x_BxLxD)


def _head_width(width: int, heads: int, kv_heads: int, given: int | None, frequencies: tuple[float, ...]) -> int:
    if given is None and width % heads:
        raise InputError(f"heads={heads} must divide width={width}. Change one of them, or give head_width.")
    if heads % kv_heads:
        choices = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise InputError(f"kv_heads={kv_heads} must divide heads={heads}. Choose from: {choices}.")
    head_width = given or width // heads
    if head_width % 2:
        origin = f"head_width={given}" if given else f"width={width} and heads={heads} give {head_width}"
        raise InputError(f"rotary positions turn pairs of channels, so a head's width must be even: {origin}")
    if frequencies and 2 * len(frequencies) != head_width:
        raise InputError(f"rope_frequencies has {len(frequencies)} values, and a head has {head_width // 2} pairs")
    return head_width
