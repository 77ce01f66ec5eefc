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
from actbench.cli.judge import judge
from actbench.cli.streams import columns, print_report, prose_width
from actbench.cli.to_torch import to_torch
from actbench.errors import InputError, concerning

if TYPE_CHECKING:
    from actbench.api import Results
    from actbench.records import Study
    from actbench.report.shown import Answer
    from actbench.study.progress import Progress


def _picture_path(path: Path | None) -> Path | None:
    """Refuse a path that a figure cannot go to, before any work is done."""
    from actbench.report.shown import picture_path

    with concerning("--plot"):
        return path and picture_path(path)


ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A Python file with get_config(), or a study folder to continue.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A study folder.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The study folder.", show_default="runs/<config's stem>")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
On = Annotated[
    str | None,
    typer.Option(metavar="CARDS", help=f"Estimate for other cards, such as h100x8. Known: {', '.join(CARDS)}."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Prepare = Annotated[bool, typer.Option("--prepare", help="First download and convert a TFDS data set.")]
TableFormat = Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json or latex.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="A file that defines activations. May be repeated."),
]
Plot = Annotated[
    Path | None,
    typer.Option("--plot", metavar="FILE", callback=_picture_path, help="Also draw a figure: .png, .svg or .pdf."),
]
KeepNames = Annotated[
    bool, typer.Option("--keep-names", help="Keep the names of files, and text arguments that are not paths.")
]
ReportFormat = Annotated[str, typer.Option(metavar="NAME", help="text, md, csv, json, latex or html.")]


def _folder(config: Path, out: Path | None) -> Path:
    return out or (config if config.is_dir() else Path("runs", config.stem))


class Executor(enum.StrEnum):
    LOCAL = "local"
    RAY = "ray"
    SLURM = "slurm"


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


@app.command()
def plan(
    config: ConfigFile, out: Out = None, overrides: Overrides = None, on: On = None, as_json: AsJson = False
) -> None:
    """Show each arm's size, what the defaults chose, and an estimate of the time. Nothing is written."""
    with _progress():
        answer = actbench.plan(config, _folder(config, out), on=on, overrides=overrides or ())
    _print_answer(answer, as_json)


@app.command()
def run(
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    test: Annotated[bool, typer.Option("--test", help="Also look at the test set. Every look is counted.")] = False,
    executor: Annotated[Executor, typer.Option(help="Where the runs train.")] = Executor.LOCAL,
) -> None:
    """Train what the study folder does not hold yet, and print the verdicts."""
    from actbench import api

    folder = _folder(config, out)
    with _progress() as shown:
        results = api.run(config, folder, test, executor=executor.value, overrides=overrides or (), progress=shown)
    _print(results)
    print(f"The full report is {folder / 'report.html'}", file=sys.stderr)


@app.command()
def profile(folder: Folder, on: On = None) -> None:
    """Measure each arm's step time and peak memory afresh. Run nothing else meanwhile.

    With --on, nothing is measured, and the report gains estimates for those cards.
    """
    from actbench import api

    with _progress() as progress:
        results = api.profile(folder, progress, on)
    _print(results)


@app.command("test")
def look(
    folder: Folder, executor: Annotated[Executor, typer.Option(help="Where further seeds train.")] = Executor.LOCAL
) -> None:
    """Score a finished study on the test set. Asking the same question again is the same look."""
    from actbench import api

    with _progress() as progress:
        results = api.look(folder, progress, executor.value)
    _print(results)


@app.command("list")
def list_names(
    plugins: Annotated[
        list[Path] | None, typer.Option("--plugin", metavar="FILE", help="Add a plugin's names.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the activations, models, data sources, initialisations, optimisers, losses and metrics."""
    from actbench.report.commands.summaries import names_json, names_text
    from actbench.study.names import known_names

    names = known_names(plugins or ())
    print(names_json(names) if as_json else names_text(names, columns()))


@app.command()
def status(folder: Folder) -> None:
    """Show how far a study has come, even while it runs."""
    from actbench.report.commands.summaries import status

    print_report(status(_study(folder), prose_width()))


@app.command()
def report(folder: Folder, format: ReportFormat = "text") -> None:
    """Print a study's report."""
    from actbench.report import render

    print_report(render(_study(folder), format, prose_width()), format)


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="Where to write.", show_default="DIR/export")] = None,
    keep_names: KeepNames = False,
) -> None:
    """Write every table and figure as a file for a paper."""
    print_report(actbench.load(folder).export(out, keep_names))


@app.command()
def publish(
    folder: Folder,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    keep_names: KeepNames = False,
) -> None:
    """Copy a finished study for others to read, without its weights or this machine's paths."""
    from actbench.report.publishing import publish

    print_report(publish(folder, out, keep_names))


