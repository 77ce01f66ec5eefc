"""Which rows of a user's table are finished runs: filters, the states that trackers write, and rows that are no run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from actbench.data.sheets import STATISTIC, SUMMARY, column_key
from actbench.errors import InputError
from actbench.judging.columns import Columns
from actbench.judging.options import FixableError, quoted

SHORTFALL = 0.01
"""A run that is this much shorter than the longest counts as unfinished."""
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
_STATE_COLUMN = re.compile(r"(?:(?:run|trial|job|sys)[ ./-]?)?(?:state|status)")
_FINISHED = re.compile(r"finished|completed?|done|succe(?:ss(?:ful)?|eded)|ok|terminated|diverged")
"""The states of a run that ended by itself, in W&B, MLflow, Optuna, Ray Tune, Sacred, Slurm and a study's own runs."""
_UNFINISHED = re.compile(
    r"pruned|crash(?:ed)?|(?:node )?fail(?:ed|ure)?|error(?:ed)?|killed|cancell?ed(?: by .*)?|aborted|interrupted"
    r"|preempt(?:ed|ing)|timeout|timed out|out of memory|oom|running|paused|pending|waiting|queued|scheduled"
    r"|incomplete|unfinished"
)
_YES_IF_FINISHED = {
    **dict.fromkeys(("finished", "complete", "completed", "done"), True),
    **dict.fromkeys(("crashed", "failed", "pruned"), False),
}
"""The columns of true and false that give a run's state, each with the value that a finished run has."""


def state_columns(columns: Columns) -> list[int]:
    """Return the columns that say whether a run finished: the one that the user named, or all with a usual name."""
    if "state" in columns.options.columns:
        return [columns.roles["state"]] if "state" in columns.roles else []
    keys = enumerate(map(column_key, columns.sheet.names))
    return [index for index, key in keys if key in _YES_IF_FINISHED or _STATE_COLUMN.fullmatch(key)]


def _progress(columns: Columns) -> list[int]:
    """Return the columns that show a run to be unfinished in a table without a state, such as that of W&B's API.

    They are W&B's count of logged steps, and the `steps` of runs that may be ranked and never reach `design`.
    """
    ranked = [columns.roles["steps"]] if "steps" in columns.roles and columns.options.select_on else []
    return [] if state_columns(columns) else [*_logged_steps(columns), *ranked][:1]


def _logged_steps(columns: Columns) -> list[int]:
    return [index for index, part in enumerate(columns.parts) if part[1] == "_step"][:1]


def having_state(columns: Columns, states: Sequence[str]) -> np.ndarray:
    """Return whether each run has one of these states."""
    found, wanted = np.zeros(len(columns), bool), set(map(_state, states))
    for index in state_columns(columns):
        found |= np.array([_state(word) in wanted for word in columns.words(index)], bool)
    return found


def _state(word: str) -> str:
    return re.sub(r"^[a-z]+\.(?=[a-z])", "", column_key(word))  # An enum prints as `TrialState.PRUNED`.


def marked_diverged(columns: Columns) -> np.ndarray:
    """Return whether each run is marked as diverged, in a column of its own or by its state."""
    words = [word.lower().replace(columns.settings.decimal, ".") for word in columns.role("diverged")]
    for row, word in enumerate(words):
        if word and word not in _TRUTHS:
            raise InputError(
                f"{columns.sheet.locate(columns.roles['diverged'], row)}: {word[:60]!r} is not true or false"
            )
    by_state = having_state(columns, ["diverged", *columns.options.diverged_state])
    return by_state | np.array([_TRUTHS.get(word, False) for word in words], bool)


def without_parents(columns: Columns) -> tuple[Columns, list[str]]:
    """Leave out MLflow's parent runs that have no seed, since they only hold other runs."""
    ids, parents = columns.matching("run_id"), columns.matching("tags.mlflow.parentRunId")
    if not (ids and parents):
        return columns, []
    holders = set(columns.words(parents[0])) - {""}
    own = enumerate(zip(columns.words(ids[0]), columns.role("activation"), columns.role("seed"), strict=True))
    rows = [row for row, (run, *labels) in own if run not in holders or all(labels)]
    count = len(columns) - len(rows)
    return columns.take(rows), [f"Parent runs, which only hold other runs, are left out: {count:,}."] * bool(count)


