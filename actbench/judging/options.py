"""What a user says about a table of scores, and how advice spells that for the command line or for Python."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

import numpy as np

from actbench.analysis.paired import SCORE_RANGE, is_in_range
from actbench.errors import InputError, unknown

REQUIRED = ("activation", "seed", "score")
ROLES = (*REQUIRED, "model", "dataset", "rung", "flops", "steps", "params", "step_seconds", "state", "diverged")
"""The usual columns, which `--column` maps to a table's own."""
_USUAL = {"alpha": 0.05, "decimal": ".", "encoding": "utf-8"}
"""The defaults that a suggested command need not repeat, apart from those that are empty."""
_NOT_ARGUMENTS = ("baselines", "higher_is_better", "rules", "reading", "shell")


class FixableError(InputError):
    """A refusal that other options would probably avoid. `changes` has those fields of `Options`."""

    def __init__(self, message: str, **changes: Any) -> None:
        super().__init__(message)
        self.changes = changes


@dataclass(frozen=True)
class Options:
    """All that `judge` was given beside the table. The fields without a comment are arguments of `actbench.judge`."""

    baselines: Sequence[str]
    higher_is_better: bool
    rules: Mapping[str, object]
    """Keys of a config's `decision`."""
    reading: Mapping[str, object]
    """Keys of a config's `data`, which say how a CSV file is read."""
    columns: Mapping[str, str] = field(default_factory=dict)
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    without: Mapping[str, Sequence[str]] = field(default_factory=dict)
    select_on: str | None = None
    over: Sequence[str] = ()
    select_by: str | None = None
    ignore: Sequence[str] = ()
    keep_latest: bool = False
    diverged: float | None = None
    diverged_state: Sequence[str] = ()
    missing_at_random: bool = False
    unequal_budgets: bool = False
    shell: Sequence[str] | None = None
    """The command line's words that concern only its output. It is None in Python."""

    @classmethod
    def of(cls, baselines: object, **given: Any) -> "Options":
        """Check the arguments as Python may give them, with one value where a list may stand."""
        given |= {name: _conditions(name, given.get(name)) for name in ("where", "without")}
        given |= {name: _texts(given.get(name)) for name in ("over", "ignore", "diverged_state")}
        given |= {"columns": _roles(given.get("columns"))}
        options = cls(_texts(baselines), **given)
        options._check()
        return options

    def _check(self) -> None:
        score = self.diverged
        if score is not None and (isinstance(score, bool) or not (isinstance(score, Real) and is_in_range(score))):
            option = self.spelled("diverged")
            raise InputError(f"{option} must be a constant predictor's score, 0 or {SCORE_RANGE}, and is {score!r}")
        for name in ("keep_latest", "missing_at_random", "unequal_budgets"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False, and is {value!r}")
        if not isinstance(self.select_on, str | None):
            raise InputError(f"select_on must be the name of one column, and is {self.select_on!r:.80}")
        if self.select_by not in (None, "lowest", "highest"):
            raise InputError(f"{self.spelled('select_by')} must be lowest or highest, and is {self.select_by!r:.80}")
        if (self.over or self.select_by) and not self.select_on:
            raise InputError(f"choosing a setting needs a validation column. Name it with {self.spelled('select_on')}.")

    def spelled(self, name: str, value: Any = None) -> str:
        """Spell an option as its user would type it. True is a flag, and without a value it is only named."""
        if self.shell is None:
            return f"`{name}={'' if value is None else _literal(value)}`"
        return shlex.join(_words(name, True if value is None else value))

    def command(self, file: str | None) -> str:
        """Spell the whole command, or the whole call in Python. `file` is None for a DataFrame."""
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _NOT_ARGUMENTS}
        given = {
            name: value
            for name, value in (own | {**self.rules, **self.reading}).items()
            if name != "margin" and (value or (name == "diverged" and value is not None)) and value != _USUAL.get(name)
        }
        if self.shell is None:
            first = [repr(file) if file else "frame", _literal(self.baselines), _literal(self.rules["margin"])]
            named = {"higher_is_better": self.higher_is_better} | given
            return f"actbench.judge({', '.join([*first, *(f'{name}={_literal(v)}' for name, v in named.items())])})"
        words = ["actbench", "judge", re.sub(r"^(?=-)", "./", file or "")]
        words += [word for name in self.baselines for word in ("--baseline", name)]
        words += ["--margin", str(self.rules["margin"])]
        words += ["--higher-is-better" if self.higher_is_better else "--lower-is-better"]
        words += [word for name, value in given.items() for word in _words(name, value)]
        return shlex.join([*words, *self.shell])

    def reworded(self, error: InputError) -> InputError:
        """Replace the config keys in a message, since the readers and the rules are those of a study."""
        keys = r"(?:^|\bdata\.)(encoding|delimiter|decimal|margin|alpha|max_time_ratio|settle_at)(?=[:, ])"
        return InputError(re.sub(keys, lambda found: self.spelled(found[1]), str(error)))


