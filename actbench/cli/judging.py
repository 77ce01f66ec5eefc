"""The `judge` command, which loads no JAX."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from actbench.cli.common import print_report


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


def register(app: typer.Typer) -> None:
    app.command()(judge)
