"""Builds the score table of runs that were trained elsewhere, or a refusal with the command that would."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actbench.analysis.paired import direction
from actbench.analysis.scores import Cell, ComparisonGroup, Row, Rules, RunTimes, ScoredArm, ScoreTable, Stop
from actbench.config import DataSettings, DecisionSettings
from actbench.config.loading import validate_section
from actbench.errors import InputError
from actbench.judging.columns import Columns, with_roles
from actbench.judging.design import Group, checked, named_baselines
from actbench.judging.files import long_cells, sheet_of_file, sheet_of_frame
from actbench.judging.options import FixableError, Options
from actbench.judging.reading import read_runs
from actbench.records import GroupKey, Scores, digest
from actbench.tasks.metrics import known_metrics

if TYPE_CHECKING:
    import pandas as pd

METRIC = "score"
_MOST_FIXES = 8


def judged(
    table: "pd.DataFrame | str | os.PathLike[str]",
    baselines: str | Iterable[str],
    higher_is_better: bool | None,
    diverged: float | None,
    rules: Mapping[str, object],
    reading: Mapping[str, object],
    **others: Any,
) -> ScoreTable:
    """Read a user's scores, a DataFrame or a file, into a score table. The other arguments are fields of `Options`."""
    given = {"higher_is_better": direction(higher_is_better), "diverged": diverged, "rules": rules, "reading": reading}
    options = Options.of(baselines, **given, **others)
    is_file = isinstance(table, str | os.PathLike)
    with long_cells():
        try:
            decision = validate_section(DecisionSettings, rules)
            settings = validate_section(DataSettings, {**reading, "source": table if is_file else "the table"})
            activation = options.columns.get("activation", "activation")
            sheet = sheet_of_file(settings, activation) if is_file else sheet_of_frame(table)
        except InputError as error:
            raise options.reworded(error) from None
        columns = Columns(sheet, settings, options)
        try:
            return _table(columns, decision)
        except FixableError as error:
            raise _with_command(error, columns, decision, settings.source if is_file else None) from None


def _with_command(first: FixableError, columns: Columns, decision: DecisionSettings, file: str | None) -> InputError:
    """Try each refusal's fix in turn. Return one error with all their causes, and the command that they lead to."""
    error: InputError | None = first
    causes = [str(first)]
    while isinstance(error, FixableError) and len(causes) <= _MOST_FIXES:
        columns = replace(columns, options=replace(columns.options, **error.changes))
        try:
            _table(columns, decision)
            error = None
        except InputError as following:
            error = following
            causes.append(f"Also, {following}")
    start = "Once that last point is dealt with, this" if error else "This"
    return InputError("\n".join([*causes, f"{start} would probably work:", f"  {columns.options.command(file)}"]))


def _table(columns: Columns, decision: DecisionSettings) -> ScoreTable:
    options = columns.options
    rules = Rules(known_metrics({METRIC: options.higher_is_better})[METRIC], decision, holds=frozenset())
    reading = read_runs(with_roles(columns))
    named = named_baselines(reading.runs, options)
    models = {model: index for index, model in enumerate(dict.fromkeys(run.model for run in reading.runs))}
    reverse = replace(rules, metric=replace(rules.metric, higher_is_better=not options.higher_is_better))
    by_model = {model: reverse if model in reading.opposite else rules for model in models}
    groups, warnings = checked(reading, named, by_model, options)
    compared = tuple(_compared(group, by_model[group.model], models, named, options) for group in groups)
    names = {run.seed: run.seed_name for run in reading.runs}
    return ScoreTable(
        source=Path(columns.settings.source).name,
        rules=rules,
        metrics=(METRIC,),
        rows=tuple(row for group in compared for cell in group.cells for row in cell.rows.values()),
        groups=compared,
        splits=("test",),
        warnings=(*columns.sheet.warnings, *reading.notes, *warnings),
        seed_names=names if any(str(seed) != name for seed, name in names.items()) else {},
    )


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
    cell = Cell(rules, arm, "tuned", tuple(rows), rows, stops, arm, cost, stop, lacks_seeds_of=lacks_seeds_of)
    return replace(cell, choice=group.choices.get(name))
