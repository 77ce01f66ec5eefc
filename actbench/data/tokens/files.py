"""This module finds the files that a source names, checks those of tokens, and maps them as one sequence."""

import functools
import glob
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from actbench.data.request import Request, npy_header, text_suffixes
from actbench.data.splits import SPLIT_NAMES, fractions
from actbench.errors import InputError, brief

TOKEN_SUFFIXES = (".bin", ".npy")
LINES_SUFFIXES = text_suffixes(".jsonl", ".ndjson")
TEXT_SUFFIXES = (*text_suffixes(".txt"), *LINES_SUFFIXES, ".parquet")
JSON_SUFFIXES = text_suffixes(".json")
_PROSE_SUFFIXES = text_suffixes(".md", ".text")
_ON_REQUEST = (*JSON_SUFFIXES, *_PROSE_SUFFIXES)
"""Files of these types are read only if a name or a glob asks for them. In a folder they are taken for metadata."""
_MOST_MAPPED = 128
"""The most files that stay mapped. Each holds a file descriptor, and some systems allow a process only 256."""
_HEADER_BYTES = 1024
_HEADERS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""The dtype of the tokens, by a header's magic number and version. These are llm.c's shards for GPT-2 and Llama 3."""
_SIGNATURES = {
    b"\x93NUMPY": "is a .npy file. End its name in .npy.",
    b"PK\x03\x04": "is a zip archive, such as torch.save and numpy.savez write. Write the tokens with numpy.save.",
    b"\x1f\x8b\x08": "is compressed with gzip. Unpack it.",
    b"version https://git-lfs": "is a Git LFS pointer, and not the file that it points to. Download that.",
}
_SAMPLE = 2**16
_AS_NPY = "Save the tokens as a .npy file, which states their type."

Files = dict[str, list[Request]]
"""The files of each split. `train` is always present, and a wanted split that is absent is drawn from it."""


def _is_glob(request: Request) -> bool:
    return bool(re.search(r"[*?[]", request.settings.source)) and not os.path.exists(request.path)  # noqa: PTH110


def is_token_source(request: Request) -> bool:
    """Return whether `load_tokens` should take a source that its suffix alone does not send there.

    That holds for a folder or a glob, for Markdown, for a .parquet file with a column of text and no target, and
    for any other file of text if the settings ask for tokens.
    """
    settings, suffix = request.settings, request.suffix
    if settings.target is not None or settings.task not in (None, "language"):
        return False
    if os.path.isdir(request.path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return not any(request.path.glob("**/dataset_info.json")) and bool(_readable(listed_files(request), request))
    if settings.source.endswith(")"):
        return False
    if _is_glob(request):
        return True
    if suffix not in (*TEXT_SUFFIXES, *_ON_REQUEST) or not request.path.is_file():
        return False
    if settings.tokenizer is not None or suffix in _PROSE_SUFFIXES:
        return True
    return suffix == ".parquet" and (settings.task == "language" or _has_text_column(request))


def _has_text_column(request: Request) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return request.settings.text_field in pq.read_schema(request.path).names
    except (pa.ArrowException, OSError):
        return False  # The loader of tables says what is wrong with the file.


def find_files(request: Request) -> tuple[Files, list[str]]:
    """Return the files of a source, sorted into splits by their names, and warnings."""
    source, listed = request.settings.source, listed_files(request)
    files = _readable(listed, request)
    if not files:
        raise InputError(
            f"data.source: no file of tokens or text matches {request.path}. Paths are relative to the config file."
        )
    common = Path(os.path.commonpath([file.path.parent for file in files]))
    named: dict[str | None, list[Request]] = {}
    for file in files:
        named.setdefault(_role(file, common), []).append(file)
    warnings, others = [], named.pop(None, [])
    if files[0].suffix not in TOKEN_SUFFIXES and len(files) < len(listed):
        read = {file.name for file in files}
        unread = sorted((file for file in listed if file.name not in read), key=lambda file: file.name)
        warnings.append(f"These files are not read, because of their type: {listing(unread)}.")
    if len(files) == 1:
        warning = f"{files[0].name} is named as held-out data, but it is the only file, so most of it is trained on."
        return {"train": files}, [*warnings, warning] if named.keys() & {"val", "test"} else warnings
    if "train" in named and others:
        warnings.append(f"These files are not named as train, validation or test, and are not used: {listing(others)}.")
    elif others:
        warnings += [
            f"By their names, these files are the {role} split: {listing(own)}." for role, own in named.items()
        ]
        named["train"] = others
    if "train" not in named:
        raise InputError(f"{source} has only files named as validation or test data, and none to train on")
    wanted = ("train", *reversed(fractions(request.settings)))
    return {split: named[split] for split in wanted if split in named}, warnings


def listing(files: list[Request]) -> str:
    """Name a few files, for a message."""
    names = [Path(file.name).name for file in files]
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more files"


def listed_files(request: Request) -> list[Request]:
    """Return all files of the source but hidden ones, ordered by the numbers in their names."""
    source = request.settings.source
    if _is_glob(request):
        pattern = source
    elif request.path.is_dir():
        pattern = f"{glob.escape(source.rstrip('/'))}/**/*"
    else:
        return [request]
    names = glob.glob(os.path.expanduser(pattern), root_dir=request.root, recursive=True)  # noqa: PTH111, PTH207
    files = [Request(request.settings, request.root, name) for name in sorted(set(names), key=_by_numbers)]
    return [file for file in files if not file.path.is_dir()]


def _readable(files: list[Request], request: Request) -> list[Request]:
    """Return the token files, or the text files if there are none, since tokens may lie beside their text."""
    texts = TEXT_SUFFIXES + (_ON_REQUEST if request.suffix in _ON_REQUEST else ())
    tokens = [file for file in files if file.suffix in TOKEN_SUFFIXES]
    return tokens or [file for file in files if file.suffix in texts]


def _by_numbers(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def _role(file: Request, common: Path) -> str | None:
    """Return the split that is a word of the file's name, or else of its nearest folder below `common`, or None."""
    for part in reversed(file.path.relative_to(common).parts):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower())
        roles = [role for role, names in SPLIT_NAMES.items() if set(names) & set(words)]
        if len(roles) > 1:
            raise InputError(f"{file.name} is named as both {roles[0]} and {roles[1]} data. Rename it.")
        if roles:
            return roles[0]
    return None


