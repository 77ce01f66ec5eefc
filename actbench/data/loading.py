"""From the `data` section of a config to a data set."""

import dataclasses
from pathlib import Path

from actbench import activity
from actbench.config import DataSettings
from actbench.data.dataset import Dataset
from actbench.data.memory import fits_device
from actbench.data.mends import mending
from actbench.data.request import Request
from actbench.data.sources import find_source
from actbench.errors import InputError

_COMMON_KEYS = {"source", "task", "head", "val_fraction", "test_fraction", "split_seed", "metrics"}


@activity.doing("loading the data")
def load_dataset(settings: DataSettings, root: Path, *, mended: bool = True) -> Dataset:
    """Read, check, split and scale the data. Paths are relative to `root`. Bad data raises an InputError.

    With `mended=False` the data is read as earlier releases read it, to recognise the fingerprints that they stored.
    """
    request = Request(settings, root)
    source = find_source(request)
    if settings.task not in (None, *source.tasks):
        raise InputError(f"data.task: {settings.source} suits {' or '.join(source.tasks)}, not {settings.task}")
    try:
        with mending(mended):
            dataset = source.load(request)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or settings.source}: {error.strerror or error}") from None
    task = dataset.training.task.name
    if settings.head != "identity" and task not in ("regression", "field"):
        raise InputError(f"data.head: {settings.head} is an output for regression, and this task is {task}")
    if not fits_device(sum(split.nbytes for split in dataset.splits.values())):
        dataset = dataclasses.replace(dataset, training=dataclasses.replace(dataset.training, streamed=True))
    unused = sorted(settings.model_dump(exclude_defaults=True).keys() - _COMMON_KEYS - set(source.keys))
    notes = tuple(f"data.{key} has no effect on {settings.source}." for key in unused)
    return dataclasses.replace(dataset, warnings=dataset.warnings + notes)


def prepare_dataset(settings: DataSettings, root: Path) -> None:
    """Download and convert the data, if its source needs that and it is not yet done."""
    request = Request(settings, root)
    if prepare := find_source(request).prepare:
        prepare(request)
