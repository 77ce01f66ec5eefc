"""This module divides rows into splits: at random and stratified by class, in whole groups, or by time."""

import math
from collections.abc import Collection

import numpy as np

from actbench.config import DataSettings
from actbench.errors import InputError

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
"""What a message calls each split."""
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


def held_out(total: int, fraction: float, most: int | None = None) -> int:
    """Return `fraction` of `total`, up to `most`. It is rounded up, but not for the float error in 0.07 * 100."""
    count = max(1, math.ceil(round(total * fraction, 6)))
    return min(count, most or count)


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
        count = held_out(len(strata), fraction, settings.max_held_out)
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


def carve_groups(
    settings: DataSettings, strata: np.ndarray, groups: np.ndarray, given: Collection[str], noun: str
) -> dict[str, np.ndarray]:
    """Draw splits as `carve` does, in whole groups, with as nearly the right number of rows as those allow.

    `groups` has equal numbers for the rows of a group, and `noun` names the groups in a message. A group's stratum is
    its rarest class, and every stratum keeps a group for training.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(groups)
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    kinds = np.full(len(sizes), len(rarity))
    np.minimum.at(kinds, groups, rarity[strata])
    left = np.random.default_rng(settings.split_seed).permutation(len(sizes))
    rows = {}
    for name, fraction in fractions(settings, given).items():
        count = held_out(len(strata), fraction, settings.max_held_out)
        # One large group would be most of a held-out split, so it stays in training if the small ones can do.
        small = left[2 * sizes[left] <= count]
        queue = _interleaved(small if 2 * sizes[small].sum() > sizes[left].sum() else left, kinds, sizes)
        if not len(queue):
            raise InputError(
                f"{settings.source} has too few {noun} ({len(sizes):,}) to hold out data.{name}_fraction = {fraction} "
                "and still train"
                + (" on every class" if len(rarity) > 1 else "")
                + '. Add more, or split plain rows with data.split = "random" and no data.group.'
            )
        taken = _filled(queue, sizes, count, may_exceed=count != settings.max_held_out)
        rows[name], left = np.flatnonzero(np.isin(groups, taken)), left[~np.isin(left, taken)]
    return {"train": np.flatnonzero(np.isin(groups, left))} | rows


def _interleaved(groups: np.ndarray, kinds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Order shuffled groups so that every start of the order is stratified. The last group of a stratum is left out."""
    order = np.argsort(kinds[groups], kind="stable")
    kind, size = kinds[groups[order]], sizes[groups[order]]
    totals = np.bincount(kind, size)
    through = np.cumsum(size) - (np.cumsum(totals) - totals)[kind]
    places = np.empty(len(groups))
    places[order] = np.where(through < totals[kind], (through - size) / totals[kind], np.inf)
    return groups[np.argsort(places, kind="stable")[: np.isfinite(places).sum()]]


def _filled(queue: np.ndarray, sizes: np.ndarray, count: int, may_exceed: bool) -> np.ndarray:
    """Take groups from the queue in turn, each if it brings the rows nearer to `count`. At least one is taken."""
    taken, rest = [], queue
    while len(rest := rest[sizes[rest] <= (2 * count - 1 if may_exceed else count)]):
        fitting = max(1, int(np.searchsorted(np.cumsum(sizes[rest]), count, "right")))
        taken.append(rest[:fitting])
        count, rest = count - sizes[taken[-1]].sum(), rest[fitting:]
    return np.concatenate(taken) if taken else queue[[sizes[queue].argmin()]]


def carve_times(
    settings: DataSettings, times: np.ndarray, given: Collection[str], subject: str
) -> dict[str, np.ndarray]:
    """Hold out the latest rows for testing and those before them for validation. Return each split's rows by time.

    A boundary moves to the nearest change of time, so that equal times are in one split.
    """
    order = np.argsort(times, kind="stable")
    changes = np.flatnonzero(np.diff(times[order])) + 1
    wanted = fractions(settings, given)
    if len(changes) < len(wanted):
        raise InputError(
            f"{settings.source}: {subject} has too few distinct times ({len(changes) + 1}) for {len(wanted) + 1} "
            "splits, since equal times stay together. Name a finer time in data.time."
        )
    rows, end = {}, len(times)
    for index, (name, fraction) in enumerate(wanted.items(), 1):
        starts = changes[changes < end][len(wanted) - index :]  # Each split that is still to come needs a time.
        starts = starts[min(np.searchsorted(starts, end - (settings.max_held_out or end)), len(starts) - 1) :]
        start = starts[np.abs(end - starts - held_out(len(times), fraction, settings.max_held_out)).argmin()]
        rows[name], end = order[start:end], start
    return {"train": order[:end]} | rows
