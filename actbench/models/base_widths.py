"""The widths of the base model, which muP scales a model from.

A model's spelling names them as `base_width=64`, or as `base_NAME` for any other width. On a ladder, the first rung has
those that are not named.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from actbench.errors import InputError
from actbench.models.arguments import counts

PREFIX = "base_"
_NO_WIDTH = re.compile("depth|layers|blocks|stages|context|experts|active|kernel|stride|patch|padding")
"""Matches the names of whole-number arguments that muP does not scale along. The base model keeps their values."""

Size = int | tuple[int, ...]


class Widths(NamedTuple):
    """One argument's value in the base model, and in the model as it is written, before any budget changes it."""

    base: Size
    written: Size


def base_names(parameters: Iterable[str]) -> dict[str, str]:
    """Return each argument that may be a width, by the keyword that gives its value in the base model."""
    names = list(parameters)
    return {PREFIX + name: name for name in names if not _NO_WIDTH.search(name) and PREFIX + name not in names}


def base_widths(
    arguments: Mapping[str, Any], adjusts: str, named: Mapping[str, Any], first: Mapping[str, Any]
) -> dict[str, Widths]:
    """Return the arguments in which the base model differs from the model.

    The hidden width follows a named `width` in proportion. So does the number of heads if `head_width` is fixed, and
    otherwise the heads get narrower.

    Args:
        arguments: The model's arguments.
        adjusts: The name of its hidden width.
        named: The base values that its spelling gives, by the name of the argument.
        first: The arguments of the same model on a ladder's first rung, or nothing.
    """
    written = {name: value for name, value in arguments.items() if _is_size(value) and not _NO_WIDTH.search(name)}
    base = {name: first[name] if _is_size(first.get(name)) else value for name, value in written.items()}
    given = {name: _checked(name, value, written) for name, value in named.items()}
    if "width" in given:
        ratio = _leading(given["width"]) / _leading(base["width"])
        following = {"width", "hidden", adjusts, *(("heads", "kv_heads") if "head_width" in written else ())}
        base |= {name: _scaled(base[name], ratio) for name in following & base.keys()}
    for name, value in given.items():  # A single number for a width of each layer is the first layer's.
        base[name] = _scaled(base[name], value / _leading(base[name])) if isinstance(value, int) else value
    return {name: Widths(base[name], value) for name, value in written.items() if base[name] != value}


def _checked(name: str, value: Any, written: Mapping[str, Size]) -> Size:
    if name not in written:
        raise InputError(f"{PREFIX}{name} needs the model's {name} to be a whole number. Give that too, or neither.")
    try:
        size = counts(value)
    except ValidationError:
        size = ()
    if not size or (isinstance(size, tuple) and not isinstance(written[name], tuple)):
        raise InputError(f"{PREFIX}{name} must be a positive whole number, as {name} is (got {value!r})")
    return size


def _is_size(value: Any) -> bool:
    values = value if isinstance(value, tuple) else (value,)
    return bool(values) and all(type(each) is int and each > 0 for each in values)


def _leading(size: Size) -> int:
    return size if isinstance(size, int) else size[0]


def _scaled(size: Size, ratio: float) -> Size:
    return max(1, round(size * ratio)) if isinstance(size, int) else tuple(max(1, round(n * ratio)) for n in size)
