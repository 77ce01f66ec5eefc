"""A table of plain text, which each format lays out and escapes in its own way."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Strong(str):
    """A table entry that is set in bold, such as a score that is better than every baseline's."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    labels: int = 1
    """The number of leading columns that label the row. They are aligned left, and the numbers after them right."""


def printable(text: str) -> str:
    """Return the text on one line, with control characters replaced so that a terminal cannot act on them."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "?", text)


def listing(items: Iterable[str], word: str = "and") -> str:
    """Join the items as in a sentence, such as `a, b and c`."""
    *first, last = [*items] or [""]
    return f"{', '.join(first)} {word} {last}" if first else last
