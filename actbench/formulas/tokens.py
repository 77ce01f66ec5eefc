"""Splits a formula's text into tokens."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from actbench.errors import InputError

NAME = "[A-Za-z\u03b1-\u03c9][A-Za-z0-9_\u03b1-\u03c9]*"
_TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME}|Φ)"
    r"|(?P<sign>\*\*|&&|[<>=!]=|[-+*/^(),<>=|&−·×≤≥≠²³])|(?P<other>\S)"
)
_SPELLINGS = {
    **{"**": "^", "−": "-", "·": "*", "×": "*", "≤": "<=", "≥": ">=", "≠": "!=", "&": "and", "&&": "and"},
    **{"π": "pi", "Φ": "Phi"},
}
KEYWORDS = ("if", "else", "and", "or", "not")
_SHOWN = 36
"""The number of characters that an error message shows on either side of a mistake."""


class Token(NamedTuple):
    kind: str
    text: str
    at: int


def tokens(text: str) -> Iterator[Token]:
    """Yield the tokens. An illegal character becomes a token too, so that the parser reports the earliest mistake."""
    for match in _TOKEN.finditer(text):
        word = _SPELLINGS.get(match[0], match[0])
        if word in ("²", "³"):
            yield from (Token("sign", "^", match.start()), Token("number", "2" if word == "²" else "3", match.start()))
        else:
            yield Token("sign" if word in KEYWORDS else str(match.lastgroup), word, match.start())
    yield Token("end", "", len(text.rstrip()))


def mistake(text: str, at: int, message: str) -> InputError:
    """An error whose message quotes the text and points at the column."""
    start = max(0, at - _SHOWN)
    shown = "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)
    before = "..." * (start > 0) + shown[start:at]
    after = shown[at : at + _SHOWN] + "..." * (len(text) > at + _SHOWN)
    return InputError(f"column {at + 1}: {message}\n    {before}{after}\n    {' ' * len(before)}^")
