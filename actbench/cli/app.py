"""The Typer application with all commands. Each imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

import actbench
from actbench.cli import data, design, judging, lab, reporting, search, studies

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(asked: bool) -> None:
    if asked:
        print(f"actbench {actbench.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Has this activation earned its place in my model?"""


studies.register(app)
reporting.register(app)
judging.register(app)
data.register(app)
lab.register(app)
design.register(app)
search.register(app)
