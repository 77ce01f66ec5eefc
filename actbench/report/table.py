"""Tables of plain text, which each format escapes in its own way, and their layout for a terminal."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rich.cells import cell_len

from actbench.report.numbers import MISSING

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = "  "
_NARROWEST_NAME = 11

T = TypeVar("T")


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


@dataclass(frozen=True)
class Column:
    """How a table shows one field of its rows."""

    header: str
    field: str | Callable[[Mapping[str, Any]], Any]
    """The field's name, or a function of the whole row."""
    show: Callable[[Any], str] = lambda value: value if isinstance(value, str) else str(value)
    """Formats a value that is known. None is shown as "n/a"."""
    when: object = True
    """The column is left out if this is false."""

    def entry(self, row: Mapping[str, Any]) -> str:
        value = row[self.field] if isinstance(self.field, str) else self.field(row)
        return MISSING if value is None else self.show(value)


def tabulate(
    title: str, rows: Iterable[Mapping[str, Any]], columns: Sequence[Column], notes: Sequence[str] = (), labels: int = 1
) -> Table:
    """Make a table that shows some fields of typed rows, such as those of the JSON report."""
    shown = [column for column in columns if column.when]
    entries = [[column.entry(row) for column in shown] for row in rows]
    return Table(title, [column.header for column in shown], entries, notes, labels)


def printable(text: str) -> str:
    """Return the text on one line, with control characters replaced so that a terminal cannot act on them."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "?", text)


def listing(items: Iterable[str], word: str = "and") -> str:
    """Join the items as in a sentence, such as `a, b and c`."""
    *first, last = [*items] or [""]
    return f"{', '.join(first)} {word} {last}" if first else last


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    """Return at most so many of the items, with the first and the last among them."""
    count = min(len(items), most)
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def paragraph(text: str, width: int, indent: str = "") -> str:
    """Wrap text to a terminal's width, with `indent` before each line but the first."""
    text = printable(text)
    # textwrap counts characters, so one that takes two columns is followed by a filler until the lines are broken.
    padded = text if text.isascii() else "".join(char + "\0" * (cell_len(char) - 1) for char in text)
    return textwrap.fill(padded, max(width, 20), subsequent_indent=indent, break_on_hyphens=False).replace("\0", "")


def as_text(found: Table, width: int) -> str:
    """Lay out a table in `width` characters without truncating any entry.

    A long row label gets a line of its own, and columns that do not fit continue in a second table below.
    That repeats all the columns that name a row, if they are narrow, and otherwise the first.
    """
    grid = [[printable(entry) for entry in row] for row in (found.header, *found.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    lines = [paragraph(found.title, width)]
    for columns in _parts(widths, found.labels, width - min(widths[0], _NARROWEST_NAME)):
        room = min(widths[0], max(0, width - sum(widths[column] + len(_GAP) for column in columns)))
        room = max((cell_len(row[0]) for row in grid if cell_len(row[0]) <= room), default=0)
        lines.append("")
        for index, row in enumerate(grid):
            alone = cell_len(row[0]) > room
            entries = [_pad(row[column], widths[column], right=column >= found.labels) for column in columns]
            lines += [paragraph(row[0], width, _GAP)] if alone else []
            lines.append(_GAP.join([_pad("" if alone else row[0], room), *entries]).rstrip())
            if index == 0:
                lines.append(_GAP.join("-" * size for size in (room, *(widths[column] for column in columns))))
    notes = [paragraph(note, width, _GAP) for note in found.notes]
    return "\n".join([*lines, *([""] if notes else []), *notes])


def _parts(widths: Sequence[int], labels: int, room: int) -> Iterator[list[int]]:
    """Split the columns after the first into as many parts as fit `room`."""

    def needed(*columns: int) -> int:
        return sum(widths[column] + len(_GAP) for column in columns)

    repeated = list(range(1, min(labels, len(widths))))
    if needed(*repeated) > room // 2:
        repeated = []
    part: list[int] = []
    for column in range(1 + len(repeated), len(widths)):
        if part and needed(*repeated, *part, column) > room:
            yield [*repeated, *part]
            part = []
        part.append(column)
    yield [*repeated, *part]


def _pad(text: str, width: int, right: bool = False) -> str:
    space = " " * (width - cell_len(text))
    return space + text if right else text + space
