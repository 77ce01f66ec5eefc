"""`assemble` turns a loader's examples into a data set: it chooses the task, splits, and fits on the training rows."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from actbench.config import DataSettings
from actbench.data.dataset import ColumnNote, Dataset, ImageData, Split, TrainingData, fingerprint
from actbench.data.division import Structure, divide
from actbench.data.memory import check_room, rows_of
from actbench.data.repeats import chance_of_equal, repeated_rows, row_hashes
from actbench.data.scaling import check_extremes, fit_scaling, moments, rounded_constants, standardised
from actbench.data.splits import SPLITS, fractions
from actbench.data.structure import WIDEST_TABLE, Evidence, Variable
from actbench.data.suspects import MIN_ROWS, copies_target, is_numbering, spelled_twice, words_of
from actbench.errors import InputError
from actbench.tasks.heads import Binary, Classification, Regression, SoftClassification, Task

_FEW_VALUES = 20
"""Whole numbers with at most this many distinct values may be taken for classes."""
_SUM_TOLERANCE = 0.02
"""How far from 1 a row of probabilities may sum, since they may be rounded to two decimals."""
_HEAD_RANGES = {"softplus": (0.0, np.inf, "0 or more"), "tanh": (-1.0, 1.0, "-1 to 1")}

Locate = Callable[[int], str]
"""A function that says where a row's target is in the source, for a message."""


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


FitInputs = Callable[[Mapping[str, np.ndarray], DataSettings], Inputs]
"""A function that encodes each split's `Examples.x`."""


def _fit_arrays(xs: Mapping[str, np.ndarray], settings: DataSettings) -> Inputs:
    """Standardise each feature or channel. Images in uint8 stay in uint8, and carry their scaling with them."""
    train = xs["train"]
    channels = train.shape[-1]
    if train.ndim == 4 and train.dtype == np.uint8:
        mean, deviation = moments(train) if settings.scale else (np.zeros(channels), np.full(channels, 255.0))
        deviation = np.where(deviation == 0, 1.0, deviation)
        mean, deviation = _given("pixel_mean", mean, settings), _given("pixel_std", deviation, settings)
        return Inputs(dict(xs), (tuple(mean.astype(np.float32).tolist()), tuple(deviation.astype(np.float32).tolist())))
    if settings.pixel_mean or settings.pixel_std:
        raise InputError(
            f"data.pixel_mean and data.pixel_std scale images in uint8, and {settings.source} has {train.dtype} of "
            f"shape {train.shape[1:]}. Empty them."
        )
    check_room(settings.source, sum(4 * x.size for x in xs.values()))
    noun = "column" if train.ndim == 2 else "channel"
    mean, deviation, warnings = fit_scaling(xs, lambda index: f"input {noun} {index}", settings)
    stored = {name: standardised(x, mean, deviation) for name, x in xs.items()}
    numbered = [index for index, column in enumerate(_named_columns(train)) if is_numbering("", column)]
    warnings += [f"Input column {index} looks like an identifier." for index in numbered]
    return Inputs(stored, ((0.0,), (1.0,)) if train.ndim == 4 else None, warnings=tuple(warnings))


