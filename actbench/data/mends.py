"""The switch that reads data as earlier releases did, misreadings included.

Run IDs hash the data's fingerprint. The fingerprint that an old study folder holds can be recognised only by reading
its data in the old way, so each correction that changes arrays, or refuses what was accepted, asks `mended` first.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_MENDED = ContextVar("mended", default=True)


def mended() -> bool:
    """Whether the corrections apply."""
    return _MENDED.get()


@contextlib.contextmanager
def mending(enabled: bool) -> Iterator[None]:
    """Apply the corrections, or leave them out, inside the block."""
    token = _MENDED.set(enabled)
    try:
        yield
    finally:
        _MENDED.reset(token)
