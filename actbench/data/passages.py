"""This module divides running text into consecutive passages, and checks the keys that say how text is split."""

from collections.abc import Collection

from actbench.config import DataSettings
from actbench.data.division import chosen_kind
from actbench.data.splits import fractions, held_out
from actbench.errors import InputError


def passages(settings: DataSettings, total: int, given: Collection[str] = ()) -> dict[str, tuple[int, int]]:
    """Divide a sequence of length `total` into train, val and test, and return the start and end of each.

    A held-out split that the source has `given` is left out. The others are no longer than `data.max_held_out`.
    """
    spans, end = {}, total
    for name, fraction in fractions(settings, given).items():
        start = max(0, end - held_out(total, fraction, settings.max_held_out))
        spans[name], end = (start, end), start
    return {"train": (0, end)} | dict(reversed(spans.items()))


def split_field(settings: DataSettings) -> tuple[str, str] | None:
    """Return the key and the name of the field by which documents are split, or None if there is no such field."""
    kind = chosen_kind(settings)
    name = settings.group if kind == "group" else settings.time
    if kind == "group" and name is None:
        raise InputError(
            'data.split="group" needs data.group, the field of JSON Lines or Parquet that names a document\'s group. '
            "Without both keys, each document stays in one split."
        )
    return None if name is None else (f"data.{kind}", name)


def is_by_time(settings: DataSettings) -> bool:
    """Return whether the latest documents are held out. Without `data.time`, they are the last in the files."""
    return chosen_kind(settings) == "time"


def refuse_field(settings: DataSettings, name: str) -> None:
    """Refuse a split by a field, for the file `name`, which has no fields."""
    if field := split_field(settings):
        raise InputError(
            f"{field[0]} names a field of JSON Lines or Parquet, and {name} has no fields. Remove {field[0]}, and "
            'put the held-out text into files named val and test, or hold out the end with data.split="time".'
        )
