"""Per-run locks, called claims, which keep workers on several machines from writing the same run.

A claim is a POSIX lock on one byte of a shared empty file. It works over NFS, and the operating system releases it when
its process dies.
"""

import contextlib
import errno
import hashlib
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from actbench.errors import InputError
from actbench.store.files import writing_to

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
