"""A table of scores as cells, from a CSV, Parquet or JSON Lines file or from a DataFrame."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from actbench.config import DataSettings
from actbench.data.request import Request, text_suffixes
from actbench.data.tables.delimited import read_delimited
from actbench.data.tables.sheet import Sheet, read_parquet
from actbench.data.unreadable import refuse_disguised
from actbench.errors import InputError

LABELS = ("activation", "seed", "model", "rung")
MOST_BYTES = 2**26


def sheet_of_file(settings: DataSettings) -> Sheet:
    """No cell counts as missing yet, since `NA` may be an activation's name."""
    changes = {"target": "activation", "categorical": LABELS, "missing": ()}
    request, file = Request(settings.model_copy(update=changes), Path()), settings.source
    if not request.path.is_file():
        hint = ". For a study, `actbench export` writes its scores as data/scores.csv" * request.path.is_dir()
        raise InputError(f"{file}: no such file{hint}")
    if request.path.stat().st_size > MOST_BYTES:
        raise InputError(f"{file} is over {MOST_BYTES >> 20} MiB. A table of scores has one row for each run.")
    if request.suffix == ".parquet":
        return read_parquet(request.path, file)
    if request.suffix in text_suffixes(".jsonl", ".ndjson", ".json"):
        return _json_lines(request.read_text(), file)
    if request.suffix in text_suffixes(".csv", ".tsv", ".txt"):
        return read_delimited(request)
    refuse_disguised(file, request.path)
    raise InputError(f"{file}: scores are read from .csv, .tsv, .parquet and .jsonl files. Save it as one of those.")


def sheet_of_frame(frame: Any) -> Sheet:
    """An index that has names counts as columns."""
    import pandas as pd

    try:
        frame = pd.DataFrame(frame)
        frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
    except (TypeError, ValueError):
        raise InputError(f"scores are a DataFrame or a file's path, not {type(frame).__name__}") from None
    columns = [column.astype(object).where(column.notna(), None).tolist() for _, column in frame.items()]
    return _sheet("the table", list(map(str, frame.columns)), columns, lambda row: f"row {frame.index[row]}")


def _json_lines(text: str, file: str) -> Sheet:
    records, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{file}, line {number}: JSON Lines has one whole object on each line, and this is none"
                )
            records.append(record)
            lines.append(number)
    names = list(dict.fromkeys(name for record in records for name in record))
    return _sheet(
        file, names, [[record.get(name) for record in records] for name in names], lambda row: f"line {lines[row]}"
    )


def _sheet(file: str, names: list[str], columns: Sequence[Sequence[Any]], place: Callable[[int], str]) -> Sheet:
    """Cells are kept as text, which a mixed column needs and which loses no digit of a float."""
    cells = [
        pa.chunked_array([[None if cell is None else str(cell) for cell in column]], pa.string()) for column in columns
    ]
    return Sheet(file, [name.strip() for name in names], cells, place)
