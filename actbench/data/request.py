"""What a data source is asked to load, and the advice that is given when no reader takes it."""

import contextlib
import importlib
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from actbench.config import DataSettings
from actbench.data.memory import check_host
from actbench.errors import InputError, brief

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


COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
"""The module that opens each kind of compressed text."""
_CHUNK_BYTES = 2**24
_CHUNK_CHARACTERS = 2**20


def text_suffixes(*suffixes: str) -> list[str]:
    """Each suffix, plain and compressed."""
    return [suffix + compression for suffix in suffixes for compression in ("", *COMPRESSIONS)]


def suffix_of(file: str) -> str:
    """A file's type in lower case, with that of its compression, such as `.csv.gz`."""
    name = Path(file.lower())
    return Path(name.stem).suffix + name.suffix if name.suffix in COMPRESSIONS else name.suffix


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the type. The stream is left at the first element."""
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(stream)


@dataclass(frozen=True)
class Request:
    """The settings, and the folder that their paths are relative to."""

    settings: DataSettings
    root: Path

    @property
    def path(self) -> Path:
        return self.root / Path(self.settings.source).expanduser()

    @property
    def suffix(self) -> str:
        return suffix_of(self.settings.source)

    def check_memory(self, copies: int) -> None:
        """Refuse a file of which so many copies, once it is decompressed, do not fit in memory."""
        if self.path.suffix.lower() not in COMPRESSIONS:
            check_host(self.settings.source, copies * self.path.stat().st_size)
            return
        size = 0
        with self._open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                size += len(chunk)
        check_host(self.settings.source, copies * size)

    @contextlib.contextmanager
    def _open(self, mode: str, encoding: str | None = None) -> Iterator[IO[Any]]:
        module = COMPRESSIONS.get(self.path.suffix.lower())
        opener = importlib.import_module(module).open if module else Path.open
        with opener(self.path, mode, encoding=encoding) as stream:
            try:
                yield stream
            except Exception as error:  # Each decompressor has errors of its own.
                if not module or isinstance(error, UnicodeError | MemoryError):
                    raise
                raise InputError(
                    f"{self.settings.source} is damaged, or is not compressed as its name says ({brief(error)})"
                ) from None

    def read_text(self) -> str:
        """The file's characters, without a byte-order mark, with accents composed and every line end a line feed."""
        return unicodedata.normalize("NFC", "".join(self.text_parts()))

    def text_parts(self, by_line: bool = False) -> Iterator[str]:
        """The file's characters in blocks or lines, without a byte-order mark, and with every line end a line feed."""
        name, encoding = self.settings.source, self.settings.encoding
        mend = 'Save it as UTF-8, or set data.encoding, such as to "cp1252" or "utf-16".'
        try:
            with self._open("rt", encoding) as stream:
                for number, text in enumerate(stream if by_line else iter(lambda: stream.read(_CHUNK_CHARACTERS), "")):
                    if "\0" in text:
                        break
                    yield text if number else text.removeprefix("\ufeff")
                else:
                    return
        except UnicodeError as error:
            refuse_disguised(name, self.path)
            raise InputError(f"{name} is not in the {encoding} encoding ({error}). {mend}") from None
        refuse_disguised(name, self.path)
        raise InputError(f"{name} has NUL characters, so it is not text in the {encoding} encoding. {mend}")
