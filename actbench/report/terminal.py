"""Plain text that fits a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from actbench.report.table import Table, printable

_GAP = "  "
_NARROWEST_NAME = 11


def paragraph(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(printable(text), max(width, 20), subsequent_indent=indent, break_on_hyphens=False)


def table(found: Table, width: int) -> str:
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
    """The columns after the first, in as many parts as fit `room`."""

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
