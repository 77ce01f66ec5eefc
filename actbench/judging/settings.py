"""Checks that the runs of one arm and setting differ in their seed and in nothing else, so that their mean is fair."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from actbench.analysis.scores import grouped
from actbench.errors import InputError
from actbench.judging import names
from actbench.judging.columns import Columns, Value, likely_validation
from actbench.judging.options import FixableError, quoted
from actbench.judging.rows import state_columns


class ArmKey(NamedTuple):
    model: str
    rung: str | None
    activation: str

    @property
    def group(self) -> tuple[str, str | None]:
        return self.model, self.rung


class Entry(NamedTuple):
    """What identifies the run in one row."""

    row: int
    arm: ArmKey
    setting: tuple[Value, ...]
    """Its values in the columns of `--over`."""
    seed: int | str

    @property
    def run(self) -> tuple[ArmKey, tuple[Value, ...], int | str]:
        return self.arm, self.setting, self.seed


def distinct_runs(columns: Columns, entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Return one entry for each arm, setting and seed, and what a reader should know about the other columns.

    A setting that varies within an arm, and that the user has not named, is refused. A column that only may be a
    setting is refused if it is a grid over runs of one seed, and is otherwise named in a warning.
    """
    options = columns.options
    unnamed = _unnamed(columns)
    others = [index for index in unnamed if _may_be_setting(columns, index)]
    filters = {index for name in (*options.where, *options.without) for index in columns.matching(name, nested=True)}
    alike = list(grouped(entries, lambda entry: (entry.arm, entry.setting)).values())
    repeats = [own for own in grouped(entries, lambda entry: entry.run).values() if len(own) > 1]
    varying = [index for index in others if _varies(columns, index, alike)]
    wrong = [
        index
        for index in varying
        if (columns.kind(index) == "setting" and index not in filters)
        or (_varies(columns, index, repeats) and (index in filters or _is_grid(columns, index)))
    ]
    if wrong:
        raise _unnamed_settings(columns, wrong, alike)
    if options.select_on and not options.over:
        option = options.spelled("over")
        raise InputError(f"choosing a setting needs the columns that tell settings apart. Name them with {option}.")
    notes = []
    if varying:
        notes.append(
            f"The runs of one arm differ in more than their seed, and are averaged all the same. They differ in "
            f"{quoted(map(columns.short, varying))}: name a setting with {options.spelled('over')}, and anything else "
            f"with {options.spelled('ignore')}."
        )
    notes += _between_arms(columns, [index for index in others if index not in varying], entries)
    if not repeats:
        return list(entries), notes
    earlier = _earlier(columns, repeats, unnamed)
    notes.append(f"Runs are left out because a later one has their activation, setting and seed: {len(earlier):,}.")
    return [entry for entry in entries if entry.row not in earlier], notes


def _unnamed(columns: Columns) -> list[int]:
    """Return the columns that have no role and are not the same in every row, with a learning rate first."""
    options = columns.options
    taken = {*columns.roles.values(), *columns.over, *state_columns(columns), *columns.listed(options.ignore, "ignore")}
    taken.update(columns.matching(options.select_on, names.RESULTS, nested=True) if options.select_on else ())
    free = (index for index in range(len(columns.texts)) if index not in taken and columns.is_plain(index))
    found = (
        index for index in free if columns.parts[index][0] not in names.RESULTS and len(set(columns.words(index))) > 1
    )
    return sorted(found, key=lambda i: (columns.kind(i) != "setting", not names.RATE.search(columns.texts[i])))


def _may_be_setting(columns: Columns, index: int) -> bool:
    """Text that is different in every row names the run, and `group/name` is how W&B's users name what they log."""
    if (kind := columns.kind(index)) not in ("setting", "unknown"):
        return False
    values = set(columns.values(index))
    if len(values) == len(columns) and not any(isinstance(value, Decimal) for value in values):
        return False
    return kind == "setting" or "/" not in columns.sheet.names[index] or _is_grid(columns, index)


def _is_grid(columns: Columns, index: int) -> bool:
    """Whether a column's values repeat, as those of a grid do and those of a metric do not."""
    return 2 * len(set(columns.values(index))) <= len(columns)


def _split(groups: Sequence[Sequence[Entry]], values: Sequence[Value]) -> list[list[Entry]]:
    return [part for own in groups for part in grouped(own, lambda entry: values[entry.row]).values()]


def _varies(columns: Columns, index: int, groups: Sequence[Sequence[Entry]]) -> bool:
    return len(_split(groups, columns.values(index))) > len(groups)


