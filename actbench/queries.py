"""The commands that train nothing, for Python and for the command line. Each returns an answer that shows itself."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from actbench import api, suites
from actbench.api import Location
from actbench.config import Config
from actbench.config.loading import Source
from actbench.errors import InputError, local_path
from actbench.report.shown import Answer, Picture, text_or_json
from actbench.report.table import headed
from actbench.store.suite import SuiteFolder

if TYPE_CHECKING:
    from actbench.activations.definition import Activation

Files = Location | Iterable[Location]


def plan(
    config: Source,
    out: Location | None = None,
    *,
    on: str | None = None,
    overrides: Iterable[str] = (),
) -> Answer:
    """Say what `run` would train and how long it would take. Nothing is written.

    Args:
        config: What `default_config` returned, a dictionary of those for a suite, a config file, or a folder.
        out: The study folder whose runs would be reused. Without it, a config is planned for a new folder.
        on: Cards to plan for in place of this machine, such as "h100x8". That needs the `forecast` extra.
        overrides: Changes of the form `KEY=VALUE`, as `--set` takes them.

    Returns:
        The fields of `plan --json`, such as the DataFrame `arms` and the dictionary `estimate`. With `on`,
        also the DataFrame `forecast` and the dictionary `hours`. For a suite they cover all tasks, and `tasks` has
        each task's own.
    """
    from actbench.report.commands.plan import plan_json, plan_text

    if out is None and isinstance(config, str | os.PathLike) and Path(config).is_dir():
        out = config
    with tempfile.TemporaryDirectory() as empty:
        outlook = api.outlook(config, out or empty, overrides, on)
    tables = ("arms", "choices", "rungs", *["forecast"] * (on is not None))
    return Answer(text_or_json(partial(plan_text, outlook), partial(plan_json, outlook)), tables)


def check(activation: str, *, plugins: Files = ()) -> Answer:
    """Test an activation's code: its derivatives, corners, precision and declared properties.

    Args:
        activation: The activation as a config spells it.
        plugins: Files that define activations.

    Returns:
        The fields of `check --json`, such as `passed` and the DataFrame `findings`. A fault raises no error.
    """
    from actbench.lab import check as run_checks
    from actbench.report.commands import lab

    (resolved,) = _resolved([activation], plugins)
    found = run_checks(resolved, activation)
    render = text_or_json(partial(lab.check_text, found), partial(lab.as_json, found))
    return Answer(render, ("findings", "breaks", "accuracy"))


def inspect(
    activations: str | Iterable[str], *, plugins: Files = (), bias_variance: float = 0.05, figure: bool = True
) -> Answer:
    """Describe activations side by side: their shape, their Gaussian moments, and what they do to a deep signal.

    Args:
        activations: The activations as a config spells them. `sites(...)` and `layers(...)` stand for their functions.
        plugins: Files that define activations.
        bias_variance: The bias variance at which the edge of chaos is solved for.
        figure: Whether to make the figure, whose phase diagrams take a few seconds.

    Returns:
        The DataFrame `rows`, with one row for each activation, and the `figure`.
    """
    from actbench.lab import inspect as examine
    from actbench.report.commands import lab
    from actbench.resolve import spelled_parts

    names = [activations] if isinstance(activations, str) else list(activations)
    names = [part for name in names for part in (spelled_parts(name) if isinstance(name, str) else [name])]
    pairs = zip(_resolved(names, plugins), names, strict=True)
    found = [examine(*pair, bias_variance, phases=figure) for pair in pairs]
    render = text_or_json(partial(lab.inspection_text, found), partial(lab.as_json, found))
    return Answer(render, ("rows",), figure=Picture(lab.inspection_panels(found)) if figure else None)


def probe(config: Source, *, overrides: Iterable[str] = ()) -> Answer:
    """Measure every site of every arm at initialisation, beside the theory. Warnings go to standard error.

    Args:
        config: What `default_config` returned, or a config file.
        overrides: Changes of the form `KEY=VALUE`, as `--set` takes them.

    Returns:
        The DataFrame `rows`, with one row for each arm, and the `figure`.
    """
    if isinstance(loaded := api.configs(config, overrides), Config):
        return _probed(loaded, "")
    tasks = suites.in_turn(loaded, lambda task: _probed(loaded[task], f"{task}: "))
    rows = [{"task": task, **row} for task, own in tasks.items() for row in json.loads(own.report("json"))]
    render = text_or_json(
        lambda width: headed({task: own.report("text", width) for task, own in tasks.items()}),
        partial(json.dumps, rows, indent=2),
    )
    return Answer(render, ("rows",), figure=Picture([row for own in tasks.values() for row in own.figure.rows]))


def _probed(config: Config, label: str) -> Answer:
    from actbench.report.commands import lab
    from actbench.study.probing import probe_config

    arms, warnings = probe_config(config)
    for warning in warnings:
        print(f"warning: {label}{warning}", file=sys.stderr)
    render = text_or_json(partial(lab.probe_text, arms), partial(lab.as_json, arms))
    panels = [replace(row, heading=label + row.heading) for row in lab.probe_panels(arms)]
    return Answer(render, ("rows",), figure=Picture(panels))


def pool(folders: Files) -> Answer:
    """Make the main table of all models of these study `folders`: scores, findings, mean ranks and costs.

    Returns:
        The fields of `pool --format json`, such as the DataFrame `standings`. `report` gives every format.
    """
    from actbench.report import several

    studies: list[Path] = []
    for suite in map(SuiteFolder, _paths(folders)):
        studies += [suite.task(name).path for name in suite.suite().tasks] if suite.exists() else [suite.path]
    return Answer(several.pool(studies), ("standings",))


def _resolved(spellings: list[str], plugins: Files) -> list["Activation"]:
    from actbench.plugins import load_plugins
    from actbench.resolve import resolve
    from actbench.runtime import keep_compiled_programs

    if not spellings or not all(isinstance(spelling, str) for spelling in spellings):
        raise InputError(
            'give an activation as a config spells it, such as "gelu". Register a function first, with '
            "actbench.activation or actbench.from_torch"
        )
    keep_compiled_programs()
    if files := _paths(plugins):
        load_plugins(files)
    return list(map(resolve, spellings))


def _paths(files: Files) -> list[Path]:
    return [local_path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