@app.command()
def tensorboard(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="Where to write.", show_default="DIR/tensorboard")] = None,
    keep_names: KeepNames = False,
) -> None:
    """Write the curves, settings and findings for TensorBoard."""
    from actbench.report.export import write_export
    from actbench.store import StudyFolder
    from actbench.tracking.to_tensorboard import export

    print_report(write_export(export(StudyFolder(folder), keep_names), out or folder / "tensorboard"))


@app.command()
def pool(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Study folders.")],
    format: TableFormat = "text",
) -> None:
    """Rank activations across the models of several studies."""
    print_report(actbench.pool(folders).report(format, prose_width()), format)


@app.command()
def diff(
    folder: Folder,
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="A study folder, or a CSV of model,activation,value.")],
    tolerance: Annotated[float | None, typer.Option(help="In the metric's units.", show_default="the margin")] = None,
    format: TableFormat = "text",
) -> None:
    """Check a study against another, or published figures. Exits 1 if a row disagrees."""
    from actbench.report.several import diff

    text, agrees = diff(folder, other, tolerance, format, prose_width())
    print_report(text, format)
    raise typer.Exit(0 if agrees else 1)


app.command()(judge)
app.command()(to_torch)


@app.command()
def data(config: ConfigFile, prepare: Prepare = False, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show a study's splits, classes and columns as they were understood."""
    from actbench import api
    from actbench.report.commands.data import data_text

    with _progress("preparing" if prepare else "reading"):
        found = api.data(config, overrides or (), prepare)
    print(json.dumps(found, indent=2, allow_nan=False) if as_json else data_text(found, prose_width()))


@app.command()
def check(
    activation: Annotated[str, typer.Argument(metavar="ACTIVATION", help="A name, with knobs if you like.")],
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Test an activation's code: derivatives, corners, precision and declared properties. Exits 1 on a fault."""
    answer = actbench.check(activation, plugins=plugins or ())
    _print_answer(answer, as_json)
    if not answer.passed:
        raise typer.Exit(1)


@app.command()
def inspect(
    names: Annotated[list[str], typer.Argument(metavar="ACTIVATION...", help="Names, with knobs if you like.")],
    plugins: Plugins = None,
    as_json: AsJson = False,
    plot: Plot = None,
    bias_variance: Annotated[float, typer.Option(help="Solve for the edge of chaos at this bias variance.")] = 0.05,
) -> None:
    """Show activations side by side: their shape, their Gaussian moments, and what they do to a deep signal."""
    answer = actbench.inspect(names, plugins=plugins or (), bias_variance=bias_variance, figure=plot is not None)
    _print_answer(answer, as_json, plot)


@app.command()
def probe(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False, plot: Plot = None) -> None:
    """Measure every site of every arm at initialisation, beside the theory, and say what is wrong."""
    with _progress("probing"):
        answer = actbench.probe(config, overrides=overrides or ())
    _print_answer(answer, as_json, plot)


def _limit(text: str) -> Any:
    return typer.Option(metavar="NUMBER", help=f"Require {text}.")


@app.command()
def design(
    slope: Annotated[str, typer.Option(metavar="FORMULA", help="The derivative that you want, in z or x.")],
    knobs: Annotated[
        list[str] | None, typer.Option("--knob", metavar="NAME=VALUE", help="A knob of the slope. May be repeated.")
    ] = None,
    ranges: Annotated[
        list[str] | None, typer.Option("--range", metavar="NAME=LOW,HIGH", help="A knob's range, such as tau=0,inf.")
    ] = None,
    min_slope: Annotated[float | None, _limit("a slope of at least this")] = None,
    max_slope: Annotated[float | None, _limit("a slope of at most this")] = None,
    left_slope: Annotated[float | None, _limit("this slope in the limit towards -inf")] = None,
    right_slope: Annotated[float | None, _limit("this slope in the limit towards +inf")] = None,
    max_curvature: Annotated[float | None, _limit("a second derivative of at most this size")] = None,
    monotonic: Annotated[bool, typer.Option("--monotonic", help="Require a monotonic function.")] = False,
    name: Annotated[str | None, typer.Option(metavar="WORD", help="What tables and the plugin call it.")] = None,
    write: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as a new plugin file.")] = None,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="For finding a closed form.")] = 3.0,
    as_json: AsJson = False,
) -> None:
    """Integrate a slope into an activation with f(0) = 0. Exits 1 on a fault, or if a requirement fails."""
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
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    executor: Annotated[Executor, typer.Option(help="Where the runs train.")] = Executor.LOCAL,
    as_json: AsJson = False,
) -> None:
    """Search a grammar for activations, and write the config that judges the finalists on fresh seeds."""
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


def _print(results: "Results") -> None:
    from actbench.report import render

    print_report(render(results.study, "text", columns()))


def _study(folder: Path) -> "Study":
    from actbench.store import StudyFolder

    return StudyFolder(folder).read()


def _print_answer(answer: "Answer", as_json: bool, plot: Path | None = None) -> None:
    if plot:
        answer.figure.save(plot)
    format = "json" if as_json else "text"
    print_report(answer.report(format, columns()), format)
