"""The options of the commands that export figures. `report.figure_options.FigureOptions.of` reads their values."""

from functools import partial
from typing import Annotated, Any

import typer

_option = partial(typer.Option, rich_help_panel="Exported figures")
_FORMATS: dict[str, Any] = {
    "metavar": "NAME,...",
    "help": "The figures' formats: any of pdf, svg and png (300 dpi).",
    "show_default": "pdf,svg",
}

Formats = Annotated[list[str] | None, _option("--format", "--figure-format", **_FORMATS)]
FigureFormats = Annotated[list[str] | None, _option("--figure-format", **_FORMATS)]
"""`Formats` for a command whose `--format` is that of its report."""
Size = Annotated[
    str | None,
    _option(
        "--size",
        metavar="WIDTH[xHEIGHT]",
        help="Each figure's size: column (3.25in), page (6.75in), or lengths such as 8cm, 234pt or 3.25x2in. Text "
        "keeps its size, so a figure whose rows or legend need more height gets it.",
        show_default="3.5in",
    ),
]
Titles = Annotated[bool, _option("--titles/--no-titles", help="Whether each figure has its title above it.")]
