"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import enum
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import actbench
from actbench.cards import CARDS
from actbench.cli import figures
from actbench.cli.bench import bench
from actbench.cli.help import App
from actbench.cli.judge import judge
from actbench.cli.streams import columns, print_report, prose_width
from actbench.cli.to_torch import to_torch
from actbench.errors import InputError, concerning

if TYPE_CHECKING:
    from actbench.report.shown import Answer
    from actbench.study.progress import Progress


def _picture_path(path: Path | None) -> Path | None:
    """Refuse a path that a figure cannot go to, before any work is done."""
    from actbench.report.shown import picture_path

    with concerning("--plot"):
        return path and picture_path(path)


ConfigFile = Annotated[
    Path,
    typer.Argument(metavar="CONFIG", help="A Python file with get_config(), or a folder for its latest config."),
]
OnlyConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A Python file with get_config().")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a study or a suite.")]
Out = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        help="The folder for the results, which may be new.",
        show_default="runs/NAME for NAME.py",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a config key, as in train.steps=2000, or digits:train.steps=2000 for one task.",
    ),
]
On = Annotated[
    str | None,
    typer.Option(
        metavar="CARDS", help=f"Estimate for GPUs that are not here, such as h100x8. The cards are {', '.join(CARDS)}."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
Prepare = Annotated[bool, typer.Option("--prepare", help="First download and convert a TFDS data set.")]
TableFormat = Annotated[str, typer.Option(metavar="NAME", help="The format: text, md, csv, json or latex.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="A Python file that defines activations."),
]
Plot = Annotated[
    Path | None,
    typer.Option("--plot", metavar="FILE", callback=_picture_path, help="Also draw a figure: .png, .svg or .pdf."),
]
KeepNames = Annotated[
    bool, typer.Option("--keep-names", help="Keep file names and text arguments, which are otherwise hidden.")
]
ReportFormat = Annotated[str, typer.Option(metavar="NAME", help="The format: text, md, csv, json, latex or html.")]


def _folder(config: Path, out: Path | None) -> Path:
    return out or (config if config.is_dir() else Path("runs", config.stem))


class Executor(enum.StrEnum):
    LOCAL = "local"
    RAY = "ray"
    SLURM = "slurm"


Where = Annotated[Executor, typer.Option(metavar="NAME", help="Where the runs train: local, ray or slurm.")]

app = App()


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


@app.command()
def plan(
    config: ConfigFile, out: Out = None, overrides: Overrides = None, on: On = None, as_json: AsJson = False
) -> None:
    """Show what a study would train, and how long it would take.

    It gives each arm's size and the settings that the defaults chose. The study folder is not written to.
    """
    with _progress():
        answer = actbench.plan(config, _folder(config, out), on=on, overrides=overrides or ())
    _print_answer(answer, as_json)


@app.command()
def run(
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    test: Annotated[
        bool, typer.Option("--test", help="Also score on the test set. Every such look is counted.")
    ] = False,
    executor: Where = Executor.LOCAL,
) -> None:
    """Run a study on your own model and data, and print its findings.

    It tunes and trains every arm, and measures its cost. Runs that the folder holds are reused, so the same command
    continues after an interruption. Without --test, the findings are provisional.

    If get_config() returns a dictionary of configs by task name, they run as a suite, which ends with the main table.
    """
    from actbench import api
    from actbench.cli.progress import print_results

    folder = _folder(config, out)
    print_results(
        lambda shown: api.run(config, folder, test, executor=executor.value, overrides=overrides or (), progress=shown)
    )
    print(f"The full report is {folder / 'report.html'}", file=sys.stderr)


@app.command()
def profile(folder: Folder, on: On = None) -> None:
    """Measure each arm's step time and peak memory afresh.

    Run nothing else meanwhile. With --on, nothing is measured, and the report gains estimates for those cards.
    """
    from actbench import api
    from actbench.cli.progress import print_results

    print_results(lambda progress: api.profile(folder, progress, on))


@app.command("test")
def look(folder: Folder, executor: Where = Executor.LOCAL) -> None:
    """Score a finished study on the test set.

    It trains further seeds while a finding needs them. Every look at the test set is counted, but repeating the command
    on an unchanged study is no new look.
    """
    from actbench import api
    from actbench.cli.progress import print_results

    print_results(lambda progress: api.look(folder, progress, executor.value))


@app.command("list")
def list_names(
    plugins: Annotated[
        list[Path] | None,
        typer.Option("--plugin", metavar="FILE", help="Also list the names that this Python file defines."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the names that a config can use.

    These are the activations, models, data sources, initialisations, optimisers, losses and metrics.
    """
    from actbench.report.commands.summaries import names_json, names_text
    from actbench.study.names import known_names

    names = known_names(plugins or ())
    print(names_json(names) if as_json else names_text(names, columns()))


@app.command()
def status(folder: Folder) -> None:
    """Show how far a study has come, even while it runs."""
    from actbench.report.commands.summaries import folder_status

    print_report(folder_status(folder, prose_width()))


@app.command()
def report(folder: Folder, format: ReportFormat = "text") -> None:
    """Print a study's report."""
    print_report(actbench.load(folder).report(format, prose_width()), format)


@app.command()
def export(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(metavar="OUT", help="The folder to write.", show_default="DIR/export")
    ] = None,
    format: figures.Formats = None,
    size: figures.Size = None,
    titles: figures.Titles = True,
    keep_names: KeepNames = False,
) -> None:
    """Write every table and figure as a file for a paper."""
    print_report(actbench.load(folder).export(out, keep_names, format=format, size=size, titles=titles))


@app.command()
def publish(
    folder: Folder,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    keep_names: KeepNames = False,
) -> None:
    """Copy a finished study for others, without weights or paths."""
    from actbench.report.publishing import publish

    print_report(publish(folder, out, keep_names))


@app.command()
def tensorboard(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(metavar="OUT", help="The folder to write.", show_default="DIR/tensorboard")
    ] = None,
    keep_names: KeepNames = False,
) -> None:
    """Write the curves, settings and findings for TensorBoard."""
    from actbench import api

    print_report(api.tensorboard(folder, out or folder / "tensorboard", keep_names))


@app.command()
def pool(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Study folders.")],
    format: Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json, latex or html.")] = "text",
) -> None:
    """Make the main table of the models of several studies."""
    print_report(actbench.pool(folders).report(format, prose_width()), format)


@app.command()
def diff(
    folder: Folder,
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="A study folder, or a CSV file of published figures.")],
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The largest difference that agrees, in the metric's units.", show_default="the margin"
        ),
    ] = None,
    format: TableFormat = "text",
) -> None:
    """Check a study against another, or against published figures.

    The CSV file has the columns model, activation and value, and may have tolerance, stage, split, metric, ablation and
    rung. The exit code is 1 if a row disagrees or is missing from the study.
    """
    from actbench.report.several import diff

    text, agrees = diff(folder, other, tolerance, format, prose_width())
    print_report(text, format)
    raise typer.Exit(0 if agrees else 1)


