"""Images: stored as they came, scaled and augmented a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data.dataset import TrainingData


@dataclass(frozen=True)
class ImageData(TrainingData):
    """Examples of shape (height, width, channels), and each channel's scaling."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        mean, deviation = (np.array(each, np.float32).reshape(1, 1, 1, -1) for each in (self.mean, self.deviation))
        x = (x.astype(jnp.float32) - mean) / deviation
        if not augment:
            return x
        if key is None:
            raise ValueError("augmentation needs a key")
        crop_key, flip_key = jax.random.split(key)
        x = crop(x, crop_key) if "crop" in augment else x
        return flip(x, flip_key) if "flip" in augment else x

    def check_augment(self, augment: Sequence[str]) -> None:
        """Every augmentation suits images."""


def crop(x: jax.Array, key: jax.Array) -> jax.Array:
    """Shift each image by up to an eighth of its shorter side (4 pixels of 32), and fill the gap with zeros."""
    margin = max(1, min(x.shape[1:3]) // 8)
    padded = jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    corners = jax.random.randint(key, (len(x), 2), 0, 2 * margin + 1)

    def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), x.shape[1:])

    return jax.vmap(cut)(padded, corners)


def flip(x: jax.Array, key: jax.Array) -> jax.Array:
    """Mirror each image left to right, with probability one half."""
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)
