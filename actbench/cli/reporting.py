"""The commands that read study folders or tables of scores. None of them loads JAX."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actbench.cli.common import Folder, print_report

if TYPE_CHECKING:
    from actbench.analysis.results import Analysis


TableFormat = Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json or latex.")]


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


def judge(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table with the columns activation, seed and score.")],
    baseline: Annotated[list[str], typer.Option(metavar="NAME...", help="The activations that the others must beat.")],
    margin: Annotated[str, typer.Option(metavar="X", help="The smallest difference that matters, such as 0.01 or 1%.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    lower_is_better: Annotated[
        bool, typer.Option("--lower-is-better", help="The score is a loss or an error.")
    ] = False,
    format: Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json, latex or html.")] = "text",
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write every table and figure there.")] = None,
    alpha: float = 0.05,
    max_time_ratio: Annotated[float, typer.Option(help="The limit on step_seconds, against each baseline.")] = 1.25,
    diverged: Annotated[float | None, typer.Option(metavar="SCORE", help="The score of a run that has none.")] = None,
    settle_at: Annotated[str, typer.Option(metavar="N,N", help="A sequential design's counts, its cap last.")] = "",
    delimiter: Annotated[str | None, typer.Option(help="Of a CSV file.", show_default="found")] = None,
    decimal: Annotated[str, typer.Option(help="The decimal mark, . or ,")] = ".",
    encoding: str = "utf-8",
) -> None:
    """Give verdicts, and speed-ups over rungs, for scores that were trained elsewhere."""
    from actbench.judging import judged
    from actbench.report import render_results
    from actbench.report.export import paper, write_export

    rules = {"margin": margin, "alpha": alpha, "max_time_ratio": max_time_ratio, "settle_at": settle_at}
    reading = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    results = judged(file, [*baseline, *(more or ())], not lower_is_better, diverged, rules, reading)
    print_report(render_results(results, format, min(shutil.get_terminal_size().columns, 120)), format)
    if export:
        typer.echo(write_export(results, export, paper), err=True, nl=False)
