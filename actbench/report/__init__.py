"""Tables, figures and pages. Formats load their libraries when they are used, and none loads JAX."""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from actbench.errors import unknown

if TYPE_CHECKING:
    from actbench.analysis.results import Analysis
    from actbench.records import Study

FORMATS = tuple(module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("formats"))]))
"""The names of the output formats. Each is a module in `formats` with a function `render(results, width)`."""


def render(study: "Study", format: str, width: int | None = None) -> str:
    """The study's report. `width` is the number of columns that text may take, 80 unless given."""
    from actbench.analysis.results import Analysis

    return render_results(Analysis(study), format, width)


def render_results(results: "Analysis", format: str, width: int | None = None) -> str:
    """Like `render`, but from an existing analysis, so that several formats can share its computations."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    return importlib.import_module(f"actbench.report.formats.{format}").render(results, width or 80)


def leave_reports(study: "Study", path: Path) -> None:
    """Write report.md and report.html into the study folder."""
    from actbench.analysis.results import Analysis
    from actbench.store import write_bytes

    results = Analysis(study)
    for format in ("md", "html"):
        write_bytes(path / f"report.{format}", render_results(results, format).encode())
