"""This module reads the cells of a table from a CSV, TSV or Parquet file. `columns` then gives them their types."""

import base64
import contextlib
import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from actbench.config import DataSettings
from actbench.data.memory import check_host
from actbench.data.request import Request
from actbench.errors import InputError, brief

_BYTES_PER_CELL = 24
"""The memory that a Parquet cell needs at the peak of loading: as it was read, as float64, and as a feature."""
DELIMITERS = ",;\t|"
_HEADER_WITHIN = 200
"""The header is looked for in this many lines."""
SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum|average|avg|mean|median|std|std[ ._]*dev|standard deviation)\.?:?( ?[(±].*)?",
    re.IGNORECASE,
)
"""The labels of a row that sums up others."""
STATISTIC = re.compile(
    r"(min(imum)?|max(imum)?|count|n|sd|sem?|stderr|var(iance)?|ci|all|overall|\d+%)\.?:?",
    re.IGNORECASE,
)
"""More such labels, which may also be names, as `Max` and `SD` are."""
_MOST_SUMMARIES = 12
_COPIES = 5
"""The memory that a delimited file needs at the peak of loading, in multiples of its size."""


def column_key(name: str) -> str:
    """Return a column's name in a form that ignores case and spacing."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Sheet:
    """A table as its file holds it, with one array of cells for each column."""

    file: str
    names: Sequence[str]
    cells: Sequence[pa.ChunkedArray]
    place: Callable[[int], str]
    """A function that says where a row is in the file, such as `line 12`. It may read the file again."""
    warnings: tuple[str, ...] = ()
    categorical: frozenset[int] = frozenset()
    """The indices of the columns that the file itself declares to be categories."""

    def locate(self, column: int, row: int) -> str:
        """Say where a cell is, for a message."""
        return f"{self.file}, {self.place(row)}, column {self.names[column]!r}"

    def find(self, name: str, setting: str) -> int:
        """Return the index of the one column called `name`. `setting` is the config key that an error blames."""
        exact = [index for index, other in enumerate(self.names) if other == name]
        found = exact or [index for index, other in enumerate(self.names) if column_key(other) == column_key(name)]
        # pandas has this name for a column that has none.
        found = found or [index for index, other in enumerate(self.names) if not other and name == f"Unnamed: {index}"]
        if len(found) > 1:
            raise InputError(f"{setting}: {self.file} has {len(found)} columns named {name!r}. Rename all but one.")
        if not found:
            raise InputError(f"{setting}: {self.file} has no column {name!r}. {self.listing}")
        return found[0]

    @property
    def listing(self) -> str:
        """A sentence that lists the columns, for a message."""
        shown = [repr(name[:60]) for name in self.names]
        return f"Its header has: {', '.join([*shown[:25], '...', *shown[-5:]] if len(shown) > 31 else shown)}."


def read_parquet(path: Path, file: str) -> Sheet:
    """Read the Parquet file at `path`, which messages call `file`."""
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as parquet:
            check_host(file, _BYTES_PER_CELL * parquet.metadata.num_rows * parquet.metadata.num_columns)
            table, metadata = parquet.read(), parquet.metadata.metadata or {}
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file ({brief(error)})") from None
    # pandas saves a nameless index under this name.
    names = ["" if name.startswith("__index_level_") else name.strip() for name in table.column_names]
    declared = set(_declared_categories(table.schema, metadata))
    categorical = frozenset(index for index, name in enumerate(table.column_names) if name in declared)
    return Sheet(file, names, table.columns, lambda row: f"row {row + 1}", categorical=categorical)


def _declared_categories(schema: pa.Schema, metadata: Mapping[bytes, bytes]) -> Iterator[str]:
    """Yield the columns that the writer's metadata calls categories. Arrow itself restores only those of text."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        for column in schema.pandas_metadata["columns"]:
            if column["pandas_type"] == "categorical":
                yield str(column.get("field_name", column["name"]))
    with contextlib.suppress(KeyError, ValueError, OSError):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
        yield from (field.name for field in written if pa.types.is_dictionary(field.type))


