"""The main table as tidy CSV: one row per arm and stage, one column per variable."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from actbench.analysis.results import Analysis
from actbench.report import rows


def render(results: Analysis, width: int) -> str:
    return write(rows.arms(results))


def write(nested: Iterable[rows.Row]) -> str:
    """Flatten the rows and return them as CSV. A missing value is an empty cell."""
    flat = [rows.flat(row) for row in nested]
    header = list(dict.fromkeys(name for row in flat for name in row))
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows([header, *([_inert(row.get(name)) for name in header] for row in flat)])
    return stream.getvalue()


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
