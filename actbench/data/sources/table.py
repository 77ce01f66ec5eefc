"""A user's table: one row per example, and one column that is the target."""

import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from actbench.config import DataSettings
from actbench.data.dataset import ColumnNote, Dataset
from actbench.data.examples import Examples, assemble
from actbench.data.memory import check_host
from actbench.data.request import Request, text_suffixes
from actbench.data.sources import source
from actbench.errors import InputError

if TYPE_CHECKING:
    from actbench.data.columns import Column
    from actbench.data.sheets import Sheet

_KEYS = ("target", "scale", "ignore", "categorical", "max_categories", "missing", "drop_unlabelled", "decimal")
_NAMELESS = re.compile(r"|Unnamed: \d+")


@source(*text_suffixes(".csv", ".tsv"), keys=(*_KEYS, "delimiter", "encoding"))
def delimited(request: Request) -> Dataset:
    from actbench.data.sheets import read_delimited

    return _from_sheet(read_delimited(request), request.settings)


@source(".parquet", keys=_KEYS)
def parquet(request: Request) -> Dataset:
    from actbench.data.sheets import read_parquet

    return _from_sheet(read_parquet(request.path, request.settings.source), request.settings)


def _from_sheet(sheet: "Sheet", settings: DataSettings) -> Dataset:
    from actbench.data.columns import fit_columns, numbers_as_categories, read_column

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
    dataset = assemble({"train": examples}, settings, task, partial(fit_columns, columns))
    if (
        dataset.classes
        and labels.labels is None
        and (twins := numbers_as_categories(sheet, target, labels.values).doubt)
    ):
        warnings.append(f"{twins}, and are read as one class. To keep them apart, add it to data.categorical.")
    notes = dict(zip(used, dataset.columns, strict=True)) | {target: ColumnNote(labels.name, "target")}
    return replace(
        dataset,
        classes=tuple(spellings.get(label, label) for label in dataset.classes),
        columns=tuple(notes.get(index, ColumnNote(name, "ignored")) for index, name in enumerate(sheet.names)),
        warnings=(*warnings, *filter(None, [labels.doubt]), *dataset.warnings),
    )


def _read_target(sheet: "Sheet", index: int, settings: DataSettings, categorical: bool) -> tuple["Column", str | None]:
    """The target, and its task if the file declares it to be categories. The config's own word comes first."""
    from actbench.data.columns import read_column

    column = read_column(sheet, index, settings, categorical)
    wants_numbers = settings.task == "regression" or settings.head != "identity"
    if column.labels is not None or index not in sheet.categorical or wants_numbers:
        return column, None
    present = column.values[~column.missing]
    are_whole = ((present == np.round(present)) & (np.abs(present) < 2**53)).all()
    return column if are_whole else read_column(sheet, index, settings, categorical=True), "classification"
