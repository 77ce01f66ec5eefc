"""This module decides which split each document belongs to, and which of their tokens fit under `data.max_held_out`.

Documents are held out in *units*, which no split divides: the documents of one group, those of one time, or else the
copies of one document. The units stand in a queue, from whose front the test split takes first, and then validation.

Documents stay whole if 20 of them fit under the cap. Longer ones each give a passage from their middle, and the rest of
those documents is not used.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actbench.config import DataSettings
from actbench.data.passages import is_by_time, split_field
from actbench.data.repeated_text import check_left
from actbench.data.splits import SPLITS, fractions, held_out
from actbench.errors import InputError

LEFT_OUT = -1
"""The owner of a held-out document that equals an earlier one."""
_FEWEST_UNITS = 20
"""Under a cap, a split takes a passage from this many units, if fewer would fit whole."""
_FEWEST_CHARACTERS = 4096
"""A split that has drawn fewer characters than this, and under a quarter of its share, draws further documents."""


class Census(NamedTuple):
    """The documents of all files, in the order of the splits that their files are named as."""

    named: np.ndarray
    """The index in `SPLITS` of the split that each document's file is named as."""
    lengths: np.ndarray
    hashes: np.ndarray
    labels: np.ndarray
    """A number for each document's group, or the rank of its time. It is 0 if the split reads no field."""


@dataclass(frozen=True)
class Division:
    """The split of each document of a `Census`."""

    owners: np.ndarray
    """The index in `SPLITS` of each document's split, or `LEFT_OUT`."""
    units: np.ndarray
    """The place of each document's unit in the queue."""
    drawn: tuple[str, ...]
    """The splits that took documents of the training files. None does if those have too few."""


def divide(census: Census, settings: DataSettings) -> Division:
    """Draw the held-out splits that have no files of their own, and leave out the held-out copies of a document."""
    field, is_plain = split_field(settings), settings.split == "random"
    by_time = is_by_time(settings)
    units = census.labels if field else np.arange(len(census.named))
    if field:
        _check_given(census, field, by_time)
    elif not (is_plain or by_time):
        _, firsts, copies = np.unique(census.hashes, return_index=True, return_inverse=True)
        units = firsts[copies]
    owners, is_own = census.named.copy(), census.named == 0
    own, numbers = np.unique(units[is_own], return_inverse=True)
    queue = np.arange(len(own))[::-1] if by_time else np.random.default_rng(settings.split_seed).permutation(len(own))
    wanted = fractions(settings, [SPLITS[index] for index in np.unique(census.named)])
    places, units = np.argsort(queue)[numbers], units.copy()
    units[is_own] = places
    if sum(held_out(len(own), share) for share in wanted.values()) >= len(own):
        if field:
            raise InputError(
                f"{field[0]}: the documents have only {len(own)} different value{'s' * (len(own) > 1)} of "
                f"{field[1]!r}, which is too few to give each split its own. Name a finer field, or remove {field[0]}."
            )
        wanted = {}
    characters, start = np.cumsum([0, *np.bincount(places, census.lengths[is_own])]), 0
    for later, (name, share) in zip(range(len(wanted), 0, -1), wanted.items(), strict=True):
        least = 0 if is_plain else min(_FEWEST_CHARACTERS, share * characters[-1] / 4)
        end = max(start + held_out(len(own), share), int(np.searchsorted(characters, characters[start] + least)))
        end = min(end, len(own) - later)
        owners[is_own & (units >= start) & (units < end)], start = SPLITS.index(name), end
    return Division(owners if is_plain else _without_copies(owners, census, settings.source), units, tuple(wanted))


def _check_given(census: Census, field: tuple[str, str], by_time: bool) -> None:
    """Refuse files of held-out documents that are not apart from the earlier files in the field that splits them."""
    for index in np.unique(census.named)[1:]:
        own, earlier = census.labels[census.named == index], census.labels[census.named < index]
        if count := (own <= earlier.max() if by_time else np.isin(own, earlier)).sum():
            fault = "are not later than all" if by_time else "share their group with some"
            raise InputError(
                f"{field[0]}: by {field[1]!r}, {count:,} of the {len(own):,} documents in the {SPLITS[index]} files "
                f"{fault} of an earlier split. Rename the files so that no name has a split's word, and they are "
                f"split afresh. Or remove {field[0]}."
            )


def _without_copies(owners: np.ndarray, census: Census, source: str) -> np.ndarray:
    """Leave out each held-out document that equals one of an earlier split, or an earlier one of its own."""
    order = np.argsort(owners, kind="stable")
    is_kept = owners == 0
    is_kept[order[np.unique(census.hashes[order], return_index=True)[1]]] = True
    for index in np.unique(owners[owners > 0]):
        distinct = len(np.unique(census.hashes[owners == index]))
        check_left(source, SPLITS[index], int(is_kept[owners == index].sum()), distinct, "documents")
    return np.where(is_kept, owners, LEFT_OUT)


class Taken(NamedTuple):
    """The units that a split takes under a cap."""

    units: range
    excerpt: int | None
    """The most tokens of one unit, or None if all stay whole."""


def within_cap(sizes: np.ndarray, counts: Mapping[str, int], cap: int) -> dict[str, Taken]:
    """Let each split take from the front of the queue as many units as fit. The rest of the queue is for training.

    Args:
        sizes: The tokens of each unit that was drawn, in the order of the queue.
        counts: The number of units that each split drew, in the order of the queue.
        cap: The most tokens in a split.
    """
    taken, start = {}, 0
    for name, count in counts.items():
        own, fewest = sizes[start : start + count], min(count, _FEWEST_UNITS, max(1, cap // 256))
        whole, excerpt = int(np.searchsorted(np.cumsum(own), cap, "right")), None
        if whole < fewest:
            ordered = np.sort(own[:fewest])
            # With the shortest units whole, the others share what is left. The first share that binds is the limit.
            shares = (cap - np.cumsum(ordered) + ordered) // np.arange(fewest, 0, -1)
            whole, excerpt = fewest, int(shares[np.argmax(shares < ordered)])
        taken[name], start = Taken(range(start, start + whole), excerpt), start + whole
    return taken
