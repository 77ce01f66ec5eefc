"""What a probe does with one site's outputs: it rounds them to 8 bits, zeroes the small ones, and summarises them.

Rounding is symmetric and static, with one scale for each site, and ties go to even. The site's largest magnitude
becomes 127 in int8 and 448 in float8_e4m3fn. Weights, attention and the residual stream are not rounded.

A site's threshold is a quantile of its nonzero magnitudes on training examples. All sites take the same quantile, at
eight levels from 15% to 95%, and the sparsity at 1% more loss is interpolated linearly between two levels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SAMPLED = 4096
"""About how many of a site's outputs in each batch its thresholds are taken from."""


class Format(NamedTuple):
    """Describes the numbers that an 8-bit type can hold. It is an argument, so one program serves every format."""

    largest: Any
    finest_spacing: Any
    relative_spacing: Any
    """The spacing between 1 and 2 of a floating-point type, and 0 for an integer type."""


INT8 = Format(*np.array([127, 1, 0], np.float32))
FP8 = Format(*np.array([448, 2**-9, 2**-3], np.float32))
"""The format E4M3, which JAX calls `float8_e4m3fn`."""


class Summary(NamedTuple):
    """One batch of a site's outputs, in a few numbers. `moments` and `sample` are zeros unless they were asked for."""

    largest: Any
    zeros: Any
    """The share of outputs that are exactly 0."""
    moments: Any
    """A centre, and the means of powers 1 to 4 of the distance from it, in units of `largest`."""
    sample: Any
    """The magnitudes of some of the outputs."""


def column_sums(parts: Sequence[jax.Array]) -> list[jax.Array]:
    """Sum each array over its first axis, all in one kernel. Compiling is nearly all that a probe costs."""
    zeros = [np.float32(0)] * len(parts)
    return jax.lax.reduce(list(map(jax.lax.stop_gradient, parts)), zeros, lambda a, b: list(map(jnp.add, a, b)), [0])


def rounded(values: jax.Array, largest: jax.Array, format: Format) -> jax.Array:
    """Scale float32 values so that `largest` meets the format's, round them to nearest or even, and scale them back.

    This is arithmetic and not a cast, because XLA may drop a cast to a narrower type that is undone at once.
    """
    scale = largest / format.largest
    scaled = jnp.clip(values / scale, -format.largest, format.largest)
    exponent_bits = jax.lax.bitcast_convert_type(scaled, jnp.int32) & 0x7F800000
    power_of_two = jax.lax.bitcast_convert_type(exponent_bits, jnp.float32)
    spacing = jnp.maximum(power_of_two * format.relative_spacing, format.finest_spacing)
    return jnp.round(scaled / spacing) * spacing * scale


def summarised(values: jax.Array, in_full: jax.Array) -> Summary:
    """Summarise float32 outputs. Most passes need only the cheap figures, and skip the rest unless `in_full` is set.

    Distances are in units of the largest magnitude, so that their powers neither overflow nor vanish. Sums go by
    channel first, which keeps them short enough for float32.
    """
    rows = values.reshape(-1, values.shape[-1])
    largest, zeros = jnp.abs(rows).max(), (rows == 0).sum(axis=0).astype(jnp.float32).sum() / np.float32(rows.size)

    def details() -> tuple[jax.Array, jax.Array]:
        centre = rows.mean()
        distance = (rows - centre) / jnp.where(largest > 0, largest, 1)
        sums = column_sums(column_sums([distance**power for power in range(1, 5)]))
        return jnp.stack([centre, *(total / np.float32(rows.size) for total in sums)]), jnp.abs(_sampled(values))

    blank = [np.zeros(part.shape, part.dtype) for part in jax.eval_shape(details)]
    return Summary(largest, zeros, *jax.lax.cond(in_full, details, lambda: tuple(blank)))


def _sampled(values: jax.Array) -> jax.Array:
    """Pick equally many values from each example at random, so that a sharded batch stays where it is."""
    examples = values.reshape(len(values), -1)
    if examples.size <= _SAMPLED:
        return examples.ravel()
    picks = np.random.default_rng(0).integers(examples.shape[1], size=(len(examples), -(-_SAMPLED // len(examples))))
    return jnp.take_along_axis(examples, picks.astype(np.int32), axis=1, mode="promise_in_bounds").ravel()


def thresholds(sample: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Return the least magnitude that each share in `levels` of the sample's nonzero values does not exceed.

    Exact zeros are left out, so that a rectifier's thresholds are not all 0.
    """
    nonzero = sample[sample > 0]
    return np.quantile(nonzero, levels, method="inverted_cdf") if nonzero.size else np.zeros(len(levels))


def kurtosis(batches: Summary) -> np.ndarray:
    """Return the kurtosis over the equal batches along the first axis of a summary's arrays, or NaN if it has none."""
    largest, (centre, *scaled) = batches.largest.astype(float), np.moveaxis(batches.moments.astype(float), -1, 0)
    first, second, third, fourth = (mean * largest**power for power, mean in enumerate(scaled, 1))
    # Each batch's moments move from its own centre to the mean of all.
    shift = centre - (centre + first).mean(axis=0)
    variance = (second + 2 * shift * first + shift**2).mean(axis=0)
    fourth = (fourth + 4 * shift * third + 6 * shift**2 * second + 4 * shift**3 * first + shift**4).mean(axis=0)
    # Outputs that differ by no more than float32's rounding are taken to be equal.
    varies = variance > (np.finfo(np.float32).eps * largest.max(axis=0)) ** 2
    return np.where(varies, fourth / variance**2, np.nan)
