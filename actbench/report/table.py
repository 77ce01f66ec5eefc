"""A table of plain text, which each format lays out and escapes in its own way."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Strong(str):
    """An entry that the statistics single out. It is set in bold."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    labels: int = 1
    """How many columns on the left name the row. The others hold figures."""


def printable(text: str) -> str:
    """One line with no control characters, which a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "?", text)


def listing(items: Iterable[str]) -> str:
    """Such as `a, b and c`."""
    *first, last = [*items] or [""]
    return f"{', '.join(first)} and {last}" if first else last
