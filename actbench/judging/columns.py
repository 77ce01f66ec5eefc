"""The columns of a user's table: which plays which role, their cells as words or numbers, and a guess at the rest."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actbench.config import DataSettings
from actbench.data.columns import read_numbers
from actbench.data.sheets import Sheet, column_key
from actbench.errors import InputError
from actbench.judging import names
from actbench.judging.options import REQUIRED, ROLES, FixableError, Options, quoted
from actbench.specs import split_list

Value = Decimal | str
_LABELS = ("activation", "seed", "model", "dataset", "rung")


@dataclass(frozen=True)
class Columns:
    """A sheet with the user's options. A column is given by its index, and None stands for one that is absent."""

    sheet: Sheet
    settings: DataSettings
    options: Options
    roles: dict[str, int] = field(default_factory=dict)
    """The column that plays each role of `options.ROLES`, if one does."""
    over: tuple[int, ...] = ()
    """The columns that tell an arm's settings apart."""
    _words: dict[int, list[str]] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.sheet.cells[0]) if self.sheet.cells else 0

    def take(self, rows: Iterable[int]) -> "Columns":
        """Return these rows only. Messages still give their places in the file."""
        sheet, kept = self.sheet, np.fromiter(rows, np.int64)
        cells = [column.take(kept) for column in sheet.cells]
        return replace(self, sheet=replace(sheet, cells=cells, place=lambda row: sheet.place(int(kept[row]))))

    def place(self, row: int) -> str:
        return f"{self.sheet.file}, {self.sheet.place(row)}"

    # Names

    @functools.cached_property
    def parts(self) -> list[tuple[str, str]]:
        """Each column's prefix, such as `params`, and its name without that."""
        is_optuna = not {"number", "datetime_start"}.isdisjoint(self.sheet.names)
        return [names.split(name, is_optuna) for name in self.sheet.names]

    @functools.cached_property
    def texts(self) -> list[str]:
        """The words of each column's name, without its prefix."""
        return [names.words(name) for _, name in self.parts]

    def matching(self, name: str, prefer: Sequence[str] = names.SETTINGS, nested: bool = False) -> list[int]:
        """Return the columns that a name may mean, with or without their prefix.

        Args:
            name: The name. Its case and spacing count only if they tell columns apart.
            prefer: The prefixes that are meant if several columns have the name.
            nested: Whether `lr` may also mean `optimizer.lr`.
        """
        key, whole = column_key(name), self.sheet.names
        short = [column_key(own) for _, own in self.parts]
        for matches in (
            [own == name for own in whole],
            [column_key(own) == key for own in whole],
            [own == key for own in short],
            [nested and own.endswith(f".{key}") for own in short],
        ):
            if found := [index for index, is_match in enumerate(matches) if is_match]:
                return [index for index in found if self.parts[index][0] in prefer] or found
        return []

    def find(self, name: str, option: str, prefer: Sequence[str] = names.SETTINGS) -> int:
        """Return the one column that the user means by a name. `option` is the one that an error blames."""
        found = self.matching(name, prefer, nested=True)
        if len(whole := {self.sheet.names[index] for index in found}) > 1:
            raise InputError(f"{option}: {name!r} may mean {quoted(sorted(whole))}. Give one name in full.")
        return self.sheet.find(whole.pop() if whole else name, option)

    def listed(self, texts: Iterable[str], option: str) -> tuple[int, ...]:
        """Return the columns of an option that takes several. A name that has a comma stands alone."""
        own = (name for text in texts for name in ([text] if self.matching(text) else text.split(",")) if name.strip())
        return tuple(dict.fromkeys(self.find(name.strip(), self.options.spelled(option)) for name in own))

    def named(self, *texts: str) -> list[int]:
        """Return the columns whose names have just these words, in that order, apart from a user's settings."""
        own = [(index, text) for index, text in enumerate(self.texts) if self.parts[index][0] not in names.SETTINGS]
        return [index for wanted in texts for index, text in own if text == wanted and self.is_plain(index)]

    def short(self, index: int) -> str:
        """Return the name without its prefix, unless that would mean other columns too."""
        name = self.parts[index][1]
        is_alone = sum(column_key(own) == column_key(name) for _, own in self.parts) == 1
        return name if is_alone and not name.isdigit() else self.sheet.names[index]

    def is_plain(self, index: int) -> bool:
        """Whether a column holds names or numbers, under a name that can be typed."""
        kind, name = self.sheet.cells[index].type, self.sheet.names[index]
        is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)
        return bool(name) and name.isprintable() and not (pa.types.is_nested(kind) or is_bytes)

    def kind(self, index: int) -> Literal["setting", "result", "bookkeeping", "unknown"]:
        """Say what a column holds. Its prefix tells, and in an export without prefixes only its name can."""
        (prefix, name), text = self.parts[index], self.texts[index]
        if not self.is_plain(index) or prefix == "system_attrs" or names.BOOKKEEPING.match(text):
            return "bookkeeping"
        if prefix in names.RESULTS:
            return "result"
        if prefix in names.SETTINGS or (names.is_tuned(text) and "/" not in name):
            return "setting"
        return "result" if names.is_result(text) else "unknown"

    # Cells

    def words(self, index: int | None) -> list[str]:
        """Read a column as text. One that is absent is empty in every row."""
        if index is None:
            return [""] * len(self)
        if index not in self._words:
            cells = self.sheet.cells[index]
            try:
                words = [" ".join((cell or "").split()) for cell in cells.cast(pa.string()).to_pylist()]
            except pa.ArrowException:
                name = self.sheet.names[index]
                raise InputError(
                    f"{self.sheet.file}: column {name!r} holds {cells.type}, and needs names or numbers"
                ) from None
            # An export puts an apostrophe before text that a spreadsheet would run as a formula.
            self._words[index] = [word[1:] if word[:2] in ("'=", "'+", "'-", "'@") else word for word in words]
        return self._words[index]

    def role(self, name: str) -> list[str]:
        return self.words(self.roles.get(name))

    def value(self, word: str) -> Value:
        """Return what a cell means: `1e-3` and `0.001` are one value, as `True` and `true` are."""
        with contextlib.suppress(InvalidOperation):
            number = Decimal(word.replace(self.settings.decimal, "."))
            if number.is_finite() and "_" not in word and abs(number.adjusted()) < 300:
                return number
        return word.lower() if word.lower() in ("true", "false") else " ".join(word.split())

    def values(self, index: int) -> list[Value]:
        return list(map(functools.cache(self.value), self.words(index)))

    def numbers(self, index: int | None, fix: str = "Correct it, or remove the row if it is no run.") -> np.ndarray:
        """Read a column of numbers, with NaN for a missing one. `fix` is the advice for a cell that is no number."""
        if index is None:
            return np.full(len(self), np.nan)
        cells = list(self.sheet.cells)
        if pa.types.is_string(cells[index].type):  # MLflow's page writes an apostrophe before a negative number too.
            cells[index] = pc.replace_substring_regex(cells[index], "^'-", "-")
        decimal = functools.partial(self.options.spelled, "decimal")
        found = read_numbers(replace(self.sheet, cells=cells), index, self.settings, fix, decimal)
        # MLflow's SQL stores keep an infinite metric as the largest float.
        return np.where(np.abs(found) == sys.float_info.max, np.copysign(np.inf, found), found)

    def scores(self) -> np.ndarray:
        fix = (
            f"If the run diverged, empty the cell and give {self.options.spelled('diverged')} a constant predictor's "
            "score. If it did not finish, or the row is no run, remove the row."
        )
        return self.numbers(self.roles["score"], fix)

    def is_blank(self, index: int, numbers: np.ndarray) -> np.ndarray:
        """Whether each of a column's numbers is missing, as against logged as NaN."""
        return np.isnan(numbers) & np.array([word.lower().lstrip("-") != "nan" for word in self.words(index)], bool)


