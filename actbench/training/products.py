"""Weight gradients in the form that XLA's fastest CPU kernels accept.

A weight's gradient is `a.T @ b`, a sum over the rows of both factors. XLA hands only untransposed left factors to
YNNPACK, and the rest to Eigen, whose set-up is a large part of a small product. Copying one factor costs less.
"""

from typing import Any

import jax
import jax.numpy as jnp

from actbench.models.rewriting import Rewrite

_OVER_ROWS = (((0,), (0,)), ((), ()))
_LARGEST_FACTOR = 2**14
"""Above this many elements, the copy costs what it saves."""


def _is_small_gradient(equation: Any) -> bool:
    return (
        equation.primitive.name == "dot_general"
        and equation.params["dimension_numbers"] == _OVER_ROWS
        and all(
            factor.aval.ndim == 2 and factor.aval.dtype == jnp.float32 and factor.aval.size <= _LARGEST_FACTOR
            for factor in equation.invars
        )
    )


def _with_a_copy(a: jax.Array, b: jax.Array, *, precision: Any, preferred_element_type: Any, **_: Any) -> jax.Array:
    """`a.T @ b`. JAX goes on to transpose a gradient, so taking `b.T @ a` here saves a copy of the result."""
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    if b.size <= a.size + a.shape[1] * b.shape[1]:
        return jnp.dot(_transposed(b), a, **options).T
    return _transposed(jax.lax.optimization_barrier(jnp.dot(_transposed(a), b, **options))).T


def _transposed(matrix: jax.Array) -> jax.Array:
    """XLA would fold a plain transpose back into the product, or change only its layout."""
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


TRANSPOSING = Rewrite(_is_small_gradient, _with_a_copy)
