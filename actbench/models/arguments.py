"""The types of the built-in families' arguments, and how a width becomes the sizes of layers."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from actbench.config.fields import Count, Number
from actbench.errors import InputError

Depth = Annotated[Count, Field(le=1024)]
NormKind = Annotated[
    Literal["none", "batch", "layer", "rms"], BeforeValidator(lambda kind: "none" if kind is None else kind)
]
Width = Annotated[Number, Field(ge=1, lt=2**31), AfterValidator(lambda width: tidy(width))]
"""It may have a fraction: see `layer_widths`."""
PerLayer = Annotated[tuple[Count, ...], BeforeValidator(lambda value: value if isinstance(value, tuple) else (value,))]
"""One number for all layers, or one for each."""


def tidy(width: float) -> float:
    """A whole width as an integer, so that it has one spelling."""
    return int(width) if width == int(width) else width


def layer_widths(width: float, multiples: Sequence[int]) -> list[int]:
    """Each layer's multiple of a width. As a fraction grows, the layers round up in turn, the last one first."""
    return [math.floor(width * multiple + (layer + 0.5) / len(multiples)) for layer, multiple in enumerate(multiples)]


def per_layer(name: str, values: tuple[int, ...], depth: int) -> tuple[int, ...]:
    if len(values) not in (1, depth):
        raise InputError(f"{name} has {len(values)} values and depth is {depth}. Give one, or one for each layer.")
    return values * (depth // len(values))


def grid_shape(in_shape: tuple[int, ...]) -> tuple[int, ...]:
    """A signal's (length, channels) or an image's (height, width, channels). A plain vector has one channel."""
    if len(in_shape) > 3:
        raise InputError(
            f"it does not suit this data: it takes signals and images, and an example has shape {in_shape}. Use mlp."
        )
    return (*in_shape, 1) if len(in_shape) == 1 else in_shape
