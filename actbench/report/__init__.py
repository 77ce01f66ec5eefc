"""Reports: score table -> findings -> document -> a format. Libraries load when they are used, and JAX never does."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from actbench.analysis.scores import ScoreTable
    from actbench.records import Study

FORMATS = ("csv", "html", "json", "latex", "md", "text")


def render(source: "Study | ScoreTable", format: str, width: int = 80) -> str:
    """Return a report.

    Args:
        source: A study's records, or a score table.
        format: One of `FORMATS`.
        width: The number of columns that the `text` format may take.
    """
    from actbench.report import formats
    from actbench.report.document import Document

    return formats.render(Document(source), format, width)


def leave_reports(study: "Study", path: Path) -> None:
    """Write report.md and report.html into the study folder."""
    from actbench.report import formats
    from actbench.report.document import Document
    from actbench.store import write_bytes

    document = Document(study)
    for format in ("md", "html"):
        write_bytes(path / f"report.{format}", formats.render(document, format).encode())
