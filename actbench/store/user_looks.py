"""The looks that this user has taken from any folder, kept in the user's state folder.

They only ever add a remark to a report, so a state folder that cannot be read or written stops nothing. Each look has
a file of its own, so that studies which end at the same time need no lock.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from actbench.records import Look, OtherLook, Record, digest
from actbench.store.files import write_bytes


class _Entry(Record):
    folder: str
    time: str | None
    question: str


def state_folder() -> Path:
    return Path(os.environ.get("ACTBENCH_STATE") or platformdirs.user_state_dir("actbench"))


def remember(looks: Iterable[Look], folder: Path) -> bool:
    """Note those looks of a study folder that are not noted yet. Returns whether that worked."""
    place = os.fsencode(folder.resolve()).decode(errors="replace")
    try:
        for look in looks:
            if not (file := _file(look)).exists():
                entry = _Entry(folder=place, time=look.time, question=look.question)
                write_bytes(file, entry.model_dump_json().encode())
    except OSError:
        return False
    return True


def looks_elsewhere(look: Look, own: Iterable[Look]) -> tuple[OtherLook, ...]:
    """The noted looks at this look's test split, oldest first, other than its folder's `own`.

    Those are recognised by their question and time, so a folder that was moved is not taken for another.
    """
    known, question, entries = set(map(_file, own)), look.question, []
    with contextlib.suppress(OSError):
        for file in sorted(set(_file(look).parent.glob("*.json")) - known):
            with contextlib.suppress(OSError, ValidationError):
                entries.append(_Entry.model_validate_json(file.read_bytes()))
    return tuple(
        OtherLook(folder=Path(entry.folder).name, time=entry.time, same_question=entry.question == question)
        for entry in sorted(entries, key=lambda entry: entry.time or "")
    )


def _file(look: Look) -> Path:
    return state_folder() / "looks" / digest(look.test_fingerprint) / f"{digest([look.question, look.time])}.json"
