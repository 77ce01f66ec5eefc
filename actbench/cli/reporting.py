"""Commands that read study folders. None of them loads JAX."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actbench.cli.common import Folder, print_report

if TYPE_CHECKING:
    from actbench.analysis.results import Analysis

TableFormat = Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json or latex.")]


def register(app: typer.Typer) -> None:
    for command in (status, report, export, publish, tensorboard, pool, diff):
        app.command()(command)


def status(folder: Folder) -> None:
    """Show how far a study has come, even while it runs."""
    from actbench.report.commands.status import status
    from actbench.store import StudyFolder

    print_report(status(StudyFolder(folder).read(), _width()))


def report(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json, latex or html.")] = "text",
) -> None:
    """Print a study's report."""
    from actbench.report import render
    from actbench.store import StudyFolder

    print_report(render(StudyFolder(folder).read(), format, _width()), format)


def export(
    folder: Folder, out: Annotated[Path | None, typer.Option(help="Where to write.", show_default="DIR/export")] = None
) -> None:
    """Write every table and figure as a file for a paper."""
    from actbench.report.export import paper, write_export

    print_report(write_export(_analysis(folder), out or folder / "export", paper))


def publish(folder: Folder, out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")]) -> None:
    """Copy a finished study for others to read, without its weights or this machine's paths."""
    from actbench.report.publishing import publish

    print_report(publish(folder, out))


def tensorboard(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="Where to write.", show_default="DIR/tensorboard")] = None,
) -> None:
    """Write the learning curves for TensorBoard."""
    from actbench.report.export import tensorboard, write_export

    print_report(write_export(_analysis(folder), out or folder / "tensorboard", tensorboard))


def pool(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Study folders.")],
    format: TableFormat = "text",
) -> None:
    """Rank activations across the models of several studies."""
    from actbench.report.several import pool

    print_report(pool(folders, format, _width()), format)


def diff(
    folder: Folder,
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="A study folder, or a CSV of model,activation,value.")],
    tolerance: Annotated[float | None, typer.Option(help="In the metric's units.", show_default="the margin")] = None,
    format: TableFormat = "text",
) -> None:
    """Check a study against another, or published figures. Exits 1 if a row disagrees."""
    from actbench.report.several import diff

    text, agrees = diff(folder, other, tolerance, format, _width())
    print_report(text, format)
    raise typer.Exit(0 if agrees else 1)


def _analysis(folder: Path) -> "Analysis":
    from actbench.analysis.results import Analysis
    from actbench.store import StudyFolder

    return Analysis(StudyFolder(folder).read())


def _width() -> int:
    return min(shutil.get_terminal_size().columns, 120)
