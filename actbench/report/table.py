"""Tables of plain text, which each format escapes in its own way, and their layout for a terminal."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

from rich.cells import cell_len

from actbench.report.numbers import MISSING

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = "  "
_NARROWEST_NAME = 11
_WIDEST_WORD = 10
_MARKS = {"wins": "W", "loses": "L", "ties": "T", "no better": "N", "less stable": "S", "too costly": "C"}

T = TypeVar("T")


class Strong(str):
    """A table entry that is set in bold, such as a score that is better than every baseline's."""


class Score(str):
    """A table entry that is a mean with its standard deviation and its finding, which each format arranges to fit."""

    mean: str
    spread: str
    """The standard deviation after its ± sign, and any footnote's mark."""
    finding: str
    is_bold: bool

    def __new__(cls, mean: str, spread: str = "", finding: str = "", is_bold: bool = False) -> "Score":
        entry = super().__new__(cls, f"{mean}{spread} {finding}".strip())
        entry.mean, entry.spread, entry.finding, entry.is_bold = mean, spread, finding, is_bold
        return entry

    @property
    def mark(self) -> str:
        """The character that stands for the finding where there is no room for words."""
        return _MARKS.get(self.finding, "?") if self.finding else ""


class Heading(str):
    """A column's name, with a line under it that says what its numbers are."""

    name: str
    unit: str

    def __new__(cls, name: str, unit: str = "") -> "Heading":
        entry = super().__new__(cls, name + f" ({unit})" * bool(unit))
        entry.name, entry.unit = name, unit
        return entry

    def lines(self, width: int) -> list[str]:
        """Break the heading into lines of this width, or as little more as keeps its shorter words whole."""
        parts = [re.findall(r"[^ _-]*[_-]+|[^ _-]+ ?", printable(part)) for part in (self.name, self.unit)]
        width = max([width, *(min(cell_len(word.strip()), _WIDEST_WORD) for words in parts for word in words)])
        found: list[str] = []
        for words in parts:
            for index, word in enumerate(words):
                if index and cell_len(found[-1] + word.strip()) <= width:
                    found[-1] += word
                else:
                    found.append(word)
        return [line.strip() for line in found]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    labels: int = 1
    """The number of leading columns that label the row. They are aligned left, and the numbers after them right."""
    summary: Sequence[str] = ()
    """Sentences that sum up the rows. They stand before the notes."""
    is_main: bool = False
    """Whether this is the main table of a paper, which spans both columns of a page."""

    @property
    def marks(self) -> str:
        """The key to the marks that stand for this table's findings, such as `W = wins, L = loses.`"""
        used = {entry.finding: entry.mark for row in self.rows for entry in row if isinstance(entry, Score)}
        key = ", ".join(f"{used[finding]} = {finding}" for finding in (*_MARKS, "unsettled") if finding in used)
        return key + "." * bool(key)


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


def headed(texts: Mapping[str, str]) -> str:
    """Join the texts of a suite's tasks, each under its task's name."""
    return "\n\n\n".join(f"{task}\n{'=' * len(task)}\n\n{text.rstrip()}" for task, text in texts.items())


def paragraph(text: str, width: int, indent: str = "") -> str:
    """Wrap text to a terminal's width, with `indent` before each line but the first."""
    text = printable(text)
    # textwrap counts characters, so one that takes two columns is followed by a filler until the lines are broken.
    padded = text if text.isascii() else "".join(char + "\0" * (cell_len(char) - 1) for char in text)
    return textwrap.fill(padded, max(width, 20), subsequent_indent=indent, break_on_hyphens=False).replace("\0", "")


def as_text(found: Table, width: int) -> str:
    """Lay out a table in `width` characters without truncating any entry.

    A long row label gets a line of its own, and columns that do not fit continue in a second table below.
    That repeats all the columns that name a row, if they are narrow, and otherwise the first. A table of `Score`
    entries first tries marks in place of words, and then narrower gaps.
    """
    scores = [entry for row in found.rows for entry in row if isinstance(entry, Score)]
    for is_tight, gap in ((False, _GAP), (True, _GAP), (True, " ")) if scores else ((False, _GAP),):
        header, body = _grid(found, is_tight)
        widths = [max(map(cell_len, column)) for column in zip(*header, *body, strict=True)]
        parts = list(_parts(widths, found.labels, width - min(widths[0], _NARROWEST_NAME), len(gap)))
        if len(parts) == 1:
            break
    lines, grid = [paragraph(found.title, width)], [*header, *body]
    for columns in parts:
        room = min(widths[0], max(0, width - sum(widths[column] + len(gap) for column in columns)))
        room = max((cell_len(row[0]) for row in grid if cell_len(row[0]) <= room), default=0)
        lines.append("")
        for index, row in enumerate(grid, 1):
            alone = cell_len(row[0]) > room
            entries = [_pad(row[column], widths[column], right=column >= found.labels) for column in columns]
            lines += [paragraph(row[0], width, _GAP)] if alone else []
            if (line := gap.join([_pad("" if alone else row[0], room), *entries]).rstrip()) or not scores:
                lines.append(line)
            if index == len(header):
                lines.append(gap.join("-" * size for size in (room, *(widths[column] for column in columns))))
    key = f"{'• stands for bold.' * any(entry.is_bold for entry in scores)} {found.marks * is_tight}".strip()
    for texts in (found.summary, [*filter(None, [key]), *found.notes]):
        lines += ["", *(paragraph(text, width, _GAP) for text in texts)] if texts else []
    return "\n".join(lines)


def _grid(found: Table, is_tight: bool) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Return the lines of the header and those of the body, each with a text for every column."""

    def lines(entry: str) -> list[str]:
        if not isinstance(entry, Score):
            return [printable(entry)]
        mean = "•" * entry.is_bold + entry.mean
        if is_tight:
            return [mean + (entry.mark or " "), entry.spread + " " * (not entry.spread.endswith(("†", "*")))]
        return [mean + entry.spread, entry.finding]

    body = [line for row in found.rows for line in zip_longest(*map(lines, row), fillvalue="")]
    names = [
        name.lines(max((cell_len(line[column]) for line in body), default=0))
        if isinstance(name, Heading)
        else lines(name)
        for column, name in enumerate(found.header)
    ]
    return list(zip_longest(*map(reversed, names), fillvalue=""))[::-1], body


def _parts(widths: Sequence[int], labels: int, room: int, gap: int) -> Iterator[list[int]]:
    """Split the columns after the first into as many parts as fit `room`."""

    def needed(*columns: int) -> int:
        return sum(widths[column] + gap for column in columns)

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
