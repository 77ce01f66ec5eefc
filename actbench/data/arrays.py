"""This module makes a data set from named arrays, such as `x` and `y`, from an .npz or a user's function."""

import contextlib
import hashlib
import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.cache import in_memory_or_on_disk, versions
from actbench.data.dataset import Dataset
from actbench.data.dates import are_dates, in_days, read_times, readings
from actbench.data.division import Key, Structure, chosen_kind
from actbench.data.examples import Examples, assemble, structure_of_arrays
from actbench.data.memory import check_room, contiguous, empty
from actbench.data.request import Request, npy_header
from actbench.data.scaling import blocks, first_not_finite
from actbench.data.splits import SPLITS, fractions
from actbench.data.structure import Variable
from actbench.errors import InputError, brief, concerning
from actbench.plugins import BoundPlugin, FunctionRegistry

_EXPECTED = "The arrays are x and y, or x_train, y_train and any of x_val, y_val, x_test, y_test."
_WANTED = {axis + split for axis in "xy" for split in ("", "_train", "_val", "_test")}
_KEY_KINDS = "biufSUM"
_COPIES = 3
"""Loading holds this many copies of the data: the arrays as read, their splits, and the splits once scaled."""
OWN_SOURCES = FunctionRegistry("source")


def source(function: Callable[..., Any] | None = None, /) -> Any:
    """Register a function as a data source, which `data.source` can then name, as in "moons(n=500)".

    Args:
        function: A function that returns a dictionary with the keys of an .npz: `x` and `y`, or `x_train`, `y_train`
            and any of `x_val`, `y_val`, `x_test` and `y_test`. Inputs have shape (examples, ...), and targets
            (examples,) or (examples, outputs). It must return the same arrays on every call, so it seeds its own random
            numbers. An array `group` or `time`, with one value for each example, chooses that split.

    Returns:
        The function, unchanged.

    Example:
        @actbench.source
        def moons(n=1000):
            x, y = sklearn.datasets.make_moons(n, noise=0.2, random_state=0)
            return {"x": x, "y": y}
    """
    return OWN_SOURCES.register(function)


def load_own(request: Request) -> Dataset:
    """Load a user's source. It is called twice, since a study on data that varies could not be continued or tested."""
    with concerning("data.source"):
        plugin = OWN_SOURCES.bind(request.settings.source)
    first = _digest(_call_source(plugin)[0])
    arrays, unread = _call_source(plugin)
    if _digest(arrays) != first:
        raise plugin.refusal("returns other data on each call. Seed its random numbers inside the function.")

    def load() -> Dataset:
        check_room(request.settings.source, 2 * sum(array.nbytes for array in arrays.values()))
        return _from_arrays(arrays, unread, request.settings)

    return in_memory_or_on_disk(request.settings, [first, unread], load)


def _call_source(plugin: BoundPlugin) -> tuple[dict[str, np.ndarray], list[str]]:
    """Call a user's source, and return its usable arrays and the names of all that are no inputs or targets."""
    with plugin.blamed():
        result = plugin()
    if not (isinstance(result, Mapping) and all(isinstance(key, str) for key in result)):
        raise plugin.refusal(f'must return a dictionary such as {{"x": x, "y": y}}, not {type(result).__name__}')
    wanted, unread = _choose_arrays(f"the source {plugin.plugin.name}", result)
    arrays = {}
    for key, spelled in wanted.items():
        with plugin.blamed(f"returns a value for {spelled} that is no array:"):
            array = np.asarray(result[spelled])
            # pandas keeps text, and columns of mixed types, as Python objects.
            is_text = array.dtype == object and all(isinstance(item, str) for item in array.flat)
            arrays[key] = array.astype(str if is_text else float) if array.dtype == object else array
    for key in unread:
        with contextlib.suppress(TypeError, ValueError):
            array = np.asarray(result[key])
            if _is_one_a_row(array.shape):
                arrays[key] = array.astype(str) if array.dtype == object else array
    return arrays, unread


