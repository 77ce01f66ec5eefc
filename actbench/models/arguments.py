"""The types of the built-in families' arguments. Users' copies of `families/llama.py` import them from here.

These arguments mean the same in every family whose docstring does not describe them.

Args:
    depth: The number of blocks.
    norm: The kind of normalisation. With `none`, the model has no norm site.
    dropout: The dropout rate on each residual branch's output.
    bias: Whether projections and normalisations have biases.
    init: An initialisation rule for this model, in place of the study's `init`.
    base_width: The `width` at which `mup` equals `matched`. On a ladder it defaults to the first rung's.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter

from actbench.config.fields import Count
from actbench.errors import InputError

Depth = Annotated[Count, Field(le=1024)]
NormKind = Annotated[
    Literal["none", "batch", "layer", "rms"], BeforeValidator(lambda kind: "none" if kind is None else kind)
]
_COUNT = TypeAdapter(Count)


def counts(value: Any) -> int | tuple[int, ...]:
    """Validate a positive whole number, or several."""
    is_many = isinstance(value, tuple | list)
    return tuple(map(_COUNT.validate_python, value)) if is_many else _COUNT.validate_python(value)


PerLayer = Annotated[int | tuple[int, ...], PlainValidator(counts)]
"""The type of an argument that takes one number for all layers, or one for each."""
Widths = Annotated[tuple[Count, ...], BeforeValidator(lambda value: (value,) if type(value) is int else value or ())]
"""The type of an argument that lists the widths of any number of layers."""


def per_layer(name: str, value: int | tuple[int, ...], multiples: Sequence[int]) -> tuple[int, ...]:
    """Return a number for each layer: those that are given, or each layer's multiple of the one that is."""
    if isinstance(value, int):
        return tuple(value * multiple for multiple in multiples)
    if len(value) != len(multiples):
        raise InputError(f"{name} has {len(value)} values and depth is {len(multiples)}. Give one, or one for each.")
    return value


def stage_of_blocks(depth: int, stages: int) -> list[int]:
    """Return the stage of each block, when the blocks are dealt as evenly as they can be."""
    return [block * min(stages, depth) // depth for block in range(depth)]


def grid_shape(in_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a signal's (length, channels) or an image's (height, width, channels). A vector gets one channel."""
    if len(in_shape) > 3:
        raise InputError(
            f"it does not suit this data: it takes signals and images, and an example has shape {in_shape}. Use mlp."
        )
    return (*in_shape, 1) if len(in_shape) == 1 else in_shape