@dataclass(frozen=True)
class _Row:
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_delimited(request: Request, target: str | None = None) -> Sheet:
    """Read a CSV or TSV file, without its empty rows.

    Cells are numbers or text, and null where they are spelled exactly as an entry of `data.missing`. `target` is what
    a message calls the column that marks the header, if the user did not name it in `data.target`.
    """
    settings, file = request.settings, request.settings.source
    request.check_memory(_COPIES)
    text = request.read_text()
    delimiter, header, titles = _find_header(text, request, target or f"data.target ({settings.target!r})")

    def rows(text: str, strict: bool = False) -> Iterator[_Row]:
        return islice(_rows(text, delimiter, file, strict), titles + 1, None)

    def check_rows() -> None:
        for row in rows(text, strict=True):
            if len(row.cells) != len(header.cells):
                raise InputError(_ragged(request, row, header, delimiter))

    header_end = len("".join(islice(_lines(text), header.last_line)).removesuffix("\n"))
    try:
        table, may_hide_rows = _parse(text[header_end:], header.cells, delimiter, settings)
    except pa.ArrowException as error:
        check_rows()
        raise InputError(f"cannot read {file}: {brief(error)}") from None
    if not table.num_rows:
        raise InputError(f"{file} has a header and no rows")
    if may_hide_rows:
        check_rows()
    _refuse_summary(table, file)

    def place(row: int) -> str:
        found = next(islice(rows(request.read_text()), row, None), None)
        return f"line {found.line}" if found else f"row {row + 1}"

    if (repeat := _repeated_header(table, header.cells)) is not None:
        raise InputError(
            f"{file}, {place(repeat)} repeats the header, as when files are joined. Remove each such line, and check "
            "that the columns below it are in the order of the first."
        )
    note = f"{file}: line {header.line} is taken as the header, and the lines above it are skipped."
    return Sheet(file, header.cells, table.columns, place, (note,) if titles else ())


def _parse(body: str, names: list[str], delimiter: str, settings: DataSettings) -> tuple[pa.Table, bool]:
    """Parse the rows after the header. Return them, and whether some row spans several lines.

    The caller must check such rows, because Arrow lets an unclosed quote swallow the rows that follow it.
    """
    keys, has_quotes = [str(index) for index in range(len(names))], '"' in body
    # A column that may hold labels keeps its spelling, which tells `1.1` from `1.10`.
    labels = {
        column_key(name) for name in (settings.target or "", *filter(None, [settings.group]), *settings.categorical)
    }
    may_be_numbers = {key for key, name in zip(keys, names, strict=True) if column_key(name) not in labels}
    as_text = dict.fromkeys(keys, pa.string())

    def read(text: str, types: dict[str, pa.DataType]) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader((text or "\n").encode()),
            pyarrow.csv.ReadOptions(column_names=keys, block_size=2**22),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=["", *settings.missing],
                strings_can_be_null=True,
                decimal_point=settings.decimal,
            ),
        )

    table = None
    # A clean file takes this fast path, on which columns that start as numbers are parsed straight to float64.
    with contextlib.suppress(pa.ArrowInvalid):
        start = read(body[: body.rfind("\n", 0, 2**16) + 1], {})
        numeric = [each.name for each in start.schema if each.type in (pa.int64(), pa.float64())]
        table = read(body, as_text | dict.fromkeys(may_be_numbers.intersection(numeric), pa.float64()))
    if table is None or _may_have_empty_rows(table):
        body = re.sub(rf'\n(?:[ \t{re.escape(delimiter)}]|"")*+(?=\n|\Z)', "", body)
        table = read(body, as_text)
    return table, has_quotes and table.num_rows != body.count("\n") - body.endswith("\n")


