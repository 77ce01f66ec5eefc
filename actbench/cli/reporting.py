"""Commands that read study folders. None of them loads JAX."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A study folder.")]


def register(app: typer.Typer) -> None:
    for command in (status, report):
        app.command()(command)


def status(folder: Folder) -> None:
    """Show how far a study has come. It may still be running."""
    from actbench.report.status import status
    from actbench.store import StudyFolder

    sys.stdout.write(status(StudyFolder(folder).read(), _width()))


def report(
    folder: Folder, format: Annotated[str, typer.Option(help="text, md, csv, json, latex or html.")] = "text"
) -> None:
    """Print a study's report."""
    from actbench.report import render
    from actbench.store import StudyFolder

    sys.stdout.write(render(StudyFolder(folder).read(), format, _width()))


def _width() -> int:
    return min(shutil.get_terminal_size().columns, 120)
