"""A user's .npz file, which is read without unpickling anything."""

import math
import zipfile
import zlib
from typing import IO

import numpy as np

from actbench import activity
from actbench.data.arrays import choose_arrays, from_arrays, in_memory_or_on_disk
from actbench.data.cache import versions
from actbench.data.dataset import Dataset
from actbench.data.memory import check_room, empty, is_spilling
from actbench.data.request import Request, npy_header
from actbench.data.scaling import blocks
from actbench.data.sources import source
from actbench.errors import InputError, brief

_COPIES = 3
"""Loading holds the arrays as read, their splits, and the splits once scaled."""


@source(".npz", keys=("scale", "layout"))
def load(request: Request) -> Dataset:
    settings = request.settings
    return in_memory_or_on_disk(settings, versions([request.path]), lambda: from_arrays(*_read(request), settings))


def _read(request: Request) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays of the splits by their names in lower case, and the names of the other arrays."""
    name = request.settings.source
    try:
        with zipfile.ZipFile(request.path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            wanted, unread = choose_arrays(name, members)
            keys = {key: members[spelled] for key, spelled in wanted.items()}
            check_room(name, _COPIES * sum(_declared_bytes(name, archive, member) for member in keys.values()))
            arrays = {}
            for key, member in keys.items():
                with archive.open(member) as stream:
                    arrays[key] = (
                        _spilled(name, member, stream)
                        if is_spilling()
                        else np.lib.format.read_array(stream, allow_pickle=False)
                    )
            return arrays, unread
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is not a readable .npz file ({brief(error)}). Write it with numpy.savez.") from None


def _spilled(name: str, member: str, stream: IO[bytes]) -> np.ndarray:
    shape, is_fortran, dtype = npy_header(stream)
    array = empty(shape[::-1] if is_fortran else shape, dtype)
    flat = array.reshape(-1)
    for part in activity.counted(f"copying {member} of {name}", list(blocks(flat))):
        flat[part] = np.frombuffer(stream.read(flat[part].nbytes), dtype, len(flat[part]))
    return array.T if is_fortran else array


def _declared_bytes(name: str, archive: zipfile.ZipFile, member: str) -> int:
    with archive.open(member) as stream:
        shape, _, dtype = npy_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name}: {member.removesuffix('.npy')} holds pickled Python objects, which are never loaded. "
            "Save numbers with .astype(float) and labels with .astype(str)."
        )
    return math.prod(shape) * dtype.itemsize
