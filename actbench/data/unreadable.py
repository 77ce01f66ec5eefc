"""Saying what a source is, and how to convert it, when no reader takes it."""

import os
from itertools import islice
from pathlib import Path

from actbench.errors import InputError

_OWN_SOURCE = "Save the examples as the arrays x and y of an .npz, or return those from an @actbench.source function."
_SPREADSHEET = "is a spreadsheet, which is not read. Export its sheet as CSV in UTF-8."
_ARCHIVE = "is an archive, which is not read. Unpack it, and name the file inside."
_FORMATS = {
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"): _SPREADSHEET,
    (".zip", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".7z", ".rar", ".zst"): _ARCHIVE,
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): f"is a pickle, which is never loaded. {_OWN_SOURCE}",
}
_SIGNATURES = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive, whatever its name says. Export it as CSV, or unpack it.",
    b"\xd0\xcf\x11\xe0": _SPREADSHEET,
    b"PAR1": "is a Parquet file. End its name in .parquet.",
    b"\x1f\x8b": "is compressed with gzip. Add .gz to its name.",
}
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_FILES_SEEN = 200


def refuse_folder(name: str, path: Path) -> None:
    """Raise an InputError if `path` is a folder."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return
    files = [file.name.lower() for file in islice(path.rglob("*"), _FILES_SEEN)]
    if "dataset_info.json" in files:
        problem = "a folder of TFDS data. Write tfds:NAME, and set data.tfds_dir to the folder that holds NAME."
    elif any(file.endswith(_PICTURES) for file in files):
        problem = f"a folder of pictures, which is not read. {_OWN_SOURCE}"
    else:
        problem = (
            "a folder, and a source is one file, unless it is tokens (.bin, .npy) or text (.txt, .jsonl, .parquet) "
            "with no data.target. Name a file in it, or join its parts into one."
        )
    raise InputError(f"data.source: {name} is {problem}")


def refuse_other_format(name: str, suffix: str) -> None:
    """Raise an InputError if the suffix is that of a well-known format that has no reader."""
    for suffixes, problem in _FORMATS.items():
        if suffix in suffixes:
            raise InputError(f"data.source: {name} {problem}")


def refuse_disguised(name: str, path: Path) -> None:
    """Raise an InputError if a file that failed as text begins as a well-known binary format does."""
    with path.open("rb") as stream:
        start = stream.read(4)
    for signature, problem in _SIGNATURES.items():
        if start.startswith(signature) and path.suffix.lower() != ".gz":
            raise InputError(f"{name} {problem}")
