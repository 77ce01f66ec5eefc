"""A checkpoint as files: evidence that they are damaged, and a path under which Orbax can use them."""

import contextlib
import json
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CHECKSUMS = "checksums.json"
_INDEX = "manifest.ocdbt"
_WRITTEN = "ocdbt.process_0"
"""Orbax writes the arrays into a database in this folder, and then merges that into one in the checkpoint's root."""
_DAMAGE_STATUSES = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND")
"""TensorStore's statuses for a file that is corrupt, cut short or missing."""
_PLAIN = re.compile(r"(?!/(gs|s3|az|hf)/|.*\.__lock)[\w/.-]+", re.ASCII)
"""Paths that Orbax takes as they are. It reads those four root folders as cloud storage, and reserves that suffix."""


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """The folder's path, or a temporary link to it if Orbax might misread the path.

    Orbax uses a path as a glob pattern, so under `lr[0.1]` it would not find the files that it has just written.
    """
    folder = folder.resolve()
    with contextlib.ExitStack() as exits:
        if not _PLAIN.fullmatch(str(folder)):
            with contextlib.suppress(OSError):  # Where no link can be made, most names still work as they are.
                place = None if _PLAIN.fullmatch(tempfile.gettempdir()) else "/tmp"
                link = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="actbench-", dir=place)), "link")
                link.symlink_to(folder, target_is_directory=True)
                folder = link
        yield folder


def write_checksums(checkpoint: Path) -> None:
    """Orbax keeps none for the arrays, and would restore a changed byte as another number."""
    files = sorted(file for file in checkpoint.rglob("*") if file.is_file())
    checksums = {file.relative_to(checkpoint).as_posix(): _checksum(file) for file in files}
    (checkpoint / CHECKSUMS).write_text(json.dumps(checksums))


def damage(checkpoint: Path) -> str | None:
    """What is wrong with the checkpoint's files, or None if they are whole.

    An error that says nothing about their content, such as a refused permission or a lack of memory, is raised.
    """
    checksums = _json(checkpoint / CHECKSUMS)
    if not checksums:
        return _damage_without_checksums(checkpoint)
    for name, checksum in checksums.items():
        try:
            if _checksum(checkpoint / name) != checksum:
                return f"{name} has changed since it was written"
        except FileNotFoundError:
            return f"{name} is missing"
    return None


def finish_merge(checkpoint: Path) -> None:
    """Complete a checkpoint that an earlier actbench wrote under a name like `lr[0.1]`, where Orbax skips its merge."""
    import tensorstore

    root = _root(checkpoint)
    if not (root / _INDEX).exists():
        written, merged = _database(root / _WRITTEN), _database(root)
        with tensorstore.Transaction(atomic=True) as transaction:
            for key in written.list().result():
                merged.with_transaction(transaction)[key] = written[key]


def _damage_without_checksums(checkpoint: Path) -> str | None:
    """Earlier versions of actbench wrote no checksums, so every file that a restore needs is read."""
    root = _root(checkpoint)
    for file in (checkpoint / "_CHECKPOINT_METADATA", root / "_METADATA"):
        if not _json(file):
            return f"{file.name} is missing or cut short"
    try:
        database = _database(root if (root / _INDEX).exists() else root / _WRITTEN)
        keys = database.list().result()
        if keys and all(
            database.read(key).result().value for key in keys
        ):  # A value whose file is gone reads as empty.
            return None
    except ValueError as error:
        if not str(error).startswith(_DAMAGE_STATUSES):
            raise
    return "arrays are missing or cut short"


def _root(checkpoint: Path) -> Path:
    """One layout of format 1 keeps the tree in a folder of its own."""
    return checkpoint / "default" if (checkpoint / "default").is_dir() else checkpoint


def _database(folder: Path) -> Any:
    import tensorstore

    return tensorstore.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}).result()


def _json(file: Path) -> dict[str, Any] | None:
    """The file's JSON object, or None if it is missing or holds something else."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
        return None
    return content if isinstance(content, dict) else None


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum
