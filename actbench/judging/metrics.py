"""A user's table whose tasks have different metrics, as a column named `metric` says."""

from collections.abc import Sequence

import numpy as np

from actbench.analysis.scores import grouped
from actbench.errors import InputError
from actbench.judging import names
from actbench.judging.columns import Columns
from actbench.judging.options import quoted, some
from actbench.judging.settings import Entry


def opposite_tasks(columns: Columns, entries: Sequence[Entry]) -> tuple[frozenset[str], list[str]]:
    """Return the tasks whose score improves in the other direction than the user gave, and a note that says so.

    The user's direction holds wherever a metric's name does not contradict it, as `rmse` contradicts "higher". It must
    hold for some task, since otherwise the user and the names disagree.
    """
    options, metrics = columns.options, _metrics(columns, entries)
    if len(set(metrics.values())) < 2:
        return frozenset(), []
    start = f"{columns.sheet.file}: the tasks have different metrics ({quoted(dict.fromkeys(metrics.values()))})"
    if_wrong = f"If that column does not describe the score, name it with {options.spelled('ignore')}."
    directions = {task: names.is_higher_better(metric) for task, metric in metrics.items()}
    opposite = [task for task, is_higher in directions.items() if is_higher is (not options.higher_is_better)]
    other = "lower" if options.higher_is_better else "higher"
    if len(opposite) == len(metrics):
        raise InputError(f"{start}, and by their names all are better when {other}. Give that direction. {if_wrong}")
    if (margin := str(options.rules["margin"]).strip()).strip("0.") and not margin.endswith("%"):
        raise InputError(f"{start}, so no margin has the units of all. Give a share, such as 1%. {if_wrong}")
    if options.diverged is not None and (options.diverged_state or not np.isfinite(columns.scores()).all()):
        raise InputError(
            f"{start}, so no one score can stand for every run that diverged. In place of "
            f"{options.spelled('diverged')}, give each such run its task's constant predictor's score in the table, "
            "and mark it as true in a diverged column."
        )
    if opposite and options.select_on:
        raise InputError(
            f"{start}, and {options.spelled('select_on')} chooses in one direction. Keep only the rows of the chosen "
            f"settings, or judge the tasks of one direction at a time with {options.spelled('where')}."
        )
    note = f"By the names of their metrics, these tasks are taken to be better when {other}: {some(opposite)}."
    return frozenset(opposite), [note] * bool(opposite)


def _metrics(columns: Columns, entries: Sequence[Entry]) -> dict[str, str]:
    """Return each task's metric, from a column that has one name for each task. Without one, it is empty."""
    taken = {*columns.roles.values(), *columns.listed(columns.options.ignore, "ignore")}
    by_task = grouped(entries, lambda entry: entry.arm.model)
    for index, text in enumerate(columns.texts):
        if text in ("metric", "metric name") and index not in taken and columns.is_plain(index):
            words = columns.words(index)
            found = {task: {names.words(words[entry.row]) for entry in own} - {""} for task, own in by_task.items()}
            if all(len(own) <= 1 for own in found.values()):
                return {task: min(own, default="") for task, own in found.items()}
    return {}
