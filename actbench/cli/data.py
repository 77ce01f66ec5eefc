"""The command that prepares data and shows how it was understood."""

import contextlib
import json
import shutil
import sys
from typing import Annotated

import typer

from actbench.cli.common import AsJson, ConfigFile, Overrides

Prepare = Annotated[bool, typer.Option("--prepare", help="First download and convert a TFDS data set.")]


def register(app: typer.Typer) -> None:
    app.command()(data)


def data(config: ConfigFile, prepare: Prepare = False, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show a study's splits, classes and columns as they were understood."""
    from actbench.cli.progress import showing_progress
    from actbench.config import load_config
    from actbench.data import load_dataset, prepare_dataset
    from actbench.data.describe import describe
    from actbench.report.commands.data import data_text

    loaded = load_config(config, overrides or ())
    settings = loaded.settings.data
    if not settings.names_file:
        loaded.load_plugins()
    if prepare:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
            prepare_dataset(settings, loaded.root)
    with showing_progress("reading"):
        found = describe(load_dataset(settings, loaded.root), settings.source)
    width = min(shutil.get_terminal_size().columns, 120)
    print(json.dumps(found, indent=2, allow_nan=False) if as_json else data_text(found, width))
