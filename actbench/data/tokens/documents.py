"""This module reads documents from plain files, JSON Lines or Parquet.

Documents come in pieces of bounded length, so a corpus of any size needs little memory.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from actbench.data.passages import refuse_field, split_field
from actbench.data.request import Request
from actbench.data.tokenizers import END_OF_TEXT
from actbench.data.tokens.files import JSON_SUFFIXES, LINES_SUFFIXES
from actbench.errors import InputError, brief

_PIECE = 16_000
"""The most characters in a piece. With `_MARGIN` more, its number of bytes still fits into 16 bits."""
_MARGIN = 64
_LAST_BREAKS = (re.compile(r".*\S(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))
"""Patterns that find the last position at which tokenizers cut a text anyway, with the surest first."""


class Piece(NamedTuple):
    text: str
    is_first: bool
    """Whether the piece begins a document."""
    label: str = ""
    """The document's value of the field that `data.group` or `data.time` names."""


def read_pieces(file: Request) -> Iterator[Piece]:
    """Return the pieces of the file's documents in order, leaving out blank documents."""
    if file.suffix not in (".parquet", *LINES_SUFFIXES, *JSON_SUFFIXES):
        refuse_field(file.settings, file.name)
        return _plain(file.text_parts())
    documents = _rows(file) if file.suffix == ".parquet" else _lines(file)
    return (piece for text, label in documents for piece in _document(text, label=label))


def _document(text: str, is_whole: bool = True, label: str = "") -> Iterator[Piece]:
    if text.strip() or not is_whole:
        yield from (Piece(part, is_whole and not index, label) for index, part in enumerate(_cut(text)))


def _cut(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _PIECE + _MARGIN:
        breaks = (pattern.match(text, start + _PIECE // 2, start + _PIECE) for pattern in _LAST_BREAKS)
        end = next((found.end() for found in breaks if found), start + _PIECE)
        yield text[start:end]
        start = end
    yield text[start:]


def _plain(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yield the pieces of a plain text file. It is one document, unless it marks their ends as GPT-2 does."""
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


def _lines(file: Request) -> Iterator[tuple[str, str]]:
    name, fields = file.name, _fields(file)
    field = file.settings.text_field
    for number, line in enumerate(file.text_parts(by_line=True), 1):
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
        record = record if isinstance(record, dict) else {field: record}
        _require(fields, record, place, "field")
        yield _document_of(record, fields, place)


def _rows(file: Request) -> Iterator[tuple[str, str]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    name, fields = file.name, _fields(file)
    try:
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            _require(fields, table.schema_arrow.names, name, "column")
            batches = table.iter_batches(1024, columns=list(dict.fromkeys(fields.values())))
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield _document_of(record, fields, f"{name}, row {number:,}")
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name} is not a readable Parquet file of text ({brief(error)})") from None


def _fields(file: Request) -> dict[str, str]:
    """Return the fields to read by the key that names each: the text's, and then any that splits the documents."""
    field = split_field(file.settings)
    return {"data.text_field": file.settings.text_field} | dict([field] if field else [])


def _require(fields: Mapping[str, str], names: Collection[str], place: str, kind: str) -> None:
    for key, field in fields.items():
        if field not in names:
            found = ", ".join(map(repr, list(names)[:20])) or "none"
            content = "text" if key == "data.text_field" else key.removeprefix("data.")
            raise InputError(
                f"{place} has no {kind} {field!r}; it has {found}. Set {key} to the one with the {content}."
            )


def _document_of(record: Mapping[str, Any], fields: Mapping[str, str], place: str) -> tuple[str, str]:
    """Return a record's text and its label, which only a blank document may lack."""
    (_, text_field), *others = fields.items()
    text, label = _text(record[text_field], place, text_field), ""
    for key, field in others:
        value = record[field]
        label = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if (value is None or label in ("", "nan")) and text.strip():
            raise InputError(f"{place}: {field!r} is empty, and {key} needs it in every document. Fill it in.")
    return text, label


def _text(value: Any, place: str, field: str) -> str:
    """Check that a field holds text, and return it. A missing value is a blank document."""
    value = value.decode() if isinstance(value, bytes) else value
    if not isinstance(value, str | None):
        raise InputError(f"{place}: {field!r} is {type(value).__name__}, and not text. Check data.text_field.")
    try:
        (value or "").encode()
    except UnicodeError:
        raise InputError(f"{place}: {field!r} has half of a surrogate pair, which is no character") from None
    return value or ""
