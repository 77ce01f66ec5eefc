"""Max-pooling over windows that do not overlap, as PyTorch's `max_pool2d` does it by default.

Positions that fill no window are dropped. Among equal numbers the first gets the whole gradient, and NaN wins. XLA's
own gradient scatters, which takes a CPU as long as the convolution before it. Here both passes are elementwise.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from actbench.models.kernels import stored
from actbench.models.layers import Unit, is_observed


def max_pooled(unit: Unit, x: jax.Array, window: int) -> jax.Array:
    """Return the largest of `unit(x)` in each window, for `x` of shape (batch, *positions, channels).

    Only each window's winner has a gradient. So an activation that learns is applied a second time, to the winners'
    inputs, and that pass alone is differentiated. This spares most of its knobs' sums. Probes see the plain form.
    """
    if window == 1:
        return unit(x)
    activation = unit.site.activation
    if is_observed() or not activation.learned or activation.definition.kind == "vector":
        return max_pool(unit(x), window)
    inputs = [projection(x) for projection in (unit.gate, unit.value) if projection is not None]
    winners = _winners(unit.site(*inputs), window)
    return stored(unit.site(*(stored(_taken(window, each, winners)) for each in inputs)))


def max_pool(x: jax.Array, window: int) -> jax.Array:
    """Return the largest number in each window of an array of shape (batch, *positions, channels)."""
    return stored(_taken(window, x, _winners(x, window)))


def _windows(x: jax.Array, window: int) -> jax.Array:
    """Split each axis of positions in two, of which the second runs within a window."""
    counts = [side // window for side in x.shape[1:-1]]
    x = x[(slice(None), *(slice(count * window) for count in counts))]
    return x.reshape(len(x), *(size for count in counts for size in (count, window)), x.shape[-1])


def _taps(x: jax.Array, window: int) -> list[jax.Array]:
    """Return, for each position within a window, its number in every window."""
    windows, places = _windows(x, window), np.ndindex((window,) * (x.ndim - 2))
    return [windows[(slice(None), *(part for at in place for part in (slice(None), at)))] for place in places]


def _winners(x: jax.Array, window: int) -> jax.Array:
    """Return the index of each window's largest tap."""
    taps = _taps(stored(jax.lax.stop_gradient(x)), window)
    largest = functools.reduce(jnp.maximum, taps)
    winners = jnp.zeros(largest.shape, jnp.int32)
    for index, tap in reversed(list(enumerate(taps))):
        winners = jnp.where((tap == largest) | jnp.isnan(tap), index, winners)
    return stored(winners)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _taken(window: int, x: jax.Array, winners: jax.Array) -> jax.Array:
    taken, *others = _taps(x, window)
    for index, tap in enumerate(others, 1):
        taken = jnp.where(winners == index, tap, taken)
    return taken


@_taken.defjvp
def _taken_jvp(window: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Write the derivative as a masked sum, whose transpose is one pass. That of the slices would pad each of them."""
    change = _windows(tangents[0], window)
    within = tuple(range(2, change.ndim - 1, 2))
    shape = [window if axis in within else 1 for axis in range(change.ndim)]
    mask = jnp.expand_dims(primals[1], within) == np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return _taken(window, *primals), jnp.where(mask, change, 0).sum(within)
