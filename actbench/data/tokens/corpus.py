"""This module reads text from plain files, JSON Lines or Parquet, splits it by document, and tokenises it once.

Documents are handled in pieces of bounded length, so a corpus of any size needs little memory.
"""

import array
import contextlib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.cache import cached_folder, file_digest, once_per_version
from actbench.data.leaks import repeated
from actbench.data.request import Request
from actbench.data.splits import SPLITS, carve, fractions, held_out, passages
from actbench.data.tokenizers import END_OF_TEXT, Bpe, Tokenizer, Trained, find_tokenizer, read_tokenizer
from actbench.data.tokens.dataset import Part, TokenDataset, token_dataset
from actbench.data.tokens.files import JSON_SUFFIXES, LINES_SUFFIXES, Files, Shard, Stream, listing
from actbench.errors import InputError, brief
from actbench.records.base import digest

_PIECE = 16_000
"""The most characters in a piece. With `_MARGIN` more, its number of bytes still fits into 16 bits."""
_MARGIN = 64
_LAST_BREAKS = (re.compile(r".*\S(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))
"""Patterns that find the last position at which tokenizers cut a text anyway, with the surest first."""
_REVISION = 1
_BATCH_CHARACTERS = 2**20
_BPE_CHARACTERS = 2**28
"""A BPE is trained on an even sample of at most about this many characters of the training text."""
_KEYS = {"source", "val_fraction", "test_fraction", "split_seed", "encoding", "text_field"}
"""The `data` keys that the cached tokens depend on, beside the tokenizer."""


class Piece(NamedTuple):
    text: str
    is_first: bool
    """Whether the piece begins a document."""


def from_text(files: Files, request: Request) -> TokenDataset:
    """Load text files as tokens, which are read from the cache if these files were tokenised before."""
    settings = request.settings
    name = settings.tokenizer or "bytes"
    chosen = find_tokenizer(name, request.root)
    paths = [file.path for own in files.values() for file in own]
    contents = once_per_version("texts", paths, None, lambda: {"digests": np.array(list(map(file_digest, paths)))})
    key = [
        _REVISION,
        {split: [file.name for file in own] for split, own in files.items()},
        contents["digests"].tolist(),
        settings.model_dump(include=_KEYS),
        file_digest(chosen.path) if isinstance(chosen, Trained) else chosen.size if isinstance(chosen, Bpe) else name,
    ]
    folder = cached_folder(f"tokens-{digest(key)}", lambda folder: _tokenise(_Corpus(files, settings), chosen, folder))
    notes = json.loads((folder / "notes.json").read_bytes())
    tokenizer = read_tokenizer(folder / "tokenizer.json") if isinstance(chosen, Bpe) else chosen
    parts = {}
    for split, origin in notes["origins"].items():
        tokens = Stream([Shard.of(f"the {split} tokens in {folder}", folder / f"{split}.bin", _dtype(tokenizer))])
        parts[split] = Part(tokens, origin)
        if split != "train":
            sizes = Stream([Shard.of(f"the {split} bytes in {folder}", folder / f"{split}.sizes", "<u2")])
            parts[split] = Part(tokens, origin, sizes, notes["sizes"][split])
    dataset = token_dataset(parts, settings, chosen.size)
    return replace(
        dataset,
        warnings=(*notes["warnings"], *dataset.warnings),
        vocabulary=tokenizer.vocabulary,
        tokenizer=f"{name}, kept as {folder / 'tokenizer.json'}" if isinstance(chosen, Bpe) else name,
    )


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")


class _Corpus:
    """The documents of each split. The constructor reads all files, to check them and to count their documents."""

    def __init__(self, files: Files, settings: DataSettings) -> None:
        self._files, self._source = files, settings.source
        self.warnings: list[str] = []
        found = {split: self._census(split) for split in self._files}
        lengths, hashes = found["train"]
        drawn = fractions(settings, found)
        self._owners = np.zeros(len(lengths), np.int8)
        """The index in SPLITS of the split that each document of the training files belongs to."""
        self._spans: dict[str, tuple[int, int]] = {}
        """Each split's range of characters in the training files, if they have too few documents to draw from."""
        self.origins = {name: f"{_documents(len(found[name][0]))} of {listing(own)}" for name, own in files.items()}
        if drawn and sum(held_out(len(lengths), share) for share in drawn.values()) < len(lengths):
            for name, rows in carve(settings, self._owners.astype(int), found).items():
                self._owners[rows], found[name] = SPLITS.index(name), (lengths[rows], hashes[rows])
                self.origins[name] = f"{_documents(len(rows))}, drawn with seed {settings.split_seed}"
                if (share := lengths[rows].sum() / lengths.sum()) > 2 * drawn.get(name, 1):
                    self.warnings.append(
                        f"The {name} split holds {share:.0%} of the text, and not {drawn[name]:.2%}, because it takes "
                        "whole documents."
                    )
        elif drawn:
            self._spans = passages(settings, int(lengths.sum()), found)
            place = listing(self._files["train"])
            self.origins |= {name: f"characters {a + 1:,} to {b:,} of {place}" for name, (a, b) in self._spans.items()}
        self.characters = {name: int(own.sum()) for name, (own, _) in found.items()}
        self.characters |= {name: end - start for name, (start, end) in self._spans.items()}
        self.warnings += repeated({name: found[name][1] for name in SPLITS if name in found}, "document")

    def _census(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the length and a hash of each document in the split's files."""
        lengths, hashes = array.array("q"), bytearray()
        for file in activity.counted(f"reading the {split} text", self._files[split]):
            for text, is_first in _pieces(file):
                if is_first:
                    lengths.append(0)
                    hashes += bytes(8)
                lengths[-1] += len(text)
                hashes[-8:] = hashlib.blake2b(hashes[-8:] + text.strip().encode(), digest_size=8).digest()
        if not lengths:
            raise InputError(f"{self._source} has no {split} text: {listing(self._files[split])} is blank")
        return np.array(lengths), np.frombuffer(hashes, np.uint64)

    def pieces(self, held_out_files: bool = True) -> Iterator[tuple[str, Piece]]:
        """Yield each piece of text with the name of its split, in the order of the files."""
        document, position = -1, 0
        for piece in self._read("train"):
            document += piece.is_first
            if not self._spans:
                yield SPLITS[self._owners[document]], piece
            for split, (start, end) in self._spans.items():
                if text := piece.text[max(0, start - position) : max(0, end - position)]:
                    yield split, Piece(text, piece.is_first or start >= position)
            position += len(piece.text)
        for split in self._files if held_out_files else ():
            if split != "train":
                yield from ((split, piece) for piece in self._read(split))

    def _read(self, split: str) -> Iterator[Piece]:
        return (piece for file in self._files[split] for piece in _pieces(file))


def _documents(count: int) -> str:
    return f"{count:,} document{'s' * (count != 1)}"


def _tokenise(corpus: _Corpus, chosen: Tokenizer | Bpe, folder: Path) -> None:
    """Write into the folder each split's tokens, the bytes that each held-out token stands for, and notes on both."""
    warnings = list(corpus.warnings)
    tokenizer = _trained(corpus, chosen, folder / "tokenizer.json") if isinstance(chosen, Bpe) else chosen
    if isinstance(chosen, Bpe) and tokenizer.size < chosen.size:
        warnings.append(f"The training text fills only {tokenizer.size:,} of the BPE's {chosen.size:,} tokens.")
    splits = [split for split in SPLITS if split in corpus.origins]
    dtype = _dtype(tokenizer)
    start = np.array([] if tokenizer.separator is None else [tokenizer.separator], dtype)
    with contextlib.ExitStack() as stack:
        tokens_out = {split: stack.enter_context((folder / f"{split}.bin").open("wb")) for split in splits}
        sizes_out = {split: stack.enter_context((folder / f"{split}.sizes").open("wb")) for split in splits[1:]}
        shown = _shown("tokenising", corpus.pieces(), sum(corpus.characters.values()))
        for number, (split, batch) in enumerate(_batches(shown)):
            if not number and not all(tokenizer.restores(piece.text) for piece in batch[:16]):
                warnings.append(
                    "The tokenizer does not give the text back: it drops or rewrites some of it, which no model then "
                    "has to predict. Its bits per byte are too low to compare with another tokenizer's."
                )
            encoded = tokenizer.encode([piece.text for piece in batch], with_sizes=split != "train")
            for piece, (tokens, sizes) in zip(batch, encoded, strict=True):
                tokens_out[split].write(start.tobytes() * piece.is_first + tokens.astype(dtype).tobytes())
                if sizes is not None:
                    sizes_out[split].write(bytes(2 * len(start) * piece.is_first) + sizes.astype("<u2").tobytes())
    notes = {
        "origins": {split: corpus.origins[split] for split in splits},
        "sizes": {split: file_digest(folder / f"{split}.sizes") for split in splits[1:]},
        "warnings": warnings,
    }
    (folder / "notes.json").write_text(json.dumps(notes))


def _trained(corpus: _Corpus, bpe: Bpe, path: Path) -> Tokenizer:
    """Train a BPE on the training split, save it at `path`, and return it."""
    own = (pair for pair in corpus.pieces(held_out_files=False) if pair[0] == "train")
    texts = (piece.text for _, piece in _shown("training the tokenizer", own, corpus.characters["train"]))
    every = max(1, math.ceil(corpus.characters["train"] / _BPE_CHARACTERS))
    with activity.doing("training the tokenizer"):
        return bpe.train(itertools.islice(texts, 0, None, every), path)


def _shown(description: str, found: Iterable[tuple[str, Piece]], characters: int) -> Iterator[tuple[str, Piece]]:
    """Pass the pieces on, and meanwhile report which share of the characters is done."""
    return activity.weighed(description, found, lambda item: len(item[1].text), characters)


def _batches(found: Iterable[tuple[str, Piece]]) -> Iterator[tuple[str, list[Piece]]]:
    """Yield each split's pieces in their order, in batches large enough to keep the tokenizer's threads busy."""
    waiting: dict[str, list[Piece]] = {}
    characters = dict.fromkeys(SPLITS, 0)
    for split, piece in found:
        waiting.setdefault(split, []).append(piece)
        characters[split] += len(piece.text)
        if characters[split] >= _BATCH_CHARACTERS:
            characters[split] = 0
            yield split, waiting.pop(split)
    yield from waiting.items()


def _pieces(file: Request) -> Iterator[Piece]:
    """Return the pieces of the file's documents in order, leaving out blank documents."""
    if file.suffix not in (".parquet", *LINES_SUFFIXES, *JSON_SUFFIXES):
        return _plain(file.text_parts())
    documents = _rows(file) if file.suffix == ".parquet" else _lines(file)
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


def _lines(file: Request) -> Iterator[str]:
    name, field = file.name, file.settings.text_field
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
        if isinstance(record, dict) and field not in record:
            raise _lacks(place, "field", field, record)
        yield _text(record[field] if isinstance(record, dict) else record, place, field)


def _rows(file: Request) -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    name, field = file.name, file.settings.text_field
    try:
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            if field not in table.schema_arrow.names:
                raise _lacks(name, "column", field, table.schema_arrow.names)
            batches = table.iter_batches(1024, columns=[field])
            for number, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
                yield _text(value.decode() if isinstance(value, bytes) else value, f"{name}, row {number:,}", field)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name} is not a readable Parquet file of text ({brief(error)})") from None


def _lacks(place: str, kind: str, field: str, names: Iterable[str]) -> InputError:
    found = ", ".join(map(repr, list(names)[:20])) or "none"
    return InputError(f"{place} has no {kind} {field!r}; it has {found}. Set data.text_field to the one with the text.")


def _text(value: Any, place: str, field: str) -> str:
    """Check that a field holds text, and return it. A missing value is a blank document."""
    if not isinstance(value, str | None):
        raise InputError(f"{place}: {field!r} is {type(value).__name__}, and not text. Check data.text_field.")
    try:
        (value or "").encode()
    except UnicodeError:
        raise InputError(f"{place}: {field!r} has half of a surrogate pair, which is no character") from None
    return value or ""
