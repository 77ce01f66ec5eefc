"""This module loads one picture as a function from coordinates to colours, and decodes images at their full depth."""

import io
from typing import TYPE_CHECKING

import numpy as np

from actbench.data.dataset import Dataset, Split, TrainingData, fingerprint
from actbench.data.memory import check_host
from actbench.data.request import Request
from actbench.data.splits import carve
from actbench.errors import InputError, brief
from actbench.tasks.heads import Field

if TYPE_CHECKING:
    from PIL import Image

LUMA = np.array([0.299, 0.587, 0.114])
"""The share of red, green and blue in the grey of a colour."""
_FORMATS = ("PNG", "JPEG")
_BYTES_PER_PIXEL = 120
"""The memory that loading needs at its peak, for colours in float64, coordinates, shuffled rows and the splits."""
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_AT = 24
_LOW_BYTES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}
"""Pillow keeps only the high byte of these 16-bit layouts. Each maps to a layout and channels of the low byte."""


def load_picture(request: Request) -> Dataset:
    """Load a PNG or JPEG. Each pixel is an example, from (row, column) to its colour, all from -1 to 1."""
    settings = request.settings
    if settings.head == "softplus":
        raise InputError('data.head: pixels run from -1 to 1, outside the range of softplus. Use "identity" or "tanh".')
    pixels, warnings = _read(request)
    height, width, channels = pixels.shape
    axes = np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in (height, width)), indexing="ij")
    x = np.stack(axes, axis=-1).reshape(-1, 2)
    y = (2 * pixels - 1).astype(np.float32).reshape(-1, channels)
    if (y == y[0]).all():
        raise InputError(f"{settings.source} is all one colour, so there is nothing to fit")
    splits = {name: Split(x[rows], y[rows]) for name, rows in carve(settings, np.zeros(len(y), np.int32)).items()}
    train, val, test = splits["train"], splits.get("val"), splits.get("test")
    half = (0.5,) * channels
    task = Field(settings.head, half, half, tuple(train.y.mean(axis=0, dtype=np.float64).tolist()))
    return Dataset(
        training=TrainingData(task, train, val, fingerprint(train, val, settings=task)),
        test=test,
        test_fingerprint=None if test is None else fingerprint(test),
        warnings=warnings,
        split_note="Pixels are split at random.",
        origins=dict.fromkeys(splits, f"of {width} × {height} pixels, drawn with seed {settings.split_seed}"),
    )


def _read(request: Request) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the upright pixels from 0 to 1, and warnings. A grey picture has one channel, and any other has three."""
    from PIL import Image

    name, content, warnings = request.settings.source, request.path.read_bytes(), []
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as file:
            check_host(name, _BYTES_PER_PIXEL * file.width * file.height)
            if file.format == "PNG" and getattr(file, "is_animated", False):
                warnings.append(f"{name} has several frames, and only the first is fitted.")
            levels = decode_rgba(file, content, upright=True)
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a readable PNG or JPEG picture. Save it as one of those.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is not a readable PNG or JPEG picture ({brief(error)})") from None
    rgba = levels / np.iinfo(levels.dtype).max
    colour, alpha = rgba[..., :3], rgba[..., 3:]
    if (alpha < 1).any():
        warnings.append(f"{name} has transparent pixels, and is laid on white.")
    if levels.dtype == np.uint16 and colour.max() < 1 / 4:
        warnings.append(
            f"{name} has 16 bits a channel, and its values reach only {levels[..., :3].max():,} of 65,535. "
            "PSNR is measured against the whole range, so it will look high."
        )
    colour = colour * alpha + (1 - alpha)
    return colour[..., :1] if (colour == colour[..., :1]).all() else colour, tuple(warnings)


def is_16_bit(content: bytes) -> bool:
    return content.startswith(_PNG_SIGNATURE) and content[_PNG_DEPTH_AT : _PNG_DEPTH_AT + 1] == b"\x10"


def decode_rgba(image: "Image.Image", content: bytes, upright: bool) -> np.ndarray:
    """Decode an image to shape (height, width, 4), in uint16 for a 16-bit PNG and otherwise in uint8.

    `content` is the file that the image was opened from, and `upright` applies the orientation in its EXIF tag.
    """
    from PIL import Image, ImageOps

    def decoded(image: "Image.Image") -> "Image.Image":
        return ImageOps.exif_transpose(image) if upright else image

    if not is_16_bit(content):
        return np.asarray(decoded(image).convert("RGBA"))
    pixels = np.asarray(decoded(image)).astype(np.uint16)
    if pixels.ndim == 2:
        pixels = np.repeat(pixels[..., None], 3, axis=-1)
    else:
        again = Image.open(io.BytesIO(content), formats=("PNG",))
        (tile,) = again.tile
        layout, channels = _LOW_BYTES[str(tile.args)]
        again.tile = [tile._replace(args=layout)]
        pixels = pixels << 8 | np.asarray(decoded(again))[..., channels]
    if pixels.shape[-1] == 4:
        return pixels
    is_opaque = (pixels != np.array(image.info.get("transparency", -1))).any(axis=-1, keepdims=True)
    return np.concatenate([pixels, is_opaque * np.uint16(65535)], axis=-1)
