"""The order in which a run sees its examples, and the reading of streamed data before the device needs it."""

import concurrent.futures
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from actbench import activity

_ROUNDS = 6


def permuted(positions: np.ndarray, size: int, seed: Sequence[int]) -> np.ndarray:
    """Return the entries at these positions of a pseudo-random permutation of range(size), for a size up to 2**62.

    A Feistel network permutes all numbers with as many bits as `size`. A result that lies beyond `size` goes through
    the network again, which is called cycle walking and takes under two trips on average.
    """
    keys = np.random.SeedSequence(list(seed)).generate_state(_ROUNDS, np.uint64)
    bits = max(2, (size - 1).bit_length())
    values = _feistel(positions.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _feistel(values[outside], bits, keys)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    """Permute numbers of `bits` bits. Each round adds a hash of the low bits to the high bits, and swaps the two."""
    low_bits, high_bits = bits // 2, bits - bits // 2
    low_mask, high_mask = 2**low_bits - 1, 2**high_bits - 1
    for key in keys:
        low = values & low_mask
        values = (low << high_bits) | (((values >> low_bits) + _mixed(low + key)) & high_mask)
    return values


def _mixed(z: np.ndarray) -> np.ndarray:
    """Hash 64-bit numbers with the output function of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


_MOST_KEPT_BYTES = 2**28


def index_dtype(examples: int) -> np.dtype:
    """Return the narrowest dtype that indexes so many examples, since indices are most of a stack's traffic."""
    return np.dtype(np.uint16 if examples <= 2**16 else np.int32 if examples <= 2**31 else np.int64)


class BatchOrder:
    """The examples of each batch, as a function of the seed and the step alone.

    So the order is the same for every arm, and needs no checkpoint. Epochs follow each other without a gap, so every
    batch is full and every example is seen equally often. A `computed` order holds no array, and any other holds one
    epoch's shuffled indices.
    """

    def __init__(self, examples: int, batch_size: int, seed: int, shuffle: bool, computed: bool = False) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._computed = computed
        self._latest = (-1, np.empty(0, np.int32))
        self._lock = threading.Lock()

    def indices(self, start: int, steps: int) -> np.ndarray:
        """Return the rows of `steps` batches from step `start` on, with shape (steps, batch size)."""
        n, first, end = self._examples, start * self._batch_size, (start + steps) * self._batch_size
        rows = np.empty(end - first, index_dtype(n))
        with activity.doing("shuffling"), self._lock:
            for epoch in range(first // n, -(-end // n)):
                low, high = max(first, epoch * n), min(end, (epoch + 1) * n)
                rows[low - first : high - first] = self._part(epoch, low - epoch * n, high - epoch * n)
        return rows.reshape(steps, self._batch_size)

    def _part(self, epoch: int, low: int, high: int) -> np.ndarray:
        if not self._computed:
            return self._epoch(epoch)[low:high]
        positions = np.arange(low, high)
        return permuted(positions, self._examples, (self._seed, epoch)) if self._shuffle else positions

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._latest[0] != epoch:
            # Both types give the same order. NumPy shuffles its own faster, but a long text needs the memory more.
            is_large = 8 * self._examples > _MOST_KEPT_BYTES
            rows = np.arange(self._examples, dtype=index_dtype(self._examples) if is_large else np.intp)
            if self._shuffle:
                np.random.default_rng([self._seed, epoch]).shuffle(rows)
            self._latest = (epoch, rows.astype(index_dtype(self._examples), copy=False))
        return self._latest[1]


class SharedOrders:
    """Makes each batch order once for many runs. Runs of one seed see the same batches, whatever their arm and rate.

    Args:
        seeds: Each seed, once for every pack that will use it.
        threads: The number of threads that shuffle for a stack's seeds side by side.
    """

    def __init__(self, seeds: Iterable[int] = (), threads: int = 1) -> None:
        self._repeated = {seed for seed, packs in Counter(seeds).items() if packs > 1}
        self._threads = threads
        self._pool = concurrent.futures.ThreadPoolExecutor(threads)
        self._lock = threading.Lock()
        # An order holds a whole epoch, so it lives only while some run uses it. The batches drawn from it stay.
        self._orders: weakref.WeakValueDictionary[tuple, BatchOrder] = weakref.WeakValueDictionary()
        self._kept: dict[tuple, np.ndarray] = {}
        self._kept_bytes = 0

    def of(
        self, examples: int, batch_size: int, seeds: Sequence[int], shuffle: bool, computed: bool = False
    ) -> Callable[[int, int], np.ndarray]:
        """Return a function from the first step and the number of steps to rows of shape (seeds, steps, batch size)."""
        keys = [(examples, batch_size, seed, shuffle, computed) for seed in seeds]
        with self._lock:
            orders = {key: self._orders.setdefault(key, BatchOrder(*key)) for key in keys}
        shares = [list(orders)[first :: self._threads] for first in range(min(self._threads, len(orders)))]

        def batches(start: int, steps: int) -> np.ndarray:
            def drawn(share: list[tuple]) -> dict[tuple, np.ndarray]:
                return {key: self._indices(key, orders[key], start, steps) for key in share}

            parts = self._pool.map(drawn, shares) if len(shares) > 1 else map(drawn, shares)
            found = {key: indices for part in parts for key, indices in part.items()}
            return np.stack([found[key] for key in keys])

        return batches

    def _indices(self, key: tuple, order: BatchOrder, start: int, steps: int) -> np.ndarray:
        if (indices := self._kept.get((key, start, steps))) is None:
            indices = order.indices(start, steps)
            if key[2] in self._repeated and not key[4] and self._kept_bytes < _MOST_KEPT_BYTES:
                self._kept[key, start, steps] = indices
                self._kept_bytes += indices.nbytes
        return indices


T = TypeVar("T")
R = TypeVar("R")


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Work like `map`, but read the next result on a thread while the caller uses this one.

    At most three results exist at once.
    """
    pool, waiting = concurrent.futures.ThreadPoolExecutor(1), None
    try:
        for item in items:
            ready, waiting = waiting, pool.submit(read, item)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
