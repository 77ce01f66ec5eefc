"""Whether data fits into memory and onto the device, and the memory-mapped files that hold arrays which do not."""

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
"""Data may take this much of an accelerator. Weights and activations need the rest."""
_MOST_COPIED_BYTES = 2**30
"""A CPU's copy of the data is in the same memory as the original, and is worth making only while it is small."""
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_MOST_HELD_BYTES = 2**32
"""Loading that needs more goes to disk if there is room, because then it is done once and not on every command."""
_FOLDER: ContextVar[Path | None] = ContextVar("spill folder", default=None)


class DoesNotFit(InputError):
    """Data is too large to load into memory. A source that can work on disk does so instead."""


def host_bytes() -> int:
    """The memory that is free, or a container's limit if that is less."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.is_file()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def check_host(name: str, needed: int) -> None:
    if needed > (free := host_bytes()):
        raise DoesNotFit(
            f"{name} does not fit in memory: loading it needs {size(needed)}, and {size(free)} is available. "
            "Use a part of the data, or a larger machine."
        )


def fits_device(needed: int, accelerator_bytes: int | None) -> bool:
    """Whether the device may hold data of this size. Free memory has no say, so a continued study decides alike."""
    return needed <= (_DEVICE_SHARE * accelerator_bytes if accelerator_bytes else _MOST_COPIED_BYTES)


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


@contextlib.contextmanager
def spilling(folder: Path) -> Iterator[None]:
    """Within this context, `empty` makes files in the folder."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def is_spilling() -> bool:
    return _FOLDER.get() is not None


def check_room(name: str, needed: int) -> None:
    """Raise DoesNotFit if arrays of this size belong on disk, and once there an InputError if it lacks room."""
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
    if (folder := _FOLDER.get()) is None or not math.prod(shape):
        return np.empty(shape, dtype)
    return np.memmap(folder / f"{uuid.uuid4().hex}.work", dtype, "w+", shape=shape)


def contiguous(x: np.ndarray) -> np.ndarray:
    if x.flags.c_contiguous:
        return x
    result = empty(x.shape, x.dtype)
    result[...] = x
    return result


def rows_of(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`x[rows]`, with no copy in memory on the way."""
    if not is_spilling():
        return x[rows]
    return np.take(x, rows, axis=0, out=empty((len(rows), *x.shape[1:]), x.dtype), mode="clip")
