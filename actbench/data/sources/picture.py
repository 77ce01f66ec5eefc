"""One picture, as a function from coordinates to colours."""

import numpy as np

from actbench.data.dataset import Dataset, Split, TrainingData, fingerprint
from actbench.data.memory import check_host
from actbench.data.request import Request
from actbench.data.sources import source
from actbench.data.splits import carve
from actbench.errors import InputError, brief
from actbench.tasks.heads import Field

_BYTES_PER_PIXEL = 120
"""At the peak of loading: colours in float64, coordinates, the shuffled rows and the splits."""


@source(".png", ".jpg", ".jpeg", tasks=("field",))
def load(request: Request) -> Dataset:
    """An example is a pixel: (row, column) and its colour, all from -1 to 1."""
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
        origins=dict.fromkeys(splits, f"of {width} × {height} pixels, drawn with seed {settings.split_seed}"),
    )


def _read(request: Request) -> tuple[np.ndarray, tuple[str, ...]]:
    """Upright pixels from 0 to 1, with one channel if they are all grey and three otherwise; and warnings."""
    from PIL import Image, ImageOps

    name = request.settings.source
    try:
        with Image.open(request.path, formats=("PNG", "JPEG")) as file:
            check_host(name, _BYTES_PER_PIXEL * file.width * file.height)
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip to 255.
                return np.asarray(image)[..., None] / 65535, ()
            rgba = np.asarray(image.convert("RGBA")) / 255
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is not a readable PNG or JPEG picture ({brief(error)})") from None
    colour, alpha = rgba[..., :3], rgba[..., 3:]
    warnings = (f"{name} has transparent pixels, and is laid on white.",) if (alpha < 1).any() else ()
    colour = colour * alpha + (1 - alpha)
    return colour[..., :1] if (colour == colour[..., :1]).all() else colour, warnings
