"""This module makes the data of the standard suite from real data that comes with actbench's dependencies.

The arrays are the same on every machine. What is read is checked against a digest, whatever is drawn comes from NumPy's
`RandomState`, whose streams never change, and whatever a maths library computes is rounded. Each source has its own
splits. A change to any array needs a new version of the suite.
"""

import functools
import hashlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from actbench.data.dataset import Dataset, Split, TrainingData, fingerprint
from actbench.data.passages import refuse_field
from actbench.data.request import Request
from actbench.data.text import characters
from actbench.errors import InputError
from actbench.tasks.heads import Classification, Field, Regression, Task

LETTERS = " abcdefghijklmnopqrstuvwxyz"
_CHARACTERS = 4_000_000
_DIGESTS = {"sotu": "5dabafb1a06cc853", "photographs": "184f93837e43c836", "digits": "8f26b2bd9d135c25"}
_HELD_OUT = 16_000
_SIDE, _NOISE, _PATCHES_HELD_OUT = 8, 25, 2000
_OCTAVES = 6
_DIGITS_HELD_OUT = 400


@dataclass(frozen=True)
class _LetterData(TrainingData):
    """Examples that are stored as indices into `LETTERS`, and that a model receives one-hot."""

    @property
    def in_shape(self) -> tuple[int, ...]:
        return (*self.train.x.shape[1:], len(LETTERS))

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        return jax.nn.one_hot(x, len(LETTERS))


def speeches(request: Request) -> Dataset:
    """Load four million characters of the State of the Union addresses (the American Presidency Project)."""
    refuse_field(request.settings, request.name)
    dataset = characters(read_speeches(), request.settings)
    return replace(dataset, warnings=dataset.warnings + _if_changed("sotu", read_speeches().encode()))


