"""The `data` section of a config. docs/data.md describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from actbench.config.fields import Count, Fraction, Many, Maybe, Natural, Section, Text

_MARKS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "point": "."}


def _mark(value: Any) -> Any:
    return _MARKS.get(value, value) if isinstance(value, str) else value


def _delimiter(value: str) -> str:
    if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
        raise ValueError("should be one character, or comma, semicolon, tab or space")
    return value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be a text encoding, such as utf-8, utf-16 or cp1252") from None
    return name


def _cell(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Cell = Annotated[str, BeforeValidator(_cell)]


class DataSettings(Section):
    source: Text = "mnist1d"
    task: Maybe[Literal["classification", "binary", "regression", "language", "field"]] = None
    target: Maybe[Cell] = None
    head: Literal["identity", "softplus", "tanh"] = "identity"
    val_fraction: Fraction = 0.2
    test_fraction: Fraction = 0.2
    split_seed: Natural = 0
    scale: bool = True
    layout: Maybe[Literal["NHW", "NHWC", "NCHW", "NLC", "NCL"]] = None
    ignore: Many[Cell] = ()
    categorical: Many[Cell] = ()
    max_categories: Count = 100
    missing: Many[Cell] = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?")
    drop_unlabelled: bool = False
    delimiter: Maybe[Annotated[str, BeforeValidator(_mark), AfterValidator(_delimiter)]] = None
    decimal: Annotated[Literal[".", ","], BeforeValidator(_mark)] = "."
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    tfds_dir: Maybe[Text] = None
    metrics: Many[Annotated[str, AfterValidator(str.strip)]] = ()
    tokenizer: Maybe[Annotated[Text, AfterValidator(str.strip)]] = None
    vocab_size: Maybe[Annotated[Count, Field(ge=2, le=2**21)]] = None
    text_field: Cell = "text"

    later_keys = ("metrics", "tokenizer", "vocab_size", "text_field")

    @property
    def names_file(self) -> bool:
        """Whether `source` can only be a path. A bare word may be a built-in, a plugin or a folder."""
        is_path = bool(Path(self.source).suffix) or any(mark in self.source for mark in "/*")
        return is_path and not (self.source.startswith("tfds:") or self.source.endswith(")"))

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        return self
