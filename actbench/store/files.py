"""Atomic writes, and the user's cache folder."""

import contextlib
import io
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import platformdirs

from actbench.errors import ActbenchError

TEMPORARY = ".partial"


class CannotWrite(ActbenchError):
    """Raised when a write fails, as on a full disk. It stops the study, and no run is recorded as crashed."""

    def __init__(self, place: Path, cause: str) -> None:
        super().__init__(f"cannot write to {place}: {cause}. Mend that, and the same command continues.")


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(place, error.strerror or str(error)) from None


def cache_folder(name: str) -> Path:
    """Return the path of a named folder in the user's cache, or under ACTBENCH_CACHE if that is set."""
    return Path(os.environ.get("ACTBENCH_CACHE") or platformdirs.user_cache_dir("actbench")) / name


def names_in(folder: Path) -> set[str]:
    """List a folder's entries, or nothing if it is missing, since another process may delete it at any moment."""
    try:
        return {entry.name for entry in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def write_bytes(path: Path, content: bytes) -> None:
    """Write the file atomically: if the process is killed, it holds either its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], compress: bool = False) -> None:
    buffer = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(buffer, allow_pickle=False, **arrays)
    write_bytes(path, buffer.getvalue())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
        return dict(archive)
