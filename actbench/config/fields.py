"""The types of settings. Each takes its Python value, or the text that `--set` gives."""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sized
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from actbench.specs import split_list

MAX_RUNS = 100_000
T = TypeVar("T")


def checked_as(kind: Any, value: Any) -> Any:
    """Return the value as a setting of this type, or raise a ValueError that says why it is none."""
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")) from None


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    is_scientific = isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value)
    return float(value) if is_scientific else _number(value)


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def none_if_blank(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "null", "") else value


def _many(value: Any) -> Any:
    if isinstance(value, str):
        bounds = re.fullmatch(r"range\((\d{1,18})(?:, *(\d{1,18}))?\)", value)
        value = range(*map(int, filter(None, bounds.groups()))) if bounds else split_list(value)
    if isinstance(value, set | frozenset):
        raise ValueError("should be a list, because a set has no order")
    if not isinstance(value, Sized):
        return () if value is None else (value,)
    if len(value) > MAX_RUNS:
        raise ValueError(f"has {len(value):,} items, and a study is limited to {MAX_RUNS:,} runs")
    return value


def _distinct(items: tuple[Any, ...]) -> tuple[Any, ...]:
    if repeated := [item for item, count in Counter(items).items() if count > 1]:
        raise ValueError(f"has a duplicate: {repeated[0]!r} is listed twice")
    return items


def _table(value: Any) -> Any:
    if isinstance(value, str):
        try:
            return json.loads(value or "{}")
        except ValueError:
            try:
                return ast.literal_eval(value)
            except (SyntaxError, ValueError):
                raise ValueError("should be a dictionary, written as in Python or JSON") from None
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return dict(value) if isinstance(value, Mapping) else value


Number = Annotated[float, BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_whole)]
Text = Annotated[str, BeforeValidator(_text)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Count = Annotated[Whole, Field(ge=1, lt=2**31)]
Natural = Annotated[Whole, Field(ge=0, lt=2**31)]
Maybe = Annotated[T | None, BeforeValidator(none_if_blank)]
Many = Annotated[tuple[T, ...], BeforeValidator(_many), AfterValidator(_distinct)]
Table = Annotated[dict[str, T], BeforeValidator(_table)]
