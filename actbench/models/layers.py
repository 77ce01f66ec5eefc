"""Layers that take their weights from the study's initialisation rule."""

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.models.init import Init

_SELF_NORMALISING_FLOOR = -1.0507009873554805 * 1.6732632423543772


class Dense(nnx.Module):
    def __init__(self, n_in: int, n_out: int, init: Init, key: jax.Array, *, activated: bool, bias: bool) -> None:
        shape = (n_in, n_out)
        self.kernel = nnx.Param(init.weights(key, shape, activated))
        self.bias = nnx.Param(init.bias(jax.random.fold_in(key, 1), shape, activated)) if bias else nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.kernel[...]
        return y if self.bias is None else y + self.bias[...]


class AlphaDropout(nnx.Module):
    """Dropout that keeps mean 0 and variance 1 (Klambauer et al. 2017): dropped units go to the function's floor."""

    def __init__(self, rate: float, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.deterministic = False
        self.rngs = rngs["dropout"].fork()

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.deterministic:
            return x
        keep, floor = 1 - self.rate, _SELF_NORMALISING_FLOOR
        kept = jnp.where(jax.random.bernoulli(self.rngs(), keep, x.shape), x, floor)
        return (kept - self.rate * floor) * (keep + floor**2 * keep * self.rate) ** -0.5


class Identity(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x
