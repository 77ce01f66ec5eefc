"""Exports a study as a folder of files, such as the tables and figures for a paper."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from actbench.errors import local_path
from actbench.records import digest
from actbench.report import formats, latex, numbers
from actbench.report.charts import in_rows
from actbench.report.document import DATA, Document
from actbench.report.figure_options import FigureOptions
from actbench.report.privacy import Redactor, legend
from actbench.report.table import printable
from actbench.store.written import replace_own

File = tuple[str, bytes]
"""A file's path within the export, and its content."""


class Export(NamedTuple):
    """Files that hold only what may leave the machine. They are made as they are read."""

    command: str
    """The command that owns the files. No other replaces them."""
    files: Iterable[File]
    redactor: Redactor


def paper(document: Document, keep_names: bool = False, options: FigureOptions | None = None) -> Export:
    """Return the files for a paper, of a study or of a table of scores. `keep_names` is that of `Redactor`."""
    command, redactor = "export" if document.results.study else "judge --export", Redactor(keep_names)
    return Export(command, files_of(_public(document, redactor), options or FigureOptions()), redactor)


def _public(document: Document, redactor: Redactor) -> Document:
    results = document.results
    return Document(redactor.study(results.study) if results.study else redactor.table(results.table))


def files_of(document: Document, options: FigureOptions) -> Iterator[File]:
    """Yield the report in several formats, and each of its tables, charts and kinds of rows as a file of its own."""
    for format, suffix in (("html", "html"), ("md", "md"), ("json", "json"), ("latex", "tex")):
        yield f"report.{suffix}", formats.render(document, format).encode()
    yield "methods.txt", f"{document.methods}\n".encode()
    for kind in DATA:
        if rows := document.data(kind):
            yield f"data/{kind}.csv", formats.as_csv(rows).encode()
    taken: set[str] = set()
    for table in (table for tables in document.tables().values() for table in tables):
        yield f"{unique(f'tables/{slug(table.title)}', taken)}.tex", latex.render_table(table).encode()
    yield from _figures(document, options)


def _figures(document: Document, options: FigureOptions) -> Iterator[File]:
    """Yield each chart in each format, and a list of their titles and captions, which a paper sets in its own type."""
    from actbench.report.drawing import draw

    taken, captions = set[str](), []
    for figure in (figure for figures in document.figures.values() for figure in figures):
        lines = []
        for chart in figure.charts:
            stem = unique(f"{slug(figure.subject or 'scores')}/{slug(chart.name)}", taken)
            rows = in_rows([("", [chart])], options)
            yield from ((f"figures/{stem}.{format}", draw(rows, format)) for format in options.formats)
            lines.append(f"{stem}: {chart.title}")
        captions.append("".join(f"{printable(line)}\n" for line in (*lines, figure.caption)))
    if captions:
        yield "figures/captions.txt", "\n".join(captions).encode()


def write_export(export: Export, out: Path) -> str:
    """Write the files into `out` in place of the same command's earlier ones, and return a message for the user."""
    written, edited = replace_own(local_path(out), export.command, export.files)
    kept = f"You have edited these files of an earlier export, so they stay: {', '.join(edited)}\n" * bool(edited)
    return f"Wrote {numbers.count(written, 'file')} to {out}\n{kept}{legend(export.redactor)}"


def slug(text: str) -> str:
    """Make a name that any file system and `\\includegraphics` accept."""
    plain = re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")
    return plain if 0 < len(plain) <= 100 else f"{plain[:80]}{digest(text)}"


def unique(name: str, taken: set[str]) -> str:
    """Return the name, with a number if it is taken, and add the result to `taken`."""
    found, number = name, 1
    while found in taken:
        number += 1
        found = f"{name}-{number}"
    taken.add(found)
    return found
