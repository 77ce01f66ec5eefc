"""Parses a user's table into the runs that are judged: the finished ones of each arm's chosen setting."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from actbench.analysis.paired import SCORE_RANGE, is_in_range
from actbench.analysis.scores import Choice, bracketed, grouped
from actbench.config.fields import MAX_RUNS
from actbench.errors import InputError
from actbench.judging import names, rows
from actbench.judging.columns import Columns
from actbench.judging.metrics import opposite_tasks
from actbench.judging.options import FixableError, some
from actbench.judging.selection import selected
from actbench.judging.settings import ArmKey, Entry, distinct_runs

_WHOLE = re.compile(r"([+-]?\d{1,39})(?:[.,]0{1,2})?")


@dataclass(frozen=True)
class ScoredRun:
    """One row of the user's table. A size that the table does not give is None."""

    model: str
    rung: str | None
    activation: str
    seed: int
    seed_name: str
    score: float
    diverged: bool
    has_own_score: bool
    """False if `Options.diverged` stands for its score."""
    flops: float | None
    """The training FLOPs of the whole run."""
    steps: float | None
    params: float | None
    step_seconds: float | None
    place: Callable[[], str] = field(compare=False)
    """A function that says where the row is, such as `scores.csv, line 12`."""


@dataclass(frozen=True)
class Reading:
    """What a table holds for a comparison."""

    runs: list[ScoredRun]
    choices: Mapping[ArmKey, Choice]
    """How each arm's setting was chosen, if the user asked for that."""
    unfinished: Mapping[ArmKey, Sequence[str]]
    """The seeds of each arm's setting that were left out as unfinished or diverged, and never run to the end."""
    notes: list[str]
    """What a reader of the report should know."""
    opposite: frozenset[str]
    """The models whose score improves in the other direction than the user gave."""


def read_runs(columns: Columns) -> Reading:
    """Parse the runs that the user's options keep and select."""
    columns, notes = rows.without_parents(columns)
    columns, stopped, filters = rows.filtered(columns)
    notes += filters
    if not 0 < len(columns) <= MAX_RUNS:
        raise InputError(
            f"{columns.sheet.file} has {len(columns):,} rows, and needs one for each run, up to {MAX_RUNS:,}"
        )
    rows.refuse_summaries(columns)
    marked = rows.marked_diverged(columns)
    rows.refuse_unfinished(columns, marked)
    _check_labels(columns)
    entries = _entries(columns)
    # A run that crashed early may have logged none of its labels, and then belongs to no arm.
    unfinished = [entry for entry in _entries(stopped) if list(map(bool, entry.arm)) == list(map(bool, entries[0].arm))]
    numbers = _numbered(columns, [entry.seed for entry in entries])
    entries, remarks = distinct_runs(columns, entries)
    kept = [entry.row for entry in entries]
    alike = list(grouped(range(len(entries)), lambda position: entries[position].run[:2]).values())
    notes += rows.checked_progress(columns.take(kept), _groups(entries), alike, marked[kept])
    opposite, turned = opposite_tasks(columns, entries)
    remarks += [*turned, *_left_out(entries, unfinished)]
    choices: Mapping[ArmKey, Choice] = {}
    if columns.options.select_on:
        pruned = rows.having_state(stopped, ["pruned"])
        entries, choices, more = selected(
            columns, entries, marked, [(entry, bool(pruned[entry.row])) for entry in unfinished]
        )
        remarks += more
    done, settings = {entry.run for entry in entries}, {(entry.arm, entry.setting) for entry in entries}
    never = {each.run: each for each in unfinished if (each.arm, each.setting) in settings and each.run not in done}
    seeds = {arm: [str(each.seed) for each in own] for arm, own in grouped(never.values(), attrgetter("arm")).items()}
    kept = [entry.row for entry in entries]
    runs, lost = _runs(columns.take(kept), entries, numbers, marked[kept])
    notes += rows.short_runs(columns.take(kept), _groups(entries), marked[kept])
    return Reading(runs, choices, seeds, [*notes, *lost, *remarks, *_direction(columns)], opposite)


