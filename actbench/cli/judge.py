"""The `judge` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from actbench.cli import figures
from actbench.cli.streams import print_report, prose_width
from actbench.errors import InputError, local_path

_rule = partial(typer.Option, rich_help_panel="Deciding")
_rows = partial(typer.Option, rich_help_panel="Reading the table")
_tuning = partial(typer.Option, rich_help_panel="Choosing each arm's setting")
_gaps = partial(typer.Option, rich_help_panel="Diverged, missing and unequal runs")
_output = partial(typer.Option, rich_help_panel="Output")


def judge(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A table with a row for each run, or an export of W&B, MLflow or Optuna."),
    ],
    baseline: Annotated[list[str], _rule(metavar="NAME...", help="The activations that the others must beat.")],
    margin: Annotated[str, _rule(metavar="X", help="The smallest difference that matters, such as 0.01 or 1%.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    higher_is_better: Annotated[
        bool, _rule("--higher-is-better", help="The score is an accuracy or the like.")
    ] = False,
    lower_is_better: Annotated[bool, _rule("--lower-is-better", help="The score is a loss or an error.")] = False,
    alpha: Annotated[float, _rule(metavar="X", help="The significance level.")] = 0.05,
    max_time_ratio: Annotated[
        float | None, _rule(metavar="X", help="A limit on step_seconds, relative to each baseline.")
    ] = None,
    settle_at: Annotated[
        str,
        _rule(metavar="N,...", help="The counts of seeds at which a sequential design could stop, with its cap last."),
    ] = "",
    column: Annotated[
        list[str] | None, _rows(metavar="NAME=COLUMN", help="Your name for a column, as in score=val/loss.")
    ] = None,
    where: Annotated[
        list[str] | None, _rows(metavar="COLUMN=VALUE", help="Judge only such rows, or with != only the others.")
    ] = None,
    ignore: Annotated[
        list[str] | None, _rows(metavar="COLUMN,...", help="Columns that vary between runs and change no result.")
    ] = None,
    keep_latest: Annotated[
        bool, _rows("--keep-latest", help="Of the runs that repeat a seed, judge the one that started last.")
    ] = False,
    delimiter: Annotated[
        str | None, _rows(metavar="CHARACTER", help="What separates the cells.", show_default="read from the header")
    ] = None,
    decimal: Annotated[
        str, _rows(metavar="MARK", help="The decimal mark: point or comma.", show_default="point")
    ] = ".",
    encoding: Annotated[str, _rows(metavar="NAME", help="The file's encoding.")] = "utf-8",
    select_on: Annotated[
        str | None, _tuning(metavar="COLUMN", help="The validation column whose mean over seeds chooses the setting.")
    ] = None,
    over: Annotated[
        list[str] | None, _tuning(metavar="COLUMN,...", help="The columns that tell the settings apart, such as lr,wd.")
    ] = None,
    select_by: Annotated[
        str | None,
        _tuning(metavar="END", help="Which value of that column is best: lowest or highest.", show_default="inferred"),
    ] = None,
    diverged: Annotated[
        float | None, _gaps(metavar="SCORE", help="The score of a run that has none: that of a constant predictor.")
    ] = None,
    diverged_state: Annotated[
        list[str] | None, _gaps(metavar="STATE", help="Count the runs in this state, such as FAIL, as diverged.")
    ] = None,
    missing_at_random: Annotated[
        bool, _gaps("--missing-at-random", help="The seeds that an arm lacks were never run, or were lost by chance.")
    ] = False,
    unequal_budgets: Annotated[
        bool, _gaps("--unequal-budgets", help="The runs are meant to differ in steps, FLOPs or parameters.")
    ] = False,
    format: Annotated[str, _output(metavar="NAME", help="The format: text, md, csv, json, latex or html.")] = "text",
    export: Annotated[Path | None, _output(metavar="DIR", help="Also write every table and figure there.")] = None,
    figure_format: figures.FigureFormats = None,
    size: figures.Size = None,
    titles: figures.Titles = True,
) -> None:
    """Give findings for runs that were trained elsewhere.

    FILE is CSV, TSV, Parquet or JSON Lines, with the columns activation, seed and score. It may also have model,
    dataset, rung, flops, steps, params, step_seconds, state and diverged. Give exactly one of --higher-is-better and
    --lower-is-better. If a metric column names each task's own metric, a task whose metric improves the other way by
    its name, as rmse does among accuracies, is judged that way.
    """
    from actbench.judging import judged, typed_columns, typed_conditions
    from actbench.report import formats
    from actbench.report.document import Document
    from actbench.report.export import paper, write_export
    from actbench.report.figure_options import FigureOptions

    export, options = export and local_path(export, "--export"), FigureOptions.of(figure_format, size, titles)
    drawn = [word for name in figure_format or () for word in ("--figure-format", name)]
    drawn += ["--size", str(size)] * (size is not None) + ["--no-titles"] * (not titles)
    if drawn and not export:
        raise InputError(f"{drawn[0]} applies to the figures that --export writes, so give --export DIR too")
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
        shell=["--format", format] * (format != "text") + ["--export", str(export), *drawn] * bool(export),
    )
    document = Document(table)
    print_report(formats.render(document, format, prose_width()), format)
    if export:
        typer.echo(write_export(paper(document, options=options), export), err=True, nl=False)