def _given(key: str, fitted: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Return the settings' number for each channel, in levels from 0 to 255, or else the one that was fitted."""
    if len(values := getattr(settings, key)) not in (0, 1, len(fitted)):
        raise InputError(
            f"data.{key} has {len(values)} numbers. Give one, or one for each of the {len(fitted)} channels."
        )
    return 255 * np.broadcast_to(values, fitted.shape) if values else fitted


def _named_columns(x: np.ndarray) -> np.ndarray:
    """Return the columns of an array that is a table of features, and none of a signal or an image."""
    return x.T if x.ndim == 2 and x.shape[1] <= WIDEST_TABLE else np.empty(0)


def structure_of_arrays(given: Mapping[str, Examples]) -> Structure:
    """Describe examples whose `x` is what a model sees. A signal's or an image's inputs are a sample of its values."""
    x = given["train"].x
    flat, columns = x.reshape(len(x), -1), _named_columns(x)
    if not len(columns):
        inputs = [Variable("", column) for column in flat.T[:: flat.shape[1] // WIDEST_TABLE + 1]]
        return Structure(inputs, lambda name: row_hashes(given[name].x, like=x), lambda: 0.0)
    inputs = [Variable(str(index), column) for index, column in enumerate(columns)]

    @cache
    def telling() -> list[int]:
        every = list(range(len(columns)))
        return [index for index in every if not is_numbering("", columns[index])] or every

    return Structure(
        inputs,
        lambda name: row_hashes(given[name].x, columns=telling(), like=x),
        lambda: chance_of_equal([inputs[index] for index in telling()]),
    )


def assemble(
    given: Mapping[str, Examples],
    settings: DataSettings,
    task: str | None = None,
    fit_inputs: FitInputs = _fit_arrays,
    structure: Structure | None = None,
) -> Dataset:
    """Choose the task, draw the splits that the source lacks, and encode inputs and targets.

    Args:
        given: The examples under `train`, and under `val` and `test` where the source has those splits.
        settings: The config's `data` section.
        task: The task that the source declares, if any. `data.task` overrides it, and without either it is inferred.
        fit_inputs: The function that encodes the inputs. It must fit on the training rows only.
        structure: The source's columns, groups and times. Without it, `Examples.x` is all that is known.

    Returns:
        The data set, with its fingerprints and warnings.
    """
    pool, structure = given["train"], structure or structure_of_arrays(given)
    own = {name: given[name] for name in fractions(settings) if name in given}
    stated = settings.task or task
    task = stated or _infer_task(pool.y, settings, structure)
    doubts = () if stated else _doubt_about_task(pool.y, task)
    for examples in (pool, *own.values()):
        _check_targets(examples.y, task, settings, examples.locate)

    classes: list[str] = []
    if task == "regression":
        y = pool.y.reshape(len(pool.y), -1).astype(np.float64)
    else:
        labels, y = _number_classes(_likeliest(pool.y))
        classes = [structure.spellings.get(name, name) for name in map(_name, labels)]
        if len(y) >= MIN_ROWS and y.max() >= 0.9 * len(y):
            raise InputError(f"{settings.source}: nearly every row has a class of its own. Is this the right target?")
    copies = tuple(_check_copies(structure, y, settings))

    def target_hashes(name: str) -> np.ndarray:
        return row_hashes(given[name].y, 1, like=pool.y)

    division = divide(settings, structure, y, classes, target_hashes, list(own))
    chosen = {name: (pool, rows) for name, rows in division.drawn.items()}
    chosen |= {name: (own[name], rows) for name, rows in division.kept.items()}
    parts = own | {name: Examples(rows_of(each.x, rows), each.y[rows]) for name, (each, rows) in chosen.items()}
    names = [name for name in SPLITS if name in parts]
    targets = _fit_targets({name: parts[name].y for name in names}, task, settings)
    inputs = fit_inputs({name: parts[name].x for name in names}, settings)

    splits: dict[str, Split] = {name: Split(inputs.stored[name], targets.stored[name]) for name in names}
    train, val, test = splits["train"], splits.get("val"), splits.get("test")
    fields = targets.task, train, val, fingerprint(train, val, settings=(targets.task, inputs.pixel_scaling))
    # The blocks are stored with a look's scores, so other blocks make another test split.
    blocks = () if division.blocks is None else (Split(division.blocks, division.blocks),)
    is_drawn = len(division.drawn) > 1
    return Dataset(
        training=ImageData(*fields, *inputs.pixel_scaling) if inputs.pixel_scaling else TrainingData(*fields),
        test=test,
        test_fingerprint=None if test is None else fingerprint(test, *blocks),
        warnings=(
            *doubts,
            *targets.warnings,
            *inputs.warnings,
            *copies,
            *_doubtful_classes(targets),
            *division.warnings,
            *(repeated_rows(splits) if settings.split == "random" else ()),
        ),
        classes=tuple(structure.spellings.get(name, name) for name in targets.classes),
        columns=inputs.columns,
        origins={name: division.origin if is_drawn and name not in own else "the source's own" for name in names},
        split_note=division.note,
        test_blocks=division.blocks,
        test_unit=division.unit,
    )


def _check_copies(structure: Structure, y: np.ndarray, settings: DataSettings) -> Iterator[str]:
    """Refuse an input that copies the target, and yield a warning for one that `data.keep` keeps."""
    target = words_of(settings.target or "")
    for variable in structure.inputs:
        name, is_namesake = variable.name, bool(target) and target <= words_of(variable.name)
        if not name or not copies_target(variable.values, y, variable.is_category, is_namesake):
            continue
        is_table = structure.noun == "column"
        subject = f"column {name!r}" if is_table else f"input column {name}"
        if "*" not in settings.keep and name not in (structure.kept if is_table else settings.keep):
            remove = f'Add "{name}" to data.ignore' if is_table else "Remove it from the inputs"
            raise InputError(
                f"{settings.source}: {subject} is a copy of the target, so a model would only have to read it. "
                f'{remove}, or, if it is known before the target is, add "{name}" to data.keep.'
            )
        yield f"{subject[0].upper()}{subject[1:]} looks like a copy of the target, and data.keep keeps it as an input."


@dataclass(frozen=True)
class _Targets:
    """The task that was fitted to the training targets, with each split's targets as they are stored."""

    task: Task
    stored: dict[str, np.ndarray]
    classes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def _likeliest(labels: np.ndarray) -> np.ndarray:
    """Return one label for each row: the label itself, or the likeliest class of a row of probabilities."""
    return labels.argmax(axis=1) if labels.ndim > 1 else labels


def _are_probabilities(y: np.ndarray) -> np.ndarray:
    """Return for each row whether it is a distribution over two or more classes."""
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind == "U":
        return np.zeros(len(y), bool)
    return (y >= 0).all(axis=1) & (np.abs(y.sum(axis=1, dtype=np.float64) - 1) <= _SUM_TOLERANCE)


def _infer_task(y: np.ndarray, settings: DataSettings, structure: Structure) -> str:
    """Return the task that these targets imply, and refuse targets that could equally be classes or amounts."""
    if y.dtype.kind in "Ub":
        return "classification"
    if settings.head == "identity" and _are_probabilities(y).all():
        return "classification"
    if settings.head != "identity" or y.ndim > 1 or (y != np.round(y)).any():
        return "regression"
    values = np.unique(y).astype(np.float64)
    is_numbering = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if len(values) <= _FEW_VALUES and (is_numbering or len(values) <= max(2, len(y) // 2)):
        evidence = Evidence(structure.inputs, np.searchsorted(values, y), np.arange(len(y)))
        if settings.counts == "ask" and evidence.looks_like_count(settings.target or ""):
            raise InputError(
                f"{settings.source}: the target has {len(values)} whole numbers from {values[0]:.0f} to "
                f'{values[-1]:.0f}, which may be a count or a rating. Set data.task to "regression" if they are '
                'amounts, or to "classification" if they are the labels of classes.'
            )
        return "classification"
    if is_numbering:
        raise InputError(
            f"{settings.source}: the target has every whole number from {values[0]:.0f} to {values[-1]:.0f}, which may "
            'be classes or amounts. Set data.task to "classification" or "regression".'
        )
    return "regression"


def _doubt_about_task(y: np.ndarray, task: str) -> tuple[str, ...]:
    """Return a warning if the targets from which this task was inferred may mean another."""
    if task != "regression" and y.ndim > 1:
        return (
            "Each row of targets sums to 1, so they are read as soft labels: the probabilities of classes. "
            'Set data.task to "classification" to confirm that, or to "regression".',
        )
    if task == "regression" and _look_like_labels(y):
        return (
            "The targets look like labels, but are read as a regression. Classes need one whole number or word a row, "
            'or probabilities that sum to 1 in every row. Set data.task to "regression" to confirm it.',
        )
    return ()


def _look_like_labels(y: np.ndarray) -> bool:
    """Return whether the targets code classes in an unusual way, or are labels but for a few rows or for rounding."""
    if ((y == y.min()) | (y == y.max())).all() or _are_probabilities(y).mean() > 0.5:
        return True
    whole = np.round(y)
    return bool(y.ndim == 1 and 0 < np.abs(y - whole).max() < 1e-6 and 1 < len(np.unique(whole)) <= _FEW_VALUES)


def _check_targets(y: np.ndarray, task: str, settings: DataSettings, locate: Locate) -> None:
    """Refuse the first target that the task or its head cannot have."""

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InputError(f"{locate(int(first[0]))}: the target {y[first].item()!r} {problem}")

    if task != "regression" and y.ndim > 1:
        if task == "binary" or not (valid := _are_probabilities(y)).any():
            soft = "" if task == "binary" else " or probabilities that sum to 1,"
            raise InputError(
                f"{settings.source}: {task} needs one label a row,{soft} and the target has shape {y.shape}"
            )
        if not valid.all():
            row = int(valid.argmin())
            raise InputError(
                f"{locate(row)}: soft labels must be 0 or more and sum to 1. These sum to {y[row].sum():g}, and the "
                f'least is {y[row].min():g}. Correct them, or set data.task to "regression".'
            )
    elif task != "regression":
        if y.dtype.kind == "f":
            refuse(y != np.round(y), 'is not a whole number, so it is no class. Set data.task to "regression".')
    elif y.dtype.kind == "U":
        refuse(np.ones(y.shape, bool), "is text, and regression needs numbers")
    elif settings.head in _HEAD_RANGES:
        low, high, span = _HEAD_RANGES[settings.head]
        fix = 'Rescale the target, or set data.head to "identity".'
        refuse((y < low) | (y > high), f"is outside the range of the {settings.head} head ({span}). {fix}")


def _number_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels, in an order that ignores case, and each row's index among them."""
    # Sorting a million labels is slow, and a sample nearly always holds every class.
    labels = np.unique(y[:: len(y) // 1000 + 1])
    indices = np.searchsorted(labels, y).clip(max=len(labels) - 1)
    if (labels[indices] != y).any():
        labels, indices = np.unique(y, return_inverse=True)
    order = np.argsort(np.strings.lower(labels) if y.dtype.kind == "U" else labels, kind="stable")
    return labels[order], np.argsort(order)[indices].astype(np.int32)


def _fit_targets(ys: Mapping[str, np.ndarray], task: str, settings: DataSettings) -> _Targets:
    """Fit classes or scaling on `ys["train"]`, and encode every split with them."""
    if task == "regression":
        return _fit_numbers(ys, settings)
    return _fit_soft_labels(ys, settings.source) if ys["train"].ndim > 1 else _fit_classes(ys, task, settings.source)


def _name(label: np.generic) -> str:
    return str(int(label)) if isinstance(label, np.floating) else str(label)


def _fit_classes(ys: Mapping[str, np.ndarray], task: str, source: str) -> _Targets:
    numbered = {split: _number_classes(y) for split, y in ys.items()}
    classes = tuple(_name(label) for label in numbered["train"][0])
    if len(classes) == 1:
        raise InputError(f"{source}: the target has only one class, {classes[0]!r}, so there is nothing to learn")
    if task == "binary" and len(classes) > 2:
        raise InputError(
            f'{source}: binary needs two classes, and there are {len(classes)}. Set data.task to "classification".'
        )
    index = {name: position for position, name in enumerate(classes)}
    stored = {}
    for split, (labels, rows) in numbered.items():
        names = [_name(label) for label in labels]
        if unseen := [name for name in names if name not in index]:
            raise InputError(f"{source}: the {split} split has the class {unseen[0]!r}, which no training row has")
        if task == "binary" and len(names) == 1:
            raise InputError(
                f"{source}: the {split} split has only one class, {names[0]!r}, so its AUC is undefined. "
                'Hold out more rows, or set data.task to "classification".'
            )
        stored[split] = np.array([index[name] for name in names], np.int32)[rows]
    shares = (np.bincount(stored["train"]) / len(stored["train"])).tolist()
    return _Targets(Binary(shares[1]) if task == "binary" else Classification(tuple(shares)), stored, classes)


def _fit_soft_labels(ys: Mapping[str, np.ndarray], source: str) -> _Targets:
    """Encode rows of probabilities. The classes are the columns that are positive in some training row."""
    seen = ys["train"].any(axis=0)
    stored = {}
    for split, y in ys.items():
        if (unseen := y.any(axis=0) & ~seen).any():
            raise InputError(
                f"{source}: the {split} split has the class '{unseen.argmax()}', which no training row has"
            )
        stored[split] = (y[:, seen] / y.sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    if (stored["train"] == stored["train"][0]).all():
        raise InputError(f"{source}: the soft labels are the same in every training row, so there is nothing to learn")
    task = SoftClassification(tuple(stored["train"].mean(axis=0, dtype=np.float64).tolist()))
    return _Targets(task, stored, tuple(map(str, np.flatnonzero(seen))))


def _fit_numbers(ys: Mapping[str, np.ndarray], settings: DataSettings) -> _Targets:
    """Scale a regression's targets in a way that keeps them within the range of its head."""
    columns = {split: y.reshape(len(y), -1).astype(np.float64) for split, y in ys.items()}
    train = columns["train"]

    def name(index: int) -> str:
        if train.shape[1] > 1:
            return f"target column {index}"
        return f"the target {settings.target!r}" if settings.target else "the target"

    offset, unit = moments(train)
    if (constant := (train.min(axis=0) == train.max(axis=0)) | rounded_constants(train, offset, unit)).any():
        index = int(constant.argmax())
        raise InputError(
            f"{settings.source}: {name(index)} is {train[0, index]:g} in every training row: there is nothing to learn"
        )
    largest = np.max([np.abs(column).max(axis=0) for column in columns.values()], axis=0)
    if (unfit := (largest > 1e15) | (np.ptp(train, axis=0) < 1e-15)).any():
        index = int(unfit.argmax())
        raise InputError(
            f"{settings.source}: {name(index)} reaches {largest[index]:.3g}, and float32 cannot hold the square of "
            "errors beyond 1e15 or below 1e-15. Correct that value, or give the target in another unit."
        )
    warnings = check_extremes(columns, offset, unit, name, settings.source)
    if settings.head == "tanh" or not settings.scale:
        offset, unit = np.zeros_like(offset), np.ones_like(unit)
    elif settings.head == "softplus":  # A shift would move targets out of the head's range.
        offset, unit = np.zeros_like(offset), np.hypot(offset, unit)
    unit = unit.astype(np.float32)
    stored = {split: ((column - offset) / unit).astype(np.float32) for split, column in columns.items()}
    means = stored["train"].mean(axis=0, dtype=np.float64)
    task = Regression(settings.head, tuple(unit.tolist()), tuple(offset.tolist()), tuple(means.tolist()))
    return _Targets(task, stored, warnings=tuple(warnings))


def _doubtful_classes(targets: _Targets) -> Iterator[str]:
    """Yield warnings of classes that have one training row, may mean "unlabelled", or may be spelled twice."""
    if not targets.classes:
        return
    counts = np.bincount(_likeliest(targets.stored["train"]), minlength=len(targets.classes))
    if lone := [name for name, count in zip(targets.classes, counts, strict=True) if count == 1]:
        yield f"Classes with a single training row: {', '.join(map(repr, lone[:5]))}" + (", ..." if lone[5:] else ".")
    first, *others = targets.classes
    is_numbered = others == [str(number) for number in range(len(others))]
    if is_numbered and re.fullmatch(r"-\d+", first) and targets.classes not in (("-1", "0"), ("-1", "0", "1")):
        yield f"The label {first} is read as a class. If it marks rows that have no label, remove those rows."
    if doubt := spelled_twice(targets.classes):
        yield f"The classes {doubt}."
