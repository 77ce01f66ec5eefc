"""Exports a study as a folder of files: tables and figures for a paper, or learning curves for TensorBoard."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from actbench.errors import InputError
from actbench.records import Curves, digest
from actbench.report import formats, latex, numbers
from actbench.report.document import DATA, Document
from actbench.store import write_bytes

File = tuple[str, bytes]
"""A file's path within the export, and its content."""
_INDEX = ".actbench-export"


def paper(document: Document) -> Iterator[File]:
    """Yield the report in several formats, and each of its tables, charts and kinds of rows as a file of its own."""
    from actbench.report.drawing import draw

    for format, suffix in (("html", "html"), ("md", "md"), ("json", "json"), ("latex", "tex")):
        yield f"report.{suffix}", formats.render(document, format).encode()
    yield "methods.txt", f"{document.methods}\n".encode()
    for kind in DATA:
        if rows := document.data(kind):
            yield f"data/{kind}.csv", formats.as_csv(rows).encode()
    taken: set[str] = set()
    for table in (table for tables in document.tables().values() for table in tables):
        yield f"{_unique(f'tables/{_slug(table.title)}', taken)}.tex", latex.render_table(table).encode()
    for figure in (figure for figures in document.figures.values() for figure in figures):
        for chart in figure.charts:
            stem = _unique(f"figures/{_slug(figure.subject or 'scores')}/{_slug(chart.name)}", taken)
            yield from ((f"{stem}.{format}", draw(chart, format)) for format in ("pdf", "svg"))


def tensorboard(document: Document) -> Iterator[File]:
    """Yield one event file for each finished run, under `model/activation/stage/`."""
    names: dict[tuple[str, str], str] = {}
    taken: set[str] = set()
    with tempfile.TemporaryDirectory() as scratch:
        for run in document.results.table.rows:
            if (record := run.record) and run.status != "crashed" and record.curves.step:
                key = run.arm.setting, run.arm.activation
                if key not in names:
                    names[key] = _unique("/".join(map(_slug, key)), taken)
                name = _unique(f"{names[key]}/{run.stage}/rate-{record.learning_rate:.3g}-seed-{run.seed}", taken)
                yield f"{name}/events.out.tfevents.0.actbench", _events(record.curves, Path(scratch, "events"))


def write_export(files: Iterable[File], out: Path) -> str:
    """Write the files into `out`, and return a message for the user.

    The files of an earlier export are deleted first, so that no stale figure remains.
    """
    index = out / _INDEX
    try:
        if out.exists() and not index.is_file() and (out.is_file() or any(out.iterdir())):
            raise InputError(f"{out} is not empty and is not an earlier export. Choose another --out.")
        for name in index.read_text(encoding="utf-8").splitlines() if index.is_file() else ():
            if out.resolve() in (out / name).resolve().parents:
                (out / name).unlink(missing_ok=True)
        write_bytes(index, b"")
        written = 0
        with index.open("a", buffering=1, encoding="utf-8") as listing:
            for name, content in files:
                listing.write(f"{name}\n")
                write_bytes(out / name, content)
                written += 1
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    return f"Wrote {numbers.count(written, 'file')} to {out}\n"


def _events(curves: Curves, scratch: Path) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    series = {"train/loss": curves.train_loss}
    series |= {f"val/{name}": values for name, values in curves.val.items()}
    series |= {f"knobs/{path}": values for path, values in curves.knobs.items()}
    writer = RecordWriter(str(scratch))
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for index, step in enumerate(curves.step):
        values = [{"tag": tag, "simple_value": found[index]} for tag, found in series.items() if index < len(found)]
        writer.write(Event(step=step, summary={"value": values}).SerializeToString())
    writer.close()
    return scratch.read_bytes()


def _slug(text: str) -> str:
    """Make a name that any file system and `\\includegraphics` accept."""
    slug = re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")
    return slug if 0 < len(slug) <= 100 else f"{slug[:80]}{digest(text)}"


def _unique(name: str, taken: set[str]) -> str:
    found, number = name, 1
    while found in taken:
        number += 1
        found = f"{name}-{number}"
    taken.add(found)
    return found