def _may_have_empty_rows(table: pa.Table) -> bool:
    rows = None
    for cells in sorted(table.columns, key=lambda cells: cells.type == pa.string()):
        cells = cells if rows is None else cells.take(rows)
        blank = (
            pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(True)
            if cells.type == pa.string()
            else cells.is_null()
        )
        rows = np.flatnonzero(blank.to_numpy()) if rows is None else rows[blank.to_numpy()]
        if not len(rows):
            return False
    return True


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _rows(text: str, delimiter: str, file: str, strict: bool = False) -> Iterator[_Row]:
    """Yield the rows that are not empty, with their cells trimmed."""
    reader, line = csv.reader(_lines(text), delimiter=delimiter, strict=strict), 1
    try:
        for cells in reader:
            row = _Row(line, reader.line_num, [cell.strip().strip('"').strip() for cell in cells])
            line = reader.line_num + 1
            if row.filled:
                yield row
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: a quote is not closed where its cell ends ({error})") from None


def _find_header(text: str, request: Request, wanted: str) -> tuple[str, _Row, int]:
    """Return the delimiter, the header, and the number of title rows above it.

    The header is the first row that names the target, if every row above it is narrower. Else it is the first row.
    """
    settings = request.settings
    head = "".join(islice(_lines(text), _HEADER_WITHIN))
    target = column_key(settings.target or "")
    named, first = [], []
    for delimiter in settings.delimiter or DELIMITERS:
        rows = list(_rows(head, delimiter, settings.source))
        first += [(delimiter, row, 0) for row in rows[:1]]
        for index, row in enumerate(rows):
            if target and row.filled > 1 and target in map(column_key, row.cells):
                if all(above.filled < row.filled for above in rows[:index]):
                    named.append((delimiter, row, index))
                break
    if not first:
        raise InputError(f"{settings.source} is empty, or has no header in its first {_HEADER_WITHIN} lines")
    delimiter, header, titles = max(named or first, key=lambda found: (-found[2], found[1].filled))
    if len(header.cells) < 2:
        raise InputError(
            f"{settings.source}, line {header.line}: the header {header.cells[0][:60]!r} has one column, and no "
            f"header names {wanted}. Check that name, set data.delimiter, or remove any title."
        )
    return delimiter, header, titles


def _ragged(request: Request, row: _Row, header: _Row, delimiter: str) -> str:
    message = (
        f"{request.settings.source}, line {row.line}: a ragged row. It has {len(row.cells)} "
        f"{'cell' if len(row.cells) == 1 else 'cells'}, and the header on line {header.line} has {len(header.cells)}."
    )
    if len(row.cells) < len(header.cells):
        return f"{message} Give a missing value an empty cell, or remove the line if it is no data."
    decimal_comma = ", such as a number with a decimal comma" if delimiter == "," else ""
    return f"{message} Name every column, and quote any cell that holds {delimiter!r}{decimal_comma}."


def _refuse_summary(table: pa.Table, file: str) -> None:
    """Refuse last rows with words such as `Total`, or `mean` and `max`, that no other row has. They are summaries."""
    for cells in (cells for cells in table.columns if cells.type == pa.string()):
        for count, word in enumerate(map(str, reversed(cells[-_MOST_SUMMARIES:].to_pylist())), 1):
            is_summary = SUMMARY.fullmatch(word.strip())
            if not (is_summary or STATISTIC.fullmatch(word.strip())) or pc.sum(pc.equal(cells, word)).as_py() > 1:
                break
            if is_summary:
                rows = "the last row is" if count == 1 else f"the last {count} rows begin with one that is"
                raise InputError(f"{file}: {rows} marked {word!r}, so it is a summary. Remove every such row.")


def _repeated_header(table: pa.Table, names: Sequence[str]) -> int | None:
    """Return the first row whose cells are the header's names, in any order."""
    texts, trimmed = [cells for cells in table.columns if cells.type == pa.string()], ' \t"\ufeff'
    if not texts:
        return None
    is_name = pc.is_in(pc.utf8_trim(texts[0], trimmed), pa.array([name for name in names if name], pa.string()))
    for row in np.flatnonzero(is_name.to_numpy())[:100].tolist():
        cells = (column[row].cast(pa.string()).as_py() or "" for column in table.columns)
        if sorted(cell.strip(trimmed) for cell in cells) == sorted(names):
            return row
    return None
