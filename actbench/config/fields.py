"""The types of settings. Each takes its Python value, or the text that `--set` gives.

Overrides:
    train.steps=2e3: A number. A whole number may have an exponent.
    activations=relu,elu(alpha=0.5): A list, which splits at the commas outside brackets.
    seeds=range(100, 120): A range of whole numbers.
    tune.learning_rates=: An empty list.
    train.clip=None: No value.
    ablations={"he":{"init":"he"}}: A dictionary, written as in Python or JSON.
    ladder=XS,S: Only these rungs of the config's ladder.
    digits:train.steps=500: Only in this task of a suite. An override without a task applies to all.
    data.source=table.csv: A file in the current folder if there is one, and otherwise one beside the config.
"""

import ast
import json
import os
import re
import sys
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
from pydantic_core import to_json

from actbench.specs import split_list

MAX_RUNS = 100_000
MAX_NESTING = 20
TOO_DEEP = f"is nested more than {MAX_NESTING} deep, which is the limit"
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
    if isinstance(value, range) and value[sys.maxsize - 1 :]:  # Python cannot take the length of this one.
        raise ValueError(f"has too many items, and a study is limited to {MAX_RUNS:,} runs")
    if len(value) > MAX_RUNS:
        raise ValueError(f"has {len(value):,} items, and a study is limited to {MAX_RUNS:,} runs")
    return value


def _distinct(items: tuple[Any, ...]) -> tuple[Any, ...]:
    if repeated := [item for item, count in Counter(items).items() if count > 1]:
        raise ValueError(f"has a duplicate: {repeated[0]!r} is listed twice")
    return items


def _table(value: Any) -> Any:
    if isinstance(value, str):
        value = {} if none_if_blank(value) is None else _literal(value)
    return {} if value is None else _storable(value)


def _literal(text: str) -> Any:
    try:
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text)
    except (RecursionError, MemoryError):
        raise ValueError(TOO_DEEP) from None
    except (SyntaxError, ValueError, TypeError):
        raise ValueError("should be a dictionary, written as in Python or JSON") from None


def _storable(value: Any, depth: int = 0) -> Any:
    """Return a table's content as values that a study folder's JSON gives back, and refuse any other."""
    if depth > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif isinstance(value, range):
        value = list(_many(value))
    if isinstance(value, Mapping):
        return {_storable(key, depth + 1): _storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_storable(item, depth + 1) for item in value)
    if isinstance(value, set | frozenset):
        raise ValueError("holds a set, which has no order. Write a list")
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError("holds a number that is not finite, or too large for a float")
    if isinstance(value, bytes | complex) or not is_json(value):
        raise ValueError(f"holds {value!r:.40}, which is not a number, text, a boolean, None, a list or a dictionary")
    return value


def is_json(value: Any) -> bool:
    """Return whether the value can be written as JSON in UTF-8."""
    try:
        to_json(value)
    except ValueError:
        return False
    return True


Number = Annotated[float, BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_whole)]
Text = Annotated[str, BeforeValidator(_text)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Count = Annotated[Whole, Field(ge=1, lt=2**31)]
Natural = Annotated[Whole, Field(ge=0, lt=2**31)]
Maybe = Annotated[T | None, BeforeValidator(none_if_blank)]
Several = Annotated[tuple[T, ...], BeforeValidator(_many)]
Many = Annotated[tuple[T, ...], BeforeValidator(_many), AfterValidator(_distinct)]
Table = Annotated[dict[str, T], BeforeValidator(_table)]
