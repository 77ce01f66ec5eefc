"""Decoding a picture to its colours, at the depth that the file has."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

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
