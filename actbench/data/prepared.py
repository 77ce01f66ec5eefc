"""Arrays too large for memory: split and scaled once on disk, and memory-mapped from the cache after that.

The same code loads them as loads small ones, so the fingerprint and the run IDs do not depend on the machine.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from actbench.config import DataSettings
from actbench.data.cache import cached_folder, is_cached
from actbench.data.dataset import REVISION, Dataset, Split, TrainingData
from actbench.data.images import ImageData
from actbench.data.memory import DoesNotFit
from actbench.data.mends import mended
from actbench.data.spill import spilling
from actbench.records.base import digest
from actbench.tasks import heads
from actbench.version import VERSION


def in_memory_or_on_disk(settings: DataSettings, version: object, load: Callable[[], Dataset]) -> Dataset:
    """What `load` gives. `version` is JSON that changes whenever the source's content does."""
    key = f"arrays-{digest([VERSION, REVISION, version, settings.model_dump(exclude={'metrics'}), mended()])}"
    if not is_cached(key):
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
    notes = {
        "arrays": layouts,
        "task": [type(training.task).__name__, vars(training.task)],
        "scaling": [training.mean, training.deviation] if isinstance(training, ImageData) else [],
        "fingerprint": training.fingerprint,
        "dataset": {key: getattr(dataset, key) for key in ("test_fingerprint", "warnings", "classes", "origins")},
    }
    (folder / "notes.json").write_text(json.dumps(notes))


def _keep(array: np.ndarray, path: Path) -> None:
    """An array that is a whole file of this folder is renamed, and any other is written."""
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
        Split(arrays[f"x_{name}"], arrays[f"y_{name}"]) if f"x_{name}" in arrays else None
        for name in ("train", "val", "test")
    )
    assert train is not None
    kind, fields = notes["task"]
    common = getattr(heads, kind)(**_tuples(fields)), train, val, notes["fingerprint"]
    training = ImageData(*common, *map(tuple, notes["scaling"])) if notes["scaling"] else TrainingData(*common)
    return Dataset(training, test, **_tuples(notes["dataset"]))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
