"""This module decides whether data fits in memory and on the device, and puts arrays that do not fit into files.

Loaders allocate large arrays with `empty`, `contiguous` and `rows_of`. Inside `spilling` those arrays are memory-mapped
files, so the same code loads data of any size.

Data stays on the device if it takes at most half of an accelerator's memory, or 1 GiB on a CPU. Larger data is streamed
from the host, up to 64 MiB ahead. Arrays that do not fit the free memory are split, scaled and hashed once on disk. So
are those above 1.3 GiB if the cache has room, because later commands then start at once.
"""

import contextlib
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import psutil

from actbench.errors import InputError
from actbench.store import cache_folder

_DEVICE_SHARE = 0.5
"""The share of an accelerator's memory that data may take. Weights and activations need the rest."""
_MOST_COPIED_BYTES = 2**30
"""The most data that is copied to a CPU device, where the copy shares its memory with the original."""
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_MOST_HELD_BYTES = 2**32
"""Loading that needs more memory than this goes to disk if there is room, so that later commands skip it."""
_FOLDER: ContextVar[Path | None] = ContextVar("spill folder", default=None)


class DoesNotFit(InputError):
    """The data is too large to load into memory. A loader that can work on disk catches this error and does so."""


def host_bytes() -> int:
    """Return the bytes of memory that are free, or a container's limit if that is less."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.is_file()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def check_host(name: str, needed: int) -> None:
    """Raise DoesNotFit if loading the data called `name` needs more bytes than the host has free."""
    if needed > (free := host_bytes()):
        raise DoesNotFit(
            f"{name} does not fit in memory: loading it needs {size(needed)}, and {size(free)} is available. "
            "Use a part of the data, or a larger machine."
        )


def fits_device(needed: int, accelerator_bytes: int | None) -> bool:
    """Return whether the device may hold `needed` bytes of data. `accelerator_bytes` is None for a CPU.

    The answer does not depend on the memory that is free, so a study that is continued gets the same one.
    """
    return needed <= (_DEVICE_SHARE * accelerator_bytes if accelerator_bytes else _MOST_COPIED_BYTES)


def size(count: float) -> str:
    """Format a number of bytes, as in "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


@contextlib.contextmanager
def spilling(folder: Path) -> Iterator[None]:
    """Make `empty` allocate memory-mapped files in this folder, for the duration of the context."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def is_spilling() -> bool:
    return _FOLDER.get() is not None


def check_room(name: str, needed: int) -> None:
    """Check that there is room for arrays of `needed` bytes.

    Outside `spilling` this raises DoesNotFit if they belong on disk. Inside, it raises an InputError if the disk is
    full.
    """
    if folder := _FOLDER.get():
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{name} does not fit in memory, and preparing it on disk needs {size(needed)}, of which "
                f"{folder.parent} has {size(free)}. Make room there, or set ACTBENCH_CACHE to another folder."
            )
        return
    check_host(name, needed)
    if needed > _MOST_HELD_BYTES and 2 * needed < _free_in_cache():
        raise DoesNotFit(f"{name} is too large to load on every command")


def _free_in_cache() -> int:
    existing = next(folder for folder in cache_folder("data").absolute().joinpath("_").parents if folder.exists())
    return shutil.disk_usage(existing).free if os.access(existing, os.W_OK) else 0


def empty(shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
    """Allocate an array in memory, or in a file inside `spilling`."""
    if (folder := _FOLDER.get()) is None or not math.prod(shape):
        return np.empty(shape, dtype)
    return np.memmap(folder / f"{uuid.uuid4().hex}.work", dtype, "w+", shape=shape)


def contiguous(x: np.ndarray) -> np.ndarray:
    """Return `x` in C order, copied into an array from `empty` if need be."""
    if x.flags.c_contiguous:
        return x
    result = empty(x.shape, x.dtype)
    result[...] = x
    return result


def rows_of(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `x[rows]`. Inside `spilling`, the rows go straight into a file."""
    return np.take(x, rows, axis=0, out=empty((len(rows), *x.shape[1:]), x.dtype), mode="clip")