def _words(name: str, value: Any) -> list[str]:
    """Return the words of a command line that give an option this value."""
    flag = "--" + {"columns": "column", "without": "where"}.get(name, name).replace("_", "-")
    if value is True:
        return [flag]
    if isinstance(value, Mapping):
        sign = "!=" if name == "without" else "="
        values = [f"{key}{sign}{each}" for key, own in value.items() for each in _texts(own)]
    elif name in ("over", "ignore") and not any("," in each for each in value):
        values = [",".join(value)]
    else:
        values = [value] if isinstance(value, str) else list(_texts(value))
    return [word for each in values for word in (flag, each)]


def _literal(value: Any) -> str:
    """Write a value as Python reads it. A condition with one value is written without a list."""
    if isinstance(value, Mapping):
        return repr(
            {key: own if isinstance(own, str) else own[0] if len(own) == 1 else list(own) for key, own in value.items()}
        )
    return repr(list(value) if isinstance(value, tuple) else value.item() if isinstance(value, np.generic) else value)


def _texts(given: object) -> tuple[str, ...]:
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given] * (given is not None)
    return tuple("" if value is None else str(value).strip() for value in values)


def _conditions(name: str, given: object) -> dict[str, Sequence[str]]:
    if not isinstance(given, Mapping | None):
        raise InputError(f'{name} must be a dictionary such as {{"state": "finished"}}, and is {given!r:.80}')
    found: dict[str, Sequence[str]] = {}
    for column, values in (given or {}).items():
        found[str(column)] = _texts("" if values is None else values)
        if not found[str(column)]:
            raise InputError(f"{name} gives no value for the column {column!r}")
    return found


def _roles(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise InputError(f'columns must be a dictionary such as {{"score": "val/loss"}}, and is {given!r:.80}')
    for role, name in (given or {}).items():
        if role not in ROLES:
            raise InputError(f"the usual name comes first, as in score=val/loss: {unknown('column', str(role), ROLES)}")
        if role in REQUIRED and not name:
            raise InputError(f"the {role} is required, so it needs the name of a column")
    return {role: "" if name is None else str(name).strip() for role, name in (given or {}).items()}


def typed_columns(texts: Iterable[str]) -> dict[str, str]:
    """Parse each `--column NAME=COLUMN`."""
    found: dict[str, str] = {}
    for text in texts:
        role, equals, name = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"--column {text}: write NAME=COLUMN, such as score=val/loss")
        if found.setdefault(role.lower(), name) != name:
            raise InputError(f"--column names both {found[role.lower()]!r} and {name!r} as the {role}. Keep one.")
    return found


def typed_conditions(texts: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Parse each `--where COLUMN=VALUE` and `--where COLUMN!=VALUE` into the arguments `where` and `without`."""
    found: dict[str, dict[str, list[str]]] = {"where": {}, "without": {}}
    for text in texts:
        column, equals, value = text.partition("=")
        if not ((name := column.removesuffix("!").strip()) and equals):
            raise InputError(f"--where {text}: write COLUMN=VALUE or COLUMN!=VALUE, such as state=finished")
        found["without" if column.endswith("!") else "where"].setdefault(name, []).append(value)
    return found


def some(words: Iterable[str], most: int = 5) -> str:
    """List the first few distinct words."""
    distinct = list(dict.fromkeys(words))
    return ", ".join(distinct[:most]) + f" and {len(distinct) - most:,} more" * (len(distinct) > most)


def quoted(words: Iterable[str], most: int = 5) -> str:
    """List the first few distinct cells or names of a user's table, each in quotes and cut short if it is long."""
    return some((repr(word[:60]) for word in words), most)
