"""This module finds what is not text in files of tokens: padding, which it takes out, and stretches never written.

Padding is removed from a copy in the cache, as if the documents had been packed. So no model is trained on it, is
scored on it or attends to it, and no step is spent on it. Files without padding are used as they are.

- The tokenizer's pad token is removed everywhere.
- Its end or start of text is cut to one in each run, if some run has 8, or 4 at the edge of a row.
- The token that `data.padding` names is removed at both ends of each row, and everywhere in a file without rows.

Zeros count as never written if there are 32 at the end of a file or 2,048 within it, and twice as many as its padding.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actbench import activity
from actbench.data.cache import Arrays, cached_folder, file_digest, once_per_version
from actbench.data.tokenizers import Fillers, Tokenizer
from actbench.data.tokens.files import Shard
from actbench.errors import InputError
from actbench.records.base import digest

_REVISION = 1
_BLOCK = 2**20
_AT_EDGE, _LONG = 4, 8
"""The length from which a run of one token may be padding: at the edge of a row, and anywhere."""
_MOST_RUNS = 2**20
_FEWEST_RUNS, _SHORTEST_ROW = 6, 16
"""So many runs do not all end, or all start, a multiple of this many tokens apart by chance."""
_UNWRITTEN_TAIL, _UNWRITTEN_PAGE = 32, 2048
"""The fewest zeros that are taken for a part never written: at the end of a file, and within it."""
_IF_TEXT = 'If they belong to the text, set data.padding="keep".'


class Runs(NamedTuple):
    """The stretches of a file that repeat one token, and are long enough to be padding."""

    tokens: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def of(self, token: int) -> "Runs":
        return Runs(*(array[self.tokens == token] for array in self))


@dataclass(frozen=True)
class Padding:
    """The tokens that pad a source, by the way in which they are removed."""

    everywhere: tuple[int, ...] = ()
    repeats: tuple[int, ...] = ()
    """Marks of the start or the end of a text. One of each run stays."""
    at_edges: tuple[int, ...] = ()
    """Tokens that text has too. In rows, they are removed only from the start and the end of a row."""

    def __bool__(self) -> bool:
        return bool(self.everywhere or self.repeats or self.at_edges)

    def clauses(self, before: int, after: int) -> list[str]:
        """Return what the sentence on the split says of the padding, given the tokens with it and without it."""
        return [f"{before - after:,} of the {before:,} tokens are padding, and are left out"] * (after < before)

    def _kept(self, shard: Shard) -> Iterator[np.ndarray]:
        """Yield for each block of a file whether each of its tokens is no padding."""
        width, last = shard.row or 1, -1
        size = width * max(1, _BLOCK // width)
        for start in activity.counted(f"removing the padding of {shard.path.name}", range(0, len(shard), size)):
            block = shard.read(start, size).astype(np.int64)
            rows = np.isin(block, self.at_edges).reshape(-1, width)
            edges = np.logical_and.accumulate(rows, axis=1) | np.logical_and.accumulate(rows[:, ::-1], axis=1)[:, ::-1]
            is_repeat = np.isin(block, self.repeats) & (block == np.append(last, block[:-1]))
            last = block[-1]
            yield ~(np.isin(block, self.everywhere) | is_repeat | edges.ravel())

    def moved(self, shard: Shard, positions: np.ndarray) -> np.ndarray:
        """Return where these positions of a file lie once its padding is removed."""
        return np.append(0, np.cumsum(np.concatenate([*self._kept(shard)])))[positions] if self else positions

    def removed_from(self, shard: Shard, beside: Shard | None = None) -> Shard:
        """Return a copy of a whole file without its padding, or of the file `beside` it without those positions."""
        source = shard if beside is None else beside
        if not self:
            return source

        def fill(folder: Path) -> None:
            with (folder / "tokens.bin").open("wb") as stream:
                position = 0
                for is_kept in self._kept(shard):
                    stream.write(source.read(position, len(is_kept))[is_kept].tobytes())
                    position += len(is_kept)

        key = [_REVISION, file_digest(shard.path), file_digest(source.path), source.dtype.str, repr(self)]
        path = cached_folder(f"unpadded-{digest(key)}", fill) / "tokens.bin"
        return Shard.of(f"{source.name}, without its padding,", path, source.dtype)


def find_padding(shards: Sequence[Shard], tokenizer: Tokenizer | None, setting: str | int, is_text: bool) -> Padding:
    """Return the padding of these whole files, and refuse files that seem padded otherwise or are partly unwritten.

    Args:
        shards: The files of all splits.
        tokenizer: The tokenizer that made them, if it is known.
        setting: The value of `data.padding`.
        is_text: Whether the files were tokenised here. Only what the tokenizer says then counts.
    """
    if setting == "keep":
        return Padding()
    special = () if tokenizer is None else tokenizer.special
    found = [
        once_per_version("runs", [shard.path], [_REVISION, special], functools.partial(_survey, shard, special))
        for shard in shards
    ]
    runs = [Runs(*each["runs"]) for each in found]
    occurring = {token for each in found for token in each["special"].tolist()}
    repeated = {token for each in runs for token in np.unique(each.tokens).tolist()}
    fillers = Fillers() if tokenizer is None else tokenizer.fillers(occurring)
    named = {setting} - {*fillers.pads, *fillers.marks} if isinstance(setting, int) else set()
    padding = Padding(
        tuple(sorted(occurring & set(fillers.pads))),
        tuple(token for token in fillers.marks if token in repeated or token == setting),
        tuple(named),
    )
    if not is_text:
        for shard, own in zip(shards, runs, strict=True):
            if setting != 0:
                _refuse_unwritten(shard, own.of(0))
            _refuse_other_padding(shard, own, {*fillers.pads, *fillers.marks, *named})
    return padding


def _survey(shard: Shard, special: Sequence[int]) -> Arrays:
    """Return the file's `runs` as three rows, and the `special` tokens that occur in it."""
    found, occurring, count = [], set(), 0
    was_same, unended = False, np.zeros(0, np.int64)
    for start in activity.counted(f"looking for padding in {shard.path.name}", range(0, len(shard), _BLOCK)):
        block = shard.read(start, _BLOCK + 1)
        occurring |= set(np.unique(block[np.isin(block, special)]).tolist())
        is_same = np.concatenate(
            [[was_same], block[1:] == block[:-1], np.zeros(int(start + _BLOCK >= len(shard)), bool)]
        )
        # These alternate between the first and the last position of a run.
        edges = np.append(unended, start + np.flatnonzero(is_same[1:] != is_same[:-1]))
        was_same, unended = bool(is_same[-1]), edges[len(edges) // 2 * 2 :]
        starts, ends = edges[:-1:2], edges[1::2] + 1
        least = (
            np.where(_touch_edge(starts, ends, shard.row), _AT_EDGE, _LONG) if count < _MOST_RUNS else _UNWRITTEN_PAGE
        )
        is_long = (ends - starts >= least) | ((ends == len(shard)) & (ends - starts >= _LONG))
        found.append(np.stack([block[ends - 1 - start].astype(np.int64), starts, ends])[:, is_long])
        count += int(is_long.sum())
    return {"runs": np.concatenate(found, axis=1), "special": np.array(sorted(occurring), np.int64)}


def _touch_edge(starts: np.ndarray, ends: np.ndarray, row: int | None) -> np.ndarray:
    """Return whether each run holds the first or the last token of a row."""
    return np.zeros(len(starts), bool) if row is None else (starts - 1) // row != ends // row


def _refuse_unwritten(shard: Shard, zeros: Runs) -> None:
    """Refuse zeros that go on for far longer than the file's other zeros do, as a writer that was stopped leaves."""
    lengths = zeros.ends - zeros.starts
    if not len(lengths):
        return
    usual = np.sort(lengths)[-_FEWEST_RUNS] if len(lengths) >= _FEWEST_RUNS else 0
    least = np.where(zeros.ends == len(shard), _UNWRITTEN_TAIL, _UNWRITTEN_PAGE)
    # Padding fills less than a row, and is about as long as that of other rows.
    is_unwritten = lengths >= np.maximum(least, max(shard.row or 0, 2 * usual))
    if is_unwritten.any():
        start, count = int(zeros.starts[is_unwritten][0]), int(lengths[is_unwritten][0])
        raise InputError(
            f"{shard.name} has only zeros from position {start:,} (byte offset {shard.offset(start):,}) "
            f"{'to its end' if start + count == len(shard) else 'on'}, {count:,} in all, as a writer or a download "
            f"that was interrupted leaves. Write or fetch it again. If they are padding, set data.padding=0. {_IF_TEXT}"
        )


def _refuse_other_padding(shard: Shard, runs: Runs, known: set[int]) -> None:
    """Refuse a file in which a token that is not `known` to pad fills up rows, whether or not it states their width."""
    tokens, counts = np.unique(runs.tokens, return_counts=True)
    for token in tokens[np.argsort(-counts)[: len(known) + 4]].tolist():
        if token not in known and (width := _filled_width(shard, runs.of(token))):
            raise InputError(
                f"{shard.name} seems to be padded: runs of the token {token} fill up its rows of {width:,} tokens. "
                f"Set data.padding={token}, and they are left out. {_IF_TEXT}"
            )


def _filled_width(shard: Shard, runs: Runs) -> int | None:
    """Return the width of the rows that these runs of one token fill up on one side, or None if they do not."""
    if width := shard.row:
        fewer, more = sorted(int((side % width == 0).sum()) for side in (runs.starts, runs.ends))
        if more >= max(3, len(shard) // width / 100) and more > 4 * fewer + 2 * np.sqrt(len(runs.starts) - more):
            return width
    if len(runs.starts) < _FEWEST_RUNS:
        return None
    narrow, wide = sorted(int(np.gcd.reduce(np.diff(side))) for side in (runs.starts, runs.ends))
    return wide if wide >= _SHORTEST_ROW and wide > narrow else None