@dataclass(frozen=True)
class Shard:
    """The numbers from position `start` to `stop` of one file."""

    name: str
    path: Path
    version: tuple[int, int]
    """The file's size and time when it was opened."""
    dtype: np.dtype
    header_bytes: int
    start: int
    stop: int
    row: int | None = None
    """The length of a row, if the file states that it has rows."""

    @classmethod
    def of(cls, name: str, path: Path, dtype: np.dtype | str, header_bytes: int = 0) -> "Shard":
        """Return the shard of all numbers after the file's header."""
        version, dtype = _version(path), np.dtype(dtype)
        return cls(name, path, version, dtype, header_bytes, 0, (version[0] - header_bytes) // dtype.itemsize)

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, start: int, count: int) -> np.ndarray:
        """Copy up to `count` numbers from `start` on. Unlike a mapping, this lets the system read ahead."""
        return np.fromfile(self.path, self.dtype, min(count, len(self) - start), offset=self.offset(start))

    def mapped(self) -> np.ndarray:
        if _version(self.path) != self.version:
            raise InputError(f"{self.name} has changed while it was in use. Run the command again.")
        return np.frombuffer(_mapping(self.path, self.version), self.dtype, len(self), self.offset(0))

    def offset(self, position: int) -> int:
        """Return the byte of the file at which the number at this position begins."""
        return self.header_bytes + (self.start + position) * self.dtype.itemsize


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@functools.lru_cache(maxsize=_MOST_MAPPED)
def _mapping(path: Path, version: tuple[int, int]) -> mmap.mmap:
    with path.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)  # Otherwise the disk reads far more than a window for each one.
    return mapping


