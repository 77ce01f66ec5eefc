"""This module makes a data set from a table, with one row for each example and one column as the target.

Every other column becomes features, by an encoder that is fitted on the training rows alone.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from actbench.config import DataSettings
from actbench.data import leaks
from actbench.data.columns import Column, numbers_as_categories, read_column
from actbench.data.dataset import ColumnNote, Dataset
from actbench.data.examples import Examples, Inputs, assemble
from actbench.data.memory import check_host
from actbench.data.request import Request
from actbench.data.scaling import fit_scaling, standardised
from actbench.data.sheets import Sheet, read_delimited, read_parquet
from actbench.errors import InputError

_NAMELESS = re.compile(r"|Unnamed: \d+")
"""The names that an index gets when pandas saves it as a column."""
_SHOWN = 6
_BLOCK_ROWS = 10_000

_Rows = Mapping[str, np.ndarray]
"""The indices of each split's rows in the table."""


def load_table(request: Request) -> Dataset:
    """Load a CSV, TSV or Parquet file."""
    settings = request.settings
    sheet = read_parquet(request.path, settings.source) if request.suffix == ".parquet" else read_delimited(request)
    if settings.target is None:
        raise InputError(f"data.target is not set: name the column of {sheet.file} to predict. {sheet.listing}")
    target = sheet.find(settings.target, "data.target")
    ignored = {sheet.find(name, "data.ignore") for name in settings.ignore}
    categorical = {sheet.find(name, "data.categorical") for name in settings.categorical}
    if target in ignored:
        raise InputError(f"data.ignore lists the target, {settings.target!r}")
    warnings = list(sheet.warnings)
    for index, name in enumerate(sheet.names):
        if _NAMELESS.fullmatch(name) and index not in {target, *ignored}:
            ignored.add(index)
            if sheet.cells[index].null_count < len(sheet.cells[index]):
                warnings.append(f"Column {index + 1} has no name, so it is taken for an index and left out.")
    used = [index for index in range(len(sheet.names)) if index not in {target, *ignored}]
    if not used:
        raise InputError(f"{sheet.file} has no input column beside the target. {sheet.listing}")

    labels, task = _read_target(sheet, target, settings, target in categorical)
    rows = np.flatnonzero(~labels.missing)
    if not len(rows):
        raise InputError(f"{sheet.file}: no row has a value in the target column, {labels.name!r}")
    if unlabelled := len(labels.values) - len(rows):
        if not settings.drop_unlabelled:
            raise InputError(
                f"{sheet.locate(target, int(labels.missing.argmax()))}: the target is missing ({unlabelled:,} in all). "
                "Fill it in, or set data.drop_unlabelled to leave such rows out. data.missing says what is missing."
            )
        warnings.append(f"Rows left out because they have no target: {unlabelled:,}.")
    y, spellings = labels.values[rows], {}
    if labels.labels is not None:
        words = (labels.labels if labels.sort_keys is None else labels.sort_keys).to_pylist()
        spellings = dict(zip(words, labels.labels.to_pylist(), strict=True))
        check_host(f"{sheet.file}, with its target {labels.name!r},", 12 * max(map(len, words)) * len(y))
        y = np.array(words)[y]

    columns = [read_column(sheet, index, settings, index in categorical | sheet.categorical) for index in used]
    examples = Examples(rows, y, lambda row: sheet.locate(target, int(rows[row])))
    dataset = assemble({"train": examples}, settings, task, partial(_fit_columns, columns))
    are_numbered = dataset.classes and labels.labels is None
    if are_numbered and (twins := numbers_as_categories(sheet, target, labels.values).doubt):
        warnings.append(f"{twins}, and are read as one class. To keep them apart, add it to data.categorical.")
    notes = dict(zip(used, dataset.columns, strict=True)) | {target: ColumnNote(labels.name, "target")}
    return replace(
        dataset,
        classes=tuple(spellings.get(label, label) for label in dataset.classes),
        columns=tuple(notes.get(index, ColumnNote(name, "ignored")) for index, name in enumerate(sheet.names)),
        warnings=(*warnings, *filter(None, [labels.doubt]), *dataset.warnings),
    )


def _read_target(sheet: Sheet, index: int, settings: DataSettings, categorical: bool) -> tuple[Column, str | None]:
    """Return the target column, and the task if the file declares that column to be categories.

    A config that asks for a regression overrides the file's declaration.
    """
    column = read_column(sheet, index, settings, categorical)
    wants_numbers = settings.task == "regression" or settings.head != "identity"
    if column.labels is not None or index not in sheet.categorical or wants_numbers:
        return column, None
    present = column.values[~column.missing]
    are_whole = ((present == np.round(present)) & (np.abs(present) < 2**53)).all()
    return column if are_whole else read_column(sheet, index, settings, categorical=True), "classification"


@dataclass(frozen=True)
class _Encoder:
    """The way in which one column becomes features, with what fitting it on the training rows found out."""

    width: int
    write: Callable[[np.ndarray, np.ndarray], object]
    """A function that takes the column's values in some rows, and fills an array of shape (width, rows)."""
    note: ColumnNote
    warnings: list[str]