def filtered(columns: Columns) -> tuple[Columns, Columns, list[str]]:
    """Apply `where` and `without`.

    Returns:
        The rows that are kept, those left out only as unfinished or diverged, and a note if any are left out.
    """
    options, sheet = columns.options, columns.sheet
    conditions: dict[tuple[int, bool], list[str]] = {}
    for option, given in (("where", options.where), ("without", options.without)):
        for name, values in given.items():
            index = columns.roles[name] if name in columns.roles and not columns.matching(name) else None
            index = columns.find(name, options.spelled(option)) if index is None else index
            conditions.setdefault((index, option == "where"), []).extend(values)
    wanted, finished = np.ones((2, len(columns)), bool)
    outcomes = (*state_columns(columns), *_progress(columns), columns.roles.get("diverged"))
    for (index, is_kept), values in conditions.items():
        present, named = set(cells := columns.values(index)), set(map(columns.value, values))
        for value in (value for value in values if columns.value(value) not in present):
            held = quoted(columns.words(index), 10) or "no rows"
            raise InputError(
                f"{sheet.file} has no row whose {sheet.names[index]} is {value!r}. That column has {held}."
            )
        passes = finished if index in outcomes else wanted
        passes &= [(cell in named) == is_kept for cell in cells]
    rule = " and ".join(
        f"{sheet.names[index]} is {'not ' * (not is_kept)}{' or '.join(value or 'empty' for value in values)}"
        for (index, is_kept), values in conditions.items()
    )
    if conditions and not (wanted & finished).any():
        raise InputError(f"{sheet.file} has no row where {rule}, though it has each of these values. Ask for fewer.")
    kept, unfinished = (columns.take(np.flatnonzero(wanted & own)) for own in (finished, ~finished))
    if len(set(kept.role("dataset")) - {""}) < 2:  # One data set needs no name.
        roles = {role: index for role, index in columns.roles.items() if role != "dataset"}
        kept, unfinished = replace(kept, roles=roles), replace(unfinished, roles=roles)
    note = f"Only the rows where {rule} are judged: {len(kept):,} of {len(columns):,}."
    return kept, unfinished, [note] * (len(kept) < len(columns))


def refuse_summaries(columns: Columns) -> None:
    """Refuse a row that sums up others. An activation may well be named `max`, and a seed is not."""
    for role, patterns in (("seed", (SUMMARY, STATISTIC)), ("activation", (SUMMARY,))):
        words = columns.role(role)
        for word in dict.fromkeys(words):
            if any(pattern.fullmatch(word) for pattern in patterns):
                place = columns.sheet.locate(columns.roles[role], words.index(word))
                raise InputError(f"{place}: {word!r} marks a summary, which is no run. Remove such rows.")


def refuse_unfinished(columns: Columns, marked: np.ndarray) -> None:
    """Refuse the runs that some column shows not to have finished, unless they are marked as diverged.

    A state that no known tracker writes passes only if no other row has another that may mean finished.
    """
    options = columns.options
    for index in state_columns(columns):
        name, words = columns.sheet.names[index], columns.words(index)
        key = column_key(name)
        states = {
            word: _has_finished(key, word.replace(columns.settings.decimal, "."))
            for word in dict.fromkeys(word for word, diverged in zip(words, marked, strict=True) if not diverged)
        }
        unknown = [word for word, state in states.items() if state is None and key not in _YES_IF_FINISHED]
        has_finished = any(states.values())
        if len(unknown) > 1 and not has_finished:
            raise InputError(
                f"{columns.sheet.file}: column {name!r} has the states {quoted(unknown)}, and it is not clear which "
                f"runs finished. Keep those that did, as with {options.spelled('where', {name: unknown[:1]})}, or "
                "rename the column if all did."
            )
        wrong = {word for word, state in states.items() if state is False}.union(unknown if has_finished else ())
        if not (rows := [row for row, word in enumerate(words) if word in wrong and not marked[row]]):
            continue
        good = [word for word in dict.fromkeys(words) if word not in wrong]
        ways = ["Finish them", f"name the state of those that diverged with {options.spelled('diverged_state')}"]
        ways += [f"leave them out with {options.spelled('where', {name: good})}"] * bool(good)
        ways += ["rename the column if they did finish"] * bool(wrong.intersection(unknown))
        message = (
            f"{columns.sheet.locate(index, rows[0])}: {words[rows[0]][:60]!r} does not mark a finished run "
            f"({len(rows):,} of {len(words):,} rows), and the score of a run that was cut short says little about its "
            f"activation. {'; '.join(ways[:-1])}; or {ways[-1]}."
        )
        raise _keeping(columns, index, good, message)


