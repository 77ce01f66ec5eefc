"""Images: decoded at the depth of their file, stored as they came, and scaled and augmented a batch at a time."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data.dataset import TrainingData

if TYPE_CHECKING:
    from PIL import Image, ImageFile


_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_AT = 24
_LOW_BYTES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}
"""Pillow keeps only the high byte of these layouts. Each maps to a layout, and its channels, that give the low byte."""


def is_16_bit(content: bytes) -> bool:
    return content.startswith(_PNG_SIGNATURE) and content[_PNG_DEPTH_AT : _PNG_DEPTH_AT + 1] == b"\x10"


def decode_rgba(content: bytes, upright: bool, formats: Sequence[str] | None = None) -> np.ndarray:
    """Red, green, blue and opacity, in uint16 for a 16-bit PNG and else in uint8. `upright` applies the EXIF tag."""
    from PIL import Image, ImageOps

    def opened() -> "ImageFile.ImageFile":
        return Image.open(io.BytesIO(content), formats=tuple(formats) if formats else None)

    def decoded(image: "Image.Image") -> "Image.Image":
        return ImageOps.exif_transpose(image) if upright else image

    if not is_16_bit(content):
        return np.asarray(decoded(opened()).convert("RGBA"))
    image = opened()
    pixels = np.asarray(decoded(image)).astype(np.uint16)
    if pixels.ndim == 2:
        pixels = np.repeat(pixels[..., None], 3, axis=-1)
    else:
        again = opened()
        (tile,) = again.tile
        layout, channels = _LOW_BYTES[str(tile.args)]
        again.tile = [tile._replace(args=layout)]
        pixels = pixels << 8 | np.asarray(decoded(again))[..., channels]
    if pixels.shape[-1] == 4:
        return pixels
    is_opaque = (pixels != np.array(image.info.get("transparency", -1))).any(axis=-1, keepdims=True)
    return np.concatenate([pixels, is_opaque * np.uint16(65535)], axis=-1)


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
