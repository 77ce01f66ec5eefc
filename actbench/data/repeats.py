"""This module finds rows with equal inputs, and tells copies from rows that repeat because the inputs have few values.

A copy in another split is a leak. Independent rows that happen to be equal are not, since new data has them too.

Rows are equal if a model would get the same inputs from them, apart from a row number. They count as independent if
equal rows are at most ten times as common as independent columns would make them, or if there are at most 50 distinct
rows and equal ones differ in their targets. They never do if the counts of rows show copying, as in a table that was
tripled. Resampling a table of a few categories with replacement cannot be told from chance.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from actbench.data.dataset import Split
from actbench.data.scaling import blocks
from actbench.data.structure import Variable
from actbench.data.suspects import MIN_ROWS

_BY_CHANCE = 10
"""Equal rows may be this many times commoner than independent columns would make them, since columns are correlated."""
_FEW_INPUTS = 50
_SAMPLE_ROWS = 2000


def row_hashes(
    array: np.ndarray, seed: int = 0, columns: Sequence[int] | slice = slice(None), like: np.ndarray | None = None
) -> np.ndarray:
    """Return a 64-bit hash of each row of the array, or of some of its columns.

    With `like`, the rows of two arrays that are like it have equal hashes if a model could not tell them apart:
    whatever their dtypes, and though they differ in the sign of a zero or beyond the precision of float32.
    """
    hashes, weights, origin = [], None, np.zeros(1)
    if like is not None and like.dtype.kind != "U":
        # Only an offset that dwarfs the differences is removed, since it would round them away.
        some = like[:: len(like) // 100 + 1]
        some = np.nan_to_num(some.reshape(len(some), -1)[:, columns].astype(np.float64), nan=0)
        origin = np.where(np.ptp(some, axis=0) < 1e-2 * np.abs(some[0]), some[0], 0)
    for rows in blocks(array):
        part = array[rows].reshape(len(array[rows]), -1)[:, columns]
        if like is not None and (like.dtype != np.uint8 or like.ndim < 3):
            with np.errstate(all="ignore"):
                is_text = "U" in (like.dtype.kind, part.dtype.kind)
                part = part.astype(f"U{like.itemsize // 4}") if is_text else (part - origin).astype(np.float32) + 0
        part = np.ascontiguousarray(part)
        words = part.view(f"u{math.gcd(part.itemsize, 4)}")  # In a word of 64 bits, two changes of sign would cancel.
        if weights is None:
            weights = np.random.default_rng(seed).integers(0, 2**64, words.shape[1], np.uint64) | np.uint64(1)
        if words.itemsize == 4:  # Round numbers differ only in their high bits, which a product would shift out.
            words = words ^ (words >> 16)
        hashes.append(words.astype(np.uint64) @ weights)
    return np.concatenate(hashes)


def chance_of_equal(inputs: Sequence[Variable]) -> float:
    """Return the chance that two rows would be equal if these columns were independent of each other."""
    chance = 1.0
    for variable in inputs:
        chance *= _equal_share(variable.values[:: len(variable.values) // _SAMPLE_ROWS + 1])
        if not chance:
            break
    return chance


@dataclass(frozen=True)
class Hashes:
    """A hash of each row's inputs and one of its target, with the chance that independent rows are equal."""

    x: np.ndarray
    y: np.ndarray
    chance: float

    def take(self, rows: np.ndarray) -> "Hashes":
        return Hashes(self.x[rows], self.y[rows], self.chance)

    def __add__(self, other: "Hashes") -> "Hashes":
        return Hashes(np.concatenate([self.x, other.x]), np.concatenate([self.y, other.y]), self.chance)

    @property
    def has_equal_rows(self) -> bool:
        return bool((np.diff(np.sort(self.x)) == 0).any())

    @property
    def repeat_naturally(self) -> bool:
        """Whether most rows repeat only because the inputs have few combinations of values."""
        distinct = len(np.unique(self.x))
        if 2 * distinct > len(self.x):
            return False
        if _are_multiplied(np.unique(self.x + self.y, return_counts=True)[1]):
            return False
        return _equal_share(self.x) <= _BY_CHANCE * self.chance or (distinct <= _FEW_INPUTS and self._targets_differ)

    def copies_of(self, earlier: "Hashes") -> np.ndarray:
        """Return a mask of the rows whose inputs are among those of `earlier`, unless they repeat naturally."""
        known = np.sort(earlier.x)
        matches = np.searchsorted(known, self.x, "right") - np.searchsorted(known, self.x)
        found = matches > 0
        by_chance = matches.mean() / len(known) <= _BY_CHANCE * self.chance
        return found & (not (by_chance or (found.mean() > 0.5 and (earlier + self)._targets_differ)))

    @property
    def _targets_differ(self) -> bool:
        """Whether rows with equal inputs often have different targets, which copies do not."""
        return 1 - _equal_share(self.x + self.y) / _equal_share(self.x) > 0.1 * (1 - _equal_share(self.y))


def _are_multiplied(counts: np.ndarray) -> bool:
    """Return whether the numbers of times that the distinct rows occur show that many of the rows were copied.

    They do if all are multiples of one number, or if one count stands out. If f(k) distinct rows occur k times, then
    independent draws from any distribution have k f(k)^2 <= (k + 1) f(k - 1) f(k + 1), by Cauchy's inequality.
    """
    if len(counts) >= MIN_ROWS and np.gcd.reduce(counts) > 1:
        return True
    found = np.append(np.bincount(counts), 0)
    k = np.arange(2, len(found) - 1)
    # The root of a frequency has a standard error of a half, so each has an allowance of four.
    least, most = np.maximum(np.sqrt(found) - 2, 0) ** 2, (np.sqrt(found) + 2) ** 2
    stands_out = k * least[k] ** 2 > (k + 1) * most[k - 1] * most[k + 1]
    return bool((k * found[k])[stands_out].sum() > 0.05 * counts.sum())


def _equal_share(values: np.ndarray) -> float:
    """Return the share of all pairs of rows whose values are equal."""
    counts = np.unique(values, return_counts=True)[1].astype(np.float64)
    return float(counts @ (counts - 1)) / max(1, len(values) * (len(values) - 1))


def repeated_rows(splits: Mapping[str, Split]) -> Iterator[str]:
    """Yield a warning for each pair of splits that share rows with equal inputs and equal targets."""
    hashes = {name: row_hashes(split.x) + row_hashes(split.y, 1) for name, split in splits.items()}
    for (first, known), (second, others) in combinations(hashes.items(), 2):
        if count := np.isin(others, known).sum():
            yield (
                f"{count:,} of the {len(others):,} {second} rows repeat a {first} row. "
                f"If they are duplicates, {second} scores are too good."
            )
