"""The Typer application with all commands. Each imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

import actbench
from actbench.cli import lab, reporting, studies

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


for _command in (
    *(studies.plan, studies.run, studies.profile, studies.look, studies.list_names),
    *(reporting.status, reporting.report, reporting.export, reporting.publish, reporting.tensorboard),
    *(reporting.pool, reporting.diff, reporting.judge, studies.data),
    *(lab.check, lab.inspect, lab.probe, lab.design, studies.search),
):
    app.command({"look": "test", "list_names": "list"}.get(_command.__name__))(_command)
