"""The `design` command."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from actbench.cli.common import AsJson
from actbench.errors import InputError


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
    from actbench.formulas.design.designer import design as integrate
    from actbench.formulas.design.requirements import Wishes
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


def register(app: typer.Typer) -> None:
    app.command()(design)
