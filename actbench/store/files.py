"""Atomic writes, per-run locks, and the user's cache folder.

A claim is a POSIX lock on one byte of a shared empty file. It works over NFS, and the operating system releases it when
its process dies.
"""

import contextlib
import errno
import hashlib
import io
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import platformdirs

from actbench.errors import ActbenchError, InputError, local_path

TEMPORARY = ".partial"


class CannotWrite(ActbenchError):
    """Raised when a write fails, as on a full disk. It stops the study, and no run is recorded as crashed."""

    def __init__(self, place: Path, cause: str) -> None:
        super().__init__(f"cannot write to {place}: {cause}. Fix that, and the same command continues.")


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(place, error.strerror or str(error)) from None


def cache_folder(name: str) -> Path:
    """Return the path of a named folder in the user's cache, or under ACTBENCH_CACHE if that is set."""
    return _user_folder("CACHE", platformdirs.user_cache_dir) / name


def state_folder() -> Path:
    """Return the folder in which the user's looks at test sets are noted, which ACTBENCH_STATE moves."""
    return _user_folder("STATE", platformdirs.user_state_dir)


def _user_folder(kind: str, usual: Callable[[str], str]) -> Path:
    if chosen := os.environ.get(f"ACTBENCH_{kind}"):
        return local_path(chosen, f"ACTBENCH_{kind}")
    return local_path(usual("actbench"), f"XDG_{kind}_HOME")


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


CLAIMS = ".claims"


class Claimed(InputError):
    """Raised when another process still holds a claim after the wait for it has ended."""


@contextlib.contextmanager
def claim(folder: Path, names: Iterable[str] | None, seconds: float) -> Iterator[None]:
    """Lock these names, or all names if `names` is None, waiting up to `seconds` for other processes.

    A process must not nest claims, because closing the file releases all of that process's locks on it.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    # Locking in sorted order prevents a deadlock between two processes.
    spans = [(0, 0)] if names is None else sorted((1, _offset(name)) for name in names)
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as exits:
        with writing_to(folder):
            file = exits.enter_context((folder / CLAIMS).open("ab"))
            while spans:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, *spans[0])
                    del spans[0]
                except OSError as error:
                    if error.errno not in (errno.EACCES, errno.EAGAIN):
                        raise
                    if time.monotonic() >= deadline:
                        raise Claimed(
                            f"another actbench process, perhaps a cluster's job, is still at work in {folder}. "
                            "Wait for it to end."
                        ) from None
                    time.sleep(0.2)
        yield


def _offset(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6])
