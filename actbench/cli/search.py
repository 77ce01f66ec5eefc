"""The `search` command."""

import shutil
from typing import Annotated

import typer

from actbench.cli.common import AsJson, ConfigFile, Out, Overrides, study_folder
from actbench.cli.studies import Executor


def search(
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    executor: Annotated[Executor, typer.Option(help="Where the runs train.")] = Executor.LOCAL,
    as_json: AsJson = False,
) -> None:
    """Search a grammar for activations, and write the config that judges the finalists on fresh seeds."""
    from actbench.cli.progress import showing_progress
    from actbench.config import load_config
    from actbench.report.commands.lab import as_json as json_text
    from actbench.report.commands.search import search_text
    from actbench.store.search import SearchFolder

    loaded, folder = load_config(config, overrides or ()), SearchFolder(study_folder(config, out))
    from actbench.search.searching import search as climb

    with showing_progress() as progress:
        found = climb(loaded, folder, progress, executor.prepare())
    print(json_text(found) if as_json else search_text(found, folder.config, shutil.get_terminal_size().columns))


def register(app: typer.Typer) -> None:
    app.command()(search)
