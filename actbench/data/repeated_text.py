"""This module finds the held-out text that repeats an earlier split, so that it can be left out of the scores.

A token is a repeat if it lies in a passage of `passage_length` tokens that also occurs, at any position, in an earlier
split. The order of the splits is train, val, test. Every held-out passage is hashed into an index, and each earlier
split is streamed past that index, so memory does not depend on the size of the training text.

That length is the least power of two, from 16 to 1,024, whose product with the entropy of the training tokens'
frequencies is 80 nats or more. For `bytes` it is multiplied by the usual number of bytes in a character. A repeat stays
in its window as context. A document that equals an earlier one is left out, however short it is. The index takes about
16 bytes for each held-out token, and the training text is read once for every 134 million of them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.splits import SPLIT_WORDS
from actbench.errors import InputError

Spans = np.ndarray
"""The start and end of stretches of a sequence, of shape (stretches, 2). They are in order, and do not touch."""
NO_SPANS: Spans = np.zeros((0, 2), np.int64)

_PASSAGE_NATS = 80
"""The least entropy that a passage would have if its tokens were independent. It makes 32 letters of English."""
_SHORTEST, _LONGEST = 16, 1024
_LEAST_SHARE, _ENOUGH, _SCRAPS = 0.1, 1000, 0.01
"""A split must keep a tenth of its text, or else both a thousand tokens and a hundredth."""
_STOCK_PHRASES = 0.02
"""The share of a split that may be scored though it repeats, without a warning."""
_MOST_INDEXED = 2**27
"""The most passages in one index, which takes about 16 bytes for each. More take further passes."""
_READ, _BLOCK = 2**20, 2**15
# Multipliers that are 3 modulo 8 lose the fewest bits on sequences such as Thue and Morse's.
_MULTIPLIERS = np.random.default_rng(0).integers(2**61, size=16, dtype=np.uint64) * np.uint64(8) + np.uint64(3)


def passage_length(counts: np.ndarray, is_utf8: bool = False) -> int:
    """Return the fewest consecutive tokens that count as a repeat, given how often each token occurs in training.

    It is a power of two, and longer where a token says less. If the tokens are the bytes of UTF-8, it is multiplied by
    the usual number of bytes in a character.
    """
    shares = counts[counts > 0] / counts.sum()
    entropy = max(-float(shares @ np.log(shares)), _PASSAGE_NATS / _LONGEST)
    length = max(_SHORTEST, 2 ** math.ceil(math.log2(_PASSAGE_NATS / entropy)))
    return length * (round(counts.sum() / max(1, counts.sum() - counts[0x80:0xC0].sum())) if is_utf8 else 1)


def find_repeats(splits: Mapping[str, Any], length: int) -> dict[str, Spans]:
    """Return the stretches of each split but the first that repeat an earlier split.

    Args:
        splits: Sequences of integers, whose slices `numpy.asarray` can read.
        length: The fewest consecutive integers that count as a repeat.
    """
    names, known, found = list(splits), np.zeros(0, np.uint64), {}
    for place, name in enumerate(names[1:], 1):
        earlier, later = names[place - 1], [splits[each] for each in names[place:]]
        known = np.concatenate([known, *_shared(splits[earlier], later, length, f"the {earlier} text")])
        index, spans = _Index(known), [NO_SPANS]
        for start, hashes in _hashes(splits[name], length) if len(known) else ():
            starts = start + index.find(hashes)[0]
            spans.append(_merged(np.stack([starts, starts + length], axis=1)))
        found[name] = _merged(np.concatenate(spans))
    return found


def _shared(tokens: Any, later: Sequence[Any], length: int, subject: str) -> Iterator[np.ndarray]:
    """Yield the hashes of those passages of the `later` sequences that occur in `tokens`."""
    passes = -(-sum(max(0, len(each) - length + 1) for each in later) // _MOST_INDEXED)
    for part in range(passes):
        blocks = (hashes for each in later for _, hashes in _hashes(each, length))
        index = _Index(np.concatenate([hashes[hashes % np.uint64(passes) == part] for hashes in blocks]))
        is_seen, work = np.zeros(len(index.hashes), bool), f"looking for repeats of {subject}"
        for _, hashes in activity.weighed(work, _hashes(tokens, length), lambda block: len(block[1]), len(tokens)):
            is_seen[index.find(hashes)[1]] = True
        yield index.hashes[is_seen]


def _hashes(tokens: Any, length: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a 64-bit hash of the passage at every position, in blocks, each with the position of its first."""
    for first in range(0, len(tokens) - length + 1, _READ):
        text = np.asarray(tokens[first : first + _READ + length - 1])
        for start in range(0, len(text) - length + 1, _BLOCK):
            multipliers, covered = iter(_MULTIPLIERS), 1
            hashes = text[start : start + _BLOCK + length - 1].astype(np.uint64) * next(multipliers)
            while step := min(covered, length - covered):  # Two hashes of n tokens make one of up to 2 n.
                joined = hashes[:-step] * next(multipliers)
                joined += hashes[step:]
                hashes, covered = joined, covered + step
            yield first + start, hashes


