"""Products of rows with the matrices of the experts that they chose, at a cost that follows the rows.

The rows are sorted by expert into tiles of one size, and each expert's last tile is filled up. One batched product then
multiplies every tile by a copy of its expert's matrix. There are tiles enough for any routing, so no row is dropped.

`jax.lax.ragged_dot` is not used because XLA multiplies every row by every expert for it, on a GPU and on a CPU.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from actbench.models import sharding
from actbench.models.flops import counting
from actbench.models.kernels import current

_ALIGNED = 8
"""Unless the tiles are a multiple of this in number, a GPU pads their matrices' gradients in a copy before it sums."""


@dataclass(frozen=True)
class Tiles:
    """Where each choice of an expert lies among the tiles. Each device of a sharded run sorts only its own choices.

    Attributes:
        shape: The shape of the choices, (tokens, active).
        experts: The expert of each tile, for one device after another.
        slots: For each device and choice, its row in that device's tiles.
        sources: For each device and row of its tiles, the choice that is there. For filling it is out of bounds.
    """

    shape: tuple[int, ...]
    experts: jax.Array
    slots: jax.Array
    sources: jax.Array

    @classmethod
    def of(cls, chosen: jax.Array, experts: int) -> "Tiles":
        """Sort the choices of shape (tokens, active), which are numbers below `experts`."""
        shares = _shared_out(chosen)
        choices = shares.shape[1]
        count, size = (experts, choices // experts) if chosen.shape[1] == experts else _tiling(choices, experts)

        def sort(chosen: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            marks = jax.nn.one_hot(chosen, experts, dtype=jnp.int32)
            arrived = marks.cumsum(axis=0)
            needed = -(-arrived[-1] // size)
            ends = needed.cumsum()
            slots = (marks * (arrived - 1 + size * (ends - needed)[None])).sum(axis=1)
            sources = (choices + jnp.arange(count * size)).at[slots].set(jnp.arange(choices), unique_indices=True)
            return (jnp.arange(count)[:, None] >= ends[None, :-1]).sum(axis=1), slots, sources

        of_tiles, slots, sources = sharding.divided(jax.vmap(sort)(shares))
        return cls(chosen.shape, of_tiles.ravel(), slots, sources)

    def pack(self, rows: jax.Array) -> jax.Array:
        """Map (tokens, active, width) to (tiles, size, width).

        Tiles are filled up with a real row, because an activation or its derivative may not be finite at 0.
        """
        packed = sharding.divided(jax.vmap(_moved)(_shared_out(rows), self.sources, self.slots))
        return packed.reshape(len(self.experts), -1, rows.shape[-1])

    def unpack(self, tiles: jax.Array) -> jax.Array:
        """Undo `pack`."""
        shares = tiles.reshape(*self.sources.shape, -1)
        rows = sharding.divided(jax.vmap(_moved)(shares, self.slots, self.sources))
        return rows.reshape(-1, self.shape[1], tiles.shape[-1])[: self.shape[0]]

    def times(self, tiles: jax.Array, matrices: jax.Array) -> jax.Array:
        """Multiply (tiles, size, inputs) by (experts, inputs, outputs). The filling counts as no FLOPs."""

        def product(tiles: jax.Array, matrices: jax.Array, experts: jax.Array) -> jax.Array:
            copies = sharding.divided(picked(matrices, experts))
            with counting(math.prod(self.shape), self.sources.size):
                return tiles @ copies

        # The copies can be larger than the tiles, so the backward pass makes them again.
        return (jax.checkpoint(product) if current().recompute else product)(tiles, matrices, self.experts)


def _shared_out(array: jax.Array) -> jax.Array:
    """Map (tokens, active, ...) to (devices, choices, ...). The last token fills the last device's share."""
    devices = sharding.device_count()
    if missing := -len(array) % devices:
        array = jnp.pad(array, [(0, missing), *[(0, 0)] * (array.ndim - 1)], mode="edge")
    return sharding.divided(array.reshape(devices, -1, *array.shape[2:]))


def _tiling(choices: int, experts: int) -> tuple[int, int]:
    """Return the number and the size of the cheapest tiles that hold any routing of so many choices.

    Large tiles need much filling, and small ones many copies of the matrices.
    """
    kernels = current()

    def count(size: int) -> int:
        least = (choices + min(experts, choices) * (size - 1)) // size
        return least + (-least % _ALIGNED if kernels.compute_capability else 0)

    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, choices // experts + 128, 128)]
    size = min(sizes, key=lambda size: count(size) * (size + kernels.rows_per_copy))
    return count(size), size


@jax.custom_jvp
def _moved(rows: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Return `rows[sources]`, where `targets` is the inverse. Rows that an index out of bounds gives are constants."""
    return rows.at[sources].get(mode="clip")


def _moved_change(change: jax.Array, result: jax.Array, _: jax.Array, __: jax.Array, targets: jax.Array) -> jax.Array:
    """Write the derivative as a scatter, so that the backward pass, which transposes it, is a gather too."""
    return jnp.zeros(result.shape, change.dtype).at[targets].add(change, mode="drop", unique_indices=True)


_moved.defjvps(_moved_change, None, None)


def picked(stack: jax.Array, experts: jax.Array) -> jax.Array:
    """Return `stack[experts]`. Its gradient is a product, which sums in float32 and in a fixed order."""
    with counting(0, 1):
        return _picked(stack, experts)


@jax.custom_jvp
def _picked(stack: jax.Array, experts: jax.Array) -> jax.Array:
    return stack.at[experts].get(mode="promise_in_bounds")


_picked.defjvps(
    lambda change, _, stack, experts: jnp.tensordot(jax.nn.one_hot(experts, len(stack), dtype=stack.dtype), change, 1),
    None,
)
