"""The `judge` command."""

from pathlib import Path
from typing import Annotated

import typer

from actbench.cli.streams import print_report, prose_width
from actbench.errors import InputError, local_path


def judge(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table of runs, or an export of W&B, MLflow or Optuna.")
    ],
    baseline: Annotated[list[str], typer.Option(metavar="NAME...", help="The activations that the others must beat.")],
    margin: Annotated[str, typer.Option(metavar="X", help="The smallest difference that matters, such as 0.01 or 1%.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    higher_is_better: Annotated[
        bool, typer.Option("--higher-is-better", help="The score is an accuracy or the like. Give this or the next.")
    ] = False,
    lower_is_better: Annotated[
        bool, typer.Option("--lower-is-better", help="The score is a loss or an error.")
    ] = False,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=COLUMN", help="The column of the activation, seed, score or so on. May be repeated."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Judge only such rows, or with != only the others. May be repeated."),
    ] = None,
    select_on: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Choose each arm's setting on this validation column.")
    ] = None,
    over: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN,...", help="The columns that tell those settings apart.")
    ] = None,
    select_by: Annotated[
        str | None,
        typer.Option(metavar="lowest|highest", help="The best value of the validation column.", show_default="found"),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN,...", help="Columns that vary between runs and change no result."),
    ] = None,
    keep_latest: Annotated[
        bool, typer.Option("--keep-latest", help="Of the runs that repeat a seed, judge the one that started last.")
    ] = False,
    missing_at_random: Annotated[
        bool,
        typer.Option("--missing-at-random", help="The seeds that an arm lacks were never run, or were lost by chance."),
    ] = False,
    unequal_budgets: Annotated[
        bool, typer.Option("--unequal-budgets", help="The runs are meant to differ in steps, FLOPs or parameters.")
    ] = False,
    format: Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json, latex or html.")] = "text",
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write every table and figure there.")] = None,
    alpha: float = 0.05,
    max_time_ratio: Annotated[
        float | None, typer.Option(help="A limit on step_seconds, against each baseline. There is none by default.")
    ] = None,
    diverged: Annotated[float | None, typer.Option(metavar="SCORE", help="The score of a run that has none.")] = None,
    diverged_state: Annotated[
        list[str] | None,
        typer.Option(metavar="STATE", help="Runs in this state, such as FAIL, diverged. May be repeated."),
    ] = None,
    settle_at: Annotated[str, typer.Option(metavar="N,N", help="A sequential design's counts, its cap last.")] = "",
    delimiter: Annotated[
        str | None, typer.Option(help="The character between the cells of a CSV file.", show_default="found")
    ] = None,
    decimal: Annotated[str, typer.Option(help="The decimal mark, . or ,")] = ".",
    encoding: str = "utf-8",
) -> None:
    """Give verdicts, and speed-ups over rungs, for scores that were trained elsewhere."""
    from actbench.judging import judged, typed_columns, typed_conditions
    from actbench.report import formats
    from actbench.report.document import Document
    from actbench.report.export import paper, write_export

    export = export and local_path(export, "--export")
    if higher_is_better == lower_is_better:
        raise InputError(
            "say which way the score improves, with exactly one of --higher-is-better (as for accuracy) and "
            "--lower-is-better (as for a loss or an error)"
        )
    rules = {"margin": margin, "alpha": alpha, "max_time_ratio": max_time_ratio, "settle_at": settle_at}
    reading = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    table = judged(
        file,
        [*baseline, *(more or ())],
        higher_is_better,
        diverged,
        rules,
        reading,
        columns=typed_columns(column or ()),
        **typed_conditions(where or ()),
        select_on=select_on,
        over=over,
        select_by=select_by,
        ignore=ignore,
        keep_latest=keep_latest,
        diverged_state=diverged_state,
        missing_at_random=missing_at_random,
        unequal_budgets=unequal_budgets,
        shell=["--format", format] * (format != "text") + ["--export", str(export)] * bool(export),
    )
    document = Document(table)
    print_report(formats.render(document, format, prose_width()), format)
    if export:
        typer.echo(write_export(paper(document), export), err=True, nl=False)
