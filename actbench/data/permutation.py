"""This module computes a seeded permutation without storing it, in constant memory for any number of examples."""

from collections.abc import Sequence

import numpy as np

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
