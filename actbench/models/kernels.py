"""Attention and rotary positions, and the choice of kernels for attention and for bfloat16 layers.

Budgets and run IDs come from the default choice of kernels, so they are the same on every device.

cuDNN's attention is chosen for bfloat16 on an NVIDIA card from Ampere on, with at least 64 positions and a head width
that is a multiple of 8 up to 128, or 256 on Hopper. XLA's serves other cases on an accelerator,
`execution.deterministic`, and a user's loss or optimiser, which may need a second derivative. Attention is unfused on a
CPU, for bfloat16 on older cards, and while `attention_dropout` acts.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError
from actbench.models.sharding import by_shares

AttentionKernel = Literal["cudnn", "xla", "unfused"]

_SHORTEST_FOR_CUDNN = 64
"""Below this length the attention scores are no larger than the layer's input, so fusing saves nothing."""


@dataclass(frozen=True)
class Kernels:
    """The implementations that layers use. A `Backend` chooses them for its target."""

    fused_attention: bool = False
    """Whether attention goes through `jax.nn.dot_product_attention`."""
    compute_capability: float | None = None
    """The compute capability of an NVIDIA card, or None on any other device."""
    cudnn: bool = False
    """Whether cuDNN may be used. Its attention has only a first derivative, and sums that in no fixed order."""
    recompute: bool = False
    """Whether `lean` recomputes a function in the backward pass, or just calls it."""
    rounds_products: bool = False
    """Whether the device may round the factors of a float32 product, as a TPU and TF32 do."""
    fewest_passes: bool = False
    """Whether norms, fused projections, the loss and Muon take the forms that a GPU needs the fewest kernels for."""
    stores: bool = False
    """Whether `stored` writes its array to memory, or just returns it."""
    rows_per_copy: int = 32
    """About how many rows a matrix can multiply in the time of copying it. That sets the size of experts' tiles."""

    def attention(self, dtype: Any, length: int, head_width: int, dropout: bool = False) -> AttentionKernel:
        """Choose the attention kernel for these inputs.

        Neither fused kernel has dropout, and XLA's needs a bfloat16 product that cards before Ampere lack.
        """
        capability, is_half = self.compute_capability, dtype == jnp.bfloat16
        if dropout or not self.fused_attention or (is_half and capability is not None and capability < 8):
            return "unfused"
        widest = 256 if capability == 9 else 128
        fits = head_width % 8 == 0 and head_width <= widest and length >= _SHORTEST_FOR_CUDNN
        return "cudnn" if self.cudnn and is_half and fits else "xla"


_current = contextvars.ContextVar("kernels", default=Kernels())  # noqa: B039  It is frozen.


def current() -> Kernels:
    return _current.get()


@contextlib.contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    """Within this context, the layers that this thread traces use these kernels."""
    token = _current.set(kernels)
    try:
        yield
    finally:
        _current.reset(token)


def lean(function: Callable[..., jax.Array], x: jax.Array, *others: Any) -> jax.Array:
    """Return `function(x, *others)`, keeping no more than its inputs for the backward pass, if `x` is in bfloat16.

    A function that would keep more, such as a float32 copy of `x`, is computed again in that pass. So it should take no
    matrix product.
    """
    if not current().recompute or x.dtype != jnp.bfloat16:
        return function(x, *others)

    def large_bytes(tree: Any) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree) if array.size >= x.size)

    kept = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], x, *others)
    keeps_more = large_bytes(kept) > large_bytes((x, others))
    # The new lambda keeps JAX from reusing an earlier trace of `function`, which may read other arrays by now.
    return jax.checkpoint(lambda *args: function(*args))(x, *others) if keeps_more else function(x, *others)


def stored(x: jax.Array) -> jax.Array:
    """Return `x`. Where the kernels ask for it, `x` and its gradient are `in_memory`."""
    return in_memory(x) if current().stores else x


def in_memory(x: jax.Array) -> jax.Array:
    """Pass `x` through a branch, across which XLA fuses nothing. A CPU's compiler fuses across a barrier.

    A CPU's kernel that slices or broadcasts the result of another repeats that one's work, and is not vectorised.
    """
    return jax.lax.cond(jax.lax.optimization_barrier(jnp.array(True)), lambda x: x, jnp.zeros_like, x)


