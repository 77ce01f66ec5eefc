"""This module makes a data set from a table, with one row for each example and one column as the target.

Every other column becomes features, by an encoder that is fitted on the training rows alone.

A column of mostly distinct words gets a feature for each value that repeats in training, and dates count as words. A
rare or unseen category is all zeros. A column without a name, as a saved index is, gives no feature. A target of whole
numbers reads 1, 01 and 1.0 as one class, unless `data.categorical` lists it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from actbench.config import DataSettings
from actbench.data.columns import Column, numbers_as_categories, read_column, read_key, read_loosely
from actbench.data.dataset import ColumnNote, Dataset
from actbench.data.dates import are_dates, readings
from actbench.data.division import Key, Kind, Structure, chosen_kind
from actbench.data.examples import Examples, Inputs, assemble
from actbench.data.memory import check_host
from actbench.data.repeats import chance_of_equal, row_hashes
from actbench.data.request import Request
from actbench.data.scaling import fit_scaling, standardised
from actbench.data.sheets import Sheet, read_delimited, read_parquet
from actbench.data.structure import Variable
from actbench.data.suspects import MIN_ROWS, is_numbering, spelled_twice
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
    kept = {sheet.find(name, "data.keep") for name in settings.keep if name != "*"}
    if both := kept & ignored:
        raise InputError(f"data.ignore and data.keep both list {sheet.names[min(both)]!r}. Remove it from one.")
    kind = chosen_kind(settings)
    keyed = _key_column(sheet, kind, settings, target, kept) if kind else None
    warnings = list(sheet.warnings)
    for index, name in enumerate(sheet.names):
        if _NAMELESS.fullmatch(name) and index not in {target, keyed, *ignored}:
            ignored.add(index)
            if sheet.cells[index].null_count < len(sheet.cells[index]):
                warnings.append(f"Column {index + 1} has no name, so it is taken for an index and left out.")
    used = [index for index in range(len(sheet.names)) if index not in {target, *ignored}]
    # Held-out groups and times are never met in training, so neither is an input. A series may have no other, though.
    if keyed in used and not (kind == "time" and (keyed in kept or len(used) == 1)):
        used.remove(keyed)
    if not used:
        raise InputError(
            f"{sheet.file} has no input column beside the target{' and the group' * (kind == 'group')}. {sheet.listing}"
        )

    labels, task = _read_target(sheet, target, settings, target in categorical)
    rows = np.flatnonzero(~labels.missing)
    if not len(rows):
        raise InputError(f"{sheet.file}: no row has a value in the target column, {labels.name!r}")
    if unlabelled := len(labels.values) - len(rows):
        if not settings.drop_unlabelled:
            raise InputError(
                f"{sheet.locate(target, int(labels.missing.argmax()))}: the target is missing ({unlabelled:,} in all). "
                "Fill it in, or set data.drop_unlabelled=True to leave such rows out. "
                "data.missing says what is missing."
            )
        warnings.append(f"Rows left out because they have no target: {unlabelled:,}.")
    y, spellings = labels.values[rows], {}
    if labels.labels is not None:
        words = (labels.labels if labels.sort_keys is None else labels.sort_keys).to_pylist()
        spellings = dict(zip(words, labels.labels.to_pylist(), strict=True))
        check_host(f"{sheet.file}, with its target {labels.name!r},", 12 * max(map(len, words)) * len(y))
        y = np.array(words)[y]

    declared = categorical | sheet.categorical
    columns = {index: read_column(sheet, index, settings, index in declared) for index in used if index != keyed}
    key = None
    if kind and keyed is not None:
        column = read_key(sheet, keyed, kind, settings, rows)
        key = Key(kind, f"column {_called(sheet, keyed)!r}", {"train": column.values[rows]})
        columns = {index: columns.get(index, column) for index in used}
    structure = _structure(sheet, columns, sorted(ignored), rows, settings)
    structure = replace(structure, key=key, kept={_called(sheet, index) for index in kept}, spellings=spellings)
    examples = Examples(rows, y, lambda row: sheet.locate(target, int(rows[row])))
    dataset = assemble({"train": examples}, settings, task, partial(_fit_columns, list(columns.values())), structure)
    are_numbered = dataset.classes and labels.labels is None
    if are_numbered and (twins := numbers_as_categories(sheet, target, labels.values).doubt):
        warnings.append(f"{twins}, and are read as one class. To keep them apart, add it to data.categorical.")
    notes = dict(zip(used, dataset.columns, strict=True)) | {target: ColumnNote(labels.name, "target")}
    if kind and keyed is not None:
        detail = f"also an input, as a number: {notes[keyed].detail}" if keyed in notes else "no input"
        notes[keyed] = ColumnNote(sheet.names[keyed], kind, detail)
    return replace(
        dataset,
        columns=tuple(notes.get(index, ColumnNote(name, "ignored")) for index, name in enumerate(sheet.names)),
        warnings=(*warnings, *filter(None, [labels.doubt]), *dataset.warnings),
    )


def _key_column(sheet: Sheet, kind: Kind, settings: DataSettings, target: int, kept: set[int]) -> int:
    """Return the index of the column that `data.group` or `data.time` names."""
    if (name := getattr(settings, kind)) is None:
        raise InputError(
            f'data.split is "{kind}", and data.{kind} is not set: name the column of {sheet.file} that gives each '
            f"row's {kind}. {sheet.listing}"
        )
    index = sheet.find(name, f"data.{kind}")
    if index == target:
        raise InputError(f"data.{kind} names the target, {name!r}. Name the column that gives each row's {kind}.")
    if kind == "group" and index in kept:
        raise InputError(f"data.keep lists {name!r}, and a group cannot be an input: no held-out group is trained on.")
    return index


def _called(sheet: Sheet, index: int) -> str:
    """Return the name by which a setting can name this column."""
    return sheet.names[index] or f"Unnamed: {index}"


def _structure(
    sheet: Sheet, columns: Mapping[int, Column], ignored: Sequence[int], rows: np.ndarray, settings: DataSettings
) -> Structure:
    """Describe the labelled `rows` by their input columns. An ignored column may be their group or time as well."""
    taken = slice(None) if len(rows) == len(sheet.cells[0]) else rows

    def variable(index: int, column: Column) -> Variable:
        values, labels = column.values[taken], column.labels
        if labels is None:
            return Variable(_called(sheet, index), values)

        def dates() -> list[np.ndarray]:
            if not are_dates(labels[:: len(labels) // 20 + 1].to_pylist()):
                return []
            return [
                np.append(days, np.nan)[values] for days in readings(labels.to_pylist(), settings.date_order).values()
            ]

        return Variable(_called(sheet, index), values, True, dates)

    inputs = [variable(index, column) for index, column in columns.items()]

    @cache
    def candidates() -> list[Variable]:
        others = {index: read_loosely(sheet, index, settings) for index in ignored}
        return [*inputs, *(variable(index, column) for index, column in others.items() if column)]

    @cache
    def telling() -> list[Variable]:
        seen = [_as_seen(each, settings) for each in inputs]
        return [each for each in seen if not _is_row_number(each)] or seen

    def hashes(_: str) -> np.ndarray:
        each = (row_hashes(column.values, seed, like=column.values) for seed, column in enumerate(telling(), 2))
        return sum(each, np.zeros(1, np.uint64))

    return Structure(inputs, hashes, lambda: chance_of_equal(telling()), candidates, "column")


def _is_row_number(variable: Variable) -> bool:
    values = variable.values
    if variable.is_category or (is_missing := np.isnan(values)).mean() > 0.5:
        return False
    return is_numbering(variable.name, values[~is_missing])


def _as_seen(variable: Variable, settings: DataSettings) -> Variable:
    """Merge the categories that get no feature, such as names that occur once, since a model cannot tell them apart."""
    if not variable.is_category:
        return variable
    counts = np.bincount(variable.values + 1)[1:]
    is_seen = counts > (np.count_nonzero(counts) > counts.sum() / 2 >= MIN_ROWS / 2)
    is_seen[np.argsort(-counts, kind="stable")[settings.max_categories :]] = False
    return replace(variable, values=np.where(np.append(is_seen, True)[variable.values], variable.values, len(counts)))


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


def _fit_columns(columns: Sequence[Column], rows: _Rows, settings: DataSettings) -> Inputs:
    """Fit an encoder to each column, and return each split's features."""
    encoders = [_fit(column, rows, settings) for column in columns]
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


