"""Files of whole numbers, read as one sequence without loading them."""

import functools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from actbench.errors import InputError

_MOST_MAPPED = 128
"""Each mapping holds a file descriptor, and some systems allow a process only 256."""


@dataclass(frozen=True)
class Shard:
    """A stretch of one file."""

    name: str
    path: Path
    version: tuple[int, int]
    dtype: np.dtype
    header_bytes: int
    start: int
    stop: int

    @classmethod
    def of(cls, name: str, path: Path, dtype: np.dtype | str, header_bytes: int = 0) -> "Shard":
        """All the numbers after the header."""
        version, dtype = _version(path), np.dtype(dtype)
        return cls(name, path, version, dtype, header_bytes, 0, (version[0] - header_bytes) // dtype.itemsize)

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, start: int, count: int) -> np.ndarray:
        """A copy of some of it. Unlike a mapping, this lets the system read ahead."""
        return np.fromfile(self.path, self.dtype, min(count, len(self) - start), offset=self._offset(start))

    def mapped(self) -> np.ndarray:
        if _version(self.path) != self.version:
            raise InputError(f"{self.name} has changed while it was in use. Run the command again.")
        return np.frombuffer(_mapping(self.path, self.version), self.dtype, len(self), self._offset(0))

    def _offset(self, position: int) -> int:
        return self.header_bytes + (self.start + position) * self.dtype.itemsize


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@functools.lru_cache(maxsize=_MOST_MAPPED)
def _mapping(path: Path, version: tuple[int, int]) -> mmap.mmap:
    with path.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)  # Otherwise the disk reads far more than a window for each one.
    return mapping


class Stream:
    """Shards end to end. A slice of it is another stream, and reads nothing."""

    ndim = 1
    dtype = np.dtype(np.int32)

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = tuple(shard for shard in shards if len(shard))
        self._bounds = np.cumsum([0, *map(len, self.shards)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def nbytes(self) -> int:
        return sum(len(shard) * shard.dtype.itemsize for shard in self.shards)

    def __getitem__(self, span: slice) -> "Stream":
        start, stop, _ = span.indices(len(self))
        parts = []
        for shard, first in zip(self.shards, self._bounds.tolist(), strict=False):
            low, high = max(start - first, 0), min(stop - first, len(shard))
            if low < high:
                parts.append(replace(shard, start=shard.start + low, stop=shard.start + high))
        return Stream(parts)

    def blocks(self, size: int) -> Iterator[tuple[Shard, int, np.ndarray]]:
        """All of it in order: each block with its shard, and its position in that shard's file."""
        for shard in self.shards:
            for start in range(0, len(shard), size):
                yield shard, shard.start + start, shard.read(start, size)

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`length` numbers from each start, along a new last axis. Past the end they are 0."""
        flat = starts.ravel().astype(np.int64)
        found = np.zeros((len(flat), length), self.dtype)
        owners = np.searchsorted(self._bounds, flat, "right") - 1
        is_inside = flat + length <= self._bounds[owners + 1]
        for owner in np.unique(owners[is_inside]):
            rows = np.flatnonzero(is_inside & (owners == owner))
            found[rows] = sliding_window_view(self.shards[owner].mapped(), length)[flat[rows] - self._bounds[owner]]
        for row in np.flatnonzero(~is_inside):
            across = np.concatenate([shard.mapped() for shard in self[flat[row] : flat[row] + length].shards])
            found[row, : len(across)] = across
        return found.reshape(*starts.shape, length)
