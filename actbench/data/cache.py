"""This module keeps what is slow to make in the user's cache folder: arrays, digests, folders and whole data sets.

A data set of arrays that is too large for memory is prepared once, on disk. The same code loads it as loads a small
one, so its fingerprint and the run IDs do not depend on the machine.
"""

import contextlib
import hashlib
import json
import shutil
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.dataset import REVISION, Dataset, ImageData, Split, TrainingData
from actbench.data.memory import DoesNotFit, check_host, spilling
from actbench.data.splits import SPLITS
from actbench.errors import InputError
from actbench.records.base import digest
from actbench.store import cache_folder, read_arrays, write_arrays, write_bytes
from actbench.tasks import heads
from actbench.version import VERSION

Arrays = dict[str, np.ndarray]

_BLOCK_BYTES = 2**22
_SMALL_BYTES = 2**24
"""Files smaller than this are always read again: that is quick, and they could change twice in one clock tick."""
_NOTED = ("test_fingerprint", "warnings", "classes", "origins", "split_note", "test_unit")
_SIZES = "sizes.txt"
"""The file that a cached folder gets last. It lists the sizes of the others, to show that all are complete."""


def cached(key: str, make: Callable[[], Arrays]) -> Arrays:
    """Return the arrays that are cached under `key`, or make and cache them.

    A cache that is damaged, full or read-only costs only time.
    """
    path = cache_folder("data") / f"{key}.npz"
    if path.is_file():
        check_host(key, 2 * path.stat().st_size)
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        return read_arrays(path)
    arrays = make()
    with contextlib.suppress(OSError):
        write_arrays(path, arrays)
    return arrays


def once_per_version(kind: str, files: Sequence[Path], settings: object, make: Callable[[], Arrays]) -> Arrays:
    """Return what `make` computes from these files. For large files it is cached until one of them changes."""
    if sum(path.stat().st_size for path in files) < _SMALL_BYTES:
        return make()
    return cached(f"{kind}-{digest([versions(files), settings])}", make)


def versions(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Return each file's path, size and times, which change with its content. Restoring `mtime` still moves `ctime`."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. That of a large file is cached, so that not every command reads it."""

    def read() -> Arrays:
        found = hashlib.sha256()
        with path.open("rb") as stream:
            for _ in activity.counted(f"hashing {path.name}", range(0, path.stat().st_size, _BLOCK_BYTES)):
                found.update(stream.read(_BLOCK_BYTES))
        return {"sha256": np.array(found.hexdigest())}

    return str(once_per_version("digest", [path], None, read)["sha256"])


def cached_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """Return the cached folder under `key`, which `fill` writes once however many processes ask for it.

    A folder that is incomplete is written again.
    """
    folder = cache_folder("data") / key
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f"{key}.lock")):
            if not _is_whole(folder):
                _fill_afresh(folder, fill)
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(folder.parent.parent):
            raise  # The error concerns the source, and not the cache.
        raise InputError(
            f"cannot write the prepared data to {folder.parent}: {error.strerror or error}. "
            "Make room there, or set ACTBENCH_CACHE to another folder."
        ) from None
    return folder


def _fill_afresh(folder: Path, fill: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        fill(folder)
        write_bytes(folder / _SIZES, _listing(folder).encode())
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _listing(folder: Path) -> str:
    return "".join(f"{path.name} {path.stat().st_size}\n" for path in sorted(folder.iterdir()) if path.name != _SIZES)


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SIZES).read_bytes() == _listing(folder).encode()
    except OSError:
        return False


def in_memory_or_on_disk(settings: DataSettings, version: object, load: Callable[[], Dataset]) -> Dataset:
    """Return the data set that `load` gives, prepared on disk if it does not fit in memory.

    `version` is a JSON value that changes whenever the source's content does.
    """
    key = f"arrays-{digest([VERSION, REVISION, version, settings.model_dump(exclude={'metrics'})])}"
    if not _is_whole(cache_folder("data") / key):
        with contextlib.suppress(DoesNotFit):
            return load()

    def fill(folder: Path) -> None:
        with spilling(folder):
            _save(load(), folder)
        for path in folder.glob("*.work"):
            path.unlink()

    return _open(cached_folder(key, fill))


def _save(dataset: Dataset, folder: Path) -> None:
    training, layouts = dataset.training, {}
    for name, split in dataset.splits.items():
        for axis, array in (("x", split.x), ("y", split.y)):
            layouts[f"{axis}_{name}"] = array.dtype.str, array.shape
            _keep(array, folder / f"{axis}_{name}")
    if dataset.test_blocks is not None:
        layouts["blocks"] = dataset.test_blocks.dtype.str, dataset.test_blocks.shape
        _keep(dataset.test_blocks, folder / "blocks")
    notes = {
        "arrays": layouts,
        "task": [type(training.task).__name__, vars(training.task)],
        "scaling": [training.mean, training.deviation] if isinstance(training, ImageData) else [],
        "fingerprint": training.fingerprint,
        "dataset": {key: getattr(dataset, key) for key in _NOTED},
    }
    (folder / "notes.json").write_text(json.dumps(notes))


def _keep(array: np.ndarray, path: Path) -> None:
    """Store the array at `path`. One that already fills a file in that folder is renamed instead of copied."""
    file = Path(array.filename) if isinstance(array, np.memmap) and array.filename else None
    is_own = file and file.parent.resolve() == path.parent.resolve() and file.exists()
    if file and is_own and array.flags.c_contiguous and file.stat().st_size == array.nbytes:
        array.flush()  # type: ignore[attr-defined]
        file.rename(path)
    else:
        array.tofile(path)


def _open(folder: Path) -> Dataset:
    notes = json.loads((folder / "notes.json").read_bytes())
    arrays = {
        name: np.asarray(np.memmap(folder / name, dtype, "r", shape=tuple(shape)))
        for name, (dtype, shape) in notes["arrays"].items()
    }
    train, val, test = (
        Split(arrays[f"x_{name}"], arrays[f"y_{name}"]) if f"x_{name}" in arrays else None for name in SPLITS
    )
    assert train is not None
    kind, fields = notes["task"]
    common = getattr(heads, kind)(**_tuples(fields)), train, val, notes["fingerprint"]
    training = ImageData(*common, *map(tuple, notes["scaling"])) if notes["scaling"] else TrainingData(*common)
    return Dataset(training, test, test_blocks=arrays.get("blocks"), **_tuples(notes["dataset"]))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
