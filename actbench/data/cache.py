"""Arrays that are slow to make, kept in the user's cache folder."""

import contextlib
import zipfile
from collections.abc import Callable

import numpy as np

from actbench.data.memory import check_host
from actbench.store import cache_folder, read_arrays, write_arrays


def cached(key: str, make: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """A cache that is damaged, full or read-only costs only time."""
    path = cache_folder("data") / f"{key}.npz"
    if path.is_file():
        check_host(key, 2 * path.stat().st_size)
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        return read_arrays(path)
    arrays = make()
    with contextlib.suppress(OSError):
        write_arrays(path, arrays)
    return arrays