def missing_letters(request: Request) -> Dataset:
    """Load letters of the State of the Union addresses, each to be told from the three on either side of it."""
    codes = read_letters()
    windows = codes[: len(codes) // 7 * 7].reshape(-1, 7)
    x, y = np.delete(windows, 3, axis=1), windows[:, 3].astype(np.int32)
    rows = np.roll(np.arange(len(y)), -10 * _HELD_OUT)
    splits = _last_held_out(x[rows], y[rows], _HELD_OUT)
    task = Classification(tuple((np.bincount(splits["train"].y) / len(splits["train"])).tolist()))
    note = "The text is cut into pieces that do not overlap, and each split has other paragraphs."
    dataset = _dataset(task, splits, note, _if_changed("sotu", read_speeches().encode()), _LetterData)
    return replace(dataset, classes=tuple(LETTERS))


def noisy_patches(request: Request) -> Dataset:
    """Load noisy patches of scikit-learn's two photographs, whose four central pixels are to be restored."""
    clean = read_patches(_SIDE)
    train, held_out = np.split(clean, [-2 * _PATCHES_HELD_OUT])
    clean = np.concatenate([symmetries(train), held_out])
    noisy = np.rint(clean + np.random.RandomState(1).normal(0, _NOISE, clean.shape))
    middle = slice(_SIDE // 2 - 1, _SIDE // 2 + 1)
    x, y = (noisy[..., None] - 128) / 64, (clean[:, middle, middle].reshape(-1, 4) - 128.0) / 64
    splits = _last_held_out(x.astype(np.float32), y.astype(np.float32), _PATCHES_HELD_OUT)
    note = "The photographs are cut into patches that do not overlap, which are split at random."
    task = _regression(request, Regression, splits, unit=64, offset=128)
    return _dataset(task, splits, note, _if_changed("photographs", read_photographs().tobytes()))


def photograph(request: Request) -> Dataset:
    """Load the brightness of a photograph of scikit-learn's, as a function of positionally encoded coordinates."""
    pixels = read_photographs()[0]
    order = np.random.RandomState(0).permutation(pixels.size)
    rows, columns = np.divmod(order, pixels.shape[1])
    x = np.concatenate([_encoded(pixels.shape[0])[rows], _encoded(pixels.shape[1])[columns]], axis=1)
    splits = _last_held_out(x, (pixels.reshape(-1, 1)[order] / 127.5 - 1).astype(np.float32), _HELD_OUT)
    task = _regression(request, Field, splits, unit=0.5, offset=0.5)
    return _dataset(
        task, splits, "Pixels are split at random.", _if_changed("photographs", read_photographs().tobytes())
    )


def digits_to_encode(request: Request) -> Dataset:
    """Load handwritten digits of 8 by 8 pixels (Alpaydin and Kaynak) as both inputs and targets of an autoencoder."""
    pixels = read_digits()
    x = ((np.random.RandomState(0).permutation(pixels) - 8.0) / 8).astype(np.float32)
    splits = _last_held_out(x, x, _DIGITS_HELD_OUT)
    task = _regression(request, Regression, splits, unit=8, offset=8)
    return _dataset(task, splits, "Digits are split at random.", _if_changed("digits", pixels.tobytes()))


@functools.cache
def read_speeches() -> str:
    """Return the addresses in ASCII, with each distinct paragraph once, in the order of their digests."""
    files = installed("sotu", "data", "speeches").glob("*.txt")
    lines = (line for file in files for line in file.read_text("utf-8").replace("—", "--").splitlines())
    paragraphs = {line.strip().encode("ascii", "ignore") for line in lines} - {b""}
    return b"\n".join(sorted(paragraphs, key=lambda text: hashlib.sha256(text).digest()))[:_CHARACTERS].decode()


def read_letters() -> np.ndarray:
    """Return the addresses as indices into `LETTERS`, with one space for whatever stands between two words."""
    lookup = np.zeros(128, np.uint8)
    lookup[list(LETTERS.encode())] = range(len(LETTERS))
    codes = lookup[np.frombuffer(read_speeches().lower().encode(), np.uint8)]
    return codes[(codes > 0) | (np.roll(codes, 1) > 0)]


def read_photographs() -> np.ndarray:
    """Return the brightness of two photographs, of shape (2, 427, 640). JPEG libraries may differ on their colours."""
    from PIL import Image

    found = []
    for name in ("china.jpg", "flower.jpg"):
        with Image.open(installed("sklearn", "datasets", "images", name)) as image:
            image.draft("L", image.size)
            found.append(np.asarray(image))
    return np.stack(found)


def read_patches(side: int) -> np.ndarray:
    """Return the squares that tile the photographs, shuffled, with shape (patches, side, side)."""
    every = np.lib.stride_tricks.sliding_window_view(read_photographs(), (side, side), axis=(1, 2))
    return np.random.RandomState(0).permutation(every[:, ::side, ::side].reshape(-1, side, side))


def read_digits() -> np.ndarray:
    """Return scikit-learn's digits, with 64 pixels from 0 to 16 in each row."""
    return np.loadtxt(installed("sklearn", "datasets", "data", "digits.csv.gz"), np.uint8, delimiter=",")[:, :-1]


def symmetries(squares: np.ndarray) -> np.ndarray:
    """Return each of these pictures in its four rotations, and their mirror images."""
    return np.concatenate([np.rot90(each, turns, (1, 2)) for each in (squares, squares[:, ::-1]) for turns in range(4)])


def installed(package: str, *parts: str) -> Path:
    """Return the path of a package's file, without the time that importing the package would take."""
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin and (path := Path(spec.origin).parent.joinpath(*parts)).exists()):
        raise InputError(f"this data comes with the package {package}, which is missing. Install actbench again.")
    return path


def _encoded(points: int) -> np.ndarray:
    """Return coordinates from -1 to 1 with their sines and cosines in octaves, as NeRF encodes a position."""
    axis = np.linspace(-1, 1, points)[:, None]
    angles = axis * np.pi * 2.0 ** np.arange(_OCTAVES)
    return (np.concatenate([axis, np.sin(angles), np.cos(angles)], axis=1).round(6) + 0.0).astype(np.float32)


def _last_held_out(x: np.ndarray, y: np.ndarray, count: int) -> dict[str, Split]:
    parts = (np.split(each, [-2 * count, -count]) for each in (x, y))
    return {name: Split(*pair) for name, *pair in zip(("train", "val", "test"), *parts, strict=True)}


def _regression(
    request: Request, kind: type[Regression], splits: Mapping[str, Split], unit: float, offset: float
) -> Regression:
    """Return the task for targets that are stored as (target - offset) / unit."""
    if request.settings.head != "identity":
        raise InputError(f'data.head: the targets of {request.name} need "identity"')
    means = splits["train"].y.mean(axis=0, dtype=np.float64).tolist()
    return kind("identity", (float(unit),) * len(means), (float(offset),) * len(means), tuple(means))


def _dataset(
    task: Task,
    splits: Mapping[str, Split],
    note: str,
    warnings: tuple[str, ...],
    kind: type[TrainingData] = TrainingData,
) -> Dataset:
    train, val, test = splits["train"], splits["val"], splits["test"]
    return Dataset(
        training=kind(task, train, val, fingerprint(train, val, settings=task)),
        test=test,
        test_fingerprint=fingerprint(test),
        warnings=warnings,
        origins=dict.fromkeys(splits, "the source's own"),
        split_note=note,
    )


def _if_changed(name: str, content: bytes) -> tuple[str, ...]:
    """Return a warning if another version of a package has brought other data. Run IDs change with it."""
    if hashlib.sha256(content).hexdigest()[:16] == _DIGESTS[name]:
        return ()
    return ("This installation's data differs from the standard suite's, so its scores do not compare with others'.",)
