"""Reads a user's file or DataFrame into a sheet of cells, and unpacks the dictionaries that W&B's API gives."""

import ast
import contextlib
import csv
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from actbench.config import DataSettings
from actbench.data.request import Request, refuse_disguised, text_suffixes
from actbench.data.sheets import Sheet, column_key, read_delimited, read_parquet
from actbench.errors import InputError

MOST_BYTES = 2**26
_MOST_CELLS = 2**24
_DICTIONARIES = ("config", "summary")
_MARKERS = ("seed", "state", "status", "config")
"""Names that tell an export's header from a title above it, as that of the activation's column does."""
_HEADER_WITHIN = 2**16
_CONSTANTS = {"true": "True", "false": "False", "null": None}


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """Lift the `csv` module's limit on a cell, which a W&B summary with histograms of gradients exceeds."""
    before = csv.field_size_limit(MOST_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def sheet_of_file(settings: DataSettings, activation: str) -> Sheet:
    """Read a file of scores. `activation` is the user's name for that column."""
    request, file = Request(settings, Path()), settings.source
    if not request.path.is_file():
        hint = ". For a study, `actbench export` writes its scores as data/scores.csv" * request.path.is_dir()
        raise InputError(f"{file}: no such file{hint}")
    if request.path.stat().st_size > MOST_BYTES:
        raise InputError(f"{file} is over {MOST_BYTES >> 20} MiB. A table of scores has one row for each run.")
    if request.suffix == ".parquet":
        return _unpacked(read_parquet(request.path, file))
    if request.suffix in text_suffixes(".jsonl", ".ndjson", ".json"):
        return _unpacked(_json_lines(request.read_text(), file))
    if request.suffix in text_suffixes(".csv", ".tsv", ".txt"):
        return _unpacked(_delimited(request, activation))
    refuse_disguised(file, request.path)
    raise InputError(f"{file}: scores are read from .csv, .tsv, .parquet and .jsonl files. Save it as one of those.")


def _delimited(request: Request, activation: str) -> Sheet:
    """Read a CSV file's cells as text, since any column may turn out to hold names or long seeds.

    No cell counts as missing yet, since `NA` may be an activation's name.
    """
    start = {column_key(cell) for cell in re.split(r'[,;|"\t\n]', next(request.text_parts(), "")[:_HEADER_WITHIN])}
    marker = next((name for name in (activation, *_MARKERS) if column_key(name) in start), activation)

    def read(as_text: Sequence[str]) -> Sheet:
        settings = request.settings.model_copy(update={"target": marker, "missing": (), "categorical": tuple(as_text)})
        return read_delimited(Request(settings, Path()), f"the column {marker!r}")

    return read(read(()).names)


def sheet_of_frame(frame: Any) -> Sheet:
    """Read a DataFrame, or whatever makes one. An index that has names counts as columns."""
    import pandas as pd

    try:
        frame = pd.DataFrame(frame)
        frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
    except (TypeError, ValueError):
        raise InputError(f"scores are a DataFrame or a file's path, not {type(frame).__name__}") from None
    # Columns on several levels are joined as Optuna joins them.
    names = ["_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns]
    columns = [column.astype(object).where(column.notna(), None).tolist() for _, column in frame.items()]
    return _unpacked(_sheet("the table", names, columns, lambda row: f"row {frame.index[row]}"))


def _json_lines(text: str, file: str) -> Sheet:
    def record_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{file}, line {number}: the key {repeated[0][:60]!r} stands twice. Keep one.")
        return dict(pairs)

    records, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line, object_pairs_hook=record_of)
            except InputError:
                raise
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{file}, line {number}: JSON Lines has one whole object on each line, and this is none. pandas "
                    "writes that with to_json(orient='records', lines=True)."
                )
            records.append(record)
            lines.append(number)
    if not records:
        raise InputError(f"{file} is empty")
    names = list(dict.fromkeys(name for record in records for name in record))
    return _sheet(
        file, names, [[record.get(name) for record in records] for name in names], lambda row: f"line {lines[row]}"
    )


def _sheet(file: str, names: list[str], columns: Sequence[Sequence[Any]], name_row: Callable[[int], str]) -> Sheet:
    """Cells are kept as text, which a mixed column needs and which loses no digit of a float."""

    def text(cell: object) -> str:
        return str(cell).encode(errors="replace").decode()  # JSON can spell half of a surrogate pair.

    cells = [
        pa.chunked_array([[None if cell is None else text(cell) for cell in column]], pa.string()) for column in columns
    ]
    return Sheet(file, [text(name).strip() for name in names], cells, name_row)


def _unpacked(sheet: Sheet) -> Sheet:
    """Replace `config` and `summary`, if they hold dictionaries, with a column such as `config.lr` for each key."""
    names: list[str] = []
    cells: list[pa.ChunkedArray] = []
    for index, (name, column) in enumerate(zip(sheet.names, sheet.cells, strict=True)):
        texts = [str(cell or "").strip() for cell in column.to_pylist()] if name.lower() in _DICTIONARIES else []
        if not (any(texts) and all(text[:1] in "{" for text in texts)):
            names.append(name)
            cells.append(column)
            continue
        records = [_record(text or "{}", name.lower(), sheet, index, row) for row, text in enumerate(texts)]
        keys = list(dict.fromkeys(key for record in records for key in record))
        if len(keys) * len(records) > _MOST_CELLS:
            raise InputError(f"{sheet.file}: column {name!r} has {len(keys):,} keys. Export only those that you need.")
        own = _sheet(sheet.file, keys, [[record.get(key) for record in records] for key in keys], sheet.place)
        names += own.names
        cells += own.cells
    return replace(sheet, names=names, cells=cells) if cells else sheet


def _record(text: str, name: str, sheet: Sheet, index: int, row: int) -> dict[str, str | None]:
    """Parse a dictionary as Python or JSON prints it. Nothing is evaluated, and `nan` needs no quotes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.Dict):
            return dict(_leaves(node, name))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise InputError(
        f"{sheet.locate(index, row)}: {text[:60]!r} is not a whole dictionary. A spreadsheet cuts long cells short, so "
        "use the file as it was exported."
    )


def _leaves(node: ast.expr, name: str) -> Iterator[tuple[str, str | None]]:
    """Yield each value under its dotted name, without images and histograms, which W&B marks with a `_type`."""
    match node:
        case ast.Dict(keys=keys, values=values):
            own = {
                str(key.value): value for key, value in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
            }
            for key, value in () if "_type" in own else own.items():
                yield from _leaves(value, f"{name}.{key}")
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np")), args=[value]):
            yield from _leaves(value, name)
        case ast.Constant(value=constant):
            yield name, None if constant is None else str(constant)
        case _:
            yield name, _CONSTANTS.get(text := ast.unparse(node), text)