Dropout = Callable[[jax.Array], jax.Array]


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, causal: bool = False, dropout: Dropout | None = None
) -> jax.Array:
    """Compute scaled dot-product attention with the kernel that suits the target.

    Args:
        query: An array of shape (batch, length, heads, head width).
        key: An array of that shape, or with fewer heads. Each then serves a group of neighbouring query heads.
            Unless attention is causal, it may have another length.
        value: An array of the shape of `key`, or with heads of another width.
        causal: Whether a position is kept from attending to later ones.
        dropout: A function that is applied to the attention weights.

    Returns:
        An array of shape (batch, length, heads, the values' head width), in the dtype of `value`.
    """
    batch, length, heads, head_width = query.shape
    if heads % key.shape[2]:
        raise InputError(f"the {key.shape[2]} heads of the keys and values must divide the {heads} of the queries")
    dtype, widest = jnp.result_type(query, key, value), max(head_width, value.shape[-1])
    kernel = current().attention(dtype, length, widest, dropout is not None)
    if kernel != "unfused":
        fused = functools.partial(_fused, kernel, causal)
        parts = (jnp.broadcast_to(part.astype(dtype), (batch, *part.shape[1:])) for part in (query, key, value))
        # JAX's own partitioning of cuDNN's call may follow the weights' sharding, and defeats the compilation cache.
        mixed: jax.Array = by_shares(fused, *parts) if kernel == "cudnn" else fused(*parts)
        return mixed.astype(value.dtype)
    query_BxHxLxK, key_BxHxLxK, value_BxHxLxK = (part.swapaxes(1, 2) for part in (query, key, value))
    # A group's queries stand one below another, so that its keys and values are not copied for each of them.
    grouped = query_BxHxLxK.reshape(batch, key.shape[2], -1, head_width)
    scores = jnp.matmul(grouped, key_BxHxLxK.mT, preferred_element_type=jnp.float32) * head_width**-0.5
    if causal:
        visible = jnp.tri(length, dtype=bool)
        scores = jnp.where(jnp.concatenate([visible] * (heads // key.shape[2]))[None, None], scores, -jnp.inf)
    weights = _softmax(scores).astype(value.dtype)
    mixed = (dropout(weights) if dropout else weights) @ value_BxHxLxK
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2)


def _fused(
    kernel: Literal["cudnn", "xla"], causal: bool, query: jax.Array, key: jax.Array, value: jax.Array
) -> jax.Array:
    """Call JAX's attention, which takes one head width and, for cuDNN, only even lengths.

    Zeros fill what is missing. A key that is added comes last, so a causal mask hides it from every real query.
    """
    (_, length, _, head_width), keys = query.shape, key.shape[1]
    widest = max(head_width, value.shape[-1])

    def filled(x: jax.Array) -> jax.Array:
        rows, channels = x.shape[1] % 2 if kernel == "cudnn" else 0, widest - x.shape[-1]
        return jnp.pad(x, ((0, 0), (0, rows), (0, 0), (0, channels))) if rows or channels else x

    parts, lengths = list(map(filled, (query, key, value))), {}
    if parts[1].shape[1] > keys and not causal:
        # Under `vmap`, cuDNN needs lengths for each lane, which they have only if they are computed from the queries.
        is_positive = query[:, 0, 0, 0] > 0
        sizes = {"query_seq_lengths": parts[0].shape[1], "key_value_seq_lengths": keys}
        lengths = {name: jnp.where(is_positive, size, size).astype(jnp.int32) for name, size in sizes.items()}
    attention: Any = jax.nn.dot_product_attention
    mixed = attention(*parts, scale=head_width**-0.5, is_causal=causal, implementation=kernel, **lengths)
    return mixed[:, :length, :, : value.shape[-1]]


@jax.custom_jvp
def _softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(scores)


@_softmax.defjvp
def _softmax_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Write the derivative in terms of the result, so that the backward pass keeps one array and sums once."""
    shares = _softmax(*primals)
    return shares, shares * (tangents[0] - (shares * tangents[0]).sum(-1, keepdims=True))


def rotary(x: jax.Array, base: float = 10_000.0, frequencies: Sequence[float] | None = None) -> jax.Array:
    """Apply rotary positions (Su et al. 2021). As in Llama, each channel is paired with the one half a head further on.

    Args:
        x: Queries or keys, of shape (batch, length, heads, head width). The head width must be even.
        base: Pair i turns by base^(-2i / head width) radians per position.
        frequencies: Each pair's radians per position, in place of those from `base`.

    Returns:
        An array of the shape and dtype of `x`.
    """
    if x.ndim != 4 or x.shape[-1] % 2:
        raise InputError(f"rotary positions take (batch, length, heads, an even head width), and got {x.shape}")
    cos, sin = _tables(x.shape[1], tuple(frequencies or rotary_frequencies(x.shape[-1], base)))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def rotary_frequencies(head_width: int, base: float) -> list[float]:
    return [base ** (-channel / head_width) for channel in range(0, head_width, 2)]


@functools.lru_cache(maxsize=8)
def _tables(length: int, frequencies: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines and sines as constants. The program would compute each of them again for every head."""
    angles = np.outer(np.arange(length), frequencies)[None, :, None]
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