def with_roles(columns: Columns) -> Columns:
    """Find the column of each role. If a required one is missing, refuse the table with a guess at them."""
    options = columns.options

    def prefer(role: str) -> Sequence[str]:
        return names.SETTINGS if role in _LABELS else names.RESULTS

    roles = {
        role: columns.find(name, options.spelled("columns", {role: name}), prefer(role))
        for role, name in options.columns.items()
        if name
    }
    over = columns.listed(options.over, "over")
    for role in (role for role in ROLES if role not in options.columns and role != "state"):
        taken = [*roles.values(), *(over if role in _LABELS and role not in REQUIRED else ())]
        if found := [index for index in columns.matching(role, prefer(role)) if index not in taken]:
            roles[role] = found[0] if len(found) == 1 else columns.find(role, role, prefer(role))
    columns = replace(columns, roles=roles, over=over)
    if missing := [role for role in REQUIRED if role not in roles]:
        raise _guessed(columns, missing)
    for role in (role for role in (*_LABELS, "score") if roles.get(role) in over):
        name = columns.sheet.names[roles[role]]
        raise InputError(
            f"{options.spelled('over')}: {name!r} is the {role}, and so no setting to choose. Leave it out."
        )
    return columns


def _guessed(columns: Columns, missing: Sequence[str]) -> InputError:
    """Return the refusal of a table that lacks the usual columns, with the options that would probably fit it."""
    options, sheet = columns.options, columns.sheet
    free = [
        index for index in range(len(sheet.names)) if columns.is_plain(index) and index not in columns.roles.values()
    ]
    guesses = {"activation": _activations, "seed": _seeds, "score": _scores}
    found = {role: guesses[role](columns, free) for role in missing}
    message = f"{sheet.file} has no column {' or '.join(map(repr, missing))}."
    if lacking := [role for role, own in found.items() if not own]:
        return InputError(
            f"{message} It needs activation, seed and score, and nothing in it looks like the "
            f"{' or the '.join(lacking)}. Name that column as in {options.spelled('columns', {lacking[0]: 'COLUMN'})}. "
            + sheet.listing
        )
    changes: dict[str, Any] = {"columns": {**options.columns, **{r: columns.short(own[0]) for r, own in found.items()}}}
    for role, (first, *others) in found.items():
        if role == "seed" and not names.SEED.search(columns.texts[first]):
            message += f" No column is named as a seed, so each {columns.short(first)!r} can stand for one."
        else:
            rest = f", or else {quoted(map(columns.short, others))}" * bool(others)
            message += f" The {role} is probably {columns.short(first)!r}{rest}."
    for index in found.get("activation", [])[:1]:
        spellings = {word.casefold(): word for word in columns.words(index)} | {
            word: word for word in columns.words(index)
        }
        changes["baselines"] = [
            spellings.get(name) or spellings.get(name.casefold(), name) for name in options.baselines
        ]
    for index in found.get("score", [])[:1]:
        if names.is_higher_better(columns.texts[index]) is (not options.higher_is_better):
            changes["higher_is_better"] = not options.higher_is_better
            message += " By its name, that score improves in the other direction."
    return FixableError(message, **changes)


