"""This module chooses the loader for `data.source` and runs it, or explains why no loader takes that source."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from actbench import activity
from actbench.config import DataSettings
from actbench.config.defaults import Facts
from actbench.data import builtin, bundled
from actbench.data.arrays import OWN_SOURCES, load_npz, load_own
from actbench.data.dataset import Dataset
from actbench.data.division import chosen_kind
from actbench.data.idx import idx_files, load_idx
from actbench.data.memory import fits_device
from actbench.data.picture_folders import LAYOUT, is_picture, is_picture_folder, load_picture_folder
from actbench.data.pictures import load_picture
from actbench.data.request import COMPRESSIONS, SPREADSHEET_ADVICE, Request, text_suffixes
from actbench.data.text import load_characters
from actbench.data.tfds import load_tfds, prepare_tfds
from actbench.data.tokens import load_tokens
from actbench.data.tokens.files import LINES_SUFFIXES, TOKEN_SUFFIXES, find_files, is_token_source
from actbench.errors import InputError, unknown

_COMMON_KEYS = {
    "source",
    "task",
    "head",
    "val_fraction",
    "test_fraction",
    "split",
    "split_seed",
    "max_held_out",
    "metrics",
}
"""The `data` keys that every source reads."""
_ROW_KEYS = ("scale", "group", "time", "date_order", "keep", "counts")
_PIXEL_KEYS = ("pixel_mean", "pixel_std")
_ARRAY_KEYS = (*_ROW_KEYS, *_PIXEL_KEYS, "layout")
_TABLE_KEYS = (*_ROW_KEYS, "target", "ignore", "categorical", "max_categories", "missing", "drop_unlabelled", "decimal")
_TOKEN_KEYS = ("tokenizer", "vocab_size", "padding", "text_field", "encoding", "group", "time", "date_order")

_OWN_SOURCE = "Save the examples as the arrays x and y of an .npz, or return those from an @actbench.source function."
_ARCHIVE = "is an archive, which is not read. Unpack it, and name the file inside."
_FORMATS = {
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"): SPREADSHEET_ADVICE,
    (".zip", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".7z", ".rar", ".zst"): _ARCHIVE,
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): f"is a pickle, which is never loaded. {_OWN_SOURCE}",
}
"""The advice for each group of well-known file types that has no loader."""
_FILES_SEEN = 200


@dataclass(frozen=True)
class Loader:
    """The function that loads one kind of data source, with the settings that apply to it."""

    load: Callable[[Request], Dataset]
    keys: tuple[str, ...] = ()
    """The `data` keys that the source reads, beyond those that every source reads."""
    tasks: tuple[str, ...] = ("classification", "binary", "regression")
    """The values of `data.task` that suit the source."""


def _load_table(request: Request) -> Dataset:
    """Load a table with one row for each example, whose column `data.target` is predicted from the others."""
    from actbench.data.tables import load_table  # Only tables need Arrow, which is slow to import.

    return load_table(request)


_LOADERS = {
    ("mnist1d",): Loader(builtin.mnist1d),
    ("digits",): Loader(builtin.digits, ("scale",)),
    ("diabetes",): Loader(builtin.diabetes, ("scale",), tasks=("regression",)),
    ("bench_letters",): Loader(bundled.missing_letters, tasks=("classification",)),
    ("bench_patches",): Loader(bundled.noisy_patches, tasks=("regression",)),
    ("bench_digits",): Loader(bundled.digits_to_encode, tasks=("regression",)),
    ("bench_photograph",): Loader(bundled.photograph, tasks=("field",)),
    ("bench_speeches",): Loader(bundled.speeches, tasks=("language",)),
    ("tfds:",): Loader(load_tfds, ("target", "scale", "tfds_dir", "keep", "counts", *_PIXEL_KEYS)),
    (".npz",): Loader(load_npz, _ARRAY_KEYS),
    (".parquet",): Loader(_load_table, _TABLE_KEYS),
    text_suffixes(".csv", ".tsv"): Loader(_load_table, (*_TABLE_KEYS, "delimiter", "encoding")),
    (".png", ".jpg", ".jpeg"): Loader(load_picture, tasks=("field",)),
    ("pictures/",): Loader(load_picture_folder, ("scale", *_PIXEL_KEYS, "image_size"), ("classification", "binary")),
    ("idx/",): Loader(load_idx, ("scale", *_PIXEL_KEYS)),
    text_suffixes(".txt"): Loader(load_characters, ("encoding",), tasks=("language",)),
    (*TOKEN_SUFFIXES, *LINES_SUFFIXES): Loader(load_tokens, _TOKEN_KEYS, tasks=("language",)),
}
"""The built-in sources, by the names (`digits`), prefixes (`tfds:`) or file suffixes (`.npz`) that select them.

