"""This module divides examples into seeded splits, stratified by class, and divides text into consecutive passages."""

import math
from collections.abc import Collection

import numpy as np

from actbench.config import DataSettings
from actbench.errors import InputError

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
"""The names that data sets give to each split, in order of preference."""


def fractions(settings: DataSettings, given: Collection[str] = ()) -> dict[str, float]:
    """Return the fraction of each held-out split that the settings ask for, and that the source has not `given`.

    The test split comes first and is drawn first, so that `val_fraction` does not move it.
    """
    both = {"test": settings.test_fraction, "val": settings.val_fraction}
    return {name: fraction for name, fraction in both.items() if fraction and name not in given}


def held_out(total: int, fraction: float) -> int:
    """Return `fraction` of `total`, rounded up, ignoring the float error in a product such as 0.07 * 100."""
    return max(1, math.ceil(round(total * fraction, 6)))


def passages(settings: DataSettings, total: int, given: Collection[str] = ()) -> dict[str, tuple[int, int]]:
    """Divide a sequence of length `total` into train, val and test, and return the start and end of each.

    A held-out split that the source has `given` is left out.
    """
    spans, end = {}, total
    for name, fraction in fractions(settings, given).items():
        start = max(0, end - held_out(total, fraction))
        spans[name], end = (start, end), start
    return {"train": (0, end)} | dict(reversed(spans.items()))


def carve(settings: DataSettings, strata: np.ndarray, given: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Draw the held-out splits that the source has not `given`, and return the sorted rows of those and of `train`.

    `strata` numbers each row's class from 0. Every class keeps at least one training row.
    """
    shuffled = np.random.default_rng(settings.split_seed).permutation(len(strata))
    grouped = shuffled[np.argsort(strata[shuffled], kind="stable")]
    left = np.bincount(strata)
    queues = np.split(grouped, np.cumsum(left)[:-1])
    rows = {}
    for name, fraction in fractions(settings, given).items():
        count = held_out(len(strata), fraction)
        if count > (left - 1).sum():
            raise InputError(
                f"{settings.source} has too few rows ({len(strata)}) to hold out data.{name}_fraction = {fraction} "
                "and still train" + (f" on each of its {len(left)} classes" if len(left) > 1 else "")
            )
        taken = _apportion(count, left)
        rows[name] = np.sort(np.concatenate([queue[:n] for queue, n in zip(queues, taken, strict=True)]))
        queues = [queue[n:] for queue, n in zip(queues, taken, strict=True)]
        left = left - taken
    return {"train": np.sort(np.concatenate(queues))} | rows


def _apportion(count: int, sizes: np.ndarray) -> np.ndarray:
    """Divide `count` rows among classes in proportion to `sizes`, by largest remainder, leaving each class a row."""
    exact = count * sizes / sizes.sum()
    taken = np.minimum(exact.astype(int), sizes - 1)
    while short := count - taken.sum():
        with_room = np.flatnonzero(taken < sizes - 1)
        taken[with_room[np.argsort((taken - exact)[with_room], kind="stable")[:short]]] += 1
    return taken