def _activations(columns: Columns, free: Sequence[int]) -> list[int]:
    """Return the columns that hold a baseline's name or are named like an activation, those that do both first."""
    wanted = {name.casefold() for text in columns.options.baselines for name in (text, *split_list(text))}

    def signs(index: int) -> tuple[bool, bool, bool]:
        words = {word.casefold() for word in columns.words(index)}
        is_named = bool(names.ACTIVATION.search(columns.texts[index])) and columns.kind(index) != "result"
        return (
            len(words) > 1 and not wanted.isdisjoint(words),
            is_named and len(words) > 1,
            columns.kind(index) != "bookkeeping",
        )

    return sorted((index for index in free if any(signs(index)[:2])), key=signs, reverse=True)


def _seeds(columns: Columns, free: Sequence[int]) -> list[int]:
    """Return the columns that are named like a seed, those that vary first, or else one that tells runs apart."""
    seeds = [index for index in free if names.SEED.search(columns.texts[index])]
    seeds.sort(key=lambda index: (len(set(columns.words(index))) < 2, len(columns.texts[index])))
    unique = (index for index in columns.named(*names.RUN_NAMES) if len(set(columns.words(index))) == len(columns))
    return seeds or [index for index in (*columns.named("run", "trial"), *unique) if index in free][:1]


def _measured(columns: Columns, free: Iterable[int]) -> list[int]:
    """Return the columns of numbers that may be a metric."""
    found, columns = [], replace(columns, sheet=replace(columns.sheet, place=str))  # Finding a line reads the file.
    for index in (index for index in free if columns.kind(index) in ("result", "unknown")):
        with contextlib.suppress(InputError):
            numbers = columns.numbers(index)
            if (np.isfinite(numbers) & (numbers != np.round(numbers))).any():
                found.append(index)
    return found


def _is_objective(columns: Columns, index: int) -> bool:
    return bool({columns.parts[index][0], columns.sheet.names[index]} & {"value", "values"})


def _scores(columns: Columns, free: Sequence[int]) -> list[int]:
    """Return the likely scores: those that fit the direction first, and among them test before validation."""

    def order(index: int) -> tuple[bool, ...]:
        text = columns.texts[index]
        is_higher, splits = names.is_higher_better(text), [bool(p.search(text)) for p in (names.TEST, names.VALIDATION)]
        is_metric = is_higher is not None or _is_objective(columns, index) or "score" in text.split()
        fits = is_higher is not (not columns.options.higher_is_better)
        return is_metric, not names.TRAINING.search(text), fits, *splits, is_higher is not None

    found = sorted(_measured(columns, free), key=order, reverse=True)
    return [index for index in found if order(index)[0]] or found


def likely_validation(columns: Columns) -> int:
    """Return the column on which to choose a setting. If no other is named as a validation score, it is the score."""
    score = columns.roles["score"]
    metric = set(columns.texts[score].split())

    def order(index: int) -> tuple[bool, int]:
        return names.is_higher_better(columns.texts[index]) is not None, len(metric & set(columns.texts[index].split()))

    found = [
        index
        for index in _measured(columns, (index for index in range(len(columns.texts)) if index != score))
        if (names.VALIDATION.search(columns.texts[index]) or _is_objective(columns, index))
        and not names.TEST.search(columns.texts[index])
        and not names.TIMING.search(columns.texts[index])
    ]
    return max(found, key=order, default=score)
