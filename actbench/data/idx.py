"""This module loads a folder of IDX files, the format of MNIST, Fashion-MNIST, KMNIST and EMNIST."""

import gzip
import math
import os
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from actbench.data.dataset import Dataset
from actbench.data.examples import Examples, assemble
from actbench.data.memory import check_host
from actbench.data.request import Request
from actbench.errors import InputError, brief

_NAME = re.compile(r"(?P<set>.*?)(?P<split>train|t10k|test)-(?P<part>images|labels)[-.]idx\d-ubyte(\.gz)?", re.I)
_AXES = {"images": 3, "labels": 1}
_UNSIGNED_BYTE = 8
_COPIES = 3
"""Loading holds this many copies of the pixels: as they are decompressed, as they are joined, and in their splits."""


def idx_files(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    """Return the IDX files in a folder, or else in its subfolder `raw`, where torchvision keeps them."""
    for place in filter(os.path.isdir, (folder, folder / "raw")):
        files = (path for path in sorted(place.glob("*-ubyte*")) if not path.name.startswith("."))
        if found := [(path, name) for path in files if (name := _NAME.fullmatch(path.name)) and path.is_file()]:
            return found
    return []


def load_idx(request: Request) -> Dataset:
    """Load any folder with IDX files named as MNIST's are, gzipped or not. `t10k-` or `test-` is the test split."""
    source, files = request.settings.source, idx_files(request.path)
    if len(sets := sorted({name["set"] for _, name in files})) > 1:
        raise InputError(f"{source} has the IDX files of several data sets ({', '.join(sets)}). Keep one in a folder.")
    paths = {(name["split"].lower().replace("t10k", "test"), name["part"].lower()): path for path, name in files[::-1]}
    given = {}
    for split in sorted({"train", *(split for split, _ in paths)}, reverse=True):
        for part in (part for part in _AXES if (split, part) not in paths):
            raise InputError(
                f"{source} lacks the {split} {part}, in a file such as {split}-{part}-idx{_AXES[part]}-ubyte"
            )
        x, y = (_array(paths[split, part], axes) for part, axes in _AXES.items())
        if len(x) != len(y):
            raise InputError(f"{source} has {len(x):,} {split} images and {len(y):,} labels for them")
        given[split] = Examples(x[..., None], y.astype(np.int64))
        if x.shape[1:] != given["train"].x.shape[1:3]:
            raise InputError(f"{source}: the test images differ in size from the training images")
    return assemble(given, request.settings, "classification")


def _array(path: Path, axes: int) -> np.ndarray:
    """Read a file of bytes with so many axes. Browsers unpack a download and keep its name, so the content decides."""
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as stream:
            magic, *shape = struct.unpack(f">{axes + 1}I", stream.read(4 * (axes + 1)))
            if magic != _UNSIGNED_BYTE << 8 | axes or not (size := math.prod(shape)):
                raise ValueError(f"its header is not that of bytes with {axes} {'axes' if axes > 1 else 'axis'}")
            check_host(path.name, _COPIES * size)
            if len(content := stream.read(size + 1)) != size:
                raise ValueError(
                    f"its header promises {size:,} bytes, and {'more' if content[size:] else 'fewer'} follow"
                )
    except InputError:
        raise
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path.name} is damaged, or is no IDX file ({brief(error)}). Download it again.") from None
    return np.frombuffer(content, np.uint8).reshape(shape)
