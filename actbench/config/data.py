"""The `data` keys of a config. Each field's docstring is its entry in the reference."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from actbench.config.fields import (
    Count,
    Fraction,
    Many,
    Maybe,
    Natural,
    Number,
    Several,
    Text,
)
from actbench.config.section import Section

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


def _padding(value: Any) -> str | int:
    if isinstance(value, str) and value in ("auto", "keep"):
        return value
    if not re.fullmatch(r"-?[0-9]{1,10}", str(value)):
        raise ValueError('should be "auto", "keep", or the number of the token that pads')
    return int(value)


class DataSettings(Section):
    """Where the data comes from, how it is read, and how it is split. One split serves every arm."""

    prefix = "data."

    source: Text
    """A built-in name, `tfds:NAME`, a call of your own `@actbench.source`, or a path relative to the config."""
    task: Maybe[Literal["classification", "binary", "regression", "language", "field"]]
    """The task, which sets the head, the loss and the metrics. `None` infers it from the data."""
    target: Maybe[Cell]
    """The target column of a table, or a TFDS feature to predict in place of its usual label."""
    head: Literal["identity", "softplus", "tanh"]
    """The output function of a regression. `softplus` needs targets of 0 or more, and `tanh` from -1 to 1."""
    val_fraction: Fraction
    """The share held out for validation if the source has no such split. 0 omits even the source's own."""
    test_fraction: Fraction
    """The share held out for testing if the source has no such split. 0 omits even the source's own."""
    max_held_out: Maybe[Count]
    """The most rows, pixels or tokens that a fraction puts into one split. `None` sets no limit."""
    split: Literal["auto", "random", "group", "time"]
    """How held-out rows are chosen: at random, by whole groups, or as the latest in time. `auto` draws at random but
    keeps equal rows together, and stops with a question if a column looks like a group or a time that matters."""
    group: Maybe[Cell]
    """The column, array or field that names each row's group. Setting it chooses the split by group."""
    time: Maybe[Cell]
    """The column, array or field that gives each row's time. Setting it chooses the split by time."""
    split_seed: Natural
    """The seed of a random split."""
    scale: bool
    """Standardise inputs and regression targets. If false, uint8 images are only divided by 255."""
    pixel_mean: Several[Annotated[Number, Field(ge=0, le=1)]]
    """What to subtract from uint8 pixels after dividing them by 255, as torchvision's `Normalize` does: one number, or
    one for each channel. If it is empty, `scale` decides. With 0.5 here and in `pixel_std`, pixels run from -1 to 1."""
    pixel_std: Several[Annotated[Number, Field(ge=1e-6, le=1)]]
    """What to divide those pixels by next: one number, or one for each channel. If it is empty, `scale` decides."""
    image_size: Maybe[Annotated[Count, Field(le=1024)]]
    """The side of the square to which a folder's pictures are scaled and cropped. `None` keeps a size of up to 256
    pixels that most of them share, and otherwise takes 64, or their usual shorter side if that is less."""
    layout: Maybe[Literal["NHW", "NHWC", "NCHW", "NLC", "NCL"]]
    """The axes of the inputs in an `.npz` file. `None` guesses them from the shape."""
    ignore: Many[Cell]
    """The columns to leave out of the inputs."""
    keep: Many[Cell]
    """The columns to keep as inputs although they copy the target or give the time. `*` keeps every copy."""
    counts: Literal["ask", "classes"]
    """What to do with whole-number targets that may be counts: `ask` for `data.task`, or take up to 20 values as
    `classes`."""
    date_order: Maybe[Literal["dmy", "mdy", "ymd"]]
    """The order of day, month and year in `data.time`. `None` reads it from the dates."""
    categorical: Many[Cell]
    """The columns to read as categories, by their spelling: `1`, `01` and `1.0` are three categories."""
    max_categories: Count
    """How many of a column's commonest categories get a feature of their own."""
    missing: Many[Cell]
    """The words (in any case) or numbers that mark a missing cell. An empty cell is always missing."""
    drop_unlabelled: bool
    """Leave out the rows that have no target. If false, a table with such rows is refused."""
    delimiter: Maybe[Annotated[str, BeforeValidator(_mark), AfterValidator(_delimiter)]]
    """The character between cells, or `comma`, `semicolon`, `tab` or `space`. `None` reads it from the header."""
    decimal: Annotated[Literal[".", ","], BeforeValidator(_mark)]
    """The decimal mark of a CSV or TSV file."""
    encoding: Annotated[str, AfterValidator(_encoding)]
    """The encoding of a CSV, TSV, JSON Lines or text file, such as `cp1252` or `utf-16`."""
    tfds_dir: Maybe[Text]
    """The folder of prepared TFDS data. `None` is `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`."""
    metrics: Many[Annotated[str, AfterValidator(str.strip)]]
    """Metrics to report beside the task's own, such as `macro_f1` or your own `@actbench.metric`."""
    tokenizer: Maybe[Annotated[Text, AfterValidator(str.strip)]]
    """`bytes`, `bpe(vocab=N)`, the path of a `tokenizer.json`, or a name on the Hugging Face Hub. With `None`, one
    `.txt` file is modelled by characters."""
    vocab_size: Maybe[Annotated[Count, Field(ge=2, le=2**21)]]
    """The vocabulary size of token files, or the size to pad or cut a tokenizer's vocabulary to. `None` is the
    tokenizer's size, or else one more than the highest token."""
    padding: Annotated[Literal["auto", "keep"] | int, BeforeValidator(_padding)]
    """The number of the padding token to remove. `auto` asks the tokenizer, and `keep` treats every token as text."""
    text_field: Cell
    """The JSON field or Parquet column that holds a document's text."""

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