def _is_one_a_row(shape: tuple[int, ...]) -> bool:
    """Return whether an array of this shape could give each example's group or time."""
    return bool(shape) and shape[1:] in ((), (1,))


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the arrays a block at a time, since they may be memory-mapped."""
    digest = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        digest.update(repr((key, array.dtype, array.shape)).encode())
        for rows in blocks(array) if array.ndim else [...]:
            digest.update(array[rows].tobytes())
    return digest.hexdigest()


def load_npz(request: Request) -> Dataset:
    """Load the arrays `x` and `y`, or `x_train`, `y_train` and their `_val` and `_test` forms. Nothing is unpickled."""
    settings = request.settings
    return in_memory_or_on_disk(settings, versions([request.path]), lambda: _from_arrays(*_read_npz(request), settings))


def _read_npz(request: Request) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the usable arrays, inputs and targets by their names in lower case, and the names of all others."""
    name = request.settings.source
    try:
        with zipfile.ZipFile(request.path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            wanted, unread = _choose_arrays(name, members)
            chosen = {key: members[spelled] for key, spelled in wanted.items()}
            chosen |= {key: members[key] for key in unread if _may_be_key(archive, members[key])}
            check_room(name, _COPIES * sum(_declared_bytes(name, archive, member) for member in chosen.values()))
            return {key: _read_array(name, archive, member) for key, member in chosen.items()}, unread
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is not a readable .npz file ({brief(error)}). Write it with numpy.savez.") from None


def _may_be_key(archive: zipfile.ZipFile, member: str) -> bool:
    with contextlib.suppress(ValueError), archive.open(member) as stream:
        shape, _, dtype = npy_header(stream)
        return _is_one_a_row(shape) and dtype.kind in _KEY_KINDS and dtype.itemsize > 0
    return False


def _read_array(name: str, archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """Read one array of an .npz a block at a time, so that it can go straight into a memory-mapped file."""
    with archive.open(member) as stream:
        shape, is_fortran, dtype = npy_header(stream)
        array = empty(shape[::-1] if is_fortran else shape, dtype)
        flat = array.reshape(-1)
        for part in activity.counted(f"reading {member} of {name}", list(blocks(flat))):
            flat[part] = np.frombuffer(stream.read(flat[part].nbytes), dtype, len(flat[part]))
    return array.T if is_fortran else array


def _declared_bytes(name: str, archive: zipfile.ZipFile, member: str) -> int:
    """Return the size that an array's header declares, and refuse an array of pickled objects."""
    with archive.open(member) as stream:
        shape, _, dtype = npy_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name}: {member.removesuffix('.npy')} holds pickled Python objects, which are never loaded. "
            "Save numbers with .astype(float) and labels with .astype(str)."
        )
    return math.prod(shape) * dtype.itemsize


