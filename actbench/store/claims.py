"""Who may write which runs, when a study's workers are on several machines.

A claim is a POSIX lock on one byte of one empty file. NFS honours it, and the system frees it when its process dies.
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
    """A live process holds the claim."""


@contextlib.contextmanager
def claim(folder: Path, names: Iterable[str] | None, seconds: float) -> Iterator[None]:
    """Hold these names, or with None every name. A process has one claim at a time: ending one ends all of its own."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    # In sorted order, so that two claims cannot each hold a byte that the other waits for.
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