def _keeping(columns: Columns, index: int, values: Sequence[str], message: str) -> InputError:
    """Return a refusal whose fix is to keep only these values of a column, in place of any that the user named."""
    others = {name: own for name, own in columns.options.where.items() if index not in columns.matching(name)}
    return FixableError(message, where=others | {columns.short(index): values}) if values else InputError(message)


def _has_finished(column: str, word: str) -> bool | None:
    """Whether a run with this cell has finished, or None if the cell does not say."""
    state = _state(word)
    if column in _YES_IF_FINISHED:
        return _TRUTHS[state] == _YES_IF_FINISHED[column] if state in _TRUTHS else None
    return True if _FINISHED.fullmatch(state) else False if _UNFINISHED.fullmatch(state) else None


def checked_progress(
    columns: Columns, groups: Sequence[Sequence[int]], settings: Sequence[Sequence[int]], marked: np.ndarray
) -> Iterator[str]:
    """Refuse a run that has fewer steps than others, in a table that has no state.

    Args:
        columns: The runs.
        groups: The rows of each model and rung, among which logged steps are compared.
        settings: The rows of each arm and setting, among which `steps` are. Those may be meant to differ between arms.
        marked: Whether each row is marked as diverged.
    """
    options = columns.options
    for index in _progress(columns):
        steps, scores = np.nan_to_num(columns.numbers(index)), columns.scores()
        is_blank = columns.is_blank(columns.roles["score"], scores)
        diverged = marked | (~np.isfinite(scores) & (~is_blank | (options.diverged is not None)))
        most = np.zeros(len(columns))
        for rows in settings if index == columns.roles.get("steps") else groups:
            most[rows] = steps[rows].max()
        short = (steps < most * (1 - SHORTFALL)) & ~diverged
        if short.any() and not options.unequal_budgets:
            row, words = int(short.argmax()), np.array(columns.words(index))
            good = [] if set(words[short]) & set(words[~short]) else sorted(set(words[~short].tolist()))
            message = (
                f"{columns.sheet.locate(index, row)}: this run stopped at step {steps[row]:.10g} and another at "
                f"{most[row]:.10g}, so it looks unfinished ({short.sum():,} of {len(short):,} rows), and the table has "
                "no state to say otherwise. Add one, such as W&B's `run.state`, or leave such runs out. If every run "
                f"ended by the same rule, such as early stopping, give {options.spelled('unequal_budgets', True)}."
            )
            raise _keeping(columns, index, good * (len(good) <= 5), message)
        if short.any():
            yield f"The table has no state, and runs that stopped early are taken to have finished: {short.sum():,}."


def short_runs(columns: Columns, groups: Sequence[Sequence[int]], marked: np.ndarray) -> Iterator[str]:
    """Warn of judged runs that logged fewer steps than others of their group. A short trial is marked finished too."""
    options = columns.options
    for index in _logged_steps(columns) if state_columns(columns) and not options.unequal_budgets else ():
        steps = np.where(marked, np.nan, columns.numbers(index))
        if count := sum(int((steps[own] < np.nan_to_num(steps[own]).max() * (1 - SHORTFALL)).sum()) for own in groups):
            yield (
                f"Some finished runs logged fewer steps than others, which could explain a difference: {count:,}. "
                f"Leave out trial runs with {options.spelled('where')}. If every run ended by the same rule, give "
                f"{options.spelled('unequal_budgets', True)}."
            )