def _choose_arrays(name: str, keys: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Return the keys of the splits' arrays, by their spelling in lower case, and a list of all other keys."""
    wanted = {key.lower(): key for key in keys if key.lower() in _WANTED}
    unread = [key for key in keys if key.lower() not in _WANTED]
    if len(wanted) + len(unread) < len(keys):
        raise InputError(f"{name} has arrays whose names differ only in case: {', '.join(keys)}")
    _pairs(name, [*wanted, *unread])
    return wanted, unread


def _from_arrays(raw: Mapping[str, np.ndarray], unread: Sequence[str], settings: DataSettings) -> Dataset:
    """Check, split and scale the arrays that `_choose_arrays` chose."""
    name = settings.source
    arrays = {key: _plain(name, key, array) for key, array in raw.items() if key not in unread}
    pairs = _pairs(name, list(arrays))
    for x_key, y_key in pairs.values():
        _check_pair(name, arrays, (x_key, y_key), like=pairs["train"])
    x, y = (arrays[key] for key in pairs["train"])
    layout = settings.layout or _guess_layout(x)
    if layout and len(layout) != x.ndim:
        raise InputError(f"data.layout: {layout} has {len(layout)} axes, and the inputs in {name} have shape {x.shape}")
    is_one_hot = settings.task != "regression" and _is_one_hot(y)
    given = {}
    for split, (x_key, y_key) in pairs.items():
        y = arrays[y_key]
        if is_one_hot and not _is_one_hot(y):
            raise InputError(f"{name}: {pairs['train'][1]} has one-hot labels, and {y_key} does not")
        given[split] = Examples(
            x=_channels_last(arrays[x_key], layout),
            y=y.argmax(axis=1) if is_one_hot else y,
            locate=partial("{}, {}[{}]".format, name, y_key),
        )
    others = {key: raw[key].reshape(-1) for key in unread if key in raw and raw[key].dtype.kind in _KEY_KINDS}
    structure, used = _structure(given, others, unread, settings)
    dataset = assemble(given, settings, "classification" if is_one_hot else None, structure=structure)
    unread = [key for key in unread if key not in used]
    notes = [f"{name}: these arrays are not used: {', '.join(unread)}. {_EXPECTED}"] if unread else []
    if not settings.layout and x.ndim > 2 and layout != "NHWC":
        notes.append(
            f"{name}: inputs of shape {x.shape} are read as {layout}. Set data.layout to confirm or change it."
        )
    return replace(dataset, warnings=(*notes, *dataset.warnings))


def _structure(
    given: Mapping[str, Examples], others: Mapping[str, np.ndarray], unread: Sequence[str], settings: DataSettings
) -> tuple[Structure, list[str]]:
    """Describe the examples with the group or time that the other arrays give, and return the names of those used.

    An array `subject` goes with `x`, and `subject_train`, `subject_val` and `subject_test` go with their splits.
    """
    source, structure, kind = settings.source, structure_of_arrays(given), chosen_kind(settings)
    stems = {key.removesuffix("_train"): key for key in unread if not key.endswith(("_val", "_test"))}
    plain = {each: [stem for stem in stems if stem.lower() in (each, f"{each}s")] for each in ("group", "time")}
    otherwise = "" if kind else ' If the rows need no such split, set data.split = "random".'
    shape = given["train"].x.shape
    # An array as long as a signal is that signal's axis of time, and not the time of each example.
    plain["time"] = [stem for stem in plain["time"] if len(others.get(stems[stem], ())) not in {*shape} - {shape[0]}]
    if settings.split == "auto" and not kind and (plain["group"] or plain["time"]):
        if plain["group"] and plain["time"]:
            raise InputError(
                f'{source} has both groups and times. Set data.split to "group" to score groups that training has not '
                'seen, to "time" to score later rows, or to "random" if the rows are independent.'
            )
        kind = "group" if plain["group"] else "time"
    if not kind:
        whole = {stem: others[key] for stem, key in stems.items() if len(others.get(key, ())) == len(given["train"].x)}
        return replace(structure, candidates=lambda: [_variable(*pair) for pair in whole.items()]), []

    stem = (getattr(settings, kind) or next(iter(plain[kind]), kind)).removesuffix("_train")
    splits = [name for name in given if name == "train" or name in fractions(settings)]
    keys = [stems.get(stem, stem) if name == "train" else f"{stem}_{name}" for name in splits]
    for split, key in zip(splits, keys, strict=True):
        if key not in unread:
            raise InputError(
                f"data.{kind}: {source} has no array {key} to give each example's {kind}. Beside inputs and targets it "
                f"has {', '.join(unread) or 'none'}. Add it, or set data.{kind} to another.{otherwise}"
            )
        if len(others.get(key, ())) != len(given[split].x):
            raise InputError(
                f"{source}: {key} must hold one number, word or date for each of the {len(given[split].x):,} examples. "
                f"Save words with .astype(str), since Python objects are never loaded.{otherwise}"
            )
    ends = np.cumsum([len(others[key]) for key in keys])

    def locate(row: int) -> str:
        index = int(np.searchsorted(ends, row, "right"))
        return f"{source}, {keys[index]}[{row - ends[index] + len(others[keys[index]])}]"

    if len({others[key].dtype.kind in "biuf" for key in keys}) > 1:
        raise InputError(f"{source}: some of {', '.join(keys)} hold numbers and some do not. Save them in one way.")
    joined = np.concatenate([others[key] for key in keys])
    variable, subject = _variable(stem, joined), f"the array {stem!r}"
    if (missing := ~np.isfinite(variable.at(slice(None)))).any():
        raise InputError(
            f"{locate(int(missing.argmax()))}: the {kind} is missing ({missing.sum():,} in all). Fill it in, or drop "
            "the row."
        )
    values = variable.values
    if kind == "group" and joined.dtype.kind in "SU":
        values = np.unique(np.strings.lower(_text(joined)), return_inverse=True)[1]
    if kind == "time" and joined.dtype.kind in "SU":
        words, codes = np.unique(_text(joined), return_inverse=True)
        values = read_times(words.tolist(), codes, settings.date_order, locate, f"{source}: {subject}")
    return replace(structure, key=Key(kind, subject, dict(zip(splits, np.split(values, ends[:-1]), strict=True)))), keys


def _text(array: np.ndarray) -> np.ndarray:
    return np.strings.strip(np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array)


def _variable(name: str, array: np.ndarray) -> Variable:
    """Read an array of numbers, words or dates."""
    if array.dtype.kind in "biuf":
        return Variable(name, array + 0)
    levels, codes = np.unique(array if array.dtype.kind == "M" else _text(array), return_inverse=True)
    if array.dtype.kind == "M":
        return Variable(name, np.where(np.isnat(array), -1, codes), True, lambda: [in_days(array)])
    words = levels.tolist()
    return Variable(
        name,
        np.where(np.isin(levels, ("", "nan", "None", "NaT", "<NA>"))[codes], -1, codes),
        is_category=True,
        dates=lambda: [days[codes] for days in readings(words).values()] if are_dates(words) else [],
    )


def _plain(name: str, key: str, array: np.ndarray) -> np.ndarray:
    """Return the array in this machine's byte order. Targets lose a last axis of 1, and inputs of one axis gain it."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if key.startswith("x"):
        return array[:, None] if array.ndim == 1 else array
    if array.dtype.kind in "SU":
        try:
            array = np.strings.strip(np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array)
        except UnicodeDecodeError:
            raise InputError(f"{name}: the labels in {key} are bytes that are not UTF-8. Save them as text.") from None
    return array[:, 0] if array.shape[1:] == (1,) else array


def _pairs(name: str, keys: list[str]) -> dict[str, tuple[str, str]]:
    """Return the names of each split's inputs and targets, and refuse a split that has only one of the two."""
    if {"x", "y"} & set(keys) and {"x_train", "y_train"} & set(keys):
        raise InputError(f"{name} has both forms of training data: {', '.join(keys)}. {_EXPECTED}")
    pairs = {}
    for split in SPLITS:
        pair = ("x", "y") if split == "train" and {"x", "y"} & set(keys) else (f"x_{split}", f"y_{split}")
        absent = [key for key in pair if key not in keys]
        if len(absent) == 1 or (absent and split == "train"):
            raise InputError(f"{name} has no array {absent[0]}; it has {', '.join(keys) or 'none'}. {_EXPECTED}")
        if not absent:
            pairs[split] = pair
    return pairs


def _check_pair(name: str, arrays: dict[str, np.ndarray], pair: tuple[str, str], like: tuple[str, str]) -> None:
    """Check one split's inputs and targets, by themselves and against the training pair `like`."""
    for key, first, kinds, most_axes in zip(pair, like, ("biuf", "biufU"), (4, 2), strict=True):
        array, model = arrays[key], arrays[first]
        if array.dtype.kind not in kinds:
            raise InputError(f"{name}: {key} should hold real numbers, and its dtype is {array.dtype}")
        if not 1 <= array.ndim <= most_axes or not array.size:
            raise InputError(f"{name}: {key} has shape {array.shape}. It needs 1 to {most_axes} axes, none empty.")
        if array.shape[1:] != model.shape[1:]:
            raise InputError(f"{name}: {key} has shape {array.shape}, which does not match {first}'s {model.shape}")
        if array.ndim > 2 and (array.dtype == np.uint8) != (model.dtype == np.uint8):
            raise InputError(f"{name}: {key} is {array.dtype} and {first} is {model.dtype}. Give them the same scale.")
        if place := first_not_finite(array):
            value = "NaN" if np.isnan(array[place]) else "infinite"
            raise InputError(f"{name}: {key}[{', '.join(map(str, place))}] is {value}. Fill it in, or drop the row.")
        if array.dtype.kind == "U" and (blank := np.isin(array, ("", "nan"))).any():
            raise InputError(f"{name}: {key}[{blank.argmax()}] is a missing label. Fill it in, or drop the row.")
    x, y = (arrays[key] for key in pair)
    if len(x) != len(y):
        raise InputError(f"{name}: {pair[0]} has {len(x):,} rows and {pair[1]} has {len(y):,}. The lengths must match.")


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.dtype.kind != "U" and bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _guess_layout(x: np.ndarray) -> str | None:
    if x.ndim == 4:
        return "NCHW" if x.shape[1] <= 4 < x.shape[3] else "NHWC"
    if x.ndim == 3:
        if x.shape[2] > 4 and x.shape[1] > 4 and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]):
            return "NHW"
        return "NCL" if x.shape[1] <= 4 < x.shape[2] else "NLC"
    return None


def _channels_last(x: np.ndarray, layout: str | None) -> np.ndarray:
    if layout == "NHW":
        x = x[..., None]
    return contiguous(np.moveaxis(x, 1, -1) if layout in ("NCHW", "NCL") else x)
