"""ConvNeXt (Liu et al. 2022), in one or two dimensions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.config.fields import Count, Fraction, Maybe, Positive
from actbench.errors import InputError
from actbench.models.act import Act
from actbench.models.arguments import Depth, NormKind, PerLayer, grid_shape, per_layer, stage_of_blocks
from actbench.models.blocks import BlockConfig, FeedForward, four_times_width
from actbench.models.family import builtin
from actbench.models.sharding import divided

_EPSILON = 1e-6
_FEWEST_PATCHES = 12
"""The stem takes the paper's patches of 4, or smaller ones where a side would be left with fewer than this many."""


class Block(nnx.Module):
    """A depthwise convolution, a normalisation and an inverted bottleneck, which a learned scale adds to the stream."""

    def __init__(self, act: Act, config: BlockConfig, kernel: int, layer_scale: float, drop_path: float) -> None:
        width = config.width
        self.depthwise = act.linear_conv(width, width, kernel, feature_group_count=width, bias=config.bias)
        self.norm = act.norm(config.norm, width, config.bias, epsilon=_EPSILON)
        self.feed_forward = FeedForward(act, config)
        self.scale = nnx.Param(jnp.full(width, layer_scale, jnp.float32))
        self.dropout = act.dropout(config.dropout, plain=True)
        self.drop_path = act.dropout(drop_path, plain=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        # Left to itself under FSDP, XLA divides the bottleneck's gradient by channels and gathers the whole batch.
        branch = divided(self.dropout(self.feed_forward(self.norm(self.depthwise(x)))))
        is_kept = self.drop_path(jnp.ones((len(x), *[1] * (x.ndim - 1)), jnp.float32))
        # In float32, because the scale's gradient is a long sum.
        return x + (branch * (is_kept * jax.lax.broadcast_to_rank(self.scale[...], x.ndim))).astype(x.dtype)


class Stage(nnx.Module):
    """Two layers that lower the resolution, and then the blocks."""

    def __init__(self, first: Any, second: Any, blocks: Any) -> None:
        self.first = first
        self.second = second
        self.blocks = blocks

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.blocks(self.second(self.first(x)))


def _stages(depth: int, stages: int | tuple[int, ...]) -> list[int]:
    if isinstance(stages, int):
        return stage_of_blocks(depth, stages)
    if sum(stages) != depth:
        raise InputError(f"stages={stages} has {sum(stages)} blocks, and depth is {depth}. Give depth={sum(stages)}.")
    return [stage for stage, blocks in enumerate(stages) for _ in range(blocks)]


def _hidden(hidden: Any, depth: int, stages: Any, **_: object) -> tuple[int, ...]:
    return per_layer("hidden", hidden, [2**stage for stage in _stages(depth, stages)])


@builtin("convnext", adjusts="hidden", layer_widths=_hidden, spatial=True, derived={"hidden": four_times_width})
class ConvNeXt(nnx.Module):
    """A ConvNeXt for signals or images, with a mean over positions at its end.

    Sites: hidden, norm.

    Args:
        width: The channels of the first stage.
        hidden: The channels inside a block of the first stage, or inside each block. `None` is 4 times `width`.
        stages: The number of stages, or the blocks in each. Each later one halves the sides and doubles the channels.
        kernel: The kernel size of the depthwise convolutions.
        patch: The side of the stem's patches. `None` is 4 if every side is at least 48, 2 from 24, and otherwise 1.
        layer_scale: The initial value of the learned factor on each branch.
        drop_path: The last block's chance of being skipped for an example. It rises from 0 in the first block.
    """

    def __init__(
        self,
        act: Act,
        in_shape: tuple[int, ...],
        out_dim: int,
        rngs: nnx.Rngs,
        width: Count,
        depth: Depth,
        hidden: Maybe[PerLayer],
        stages: PerLayer,
        kernel: Count,
        patch: Maybe[Count],
        layer_scale: Positive,
        drop_path: Fraction,
        norm: NormKind,
        dropout: Fraction,
        bias: bool,
    ) -> None:
        self.grid = grid_shape(in_shape)
        *sides, channels = self.grid
        patch = patch or next((size for size in (4, 2) if min(sides) >= size * _FEWEST_PATCHES), 1)
        if patch > max(sides):
            raise InputError(f"patch={patch} is larger than an input of {tuple(sides)}. Choose a smaller one.")
        stage_of, hiddens = _stages(depth, stages), _hidden(hidden, depth, stages)
        normalised = functools.partial(act.norm, norm, bias=bias, epsilon=_EPSILON)

        def block(first: int, index: int) -> Block:
            number = first + index
            # A depth of 1 leaves the branch's weights as they are drawn. The layer scale is what keeps it small.
            config = BlockConfig(width * 2 ** stage_of[number], 1, hiddens[number], norm, dropout, bias)
            return Block(act, config, kernel, layer_scale, drop_path * number / max(depth - 1, 1))

        self.stages: nnx.List[Stage] = nnx.List([])
        for stage in range(stage_of[-1] + 1):
            # A side that the stride does not divide is padded, so no pixel is dropped.
            if stage:
                entry = normalised(channels), act.linear_conv(channels, 2 * channels, 2, 2, bias=bias)
            else:
                entry = act.linear_conv(channels, width, patch, patch, bias=bias), normalised(width)
            blocks = act.blocks(stage_of.count(stage), functools.partial(block, stage_of.index(stage)))
            self.stages.append(Stage(*entry, blocks))
            channels = width * 2**stage
        self.norm = normalised(channels)
        self.head = act.head(channels, out_dim, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), *self.grid)
        for stage in self.stages:
            x = stage(x)
        return self.head(self.norm(x.mean(range(1, x.ndim - 1))))