def _fit(column: Column, rows: _Rows, settings: DataSettings) -> _Encoder:
    values, missing = column.values[rows["train"]], column.missing[rows["train"]]
    values = values[~missing] if missing.any() else values
    if missing.all():
        warning = f"Column {column.name!r} is empty in the training rows, and is left out."
        return _Encoder(0, lambda values, out: None, ColumnNote(column.name, "ignored", "empty"), [warning])
    if column.labels is None:
        return _fit_numbers(column, values, rows, settings)
    return _fit_categories(column, values, int(missing.sum()), settings)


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
    if is_numbering(column.name, present):
        warnings.append(_identifier(column))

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
    if len(present) >= MIN_ROWS and distinct > len(present) / 2:
        kept = np.flatnonzero(counts > 1)
        warnings.append(_identifier(column))
    if len(kept) > settings.max_categories:
        kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")[: settings.max_categories]])
        warnings.append(
            f"Column {column.name!r} has {distinct:,} categories, and only the {len(kept):,} commonest are told apart "
            "(data.max_categories)."
        )
    labels = column.labels.take(kept).to_pylist()
    if doubt := spelled_twice(labels):
        warnings.append(f"In column {column.name!r}, {doubt}.")
    detail = f"{len(kept):,}" + (f" of {distinct:,}" if len(kept) < distinct else "")
    detail += (f": {', '.join(labels[:_SHOWN])}" if labels else "") + (", ..." if len(kept) > _SHOWN else "")
    if n_missing:
        kept, detail = np.append(kept, -1), f"{detail}; {n_missing:,} missing, a category of their own"
    write = partial(np.equal, kept[:, None], casting="unsafe")
    return _Encoder(len(kept), write, ColumnNote(column.name, "category", detail), warnings)


def _identifier(column: Column) -> str:
    return f"Column {column.name!r} looks like an identifier. If it is, add it to data.ignore."
