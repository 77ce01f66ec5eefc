"""This module looks for signs that a score will mislead.

They are rows or passages that two splits share, identifiers, copies of the target, and labels spelled in two ways.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from actbench.data.dataset import Split
from actbench.data.scaling import blocks

MIN_ROWS = 20
"""With fewer rows than this, any column may be distinct or follow the target by chance."""
SAMPLE_ROWS = 20_000
_PASSAGE = 32
"""The length of a passage, in characters. So many seldom recur by chance in running text."""
_SAMPLE_PASSAGES = 2000
_STOCK_PHRASES = 0.02
"""The share of passages that may recur without a warning."""
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|index|idx|key|row|serial)($|[\W_]))|[a-z]I[dD]$")


def duplicates_warning(found: str, split: str) -> str:
    """Return the warning for a held-out split, given a clause that says what it repeats."""
    return f"{found}. If they are duplicates, {split} scores are too good."


def repeated(hashes: Mapping[str, np.ndarray], noun: str) -> Iterator[str]:
    """Yield a warning for each pair of splits that share a hash. `noun` names what is hashed, such as a row."""
    ordered = {name: np.sort(own) for name, own in hashes.items()}
    for (first, known), (second, others) in combinations(ordered.items(), 2):
        if count := (known[np.searchsorted(known, others).clip(max=len(known) - 1)] == others).sum():
            what = f"{count:,} of the {len(others):,} {second} {noun}s repeat a {first} {noun}"
            yield duplicates_warning(what, second)


def repeated_rows(splits: Mapping[str, Split]) -> Iterator[str]:
    """Return a warning for each pair of splits that share rows with equal inputs and equal targets."""
    return repeated({name: _row_hashes(split.x, 0) + _row_hashes(split.y, 1) for name, split in splits.items()}, "row")


class PassageSample:
    """A sample of a held-out split's passages, which is looked for in another split.

    Each passage is hashed at every alignment, so the other split needs to be cut into passages only once.
    """

    def __init__(self, windows: np.ndarray, length: int) -> None:
        shifted = sliding_window_view(windows, length, axis=1)
        hashes = np.concatenate([_row_hashes(shifted[rows].reshape(-1, length), 0) for rows in blocks(shifted)])
        self._hashes, indices = np.unique(hashes, return_inverse=True)
        self._indices, self._length = indices.reshape(shifted.shape[:2]), length
        self._found = np.zeros(len(self._hashes), bool)

    @staticmethod
    def positions(size: int, length: int) -> tuple[np.ndarray, int]:
        """Return the starts and the width of the windows to sample from a split of this size."""
        span = min(size, 2 * length - 1)
        return np.linspace(0, size - span, min(_SAMPLE_PASSAGES, size // length)).astype(np.int64), span

    def look_in(self, text: np.ndarray) -> None:
        """Mark the sampled passages that occur in this part of the other split."""
        if whole := len(text) // self._length * self._length:
            hashes = np.sort(_row_hashes(text[:whole].reshape(-1, self._length), 0))
            indices = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
            self._found[indices[self._hashes[indices] == hashes]] = True

    @property
    def share(self) -> float:
        """The share of the sampled passages that have been found at some alignment."""
        return float(self._found[self._indices].any(axis=1).mean())


def repeated_passages(splits: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yield a warning for each pair of splits, given as code points, that share more than stock phrases."""
    texts = {name: text for name, text in splits.items() if len(text) >= _PASSAGE}
    for first, second in combinations(texts, 2):
        starts, span = PassageSample.positions(len(texts[second]), _PASSAGE)
        sample = PassageSample(sliding_window_view(texts[second], span)[starts], _PASSAGE)
        sample.look_in(texts[first])
        if (share := sample.share) > _STOCK_PHRASES:
            what = f"About {share:.0%} of the {second} passages repeat {_PASSAGE} or more characters"
            yield duplicates_warning(f"{what} of the {first} text", second)


def _row_hashes(array: np.ndarray, seed: int) -> np.ndarray:
    """Return a 64-bit hash of each row of the array."""
    words = np.ascontiguousarray(array).reshape(len(array), -1).view(f"u{array.itemsize}")
    weights = np.random.default_rng(seed).integers(0, 2**64, words.shape[1], np.uint64) | np.uint64(1)
    return np.concatenate([words[rows].astype(np.uint64) @ weights for rows in blocks(words)])


def is_numbering(name: str, values: np.ndarray) -> bool:
    """Return whether a column looks like row numbers.

    It does if its training rows hold distinct whole numbers that are named like a key, ordered, or nearly gapless.
    """
    if len(values) < MIN_ROWS:
        return False
    for part in (values[:1000], values):  # Most columns are ruled out by their first rows.
        if (part != np.round(part)).any() or len(np.unique(part)) < len(part):
            return False
    values = values.astype(np.float64)
    return bool(_IDENTIFIER_NAME.search(name) or np.ptp(values) < 3 * len(values) or (np.diff(values) > 0).all())


def copies_target(values: np.ndarray, y: np.ndarray, is_category: bool = False) -> bool:
    """Return whether a column of training rows restates the targets `y`: class indices, or columns of numbers."""
    every = -(-len(y) // SAMPLE_ROWS)
    values, y = values[::every], y[::every]
    if len(y) < MIN_ROWS or values.min() == values.max():
        return False
    if y.ndim > 1:
        varied = [column for column in y.T if column.min() < column.max()]
        return not is_category and any(abs(np.corrcoef(values, column)[0, 1]) > 0.9999 for column in varied)
    sizes = np.bincount(y)
    if not 1 < np.count_nonzero(sizes) <= len(y) / 2 or len(np.unique(values[:500])) > 2 * len(sizes):
        return False
    codes = np.unique(values, return_inverse=True)[1]
    pairs, counts = np.unique(codes * len(sizes) + y, return_counts=True)
    agreeing = len(y)
    for side in np.divmod(pairs, len(sizes)):  # The value must tell the class, and the class the value.
        best = np.zeros(side.max() + 1, int)
        np.maximum.at(best, side, counts)
        agreeing = min(agreeing, int(best.sum()))
    # Measured against always guessing the commonest class, which is nearly always right when the others are rare.
    return bool(len(y) - agreeing <= 0.01 * (len(y) - sizes.max()))


def spelled_twice(labels: Iterable[str]) -> str | None:
    """Describe the first two labels that differ only in case, spacing or a closing mark, or return None."""
    seen: dict[str, str] = {}
    for label in labels:
        first = seen.setdefault("".join(label.casefold().split()).rstrip(".,;"), label)
        if first != label:
            return f"{first!r} and {label!r} may be two spellings of one value, and are kept apart"
    return None
