"""Files that a command writes for the user, who may edit them. A command replaces only its own, and only unedited.

An index beside the files has a line for each: the command that wrote it, its name, and the digest of its content.
"""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from actbench.errors import InputError
from actbench.store.files import write_bytes

_EXPORT_INDEX, _OWN_INDEX = ".actbench-export", ".written"
_MOST_NAMED = 3


class _Entry(NamedTuple):
    command: str
    name: str
    digest: str


def replace_own(folder: Path, command: str, files: Iterable[tuple[str, bytes]]) -> tuple[int, list[str]]:
    """Write a command's files, and delete those of its earlier ones that it no longer makes.

    Returns:
        The number of files, and the names of earlier ones that were not deleted because the user has edited them.

    Raises:
        InputError: A file would replace another command's, or one that the user made or edited. Nothing is written.
    """
    index = folder / _EXPORT_INDEX
    try:
        if folder.exists() and not index.is_file() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} is not empty and is not an earlier export. Choose another folder.")
        new, before = dict(files), _entries(index)
        found = {name: _digest_at(folder / name) for name in {*new, *(entry.name for entry in before)}}
        intact = {entry.name: entry for entry in before if found[entry.name] == entry.digest}
        entries = [_Entry(command, name, _digest(content)) for name, content in new.items()]
        if others := [intact[name] for name in new if name in intact and intact[name].command != command]:
            raise InputError(
                f"`actbench {others[0].command}` wrote {_some(entry.name for entry in others)} in {folder}, and "
                f"`{command}` would replace that. Choose another folder."
            )
        if yours := [e.name for e in entries if e.name not in intact and found[e.name] not in (None, e.digest)]:
            raise InputError(
                f"{folder} has {_some(yours)}, which you may have written or edited, and `{command}` would replace "
                "that. Move or delete what you do not need, or choose another folder."
            )
        _write_index(index, [*before, *entries])  # Whenever the process dies, each file is on record.
        for name, content in new.items():
            write_bytes(folder / name, content)
        stale = sorted({entry.name for entry in before if entry.command == command and found[entry.name]} - new.keys())
        for name in stale:
            if name in intact and intact[name].command == command:
                (folder / name).unlink(missing_ok=True)
        _write_index(index, [*(entry for entry in before if entry.command != command), *entries])
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return len(new), [name for name in stale if name not in intact]


def extend_own(folder: Path, command: str, name: str, content: bytes) -> None:
    """Write one of a command's files as `replace_own` would, but by appending if it holds the start of `content`."""
    file = folder / name
    before = file.read_bytes() if file.is_file() else None
    if before == content:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _EXPORT_INDEX).open("a") as index:
        index.write(f"{json.dumps(_Entry(command, name, _digest(content)))}\n")
    if before is None or not content.startswith(before):
        return write_bytes(file, content)
    with file.open("ab") as stream:
        stream.write(content[len(before) :])


def write_keeping_edits(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files that have to be current, such as a study's reports. An edited one becomes `report.edited-1.md`."""
    before = _entries(folder / _OWN_INDEX)
    entries = [_Entry("run", name, _digest(content)) for name, content in files.items()]
    for entry in entries:
        file, written = folder / entry.name, {old.digest for old in before if old.name == entry.name}
        if written and _digest_at(file) not in (None, entry.digest, *written):
            names = (file.with_suffix(f".edited-{number}{file.suffix}") for number in itertools.count(1))
            file.rename(next(name for name in names if not name.exists()))
    _write_index(folder / _OWN_INDEX, [*before, *entries])
    for name, content in files.items():
        write_bytes(folder / name, content)
    _write_index(folder / _OWN_INDEX, entries)


def _entries(index: Path) -> list[_Entry]:
    """Read an index. A line that cannot be read, or that names a file outside the folder, gives no claim to a file."""
    entries, root = [], index.parent.resolve()
    for line in index.read_bytes().splitlines() if index.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):
            entry = _Entry(*map(str, json.loads(line)))
            if root in (root / entry.name).resolve().parents:
                entries.append(entry)
    return entries


def _write_index(index: Path, entries: Iterable[_Entry]) -> None:
    write_bytes(index, "".join(f"{json.dumps(entry)}\n" for entry in dict.fromkeys(entries)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_at(file: Path) -> str | None:
    """Return the digest of a file, or None if nothing is there. A link or a folder is nothing that a command wrote."""
    if file.is_symlink() or file.is_dir():
        return "not a file"
    return _digest(file.read_bytes()) if file.exists() else None


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    more = len(listed) - _MOST_NAMED
    return ", ".join(listed[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
