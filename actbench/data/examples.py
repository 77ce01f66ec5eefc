"""`assemble` turns a loader's examples into a data set: it chooses the task, splits, and fits on the training rows."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from actbench.config import DataSettings
from actbench.data import leaks
from actbench.data.dataset import ColumnNote, Dataset, ImageData, Split, TrainingData, fingerprint
from actbench.data.memory import check_room, rows_of
from actbench.data.scaling import fit_scaling, moments, standardised
from actbench.data.splits import SPLITS, carve, fractions
from actbench.data.targets import (
    Locate,
    Targets,
    check_targets,
    doubt_about_task,
    fit_targets,
    infer_task,
    likeliest,
    number_classes,
)
from actbench.errors import InputError

_WIDEST_SEARCHED = 256
"""Arrays with more columns than this are signals or pixels, and are not searched for a copy of the target."""


@dataclass(frozen=True)
class Examples:
    """Inputs and targets along the first axis, as a source gives them. All their numbers are finite."""

    x: np.ndarray
    y: np.ndarray
    locate: Locate = "row {}".format


@dataclass(frozen=True)
class Inputs:
    """The inputs of each split as they are stored, with what fitting them found out."""

    stored: dict[str, np.ndarray]
    pixel_scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """For images, each channel's mean and standard deviation, which are applied when a batch is used."""
    columns: tuple[ColumnNote, ...] = ()
    warnings: tuple[str, ...] = ()


FitInputs = Callable[[Mapping[str, np.ndarray], np.ndarray, DataSettings], Inputs]
"""A function that encodes each split's `Examples.x`, given those, the training targets and the settings."""


def fit_arrays(xs: Mapping[str, np.ndarray], y: np.ndarray, settings: DataSettings) -> Inputs:
    """Standardise each feature or channel. Images in uint8 stay in uint8, and carry their scaling with them."""
    train = xs["train"]
    channels = train.shape[-1]
    if train.ndim == 4 and train.dtype == np.uint8:
        mean, deviation = moments(train) if settings.scale else (np.zeros(channels), np.full(channels, 255.0))
        deviation = np.where(deviation == 0, 1.0, deviation)
        return Inputs(dict(xs), (tuple(mean.astype(np.float32).tolist()), tuple(deviation.astype(np.float32).tolist())))
    check_room(settings.source, sum(4 * x.size for x in xs.values()))
    noun = "column" if train.ndim == 2 else "channel"
    mean, deviation, warnings = fit_scaling(xs, lambda index: f"input {noun} {index}", settings)
    stored = {name: standardised(x, mean, deviation) for name, x in xs.items()}
    for index, column in enumerate(train.T if train.ndim == 2 and channels <= _WIDEST_SEARCHED else ()):
        if leaks.copies_target(stored["train"][:, index], y):
            warnings.append(f"Input column {index} looks like a copy of the target.")
        elif leaks.is_numbering("", column):
            warnings.append(f"Input column {index} looks like an identifier.")
    return Inputs(stored, ((0.0,), (1.0,)) if train.ndim == 4 else None, warnings=tuple(warnings))


def assemble(
    given: Mapping[str, Examples], settings: DataSettings, task: str | None = None, fit_inputs: FitInputs = fit_arrays
) -> Dataset:
    """Choose the task, draw the splits that the source lacks, and encode inputs and targets.

    Args:
        given: The examples under `train`, and under `val` and `test` where the source has those splits.
        settings: The config's `data` section.
        task: The task that the source declares, if any. `data.task` overrides it, and without either it is inferred.
        fit_inputs: The function that encodes the inputs. It must fit on the training rows only.

    Returns:
        The data set, with its fingerprints and warnings.
    """
    pool = given["train"]
    own = {name: given[name] for name in fractions(settings) if name in given}
    stated = settings.task or task
    task = stated or infer_task(pool.y, settings)
    doubts = () if stated else doubt_about_task(pool.y, task)
    for examples in (pool, *own.values()):
        check_targets(examples.y, task, settings, examples.locate)

    strata = np.zeros(len(pool.y), np.int32) if task == "regression" else number_classes(likeliest(pool.y))[1]
    if task != "regression" and len(strata) >= leaks.MIN_ROWS and strata.max() >= 0.9 * len(strata):
        raise InputError(f"{settings.source}: nearly every row has a class of its own. Is this the right target?")
    rows = carve(settings, strata, own)
    parts = {name: Examples(rows_of(pool.x, each), pool.y[each]) for name, each in rows.items()} | own
    names = [name for name in SPLITS if name in parts]
    targets = fit_targets({name: parts[name].y for name in names}, task, settings)
    y = likeliest(targets.stored["train"]) if targets.classes else targets.stored["train"]
    inputs = fit_inputs({name: parts[name].x for name in names}, y, settings)

    splits: dict[str, Split] = {name: Split(inputs.stored[name], targets.stored[name]) for name in names}
    train, val, test = splits["train"], splits.get("val"), splits.get("test")
    fields = targets.task, train, val, fingerprint(train, val, settings=(targets.task, inputs.pixel_scaling))
    drawn = f"drawn with seed {settings.split_seed}" + ("" if task == "regression" else ", stratified")
    return Dataset(
        training=ImageData(*fields, *inputs.pixel_scaling) if inputs.pixel_scaling else TrainingData(*fields),
        test=test,
        test_fingerprint=None if test is None else fingerprint(test),
        warnings=(
            *doubts,
            *targets.warnings,
            *inputs.warnings,
            *_doubtful_classes(targets),
            *leaks.repeated_rows(splits),
        ),
        classes=targets.classes,
        columns=inputs.columns,
        origins={name: drawn if name in rows and len(rows) > 1 else "the source's own" for name in names},
    )


def _doubtful_classes(targets: Targets) -> Iterator[str]:
    """Yield warnings of classes that have one training row, may mean "unlabelled", or may be spelled twice."""
    if not targets.classes:
        return
    counts = np.bincount(likeliest(targets.stored["train"]), minlength=len(targets.classes))
    if lone := [name for name, count in zip(targets.classes, counts, strict=True) if count == 1]:
        yield f"Classes with a single training row: {', '.join(map(repr, lone[:5]))}" + (", ..." if lone[5:] else ".")
    first, *others = targets.classes
    is_numbered = others == [str(number) for number in range(len(others))]
    if is_numbered and re.fullmatch(r"-\d+", first) and targets.classes not in (("-1", "0"), ("-1", "0", "1")):
        yield f"The label {first} is read as a class. If it marks rows that have no label, remove those rows."
    if doubt := leaks.spelled_twice(targets.classes):
        yield f"The classes {doubt}."
