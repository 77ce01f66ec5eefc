"""Documents from plain text, JSON Lines and Parquet, in pieces that are small enough to tokenise in little memory."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from actbench.data.request import Request
from actbench.data.tokenizers import END_OF_TEXT
from actbench.data.tokens.files import JSON_SUFFIXES, LINES_SUFFIXES, File
from actbench.errors import InputError, brief

_PIECE = 16_000
"""The most characters in a piece. With `_MARGIN`, its bytes still fit into 16 bits."""
_MARGIN = 64
_LAST_BREAKS = (re.compile(r".*\S(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))
"""Places where tokenizers cut a text anyway, the surest first."""


class Piece(NamedTuple):
    text: str
    is_first: bool
    """Whether it begins a document."""


def pieces(file: File, request: Request) -> Iterator[Piece]:
    """The file's documents in order, less those that are blank."""
    own = Request(request.settings.model_copy(update={"source": file.name}), request.root)
    if own.suffix == ".parquet":
        documents = _rows(file, request.settings.text_field)
    elif own.suffix in (*LINES_SUFFIXES, *JSON_SUFFIXES):
        documents = _lines(own)
    else:
        return _plain(own.text_parts())
    return (piece for document in documents for piece in _document(document))


def _document(text: str, is_whole: bool = True) -> Iterator[Piece]:
    if text.strip() or not is_whole:
        yield from (Piece(part, is_whole and not index) for index, part in enumerate(_cut(text)))


def _cut(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _PIECE + _MARGIN:
        breaks = (pattern.match(text, start + _PIECE // 2, start + _PIECE) for pattern in _LAST_BREAKS)
        end = next((found.end() for found in breaks if found), start + _PIECE)
        yield text[start:end]
        start = end
    yield text[start:]


def _plain(blocks: Iterable[str]) -> Iterator[Piece]:
    """A file is one document, unless it marks their ends as GPT-2 does."""
    rest, is_first = "", True
    for block in blocks:
        *ended, rest = (rest + block).split(END_OF_TEXT)
        for text in ended:
            yield from _document(text, is_first)
            is_first = True
        *parts, rest = _cut(rest)
        for part in parts:
            yield Piece(part, is_first)
            is_first = False
    yield from _document(rest, is_first)


def _lines(request: Request) -> Iterator[str]:
    name, field = request.settings.source, request.settings.text_field
    for number, line in enumerate(request.text_parts(by_line=True), 1):
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        place = f"{name}, line {number:,}"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
            raise InputError(f"{place} is not JSON ({cause}). JSON Lines has one whole object on each line.") from None
        if not isinstance(record, dict | str):
            raise InputError(f'{place} is not an object such as {{"{field}": "..."}}. JSON Lines has one on each line.')
        if isinstance(record, dict) and field not in record:
            raise _lacks(place, "field", field, record)
        yield _text(record[field] if isinstance(record, dict) else record, place, field)


def _rows(file: File, field: str) -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            if field not in table.schema_arrow.names:
                raise _lacks(file.name, "column", field, table.schema_arrow.names)
            batches = table.iter_batches(1024, columns=[field])
            for number, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
                yield _text(
                    value.decode() if isinstance(value, bytes) else value, f"{file.name}, row {number:,}", field
                )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file.name} is not a readable Parquet file of text ({brief(error)})") from None


def _lacks(place: str, kind: str, field: str, names: Iterable[str]) -> InputError:
    found = ", ".join(map(repr, list(names)[:20])) or "none"
    return InputError(f"{place} has no {kind} {field!r}; it has {found}. Set data.text_field to the one with the text.")


def _text(value: Any, place: str, field: str) -> str:
    """A missing value is a blank document."""
    if not isinstance(value, str | None):
        raise InputError(f"{place}: {field!r} is {type(value).__name__}, and not text. Check data.text_field.")
    try:
        (value or "").encode()
    except UnicodeError:
        raise InputError(f"{place}: {field!r} has half of a surrogate pair, which is no character") from None
    return value or ""
