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
    """Write report.md and report.html into the study folder. One that the user has edited is set aside."""
    from actbench.report import formats
    from actbench.report.document import Document
    from actbench.store.written import write_keeping_edits

    document = Document(study)
    write_keeping_edits(path, {f"report.{kind}": formats.render(document, kind).encode() for kind in ("md", "html")})