A key that ends in a slash stands for any folder with such content.
"""


def all_sources() -> dict[str, Loader]:
    """Return the loader of each built-in source by its name, prefix or suffix, in alphabetical order."""
    return dict(sorted((name, loader) for names, loader in _LOADERS.items() for name in names))


@activity.doing("loading the data")
def load_dataset(settings: DataSettings, root: Path, *, accelerator_bytes: int | None = None) -> Dataset:
    """Read, check, split and scale the data that a config names.

    Args:
        settings: The config's `data` section.
        root: The folder that paths in the settings are relative to.
        accelerator_bytes: The memory of one accelerator, or None for a CPU. Data that the device cannot hold is
            streamed from the host, which changes no batch.

    Returns:
        The data set. Text has a context of 1 until `Dataset.for_context` is called.

    Raises:
        InputError: The data cannot be used. The message names the file, line, column or setting at fault.
    """
    request = Request(settings, root)
    source = _find_source(request)
    if settings.task not in (None, *source.tasks):
        raise InputError(f"data.task: {settings.source} suits {' or '.join(source.tasks)}, not {settings.task}")
    if (kind := chosen_kind(settings)) and kind not in source.keys and source.tasks != ("language",):
        raise InputError(
            f"{settings.source} has no {kind}s to split by. Set data.{kind}=None and data.split=auto, or give the "
            f"examples with their {kind}s in a table or an .npz."
        )
    try:
        dataset = source.load(request)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or settings.source}: {error.strerror or error}") from None
    task = dataset.training.task.name
    if settings.head != "identity" and task not in ("regression", "field"):
        raise InputError(f"data.head: {settings.head} is an output for regression, and this task is {task}")
    if not fits_device(sum(split.nbytes for split in dataset.splits.values()), accelerator_bytes):
        dataset = replace(dataset, training=replace(dataset.training, streamed=True))
    unused = sorted({key.removeprefix("data.") for key in settings.customised()} - _COMMON_KEYS - set(source.keys))
    notes = tuple(f"data.{key} has no effect on {settings.source}." for key in unused)
    return replace(dataset, warnings=dataset.warnings + notes)


def source_facts(settings: DataSettings, root: Path) -> Facts:
    """Return the facts for the table of defaults that a source tells before it is read."""
    request = Request(settings, root)
    source, kind = _find_source(request), None
    if source.tasks == ("language",) and source.load is not bundled.speeches:  # That one takes no tokenizer.
        is_tokens = source.load is load_tokens and find_files(request)[0]["train"][0].suffix in TOKEN_SUFFIXES
        kind = "tokens" if is_tokens else "text"
    return {"source": kind, "task": source.tasks[0] if len(source.tasks) == 1 else None}


def prepare_dataset(settings: DataSettings, root: Path) -> None:
    """Download and convert the data, if its source needs that and it is not yet done.

    Args:
        settings: The config's `data` section.
        root: The folder that paths in the settings are relative to.
    """
    request = Request(settings, root)
    if _find_source(request).load is load_tfds:
        prepare_tfds(request)


def _find_source(request: Request) -> Loader:
    """Return the loader for `data.source`. A user's own source hides a built-in one of the same name."""
    sources, name = all_sources(), request.settings.source
    if OWN_SOURCES.is_named_by(name):
        return Loader(load_own, _ARRAY_KEYS)
    prefix = "".join(name.partition(":")[:2])
    if prefix in sources and not (name.startswith(".") or prefix.endswith("/")):
        return sources[prefix]
    if idx_files(request.path):
        return sources["idx/"]
    if is_picture_folder(request):
        return sources["pictures/"]
    if is_token_source(request):
        return sources[".bin"]
    suffix = request.suffix
    if suffix in sources:
        _refuse_folder(request, request.path)
        if not request.path.is_file():
            raise InputError(f"data.source: there is no file {request.path}. Paths are relative to the config file.")
        return sources[suffix]
    if call := re.fullmatch(r"(\w+) *\(.*\)", name, re.DOTALL):
        if call[1] in sources:
            raise InputError(f"data.source: {call[1]} takes no arguments")
        name = call[1]
    else:
        _refuse_folder(request, request.path)
        _refuse_folder(request, Path(name))  # A name typed in a shell may be relative to the current folder.
        for suffixes, problem in _FORMATS.items():
            if suffix in suffixes:
                raise InputError(f"data.source: {name} {problem}")
        if suffix or "/" in name:
            readable = ", ".join(key for key in sources if key.startswith(".") and not key.endswith((*COMPRESSIONS,)))
            raise InputError(
                f"data.source: cannot read {name}. The file types are {readable}. "
                f"CSV, TSV, JSON Lines and text may be compressed ({', '.join(COMPRESSIONS)})."
            )
    names = [key.replace(":", ":NAME") for key in sources if not (key.startswith(".") or key.endswith("/"))]
    raise unknown("data.source", name, [*names, *OWN_SOURCES])


def _refuse_folder(request: Request, path: Path) -> None:
    """Raise an InputError with advice if `path` is a folder."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return
    files = [file.name.lower() for file in islice(path.rglob("*"), _FILES_SEEN)]
    if "dataset_info.json" in files:
        problem = "a folder of TFDS data. Write tfds:NAME, and set data.tfds_dir to the folder that holds NAME."
    elif path != request.path and (idx_files(path) or is_picture_folder(replace(request, root=Path()))):
        problem = f"a folder here, and paths are relative to the config file. Write {path.absolute()}."
    elif any(map(is_picture, files)):
        problem = f"a folder of pictures, with no subfolders for two or more classes. {LAYOUT}"
    else:
        problem = (
            "a folder, and a source is one file, unless it is pictures in a subfolder for each class, IDX files, "
            "tokens (.bin, .npy), or text (.txt, .jsonl, .parquet) with no data.target. Name a file in it, or join its "
            "parts into one."
        )
    raise InputError(f"data.source: {request.settings.source} is {problem}")