def _unnamed_settings(columns: Columns, wrong: Sequence[int], alike: Sequence[Sequence[Entry]]) -> FixableError:
    """Return the refusal of settings that vary. Its fix names tasks as such, and chooses among the other settings."""
    options, roles, over = columns.options, dict[str, int](), []
    tasks = {index: role for index in wrong for role, name in names.TASKS.items() if name.search(columns.texts[index])}
    groups = alike
    for index in sorted(wrong, key=lambda index: index not in tasks):
        if _varies(columns, index, groups):  # A column that follows from those before it needs no naming.
            groups = _split(groups, columns.values(index))
            if index in tasks and not (tasks[index] in roles or any(columns.role(tasks[index]))):
                roles[tasks[index]] = index
            else:
                over.append(index)
    changes: dict[str, Any] = {"columns": {**options.columns, **{role: columns.short(i) for role, i in roles.items()}}}
    ways = [
        f"compare each {role} on its own with {options.spelled('columns', {role: columns.short(i)})}"
        for role, i in roles.items()
    ]
    if over:
        changes["select_on"] = options.select_on or columns.short(likely_validation(columns))
        changes["over"] = [columns.short(index) for index in (*columns.over, *over)]
        ways.append(f"choose each arm's setting with {options.spelled('select_on')} and {options.spelled('over')}")
    first = (*roles.values(), *over)[0]
    values = columns.values(first)
    own = next(own for own in alike if len(_split([own], values)) > 1)
    shown = quoted((columns.words(first)[entry.row] for entry in own), 3)
    return FixableError(
        f"{columns.sheet.file}: the runs of one arm differ in {quoted(map(columns.short, (*roles.values(), *over)))} "
        f"as well as in their seed, so their mean would mix settings ({own[0].arm.activation} has {shown}). You can "
        f"{', and '.join(ways)}; keep one value, as {options.spelled('where')} can; or name a column that changes no "
        f"result with {options.spelled('ignore')}.",
        **changes,
    )


def _between_arms(columns: Columns, others: Sequence[int], entries: Sequence[Entry]) -> Iterator[str]:
    """Name the settings in which compared arms differ. One that only some arms have is a parameter of theirs.

    A column of unknown kind counts if it holds numbers that several seeds share, as no metric's are.
    """
    differing, arms = [], list(grouped(entries, lambda entry: entry.arm).values())
    has_seeds = len({(entry.arm, entry.setting) for entry in entries}) < len(entries)
    for index in others:
        values, found = columns.values(index), dict[Hashable, set[Value]]()
        if columns.kind(index) != "setting" and not (has_seeds and any(isinstance(v, Decimal) for v in values)):
            continue
        follows_setting = _varies(columns, index, arms)
        for entry in (entry for entry in entries if values[entry.row] not in ("", "None")):
            found.setdefault((entry.arm.group, entry.setting * follows_setting), set()).add(values[entry.row])
        differing += [index] * any(len(own) > 1 for own in found.values())
    if differing:
        yield (
            "The arms differ in more than their activation, which could explain a difference between them. They also "
            f"differ in {quoted(map(columns.short, differing))}."
        )


def _earlier(columns: Columns, repeats: Sequence[Sequence[Entry]], unnamed: Sequence[int]) -> set[int]:
    """Return the rows that a later run of the same seed replaces, if the user allows that. No score plays a part."""
    options, (first, second, *_), times = columns.options, repeats[0], _start_times(columns, repeats)
    if options.keep_latest and times:
        return {entry.row for own in repeats for entry in sorted(own, key=lambda entry: times[entry.row])[:-1]}
    seeds = [index for index in unnamed if names.SEED.search(columns.texts[index])]
    others = [
        index
        for index in unnamed
        if columns.kind(index) != "bookkeeping"
        or (columns.parts[index][0] in names.SETTINGS and _is_grid(columns, index))
    ]
    differing = [index for index in dict.fromkeys((*seeds, *others)) if _varies(columns, index, repeats[:1])]
    ways = [f"Keep one score for each run, as {options.spelled('where')} can"]
    ways += [f"keep the run that started last with {options.spelled('keep_latest', True)}"] * bool(times)
    ways += [f"name a setting with {options.spelled('over')}", "or tell them apart in a model, dataset or rung column."]
    message = (
        f"{columns.place(second.row)}: {first.arm.activation} has seed {first.seed} twice, first on "
        f"{columns.sheet.place(first.row)}"
        + f", and the two differ in {quoted(map(columns.short, differing))}" * bool(differing)
        + f". {'; '.join(ways)}"
        + " No column says which run started last." * options.keep_latest
    )
    # If most runs stand twice, a column that is not known as a setting probably tells them apart.
    suspects = [index for index in differing if columns.kind(index) == "unknown" or _is_grid(columns, index)]
    is_design = set(seeds).intersection(differing) or (suspects and 2 * sum(map(len, repeats)) > len(columns))
    raise FixableError(message, keep_latest=True) if times and not is_design else InputError(message)


def _start_times(columns: Columns, repeats: Sequence[Sequence[Entry]]) -> dict[int, float]:
    """Return when each of these runs started, by row, from the first column that orders them, if one does."""

    def moment(value: Value) -> float:
        if isinstance(value, Decimal):
            return float(value)
        found = datetime.fromisoformat(value)
        return found.replace(tzinfo=found.tzinfo or UTC).timestamp()

    for values in map(columns.values, columns.named(*names.START_TIMES)):
        with contextlib.suppress(ValueError):
            times = {entry.row: moment(values[entry.row]) for own in repeats for entry in own}
            if all(len({times[entry.row] for entry in own}) == len(own) for own in repeats):
                return times
    return {}
