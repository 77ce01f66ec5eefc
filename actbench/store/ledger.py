"""The ledger of a folder's looks at the test set, and the notes on this user's looks from all folders.

That evidence is a copy of each look under `questions/`, each look's number, the count in study.json, and the test
scores in `runs/`. Each is written after the ledger's line and read before it, so a look in progress leaves no gap.

They only ever add a remark to a report, so a state folder that cannot be read or written stops nothing. Each look has
a file of its own, so that studies which end at the same time need no lock.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from actbench.errors import InputError
from actbench.records import Look, OtherLook, Record, digest
from actbench.store import migrate
from actbench.store.files import names_in, state_folder, write_bytes, writing_to

LEDGER, COPIES, SUITE = "looks.jsonl", "questions", "suite.json"
RUN_ID = re.compile(r"[0-9a-f]{16}-\d+")
_SCORES = re.compile(r"test-(\w+)\.(?:json|npz)")


@dataclass(frozen=True)
class Ledger:
    looks: tuple[Look, ...]
    """The looks in order: those that the file has, and those of which only a copy is left."""
    count: int
    """The fewest looks that explain all the evidence."""
    missing: int
    """The number of those looks that the file lacks."""
    content: bytes
    lost: tuple[Look, ...] = ()
    """The looks of which only a copy is left."""

    def after(self, look: Look) -> "Ledger":
        """Return the ledger with one more line. Earlier lines stay as they are, even if they are damaged."""
        look = look.model_copy(update={"number": self.count + 1})
        kept = self.content.rstrip(b"\n") + b"\n" if self.content.strip() else b""
        return Ledger((*self.looks, look), self.count + 1, self.missing, kept + _line(look), self.lost)

    def rewritten(self, change: Callable[[Look], Look]) -> "Ledger":
        """Return the ledger with each look changed. A lost or damaged line stays a gap, and its text is left out."""
        content = b"".join(_line(change(look)) for look in self.looks if look not in self.lost)
        return Ledger(tuple(map(change, self.looks)), self.count, self.missing, content, tuple(map(change, self.lost)))

    def write(self, folder: Path) -> None:
        if self.content:
            with writing_to(folder):
                write_bytes(folder / LEDGER, self.content)
        self.write_copies(folder)

    def write_copies(self, folder: Path) -> None:
        """Write those copies that the folder lacks, or has in a damaged state."""
        with writing_to(folder):
            for look in self.looks:
                file = folder / COPIES / f"{digest([look.key, look.question])}.json"
                if list(_readable([_content(file)])) != [look]:
                    write_bytes(file, _line(look))


def read_ledger(folder: Path, stored: Mapping[str, Any]) -> Ledger:
    """Read the ledger and all evidence of its looks. `stored` is the content of study.json, if that can be read."""
    scored = set(_scored(folder / "runs"))
    files = [folder / COPIES / name for name in names_in(folder / COPIES) if name.endswith(".json")]
    copies = sorted(_readable(map(_content, files)), key=_order)
    content = _content(folder / LEDGER)
    lines = [line for line in content.splitlines() if line.strip()]
    held = [migrate.look(look, number, copies, stored) for number, look in enumerate(_readable(lines), 1)]
    lost = [copy for copy in copies if not any(look.repeats(copy) for look in held)]
    looks = tuple(sorted([*held, *lost], key=_order))
    scored -= {(look.test_fingerprint, run) for look in looks for arm in look.arms for run in arm.runs.values()}
    noted = stored.get("looks")
    count = max(len(looks) + bool(scored), len(lines), noted if isinstance(noted, int) else 0, *map(_number, looks))
    return Ledger(looks, count, count - len(held), content, tuple(lost))


def _scored(runs: Path) -> Iterator[tuple[str, str]]:
    """Yield the test fingerprint and the run ID of every stored test score."""
    for run_id in filter(RUN_ID.fullmatch, names_in(runs)):
        yield from ((match[1], run_id) for match in map(_SCORES.fullmatch, names_in(runs / run_id)) if match)


def _readable(lines: Iterable[bytes]) -> Iterator[Look]:
    for line in lines:
        with contextlib.suppress(ValidationError):
            yield Look.model_validate_json(line)


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _line(look: Look) -> bytes:
    return f"{look.model_dump_json()}\n".encode()


def _number(look: Look) -> int:
    return look.number or 0


def _order(look: Look) -> tuple[int, str]:
    return _number(look), look.time or ""


class _Entry(Record):
    folder: str
    time: str | None
    question: str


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
    """Return the noted looks at this look's test split, oldest first, other than its folder's `own`.

    Those are recognised by their question and time, so a folder that was moved is not taken for another.
    """
    known, question, entries = set(map(_file, own)), look.question, []
    with contextlib.suppress(OSError):
        for file in sorted(set(_file(look).parent.glob("*.json")) - known):
            with contextlib.suppress(OSError, ValidationError):
                entries.append(_Entry.model_validate_json(file.read_bytes()))
    return tuple(
        OtherLook(folder=_name(Path(entry.folder)), time=entry.time, same_question=entry.question == question)
        for entry in sorted(entries, key=lambda entry: entry.time or "")
    )


def _name(folder: Path) -> str:
    """Return what to call a study folder. A task goes by its suite's name too, since suites share tasks' names."""
    return f"{folder.parent.name}/{folder.name}" if os.path.isfile(folder.parent / SUITE) else folder.name  # noqa: PTH113


def _file(look: Look) -> Path:
    return state_folder() / "looks" / digest(look.test_fingerprint) / f"{digest([look.question, look.time])}.json"
