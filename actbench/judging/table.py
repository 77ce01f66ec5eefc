"""Builds the score table of runs that were trained elsewhere, which holds no evidence beside their scores."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from actbench.analysis.paired import SCORE_RANGE, direction, is_in_range
from actbench.analysis.scores import Cell, ComparisonGroup, Row, Rules, RunTimes, ScoredArm, ScoreTable, Stop
from actbench.config import DataSettings, DecisionSettings
from actbench.config.loading import validate_section
from actbench.errors import InputError
from actbench.judging.design import Group, checked, named_baselines
from actbench.judging.options import Options, conditions
from actbench.judging.reading import scored_runs, sheet_of_file, sheet_of_frame
from actbench.records import GroupKey, Scores, digest
from actbench.tasks.metrics import known_metrics

if TYPE_CHECKING:
    import pandas as pd

METRIC = "score"


def judged(
    table: "pd.DataFrame | str | os.PathLike[str]",
    baselines: str | Iterable[str],
    higher_is_better: bool | None,
    diverged: float | None,
    rules: Mapping[str, object],
    reading: Mapping[str, object],
    *,
    where: Mapping[str, object] | None = None,
    missing_at_random: bool = False,
    unequal_budgets: bool = False,
    in_shell: bool = False,
) -> ScoreTable:
    """Read a user's scores into a score table. The arguments that are not listed are those of `actbench.judge`.

    Args:
        table: A DataFrame or a file, with one row for each run.
        rules: Keys of a config's `decision`.
        reading: Keys of a config's `data`, which say how a CSV file is read.
        in_shell: Whether advice names the command's options, and not Python's arguments.
    """
    metric = known_metrics({METRIC: direction(higher_is_better)})[METRIC]
    options = Options(diverged, conditions(where), missing_at_random, unequal_budgets, in_shell)
    _check(options)
    is_file = isinstance(table, str | os.PathLike)
    try:
        applied = Rules(metric, validate_section(DecisionSettings, rules), holds=frozenset())
        settings = validate_section(DataSettings, {**reading, "source": table if is_file else "the table"})
        sheet = sheet_of_file(settings, options) if is_file else sheet_of_frame(table)
    except InputError as error:
        raise options.reworded(error) from None
    runs, notes = scored_runs(sheet, settings, options)
    is_one = isinstance(baselines, str) or not isinstance(baselines, Iterable)
    named = named_baselines(runs, [str(baselines)] if is_one else list(baselines))
    groups, warnings = checked(runs, named, applied, options)
    models = {model: index for index, model in enumerate(dict.fromkeys(run.model for run in runs))}
    compared = tuple(_compared(group, applied, models, named, options) for group in groups)
    names = {run.seed: run.seed_name for run in runs}
    return ScoreTable(
        source=Path(settings.source).name,
        rules=applied,
        metrics=(METRIC,),
        rows=tuple(row for group in compared for cell in group.cells for row in cell.rows.values()),
        groups=compared,
        splits=("test",),
        warnings=(*sheet.warnings, *notes, *warnings),
        seed_names=names if any(str(seed) != name for seed, name in names.items()) else {},
    )


def _check(options: Options) -> None:
    score = options.diverged
    if score is not None and (isinstance(score, bool) or not (isinstance(score, Real) and is_in_range(score))):
        option = options.spelled("diverged")
        raise InputError(f"{option} must be a constant predictor's score, 0 or {SCORE_RANGE}, and is {score!r}")
    for name in ("missing_at_random", "unequal_budgets"):
        if not isinstance(value := getattr(options, name), bool | np.bool_):
            raise InputError(f"{name} must be True or False, and is {value!r}")


def _compared(
    group: Group, rules: Rules, models: Mapping[str, int], baselines: Sequence[str], options: Options
) -> ComparisonGroup:
    gaps = [] if options.missing_at_random or rules.decision.settle_at else list(group.gaps())
    cells = {
        name: _cell(group, name, rules, models, frozenset(other for own, other, _ in gaps if own == name))
        for name in group.arms
    }
    present = tuple(cells[name] for name in group.baselines)
    return ComparisonGroup(tuple(cells.values()), present, lacks_baseline=len(present) < len(baselines))


def _cell(group: Group, name: str, rules: Rules, models: Mapping[str, int], lacks_seeds_of: frozenset[str]) -> Cell:
    """An arm's runs stand where a study has those that decide: in the tuned stage and on the test split."""
    runs = group.arms[name]
    first, stops, params = runs[0], rules.decision.settle_at or (len(runs),), group.size(name, "params")
    arm = ScoredArm(
        name=name,
        activation=name,
        model=first.model,
        written_model=first.model,
        group_key=GroupKey(None, first.rung, models[first.model]),
        baseline=name in group.baselines,
        model_key=digest(first.model),
        activation_key=digest(name),
        steps=round(group.size(name, "steps") or 1),
        total_flops=group.size(name, "flops") or 0,
        params=round(params) if params and params.is_integer() else None,
    )
    rows = {}
    for run in runs:
        test = Scores(metrics={METRIC: run.score}, n=1)
        rows[run.seed] = Row(arm, "tuned", run.seed, "diverged" if run.diverged else "done", None, test, run.diverged)
    stop: Stop | None = None if len(stops) == 1 or arm.baseline else "cap" if len(runs) == stops[-1] else "found"
    seconds = {run.seed: run.step_seconds for run in runs if run.step_seconds}
    cost = RunTimes.of(seconds) if seconds else None
    return Cell(rules, arm, "tuned", tuple(rows), rows, stops, arm, cost, stop, lacks_seeds_of=lacks_seeds_of)
