"""The commands that examine or design activations without training: `check`, `inspect`, `probe` and `design`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from actbench.cli.common import AsJson, ConfigFile, Overrides
from actbench.errors import InputError

Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="A file that defines activations. May be repeated."),
]
Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a figure: .png, .svg or .pdf.")]


def check(
    activation: Annotated[str, typer.Argument(metavar="ACTIVATION", help="A name, with knobs if you like.")],
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Test an activation's code: derivatives, corners, precision and declared properties. Exits 1 on a fault."""
    from actbench.lab import check as run_checks
    from actbench.plugins import load_plugins
    from actbench.report.commands import lab
    from actbench.report.commands.lab.check import check_text
    from actbench.resolve import resolve
    from actbench.runtime import keep_compiled_programs

    keep_compiled_programs()
    load_plugins(plugins or ())
    report = run_checks(resolve(activation), activation)
    print(lab.as_json(report) if as_json else check_text(report, shutil.get_terminal_size().columns))
    if not report.passed:
        raise typer.Exit(1)


def inspect(
    names: Annotated[list[str], typer.Argument(metavar="ACTIVATION...", help="Names, with knobs if you like.")],
    plugins: Plugins = None,
    as_json: AsJson = False,
    plot: Plot = None,
    bias_variance: Annotated[float, typer.Option(help="Solve for the edge of chaos at this bias variance.")] = 0.05,
) -> None:
    """Show activations side by side: their shape, their Gaussian moments, and what they do to a deep signal."""
    from actbench.lab import inspect as examine
    from actbench.plugins import load_plugins
    from actbench.report.commands import lab
    from actbench.report.commands.lab.inspection import inspection_text
    from actbench.resolve import resolve
    from actbench.runtime import keep_compiled_programs

    keep_compiled_programs()
    if plot:
        from actbench.report.commands.lab import figures

        figures.check_path(plot)
    load_plugins(plugins or ())
    resolved = [(resolve(name), name) for name in names]
    found = [examine(*pair, bias_variance, phases=plot is not None) for pair in resolved]
    if plot:
        figures.save(figures.inspection_figure, found, plot)
    print(lab.as_json(found) if as_json else inspection_text(found, shutil.get_terminal_size().columns))


def probe(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False, plot: Plot = None) -> None:
    """Measure every site of every arm at initialisation, beside the theory, and say what is wrong."""
    from actbench.cli.progress import showing_progress
    from actbench.config import load_config
    from actbench.report.commands import lab
    from actbench.report.commands.lab.probe import probe_text
    from actbench.study.probing import probe_config

    if plot:
        from actbench.report.commands.lab import figures

        figures.check_path(plot)
    with showing_progress("probing"):
        arms, warnings = probe_config(load_config(config, overrides or ()))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if plot:
        figures.save(figures.probe_figure, arms, plot)
    print(lab.as_json(arms) if as_json else probe_text(arms, shutil.get_terminal_size().columns))


def _limit(text: str) -> Any:
    return typer.Option(metavar="NUMBER", help=f"Require {text}.")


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
    from actbench.formulas.design.designer import Wishes
    from actbench.formulas.design.designer import design as integrate
    from actbench.report.commands.lab import as_json as json_text
    from actbench.report.commands.lab.design import design_text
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
    print(json_text(found) if as_json else design_text(found, shutil.get_terminal_size().columns))
    if not found.passed:
        raise typer.Exit(1)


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
