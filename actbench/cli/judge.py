"""The `judge` command."""

from pathlib import Path
from typing import Annotated

import typer

from actbench.cli.streams import print_report, prose_width
from actbench.errors import InputError, local_path


def judge(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table with the columns activation, seed and score.")],
    baseline: Annotated[list[str], typer.Option(metavar="NAME...", help="The activations that the others must beat.")],
    margin: Annotated[str, typer.Option(metavar="X", help="The smallest difference that matters, such as 0.01 or 1%.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    higher_is_better: Annotated[
        bool, typer.Option("--higher-is-better", help="The score is an accuracy or the like. Give this or the next.")
    ] = False,
    lower_is_better: Annotated[
        bool, typer.Option("--lower-is-better", help="The score is a loss or an error.")
    ] = False,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Judge only such rows. May be repeated.")
    ] = None,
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
    settle_at: Annotated[str, typer.Option(metavar="N,N", help="A sequential design's counts, its cap last.")] = "",
    delimiter: Annotated[
        str | None, typer.Option(help="The character between the cells of a CSV file.", show_default="found")
    ] = None,
    decimal: Annotated[str, typer.Option(help="The decimal mark, . or ,")] = ".",
    encoding: str = "utf-8",
) -> None:
    """Give verdicts, and speed-ups over rungs, for scores that were trained elsewhere."""
    from actbench.judging import judged, typed_conditions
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
        where=typed_conditions(where or ()),
        missing_at_random=missing_at_random,
        unequal_budgets=unequal_budgets,
        in_shell=True,
    )
    document = Document(table)
    print_report(formats.render(document, format, prose_width()), format)
    if export:
        typer.echo(write_export(paper(document), export), err=True, nl=False)