def _runs(
    columns: Columns, entries: Sequence[Entry], numbers: Mapping[int | str, int], marked: np.ndarray
) -> tuple[list[ScoredRun], list[str]]:
    """Parse the scores and sizes of these entries, which are the rows of `columns`."""
    (scores, lost), groups = _scores(columns), _groups(entries)
    flops, steps = (_sizes(columns, name, groups) for name in ("flops", "steps"))
    params = _sizes(columns, "params", groups) if _counts_params(columns) else [None] * len(columns)
    seconds, runs = _amounts(columns, "step_seconds"), []
    for row, entry in enumerate(entries):
        result = float(scores[row]), bool(lost[row] or marked[row]), not lost[row]
        sizes = flops[row], steps[row], params[row], seconds[row]
        key = *entry.arm, numbers[entry.seed], str(entry.seed)
        runs.append(ScoredRun(*key, *result, *sizes, functools.partial(columns.place, row)))
    if not lost.any():
        return runs, []
    score = columns.options.diverged
    return runs, [f"Scores that are missing or not finite count as diverged runs, at {score:g}: {lost.sum():,}."]


def _groups(entries: Sequence[Entry]) -> list[list[int]]:
    """Return the positions of each model's and rung's entries."""
    return list(grouped(range(len(entries)), lambda position: entries[position].arm.group).values())


def _left_out(entries: Sequence[Entry], unfinished: Sequence[Entry]) -> Iterator[str]:
    """Name the arms that have no finished run at all, since they appear nowhere else in the report."""
    gone = dict.fromkeys(entry.arm for entry in unfinished)
    for entry in entries:
        gone.pop(entry.arm, None)
    if gone:
        named = some(" in ".join(filter(None, [arm.activation, bracketed(*arm.group)])) for arm in gone)
        yield f"These arms have no finished run, and so no finding: {named}."


def _direction(columns: Columns) -> Iterator[str]:
    index, is_higher = columns.roles["score"], columns.options.higher_is_better
    if names.is_higher_better(columns.texts[index]) is (not is_higher):
        yield (
            f"The score is taken to be better when {'higher' if is_higher else 'lower'}, though its name suggests the "
            f"opposite. If that is wrong for {columns.short(index)!r}, so is every finding."
        )


# Labels


def _check_labels(columns: Columns) -> None:
    """Refuse a run without a label. An optional column may be wholly empty."""
    for role in ("activation", "seed", "model", "dataset", "rung"):
        words = columns.role(role)
        if "" in words and (any(words) or role in ("activation", "seed")):
            index = columns.roles[role]
            name, without = columns.short(index), dict(columns.options.without)
            without[name] = [*without.get(name, ()), ""]
            message = (
                f"{columns.sheet.locate(index, words.index(''))}: the {role} is missing ({words.count(''):,} of "
                f"{len(words):,} rows). Fill it in, or leave out such rows with "
                f"{columns.options.spelled('without', {name: ['']})} if they are no runs."
            )
            # A row with a score may be a run whose label was left at its default.
            is_scored = any(score for word, score in zip(words, columns.role("score"), strict=True) if not word)
            raise InputError(message) if is_scored or not any(words) else FixableError(message, without=without)


def _entries(columns: Columns) -> list[Entry]:
    """Return each row's arm, setting and seed. `1`, `01` and `1.0` are one seed."""
    tasks = (" on ".join(filter(None, task)) for task in zip(*map(columns.role, ("model", "dataset")), strict=True))
    arms = map(ArmKey, tasks, (rung or None for rung in columns.role("rung")), columns.role("activation"))
    seeds = (int(found[1]) if (found := _WHOLE.fullmatch(seed)) else seed for seed in columns.role("seed"))
    own = zip(arms, seeds, *map(columns.values, columns.over), strict=True)
    return [Entry(row, arm, tuple(setting), seed) for row, (arm, seed, *setting) in enumerate(own)]


