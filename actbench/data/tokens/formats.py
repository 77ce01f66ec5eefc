"""The formats of token files: bare uint16, the headed shards of llm.c and modded-nanogpt, and .npy."""

import math
import tokenize

import numpy as np

from actbench.data.request import npy_header
from actbench.data.tokens.files import File
from actbench.data.tokens.shards import Shard
from actbench.errors import InputError, brief

_HEADER_BYTES = 1024
_HEADERS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""The tokens' type by the magic number and the version: llm.c's shards for GPT-2 and for Llama 3."""
_SIGNATURES = {
    b"\x93NUMPY": "is a .npy file. End its name in .npy.",
    b"PK\x03\x04": "is a zip archive, such as torch.save and numpy.savez write. Write the tokens with numpy.save.",
    b"\x1f\x8b\x08": "is compressed with gzip. Unpack it.",
    b"version https://git-lfs": "is a Git LFS pointer, and not the file that it points to. Download that.",
}
_SAMPLE = 2**16
_AS_NPY = "Save the tokens as a .npy file, which states their type."


def open_shard(file: File) -> Shard:
    """A file's tokens, once its length and its header agree."""
    shard = _npy(file) if file.name.lower().endswith(".npy") else _bin(file)
    if not len(shard):
        raise InputError(f"{file.name} holds no tokens")
    return shard


def _bin(file: File) -> Shard:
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
        _check_length(file, count, np.dtype(dtype), size - _HEADER_BYTES)
        return Shard.of(file.name, file.path, dtype, _HEADER_BYTES)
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
    """What a bare file holds, if its start is plainly not 16-bit tokens."""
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


def _npy(file: File) -> Shard:
    with file.path.open("rb") as stream:
        try:
            shape, is_fortran, dtype = npy_header(stream)
        except (ValueError, tokenize.TokenError) as error:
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
    _check_length(file, math.prod(shape), dtype, file.path.stat().st_size - header_bytes)
    return Shard.of(file.name, file.path, dtype, header_bytes)


def _check_length(file: File, count: int, dtype: np.dtype, size: int) -> None:
    if size == count * dtype.itemsize:
        return
    if count > 0 and size in (2 * count * dtype.itemsize, 4 * count * dtype.itemsize):
        cause = f"Its tokens seem to have another integer width, of {8 * size // count} bits"
    else:
        cause = "It is truncated" if size < count * dtype.itemsize else "It is longer than it should be"
    raise InputError(
        f"{file.name}: its header promises {count:,} {dtype.name} tokens, which take {count * dtype.itemsize:,} bytes, "
        f"and {size:,} bytes follow it. {cause}. Fetch or write it again."
    )
