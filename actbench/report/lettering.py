"""Measures and wraps the text of figures, and writes the numbers on their axes. Lengths are in inches."""

import functools
import math
import textwrap
import warnings
from collections.abc import Sequence

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from actbench.report.table import printable

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MOST_LINES = 3


def length(text: str, points: float, bold: bool = False) -> float:
    """Return the length of a text's longest line. Kerning is ignored, which errs towards the longer."""
    return points / 72 * max(sum(_advance(character, bold) for character in line) for line in text.split("\n"))


@functools.cache
def _advance(character: str, bold: bool) -> float:
    """Return the room that a character takes between two others, as a share of the font's size."""
    font = FontProperties(family="DejaVu Sans", size=100, weight="bold" if bold else "normal")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        within, without = (
            text_to_path.get_text_width_height_descent(t, font, False)[0] for t in (f"|{character}|", "||")
        )
    return (within - without) / 100


def wrapped(text: str, room: float, points: float, bold: bool = False) -> str:
    """Break a text into lines that fit into `room`. What does not fit into three lines is cut."""
    text = found = printable(text)
    characters = min(len(text), int(room * 72 / points * 3))
    while characters > 4 and length(found, points, bold) > room:
        characters -= 1
        lines = textwrap.wrap(text, characters)
        found = "\n".join(lines[:_MOST_LINES]) + "…" * (len(lines) > _MOST_LINES)
    return found


def tick_labels(ticks: Sequence[float], is_log: bool) -> list[str]:
    """Write ticks with equally many decimals, or as powers of ten. Each stands alone, with no factor for the axis."""
    largest = max(map(abs, ticks), default=0)
    if is_log:
        is_plain = all(3e-5 < tick < 1e5 for tick in ticks)
        labels = [f"{tick:g}" if is_plain else _power(tick) for tick in ticks]
    elif largest and not 1e-4 <= largest < 1e6:
        labels = [_power(tick) if abs(tick) > 1e-9 * largest else "0" for tick in ticks]
    else:
        tolerance = 1e-6 * ((max(ticks) - min(ticks)) or largest or 1) if ticks else 0
        places = next((n for n in range(17) if all(abs(round(t, n) - t) <= tolerance for t in ticks)), 17)
        labels = [f"{round(tick, places) + 0:.{places}f}" for tick in ticks]
    return [label.replace("-", "−") for label in labels]


def _power(value: float) -> str:
    """Write a number as in 3×10⁵, which needs none of Matplotlib's mathematical text."""
    digits, _, power = f"{value:.6e}".partition("e")
    factor = "" if math.isclose(float(digits), 1) else f"{float(digits):.7g}×"
    return f"{factor}10{str(int(power)).translate(_RAISED)}"
