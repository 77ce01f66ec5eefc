"""A `Request` is what a loader receives. It locates the source's file, and decompresses and decodes its text."""

import contextlib
import functools
import importlib
import os
import tokenize
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from actbench.config import DataSettings
from actbench.data.memory import check_host
from actbench.errors import InputError, brief

SPREADSHEET_ADVICE = "is a spreadsheet, which is not read. Export its sheet as CSV in UTF-8."
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
"""The module that opens a compressed file, by the file's last suffix."""
_CHUNK_CHARACTERS = 2**20
_SIGNATURES = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive, whatever its name says. Export it as CSV, or unpack it.",
    b"\xd0\xcf\x11\xe0": SPREADSHEET_ADVICE,
    b"PAR1": "is a Parquet file. End its name in .parquet.",
    b"\x1f\x8b": "is compressed with gzip. Add .gz to its name.",
}
"""The advice for a binary file that is named as text, by the bytes that it begins with."""


def refuse_disguised(name: str, path: Path) -> None:
    """Raise an InputError if a file that failed as text begins as a well-known binary format does."""
    with path.open("rb") as stream:
        start = stream.read(4)
    for signature, problem in _SIGNATURES.items():
        if start.startswith(signature) and path.suffix.lower() != ".gz":
            raise InputError(f"{name} {problem}")


def text_suffixes(*suffixes: str) -> tuple[str, ...]:
    """Return each suffix alone and with the suffix of every compression after it."""
    return tuple(suffix + compression for suffix in suffixes for compression in ("", *COMPRESSIONS))


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an .npy header, and return the array's shape, whether it is in Fortran order, and its dtype.

    The stream is left at the array's first element. A damaged header raises a ValueError.
    """
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read(stream)
    except (IndexError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(f"its header is damaged: {brief(error)}") from None
    if not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"its header has the shape {shape}")
    return shape, is_fortran, dtype


@dataclass(frozen=True)
class Request:
    """A config's `data` section, with the folder that its paths are relative to and the file that is to be read."""

    settings: DataSettings
    root: Path
    member: str | None = None
    """One of the files of a source that is a folder or a glob. Without it, the file is the source itself."""

    @property
    def name(self) -> str:
        """The file's path as the config would spell it."""
        return self.member or self.settings.source

    @functools.cached_property
    def path(self) -> Path:
        return self.root / (self.member or Path(self.settings.source).expanduser())

    @property
    def suffix(self) -> str:
        """The file's suffix in lower case, together with that of its compression, as in `.csv.gz`."""
        name = Path(self.name.lower())
        return Path(name.stem).suffix + name.suffix if name.suffix in COMPRESSIONS else name.suffix

    def check_memory(self, copies: int) -> None:
        """Refuse the file if `copies` times its decompressed size does not fit in memory."""
        with self._open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
        check_host(self.name, copies * size)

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
                    f"{self.name} is damaged, or is not compressed as its name says ({brief(error)})"
                ) from None

    def read_text(self) -> str:
        """Return the whole text of `text_parts`, with accents composed."""
        return unicodedata.normalize("NFC", "".join(self.text_parts()))

    def text_parts(self, by_line: bool = False) -> Iterator[str]:
        """Yield the file's text in blocks or lines, without a byte-order mark, and with line feeds as line ends."""
        encoding = self.settings.encoding
        try:
            with self._open("rt", encoding) as stream:
                for number, text in enumerate(stream if by_line else iter(lambda: stream.read(_CHUNK_CHARACTERS), "")):
                    if "\0" in text:
                        problem = f"has NUL characters, so it is not text in the {encoding} encoding"
                        break
                    yield text if number else text.removeprefix("\ufeff")
                else:
                    return
        except UnicodeError as error:
            problem = f"is not in the {encoding} encoding ({error})"
        refuse_disguised(self.name, self.path)
        fix = 'Save it as UTF-8, or set data.encoding, such as to "cp1252" or "utf-16".'
        raise InputError(f"{self.name} {problem}. {fix}")
