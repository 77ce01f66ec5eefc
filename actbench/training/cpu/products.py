"""Weight gradients in the forms that XLA's CPU kernels are fast at.

A weight's gradient is `x.T @ upstream`, a sum over the rows of both factors. XLA hands only untransposed left factors
to YNNPACK, and the rest to Eigen. Eigen is as fast on most shapes, and loses on three:

- small products, of which its set-up is a large part;
- a factor whose rows lie a multiple of 2 KiB apart, and so evict each other from the cache;
- a result with few columns.

On an AMD EPYC the second would charge a hidden width of 512 up to half as much again per FLOP as a gated arm's 341.
On an Intel Xeon its rewrite makes no net difference. `scripts/benchmarks/products.py` measures all three.
"""

from typing import Any

import jax
import jax.numpy as jnp

from actbench.models.rewriting import Rewrite

_OVER_ROWS = (((0,), (0,)), ((), ()))
_SMALL_FACTOR = 2**14
_CLASHING_WIDTH = 512
_WORTH_PACKING = 64
"""YNNPACK copies the right factor, which a left one with fewer columns than this does not repay."""


def _is_slow_gradient(equation: Any) -> bool:
    factors = [factor.aval for factor in equation.invars]
    if (
        equation.primitive.name != "dot_general"
        or equation.params["dimension_numbers"] != _OVER_ROWS
        or any(factor.ndim != 2 or factor.dtype != jnp.float32 for factor in factors)
    ):
        return False
    (rows, n_out), (_, n_in) = (factor.shape for factor in factors)
    return _suits_ynnpack(rows, n_in, n_out) or _has_few_columns(rows, n_in, n_out)


def _suits_ynnpack(rows: int, n_in: int, n_out: int) -> bool:
    narrow, wide = sorted((n_in, n_out))
    return rows * wide <= _SMALL_FACTOR or (wide % _CLASHING_WIDTH == 0 and narrow >= _WORTH_PACKING)


def _has_few_columns(rows: int, n_in: int, n_out: int) -> bool:
    """Few enough to be slow, and beside enough rows that transposing the result is cheap."""
    return 2 * n_out <= n_in and 4 * n_out <= rows


def _gradient(upstream: jax.Array, x: jax.Array, *, precision: Any, preferred_element_type: Any, **_: Any) -> jax.Array:
    """`upstream.T @ x`. JAX goes on to transpose that, so it is `x.T @ upstream` that needs no copy."""
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    (rows, n_in), n_out = x.shape, upstream.shape[1]
    if not _suits_ynnpack(rows, n_in, n_out):
        return _transposed_once(jax.lax.dot_general(upstream, x, _OVER_ROWS, **options)).T
    # Without a barrier, XLA would fold the transpose back into the product.
    if x.size <= upstream.size + n_in * n_out:
        return jnp.dot(jax.lax.optimization_barrier(x.T), upstream, **options).T
    return _transposed_once(jnp.dot(jax.lax.optimization_barrier(upstream.T), x, **options)).T


def _transposed_once(matrix: jax.Array) -> jax.Array:
    """XLA would repeat a plain transpose inside every pass of the optimiser. It fuses nothing across a branch."""
    always = jax.lax.optimization_barrier(jnp.array(True))
    flat = jax.lax.cond(always, lambda m: m.T.ravel(), lambda m: jnp.zeros(m.size, m.dtype), matrix)
    return flat.reshape(matrix.shape[::-1])


TRANSPOSING = Rewrite(_is_slow_gradient, _gradient)
