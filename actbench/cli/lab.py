"""The commands that examine activations without training: `check`, `inspect` and `probe`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from actbench.cli.common import AsJson, ConfigFile, Overrides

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


def register(app: typer.Typer) -> None:
    for command in (check, inspect, probe):
        app.command()(command)