def _numbered(columns: Columns, seeds: Sequence[int | str]) -> dict[int | str, int]:
    """Return each seed's number. Seeds that are names are numbered in order."""
    numbers = {seed: number for number, seed in enumerate(dict.fromkeys(seeds))}
    if not (named := [seed for seed in numbers if isinstance(seed, str)]):
        return {seed: int(seed) for seed in numbers}
    if 2 * len(named) <= len(numbers):
        raise InputError(
            f"{columns.sheet.locate(columns.roles['seed'], seeds.index(named[0]))}: {named[0][:60]!r} stands among "
            "seeds that are whole numbers. Remove the row if it is a summary or a header, and number its seed if it is "
            "a run."
        )
    return numbers


# Numbers


def _scores(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's score, and whether it has no finite one of its own.

    A tracker keeps the last score that a failed run logged, which is not its result.
    """
    options, index = columns.options, columns.roles["score"]
    scores = np.where(rows.having_state(columns, options.diverged_state), np.nan, columns.scores())
    lost, option = ~np.isfinite(scores), options.spelled("diverged")
    if (wrong := ~lost & ~is_in_range(scores)).any():
        raise InputError(
            f"{columns.sheet.locate(index, int(wrong.argmax()))}: {scores[wrong][0]:g} is outside {SCORE_RANGE}. If "
            f"the run diverged, empty the cell and give {option} a constant predictor's score. If not, rescale the "
            "scores."
        )
    if not lost.any():
        return scores, lost
    if options.diverged is None:
        raise InputError(
            f"{columns.sheet.locate(index, int(lost.argmax()))}: the score is missing or not finite "
            f"({lost.sum():,} in all). A run that diverged is a result, and leaving it out would favour its arm. "
            f"Give such runs a constant predictor's score with {option}."
        )
    return np.where(lost, options.diverged, scores), lost


def _amounts(columns: Columns, name: str) -> list[float | None]:
    """Read a column of positive numbers. Earlier exports have `flops` of 0 where they were unknown."""
    other = f"If the column means something else, give {columns.options.spelled('columns', {name: ''})}."
    values = columns.numbers(columns.roles.get(name), f"Correct it. {other}")
    if name == "flops":
        values = np.where(values == 0, np.nan, values)
    known = np.nan_to_num(values, nan=1, posinf=math.inf)
    for wrong, rule in (
        (known <= 0, "must be above 0"),
        (~is_in_range(known), f"must lie within {SCORE_RANGE}"),
        ((known != np.round(known)) & (name == "steps"), "must be a whole number, with no thousands separator"),
    ):
        if wrong.any():
            place = columns.sheet.locate(columns.roles[name], int(wrong.argmax()))
            raise InputError(f"{place}: {name} {rule}, and is {known[wrong][0]:g}. {other}")
    return [None if math.isnan(value) else value for value in values.tolist()]


def _sizes(columns: Columns, name: str, groups: Sequence[Sequence[int]]) -> list[float | None]:
    """Read a part of the runs' budgets, which all rows of a model and rung must have if any has it."""
    values = _amounts(columns, name)
    for own in groups:
        if 0 < len(empty := [row for row in own if values[row] is None]) < len(own):
            raise InputError(
                f"{columns.sheet.locate(columns.roles[name], empty[0])}: this run has no {name}, and those that it is "
                "compared with do. Fill the cell in, with the planned number if the run diverged, or set the column "
                f"aside with {columns.options.spelled('columns', {name: ''})}."
            )
    return values


def _counts_params(columns: Columns) -> bool:
    """Whether the `params` column is meant as a count. Some trackers have a run's settings under this name."""
    try:
        return any(word[:1].isdigit() for word in columns.role("params"))
    except InputError:
        return False
