"""A user's .npz file, which is read without unpickling anything."""

import math
import zipfile
import zlib

import numpy as np

from actbench.data.arrays import choose_arrays, from_arrays
from actbench.data.dataset import Dataset
from actbench.data.memory import check_host
from actbench.data.request import Request
from actbench.data.sources import source
from actbench.errors import InputError, brief

_COPIES = 3
"""Loading holds the arrays as read, their splits, and the splits once scaled."""


@source(".npz", keys=("scale", "layout"))
def load(request: Request) -> Dataset:
    return from_arrays(*_read(request), request.settings)


def _read(request: Request) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays of the splits by their names in lower case, and the names of the other arrays."""
    name = request.settings.source
    try:
        with zipfile.ZipFile(request.path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            wanted, unread = choose_arrays(name, members)
            keys = {key: members[spelled] for key, spelled in wanted.items()}
            check_host(name, _COPIES * sum(_declared_bytes(name, archive, member) for member in keys.values()))
            arrays = {}
            for key, member in keys.items():
                with archive.open(member) as stream:
                    arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
            return arrays, unread
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is not a readable .npz file ({brief(error)}). Write it with numpy.savez.") from None


def _declared_bytes(name: str, archive: zipfile.ZipFile, member: str) -> int:
    with archive.open(member) as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name}: {member.removesuffix('.npy')} holds pickled Python objects, which are never loaded. "
            "Save numbers with .astype(float) and labels with .astype(str)."
        )
    return math.prod(shape) * dtype.itemsize
