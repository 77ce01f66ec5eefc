"""The commands that prepare data, plan, train, profile and test a study, search for activations, and list names."""

import contextlib
import enum
import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actbench.cli.common import AsJson, ConfigFile, Folder, Out, Overrides, print_report, study_folder

if TYPE_CHECKING:
    from actbench.api import Results


class Executor(enum.StrEnum):
    LOCAL = "local"
    RAY = "ray"
    SLURM = "slurm"

    def prepare(self) -> str:
        """Return the executor's name. For a cluster, first restrict JAX to the CPU to leave accelerators to workers."""
        if self is not Executor.LOCAL:
            import jax

            jax.config.update("jax_platforms", "cpu")  # Not JAX_PLATFORMS, which the workers would inherit.
        return self.value


def plan(config: ConfigFile, out: Out = None, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show each arm's size and how many runs are new, without training. A ladder's rungs are timed briefly."""
    from actbench import api
    from actbench.cli.progress import showing_progress
    from actbench.report.commands.plan import plan_json, plan_text

    with showing_progress():
        left, rungs = api.outlook(config, study_folder(config, out), overrides or ())
    found = (left.study.manifest, left.runs, left.reused, left.unknown_runs)
    print(plan_json(*found, rungs) if as_json else plan_text(*found, _columns(), rungs))


def run(
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    test: Annotated[bool, typer.Option("--test", help="Also look at the test set. Every look is counted.")] = False,
    executor: Annotated[Executor, typer.Option(help="Where the runs train.")] = Executor.LOCAL,
) -> None:
    """Train what the study folder does not hold yet, and print the verdicts."""
    from actbench import api
    from actbench.cli.progress import showing_progress

    folder = study_folder(config, out)
    with showing_progress() as progress:
        results = api.run(
            config,
            folder,
            test,
            executor=executor.prepare(),
            overrides=overrides or (),
            progress=progress,
        )
    _print(results)
    print(f"The full report is {folder / 'report.html'}", file=sys.stderr)


def profile(folder: Folder, peaks_only: Annotated[bool, typer.Option("--peaks-only", hidden=True)] = False) -> None:
    """Measure each arm's step time and peak memory afresh. Run nothing else meanwhile."""
    from actbench import api
    from actbench.cli.progress import showing_progress

    with showing_progress() as progress:
        results = api.measure_peaks(folder, progress) if peaks_only else api.profile(folder, progress)
    _print(results)


def look(
    folder: Folder, executor: Annotated[Executor, typer.Option(help="Where further seeds train.")] = Executor.LOCAL
) -> None:
    """Score a finished study on the test set. Asking the same question again is the same look."""
    from actbench import api
    from actbench.cli.progress import showing_progress

    with showing_progress() as progress:
        results = api.look(folder, progress, executor.prepare())
    _print(results)


def list_names(
    plugins: Annotated[
        list[Path] | None, typer.Option("--plugin", metavar="FILE", help="Add a plugin's names.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the activations, models, data sources, initialisations, optimisers, losses and metrics."""
    from actbench.report.commands.names import names_json, names_text
    from actbench.study.names import known_names

    names = known_names(plugins or ())
    print(names_json(names) if as_json else names_text(names, _columns()))


def _columns() -> int:
    return shutil.get_terminal_size().columns


def _print(results: "Results") -> None:
    from actbench.report import render

    print_report(render(results.study, "text", _columns()))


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


Prepare = Annotated[bool, typer.Option("--prepare", help="First download and convert a TFDS data set.")]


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
