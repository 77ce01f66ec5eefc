"""A table's cells as the file gives them, and the Parquet reader."""

import base64
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from actbench.data.memory import check_host
from actbench.data.mends import mended
from actbench.errors import InputError, brief

_BYTES_PER_CELL = 24
"""At the peak of loading: the cell as read, as float64, and as a feature."""


def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Sheet:
    file: str
    names: Sequence[str]
    cells: Sequence[pa.ChunkedArray]
    place: Callable[[int], str]
    """Where a row is in the file, such as `line 12`. It may be slow."""
    warnings: tuple[str, ...] = ()
    categorical: frozenset[int] = frozenset()
    """The columns that the file itself declares to be categories."""

    def locate(self, column: int, row: int) -> str:
        return f"{self.file}, {self.place(row)}, column {self.names[column]!r}"

    def find(self, name: str, setting: str) -> int:
        """The index of the one column that a setting names."""
        exact = [index for index, other in enumerate(self.names) if other == name]
        found = exact or [index for index, other in enumerate(self.names) if column_key(other) == column_key(name)]
        if len(found) > 1:
            raise InputError(f"{setting}: {self.file} has {len(found)} columns named {name!r}. Rename all but one.")
        if not found:
            raise InputError(f"{setting}: {self.file} has no column {name!r}. {self.listing}")
        return found[0]

    @property
    def listing(self) -> str:
        shown = [repr(name[:60]) for name in self.names]
        return f"Its header has: {', '.join([*shown[:25], '...', *shown[-5:]] if len(shown) > 31 else shown)}."


def read_parquet(path: Path, file: str) -> Sheet:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as parquet:
            check_host(file, _BYTES_PER_CELL * parquet.metadata.num_rows * parquet.metadata.num_columns)
            table, metadata = parquet.read(), parquet.metadata.metadata or {}
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file ({brief(error)})") from None
    # pandas saves a nameless index under this name.
    names = ["" if name.startswith("__index_level_") else name.strip() for name in table.column_names]
    declared = set(_declared_categories(table.schema, metadata)) if mended() else set()
    categorical = frozenset(index for index, name in enumerate(table.column_names) if name in declared)
    return Sheet(file, names, table.columns, lambda row: f"row {row + 1}", categorical=categorical)


def _declared_categories(schema: pa.Schema, metadata: Mapping[bytes, bytes]) -> Iterator[str]:
    """Arrow restores a dictionary only if it holds text. Other categories are known from the writer's metadata."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        for column in schema.pandas_metadata["columns"]:
            if column["pandas_type"] == "categorical":
                yield str(column.get("field_name", column["name"]))
    with contextlib.suppress(KeyError, ValueError, OSError):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
        yield from (field.name for field in written if pa.types.is_dictionary(field.type))