class _Index:
    """A set of hashes. A table of bits rules out nearly all others, which spares them the binary search."""

    def __init__(self, hashes: np.ndarray) -> None:
        hashes.sort()
        self.hashes = hashes
        bits = min(31, (32 * len(hashes) + 32).bit_length())
        self._shift, self._table = np.uint64(64 - bits), np.zeros(2**bits // 8, np.uint8)
        for start in range(0, len(hashes), _READ):
            np.bitwise_or.at(self._table, *self._places(hashes[start : start + _READ]))

    def _places(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the byte of the table for each hash, and the mask of its bit in that byte."""
        places = (hashes >> self._shift).view(np.int64)
        return places >> 3, np.uint8(1) << (places.astype(np.uint8) & np.uint8(7))

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of those `hashes` that are in the set, and the entry of `self.hashes` for each."""
        places, masks = self._places(hashes)
        positions = np.flatnonzero((self._table.take(places) & masks) != 0)
        positions = positions[np.argsort(hashes[positions])]  # Searches in order miss the processor's cache less.
        entries = np.searchsorted(self.hashes, hashes[positions]).clip(max=len(self.hashes) - 1)
        is_there = self.hashes[entries] == hashes[positions]
        return positions[is_there], entries[is_there]


def _merged(spans: np.ndarray) -> Spans:
    """Join the stretches that overlap or touch."""
    if not len(spans):
        return NO_SPANS
    starts, ends = np.sort(spans, axis=0).T
    has_gap = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]], axis=1)


def size_of(spans: Spans) -> int:
    """Return the number of positions in the stretches."""
    return int(np.diff(spans).sum())


def is_within(spans: Spans, positions: np.ndarray) -> np.ndarray:
    """Return whether each position lies in one of the stretches."""
    return np.searchsorted(spans.ravel(), positions, "right") % 2 == 1


class ScoredWindows:
    """The windows of a sequence of targets, without those that hold nothing but repeats."""

    def __init__(self, repeats: Spans, targets: int, context: int) -> None:
        whole = -(-targets // context)
        firsts = -(-repeats[:, 0] // context)
        ends = np.where(repeats[:, 1] >= targets, whole, repeats[:, 1] // context)
        self._skipped = np.append(0, np.cumsum(np.maximum(ends - firsts, 0)))
        self._gaps = firsts - self._skipped[:-1]
        self.count = whole - int(self._skipped[-1])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return the number that each of these scored windows has among all windows."""
        return rows + self._skipped[np.searchsorted(self._gaps, rows, "right")]


def check_left(source: str, split: str, left: int, total: int, unit: str) -> None:
    """Refuse a held-out split of which nearly nothing is `left` once its repeats are taken out."""
    if left < min(_LEAST_SHARE * total, max(_ENOUGH, _SCRAPS * total)):
        raise InputError(
            f"{source}: {total - left:,} of the {total:,} {SPLIT_WORDS[split]} {unit} repeat text that comes earlier, "
            "which leaves too little to score. Remove the copies from the data, or give other text in a file named "
            f'{split}. data.split="random" scores the repeats too, which measures memory.'
        )


@dataclass(frozen=True)
class Repeats:
    """The repeats in the held-out splits of a text, which are scored only under `data.split="random"`.

    The constructor refuses a split that would have nearly nothing left to score.

    Attributes:
        spans: The targets of each held-out split that repeat an earlier split.
        totals: The number of targets that were searched in each held-out split.
        length: The fewest consecutive tokens that count as a repeat.
        unit: What the tokens are called.
        settings: The config's `data` section.
    """

    spans: Mapping[str, Spans]
    totals: Mapping[str, int]
    length: int
    unit: str
    settings: DataSettings

    def __post_init__(self) -> None:
        for split, total in self.totals.items():
            check_left(self.settings.source, split, total - size_of(self.unscored(split)), total, self.unit)

    @property
    def _are_scored(self) -> bool:
        return self.settings.split == "random"

    @property
    def _shares(self) -> dict[str, float]:
        return {SPLIT_WORDS[split]: size_of(own) / max(1, self.totals[split]) for split, own in self.spans.items()}

    def unscored(self, split: str) -> Spans:
        """Return the targets of a split that are left out of its scores."""
        return NO_SPANS if self._are_scored else self.spans.get(split, NO_SPANS)

    def note(self, *clauses: str) -> str:
        """Return one sentence on the split, which begins with these clauses and then says what is not scored."""
        repeats, shares = f"repeats {self.length} or more {self.unit} of an earlier split", self._shares
        listed = " and ".join(f"{_percent(share)} of the {split} text" for split, share in shares.items())
        if shares and not self._are_scored:
            found = f"text that {repeats} is not scored, which is {listed}"
            clauses = (*clauses, found if any(shares.values()) else f"no held-out text {repeats}")
        sentence = "; ".join(clauses)
        return sentence and f"{sentence[0].upper()}{sentence[1:]}."

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each split whose repeats are scored, and are more than stock phrases."""
        for split, share in self._shares.items():
            if self._are_scored and share > _STOCK_PHRASES:
                yield (
                    f"About {share:.0%} of the {split} text repeats {self.length} or more {self.unit} of an earlier "
                    'split, so its scores are too good. With data.split="auto", repeats are not scored.'
                )


def _percent(share: float) -> str:
    return "none" if not share else "under 0.1%" if share < 0.001 else f"{share:.1%}"
