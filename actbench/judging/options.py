"""What a user says about a table of scores, and how advice spells that for the command line or for Python."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from actbench.errors import InputError


@dataclass(frozen=True)
class Options:
    """The options of `judge` that are no key of a config."""

    diverged: float | None
    """The score of a run that has no finite one. If it is None, such a run is refused."""
    where: Mapping[str, Sequence[str]]
    """A row is kept if each of these columns has one of its values."""
    missing_at_random: bool
    unequal_budgets: bool
    in_shell: bool

    def spelled(self, name: str, value: str | bool | None = None) -> str:
        """Spell an option as its user would type it. True is a flag, and without a value it is only named."""
        if self.in_shell:
            return f"--{name.replace('_', '-')}" + (f" {shlex.quote(value)}" if isinstance(value, str) else "")
        return f"`{name}={'' if value is None else repr(value)}`"

    def keeping(self, column: str, values: Sequence[str]) -> str:
        """Spell the option that keeps only the rows with these values."""
        if self.in_shell:
            return " ".join(self.spelled("where", f"{column}={value}") for value in values)
        return f"`where={ {column: values[0] if len(values) == 1 else list(values)}!r}`"

    def reworded(self, error: InputError) -> InputError:
        """Replace the config keys in a message, since the readers and the rules are those of a study."""
        keys = r"(?:^|\bdata\.)(encoding|delimiter|decimal|margin|alpha|max_time_ratio|settle_at)(?=[:, ])"
        return InputError(re.sub(keys, lambda found: self.spelled(found[1]), str(error)))


def conditions(where: object) -> dict[str, list[str]]:
    """Check Python's `where`, in which a column has one value or several, and return the values as text."""
    if not isinstance(where, Mapping | None):
        raise InputError(f'where must be a dictionary such as {{"state": "finished"}}, and is {where!r:.80}')
    found = {}
    for column, given in (where or {}).items():
        values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        found[str(column)] = ["" if value is None else str(value).strip() for value in values]
        if not found[str(column)]:
            raise InputError(f"where gives no value for the column {column!r}")
    return found


def typed_conditions(texts: Iterable[str]) -> dict[str, list[str]]:
    """Parse each `--where COLUMN=VALUE`."""
    found: dict[str, list[str]] = {}
    for text in texts:
        column, equals, value = text.partition("=")
        if not (column.strip() and equals):
            raise InputError(f"--where {text}: write COLUMN=VALUE, such as state=finished")
        found.setdefault(column.strip(), []).append(value)
    return found


def some(words: Iterable[str], most: int = 5) -> str:
    """List the first few distinct words."""
    distinct = list(dict.fromkeys(words))
    return ", ".join(distinct[:most]) + f" and {len(distinct) - most:,} more" * (len(distinct) > most)
