"""How a model's attention and its bfloat16 layers are computed. A choice changes speed, memory and rounding only.

Budgets and run IDs come from the default choice, so they are the same on every device.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

AttentionKernel = Literal["cudnn", "xla", "unfused"]

_SHORTEST_FOR_CUDNN = 64
"""Below this length the scores are no larger than the layer's input, and fusing saves nothing."""


@dataclass(frozen=True)
class Kernels:
    fused_attention: bool = False
    """Whether attention goes through `jax.nn.dot_product_attention`."""
    compute_capability: float | None = None
    """That of an NVIDIA card, and None on any other device."""
    cudnn: bool = False
    """Whether cuDNN may be used. Its attention has a first derivative only, whose sums come in no fixed order."""
    recompute: bool = False
    """Whether `lean` has any effect."""

    def attention(self, dtype: Any, length: int, head_width: int, dropout: bool = False) -> AttentionKernel:
        """Neither fused call has dropout, and XLA's asks for a bfloat16 product that cards before Ampere lack."""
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
    """A context for the layers that this thread traces."""
    token = _current.set(kernels)
    try:
        yield
    finally:
        _current.reset(token)


def lean(function: Callable[..., jax.Array], x: jax.Array, *others: Any) -> jax.Array:
    """`function(x, *others)`, without float32 copies of a bfloat16 `x` being kept for the backward pass.

    A function that would keep one is computed again in that pass. It is meant for those that take no matrix product.
    """
    if not current().recompute or x.dtype != jnp.bfloat16:
        return function(x, *others)
    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], x, *others))
    keeps_copy = any(array.dtype == jnp.float32 and array.size >= x.size for array in kept)
    # The new lambda keeps JAX from reusing an earlier trace of `function`, which may read other arrays by now.
    return jax.checkpoint(lambda *args: function(*args))(x, *others) if keeps_copy else function(x, *others)
