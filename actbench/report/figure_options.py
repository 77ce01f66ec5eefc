"""The formats, the size and the titles of the figures that a user asks for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from actbench.errors import InputError

FORMATS = ("pdf", "svg", "png")
WIDTHS = {"column": 3.25, "page": 6.75}
"""The widths in inches of one column and of both, in a two-column paper such as ICML's."""
DEFAULT_WIDTH = 3.5
_PER_INCH = {"in": 1.0, "cm": 2.54, "mm": 25.4, "pt": 72.27}  # The point is TeX's, as \the\columnwidth prints it.
_LEAST_WIDTH, _LEAST_HEIGHT, _MOST = 2.0, 1.2, 20.0
_LENGTH = r"(\d+\.?\d*|\.\d+) *(in|cm|mm|pt)?"
_SIZE = re.compile(rf"(?:({'|'.join(WIDTHS)})|{_LENGTH})(?: *[x×] *{_LENGTH})?")

Size = str | float | tuple[float, float]


@dataclass(frozen=True)
class FigureOptions:
    """How figures are drawn. `FigureOptions.of` makes one from what a user typed, and checks it."""

    formats: tuple[str, ...] = ("pdf", "svg")
    width: float | None = None
    """The width of a whole figure in inches. None gives each chart `DEFAULT_WIDTH`."""
    height: float | None = None
    """Its height in inches, with the title and the legend. A figure whose rows or legend need more is taller."""
    titles: bool = True

    @classmethod
    def of(
        cls, format: str | Iterable[str] | None = None, size: Size | None = None, titles: bool = True
    ) -> "FigureOptions":
        """Read the options of `export`.

        Args:
            format: Any of `FORMATS`, as a list or with commas between them.
            size: A name of `WIDTHS`, a width, or a width and a height, as in "3.25x2", "8cm" or (3.25, 2).
            titles: Whether each chart has its title above it.

        Raises:
            InputError: An option cannot be read, or the size is one at which the text would not fit.
        """
        if not isinstance(titles, bool):
            raise InputError(f"titles must be True or False, and is {titles!r:.40}")
        width, height = (None, None) if size is None else _inches(size)
        return cls(cls.formats if format is None else _formats(format), width, height, titles)


def _formats(given: str | Iterable[str]) -> tuple[str, ...]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [name.lstrip(".") for item in items for name in str(item).lower().replace(",", " ").split()]
    for name in names or [""]:
        if name not in FORMATS:
            raise InputError(f"unknown figure format {name!r:.40}. Choose one or more of: {', '.join(FORMATS)}.")
    return tuple(dict.fromkeys(names))


def _inches(size: Size) -> tuple[float, float | None]:
    """Return the width and the height. A unit that is written once, as in 8x5cm, applies to both."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise InputError(
            f"the figure size {text!r:.40} cannot be read. Give {' or '.join(WIDTHS)}, a width such as 3.25in, 8cm or "
            "234pt, or a width and a height such as 3.25x2in."
        )
    name, wide, width_unit, high, height_unit = found.groups()
    width = WIDTHS[name] if name else float(wide) / _PER_INCH[width_unit or height_unit or "in"]
    height = float(high) / _PER_INCH[height_unit or width_unit or "in"] if high else None
    for side, inches, least in (("wide", width, _LEAST_WIDTH), ("high", height, _LEAST_HEIGHT)):
        if inches is not None and not least <= round(inches, 2) <= _MOST:
            raise InputError(
                f"the figure size {text!r:.40} is {inches:.3g} inches {side}. Text keeps its size, so a figure must be "
                f"from {least:g} to {_MOST:g} inches {side}. A number is in inches unless it ends in cm, mm or pt."
            )
    return width, height