class Stream:
    """Shards joined into one sequence. A slice of a stream is another stream, and reads nothing."""

    ndim = 1
    dtype = np.dtype(np.int32)

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = tuple(shard for shard in shards if len(shard))
        self._bounds = np.cumsum([0, *map(len, self.shards)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def nbytes(self) -> int:
        return sum(len(shard) * shard.dtype.itemsize for shard in self.shards)

    def __getitem__(self, span: slice) -> "Stream":
        start, stop, _ = span.indices(len(self))
        parts = []
        for shard, first in zip(self.shards, self._bounds.tolist(), strict=False):
            low, high = max(start - first, 0), min(stop - first, len(shard))
            if low < high:
                parts.append(replace(shard, start=shard.start + low, stop=shard.start + high))
        return Stream(parts)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        """Read the whole stream."""
        return np.concatenate([shard.read(0, len(shard)).astype(dtype or self.dtype) for shard in self.shards])

    def blocks(self, size: int) -> Iterator[tuple[Shard, int, np.ndarray]]:
        """Yield the whole stream in blocks, each with its shard and its position in that shard's file."""
        for shard in self.shards:
            for start in range(0, len(shard), size):
                yield shard, shard.start + start, shard.read(start, size)

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Return `length` numbers from each start, of shape (*starts.shape, length), with zeros past the end."""
        flat = starts.ravel().astype(np.int64)
        found = np.zeros((len(flat), length), self.dtype)
        owners = np.searchsorted(self._bounds, flat, "right") - 1
        is_inside = flat + length <= self._bounds[owners + 1]
        for owner in np.unique(owners[is_inside]):
            rows = np.flatnonzero(is_inside & (owners == owner))
            found[rows] = sliding_window_view(self.shards[owner].mapped(), length)[flat[rows] - self._bounds[owner]]
        for row in np.flatnonzero(~is_inside):
            across = np.concatenate([shard.mapped() for shard in self[flat[row] : flat[row] + length].shards])
            found[row, : len(across)] = across
        return found.reshape(*starts.shape, length)


def open_shard(file: Request, vocabulary: int | None = None) -> Shard:
    """Return the shard of a file's tokens, after checking its length, its header, and that its type holds them."""
    shard = _npy(file) if file.name.lower().endswith(".npy") else _bin(file)
    if not len(shard):
        raise InputError(f"{file.name} holds no tokens")
    if vocabulary and vocabulary - 1 > (most := np.iinfo(shard.dtype).max):
        raise InputError(
            f"{file.name} holds {shard.dtype.name}, which ends at {most:,}, and the vocabulary has {vocabulary:,} "
            "tokens. So the higher ones wrapped around into other tokens when it was written. Tokenise the text again, "
            "and save the tokens as uint32 in a .npy file, or give the text itself as data.source."
        )
    return shard


def _bin(file: Request) -> Shard:
    size = file.path.stat().st_size
    with file.path.open("rb") as stream:
        start = stream.read(_HEADER_BYTES)
    for signature, problem in _SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"{file.name} {problem}")
    words = np.frombuffer(start.ljust(_HEADER_BYTES, b"\0"), "<i4")
    magic, version, count = words[:3].tolist()
    is_headed = magic in {known for known, _ in _HEADERS}
    if is_headed and size < _HEADER_BYTES:
        raise InputError(f"{file.name} is truncated: it ends within its header, after {size:,} bytes. Fetch it again.")
    if dtype := _HEADERS.get((magic, version)):
        return _after_header(file, _HEADER_BYTES, count, np.dtype(dtype))
    if is_headed or (size > _HEADER_BYTES and count > 0 and not words[3:].any()):
        known = " and ".join(f"{magic} with version {version}" for magic, version in _HEADERS)
        raise InputError(
            f"{file.name} has a header with the magic number {magic} and version {version}. Only {known} are read."
        )
    if size % 2:
        raise InputError(
            f"{file.name} has an odd number of bytes ({size:,}), and a bare .bin holds 16-bit tokens. It is truncated, "
            f"or has another integer width. {_AS_NPY}"
        )
    shard = Shard.of(file.name, file.path, "<u2")
    if width := _other_width(shard.read(0, _SAMPLE)):
        raise InputError(
            f"{file.name} seems to hold {width}, and a bare .bin is read as little-endian uint16 tokens. "
            f"Write that integer width, or name a file of text .txt. {_AS_NPY}"
        )
    return shard


def _other_width(tokens: np.ndarray) -> str | None:
    """Say what a file without a header holds if its start is plainly not 16-bit tokens, or return None."""
    if len(tokens) < 32:
        return None
    even, odd = tokens[::2], tokens[1::2]
    # The upper half of a wider token is 0, or little more in the largest vocabularies.
    if (not odd.any() and even.any()) or odd.max() < 8 <= np.quantile(even, 0.9) / 8:
        return f"{32 if tokens[2::4].any() else 64}-bit integers"
    # The two bytes of a token have different distributions, unless both are uniform. Neighbouring bytes have the same.
    tokens = tokens[(tokens != 0) & (tokens != 2**16 - 1)]
    if len(tokens) < 512 or tokens.min() == tokens.max():
        return None
    low, high = (np.bincount(half, minlength=256) / len(tokens) for half in (tokens & 255, tokens >> 8))
    noise = np.sqrt((low + high) / len(tokens)).sum()
    is_alike = np.abs(low - high).sum() < 0.05 + 1.2 * noise
    return "8-bit integers or text" if is_alike and np.abs(low - 1 / 256).sum() > 0.2 + noise else None


def _npy(file: Request) -> Shard:
    with file.path.open("rb") as stream:
        try:
            shape, is_fortran, dtype = npy_header(stream)
        except ValueError as error:
            raise InputError(
                f"{file.name} is not a readable .npy file ({brief(error)}). Write it with numpy.save."
            ) from None
        header_bytes = stream.tell()
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        found = "pickled Python objects, which are never loaded" if dtype.hasobject else f"{dtype} of shape {shape}"
        raise InputError(
            f"{file.name} holds one array, of {found}. Tokens are integers, in one sequence or in rows. "
            "For inputs with targets, save the arrays x and y in an .npz."
        )
    if is_fortran and len(shape) == 2 and min(shape) > 1:
        raise InputError(f"{file.name} stores its rows in Fortran order. Save numpy.ascontiguousarray(tokens).")
    shard = _after_header(file, header_bytes, math.prod(shape), dtype)
    return replace(shard, row=shape[1]) if len(shape) == 2 and shape[1] > 1 else shard


def _after_header(file: Request, header_bytes: int, count: int, dtype: np.dtype) -> Shard:
    """Return the shard of the `count` tokens that a header promises, and refuse a file of another length."""
    size = file.path.stat().st_size - header_bytes
    if size == count * dtype.itemsize:
        return Shard.of(file.name, file.path, dtype, header_bytes)
    if count > 0 and size in (2 * count * dtype.itemsize, 4 * count * dtype.itemsize):
        cause = f"Its tokens seem to have another integer width, of {8 * size // count} bits"
    else:
        cause = "It is truncated" if size < count * dtype.itemsize else "It is longer than it should be"
    raise InputError(
        f"{file.name}: its header promises {count:,} {dtype.name} tokens, which take {count * dtype.itemsize:,} bytes, "
        f"and {size:,} bytes follow it. {cause}. Fetch or write it again."
    )