def _fit_columns(columns: Sequence[Column], rows: _Rows, y: np.ndarray, settings: DataSettings) -> Inputs:
    """Fit an encoder to each column, and return each split's features. `y` holds the training targets."""
    encoders = [_fit(column, rows, y, settings) for column in columns]
    ends = np.cumsum([encoder.width for encoder in encoders])
    if not ends[-1]:
        raise InputError(f"{settings.source}: no input column is left. Each is empty or an identifier.")
    check_host(f"{settings.source}, as {ends[-1]:,} features,", 4 * int(ends[-1]) * sum(map(len, rows.values())))
    stored = {}
    for split, each in rows.items():
        stored[split] = np.empty((len(each), ends[-1]), np.float32)
        for start in range(0, len(each), _BLOCK_ROWS):
            block = each[start : start + _BLOCK_ROWS]
            features = np.empty((ends[-1], len(block)), np.float32)
            for column, encoder, end in zip(columns, encoders, ends, strict=True):
                encoder.write(column.values[block], features[end - encoder.width : end])
            stored[split][start : start + _BLOCK_ROWS] = features.T
    warnings = tuple(warning for encoder in encoders for warning in encoder.warnings)
    return Inputs(stored, columns=tuple(encoder.note for encoder in encoders), warnings=warnings)


def _fit(column: Column, rows: _Rows, y: np.ndarray, settings: DataSettings) -> _Encoder:
    values, missing = column.values[rows["train"]], column.missing[rows["train"]]
    if missing.any():
        values, y = values[~missing], y[~missing]
    if missing.all():
        warning = f"Column {column.name!r} is empty in the training rows, and is left out."
        return _Encoder(0, lambda values, out: None, ColumnNote(column.name, "ignored", "empty"), [warning])
    if column.labels is None:
        encoder = _fit_numbers(column, values, rows, settings)
    else:
        encoder = _fit_categories(column, values, int(missing.sum()), settings)
    if leaks.copies_target(values, y, is_category=column.labels is not None):
        encoder.warnings.append(_looks_like(column, "a copy of the target"))
    return encoder


def _fit_numbers(column: Column, present: np.ndarray, rows: _Rows, settings: DataSettings) -> _Encoder:
    """Encode numbers as one scaled feature, and a second that marks missing cells if training has any."""
    n_missing = len(rows["train"]) - len(present)
    median = float(np.median(present)) if column.missing.any() else np.nan
    imputed = np.concatenate([present, np.full(n_missing, median)]) if n_missing else present
    splits = {split: (imputed if split == "train" else column.values[each])[:, None] for split, each in rows.items()}
    mean, deviation, warnings = fit_scaling(splits, lambda _: f"column {column.name!r}", settings)
    detail = f"{present.min():g} to {present.max():g}"
    if n_missing:
        detail += f"; {n_missing:,} missing, filled with {median:g} and marked"
    if leaks.is_numbering(column.name, present):
        warnings.append(_looks_like(column, "an identifier"))

    def write(values: np.ndarray, out: np.ndarray) -> None:
        missing = np.isnan(values)
        out[0] = standardised(np.where(missing, median, values), mean.item(), deviation.item())
        out[1:] = missing

    return _Encoder(2 if n_missing else 1, write, ColumnNote(column.name, "number", detail), warnings)


def _fit_categories(column: Column, present: np.ndarray, n_missing: int, settings: DataSettings) -> _Encoder:
    """Encode categories as one feature for each that is kept, with -1 for missing. Any other gives zeros."""
    assert column.labels is not None
    counts = np.bincount(present)
    kept = np.flatnonzero(counts)
    distinct, warnings = len(kept), [column.doubt] if column.doubt else []
    if len(present) >= leaks.MIN_ROWS and distinct > len(present) / 2:
        kept = np.flatnonzero(counts > 1)
        warnings.append(_looks_like(column, "an identifier"))
    if len(kept) > settings.max_categories:
        kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")[: settings.max_categories]])
        warnings.append(
            f"Column {column.name!r} has {distinct:,} categories, and only the {len(kept):,} commonest are told apart "
            "(data.max_categories)."
        )
    labels = column.labels.take(kept).to_pylist()
    if doubt := leaks.spelled_twice(labels):
        warnings.append(f"In column {column.name!r}, {doubt}.")
    detail = f"{len(kept):,}" + (f" of {distinct:,}" if len(kept) < distinct else "")
    detail += (f": {', '.join(labels[:_SHOWN])}" if labels else "") + (", ..." if len(kept) > _SHOWN else "")
    if n_missing:
        kept, detail = np.append(kept, -1), f"{detail}; {n_missing:,} missing, a category of their own"
    write = partial(np.equal, kept[:, None], casting="unsafe")
    return _Encoder(len(kept), write, ColumnNote(column.name, "category", detail), warnings)


def _looks_like(column: Column, what: str) -> str:
    return f"Column {column.name!r} looks like {what}. If it is, add it to data.ignore."