app.command()(bench)
app.command()(judge)
app.command()(to_torch)


@app.command()
def data(config: ConfigFile, prepare: Prepare = False, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show how a study's data is read and split."""
    from actbench import api
    from actbench.report.commands.data import data_text

    with _progress("preparing" if prepare else "reading"):
        found = api.data(config, overrides or (), prepare)
    print(json.dumps(found, indent=2, allow_nan=False) if as_json else data_text(found, prose_width()))


@app.command()
def check(
    activation: Annotated[
        str, typer.Argument(metavar="ACTIVATION", help="An activation as a config spells it, such as 'elu(alpha=0.5)'.")
    ],
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Test an activation's code before any training.

    It checks derivatives, corners, precision and declared properties. The exit code is 1 if it finds a fault.
    """
    answer = actbench.check(activation, plugins=plugins or ())
    _print_answer(answer, as_json)
    if not answer.passed:
        raise typer.Exit(1)


@app.command()
def inspect(
    names: Annotated[list[str], typer.Argument(metavar="ACTIVATION...", help="Activations as a config spells them.")],
    plugins: Plugins = None,
    as_json: AsJson = False,
    plot: Plot = None,
    bias_variance: Annotated[
        float, typer.Option(metavar="X", help="Solve for the edge of chaos at this bias variance.")
    ] = 0.05,
) -> None:
    """Show the shapes and signal theory of activations side by side.

    It gives each one's range, derivatives and Gaussian moments, and its effect on a signal in a deep random network.
    """
    answer = actbench.inspect(names, plugins=plugins or (), bias_variance=bias_variance, figure=plot is not None)
    _print_answer(answer, as_json, plot)


@app.command()
def probe(config: OnlyConfigFile, overrides: Overrides = None, as_json: AsJson = False, plot: Plot = None) -> None:
    """Measure signals and gradients in a study's untrained models.

    It sets each activation site beside the theory, and names problems such as dead units or a vanishing gradient.
    """
    with _progress("probing"):
        answer = actbench.probe(config, overrides=overrides or ())
    _print_answer(answer, as_json, plot)


def _limit(text: str) -> Any:
    return typer.Option(metavar="NUMBER", help=f"Require {text}.", rich_help_panel="Requirements")


@app.command()
def design(
    slope: Annotated[str, typer.Option(metavar="FORMULA", help="The derivative that you want, in z or x.")],
    knobs: Annotated[
        list[str] | None,
        typer.Option("--knob", metavar="NAME=VALUE", help="A parameter of the formula, and its value."),
    ] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", metavar="NAME=LOW,HIGH", help="A parameter's range, such as tau=0,inf."),
    ] = None,
    min_slope: Annotated[float | None, _limit("a derivative of at least this")] = None,
    max_slope: Annotated[float | None, _limit("a derivative of at most this")] = None,
    left_slope: Annotated[float | None, _limit("this derivative in the limit towards -inf")] = None,
    right_slope: Annotated[float | None, _limit("this derivative in the limit towards +inf")] = None,
    max_curvature: Annotated[float | None, _limit("a second derivative of at most this size")] = None,
    monotonic: Annotated[
        bool, typer.Option("--monotonic", help="Require a monotonic function.", rich_help_panel="Requirements")
    ] = False,
    name: Annotated[
        str | None, typer.Option(metavar="WORD", help="The activation's name in tables and in the plugin.")
    ] = None,
    write: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the activation to a new plugin file.")
    ] = None,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="The CPU time for finding a closed form. 0 skips that.")
    ] = 3.0,
    as_json: AsJson = False,
) -> None:
    """Make an activation from the derivative that it should have.

    It integrates the formula with f(0) = 0, and checks the result. The exit code is 1 on a fault or a failed
    requirement.
    """
    values = {key: value for key, (value,) in _numbers("--knob", knobs, "NAME=VALUE").items()}
    ends = _numbers("--range", ranges, "NAME=LOW,HIGH")
    if write and (write.exists() or write.suffix != ".py" or not write.parent.is_dir()):
        raise InputError(f"--write {write}: name a .py file that does not exist yet, in a folder that does")
    from actbench.formulas.design import Wishes
    from actbench.formulas.design import design as integrate
    from actbench.report.commands import lab
    from actbench.runtime import keep_compiled_programs
    from actbench.store import write_bytes, writing_to

    keep_compiled_programs()
    wishes = Wishes(min_slope, max_slope, left_slope, right_slope, max_curvature, monotonic)
    found = integrate(slope, values, ends, wishes, name, time_limit)
    if write:
        if found.plugin is None:
            raise InputError("--write: a knob has a name that the plugin's own code needs. Rename it.")
        with writing_to(write.parent):
            write_bytes(write, found.plugin.encode())
        print(f"Wrote {write}, which defines {name or 'designed'}.", file=sys.stderr)
    print(lab.as_json(found) if as_json else lab.design_text(found, columns()))
    if not found.passed:
        raise typer.Exit(1)


@app.command()
def search(
    config: OnlyConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    executor: Where = Executor.LOCAL,
    as_json: AsJson = False,
) -> None:
    """Search for new activations that suit a study's model and data.

    It trains formulas from a grammar briefly, and writes confirm.py, a study that judges the best on fresh seeds.
    """
    from actbench.config import load_config
    from actbench.executors import driving
    from actbench.report.commands import lab
    from actbench.report.commands.summaries import search_text
    from actbench.store.search import SearchFolder

    with driving(executor):
        loaded, folder = load_config(config, overrides or ()), SearchFolder(_folder(config, out))
        from actbench.search.searching import search as climb

        with _progress() as progress:
            found = climb(loaded, folder, progress, executor.value)
    print(lab.as_json(found) if as_json else search_text(found, folder.config, columns()))


def _numbers(option: str, items: list[str] | None, form: str) -> dict[str, tuple[float, ...]]:
    found: dict[str, tuple[float, ...]] = {}
    for item in items or ():
        name, _, text = (part.strip() for part in item.partition("="))
        try:
            numbers = tuple(map(float, text.split(",")))
        except ValueError:
            numbers = ()
        if name in found or len(numbers) != form.count(",") + 1:
            raise InputError(f"{option} {item}: write {form} with numbers, once for each knob")
        found[name] = numbers
    return found


def _progress(description: str = "planning") -> "contextlib.AbstractContextManager[Progress]":
    from actbench.cli.progress import showing_progress

    return showing_progress(description)


def _print_answer(answer: "Answer", as_json: bool, plot: Path | None = None) -> None:
    if plot:
        answer.figure.save(plot)
    format = "json" if as_json else "text"
    print_report(answer.report(format, columns()), format)
