"""A data set as training and testing receive it."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data.scaling import blocks
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, Task

SAMPLE_SIZE = 512
REVISION = 1
"""Raise this when the same stored arrays would give other results: a change to a task, a batch or an augmentation."""


@dataclass(frozen=True)
class Split:
    """Examples along the first axis, as they are stored: `TrainingData.inputs` makes them ready for a model.

    In streamed data the arrays may stay on disk. They then offer only `len`, `shape`, `dtype` and indexing by rows.
    """

    x: Any
    y: Any
    bytes: Any = None
    """For held-out text, the UTF-8 bytes that each example's scored targets stand for, on average."""

    def __len__(self) -> int:
        return len(self.x)

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + self.y.nbytes

    @property
    def bytes_per_target(self) -> float:
        """The mean over all scored targets of a text's windows."""
        total = count = 0.0
        for rows in blocks(self.y):
            scored = (self.y[rows] != UNSCORED).sum(axis=-1)
            total, count = total + self.bytes[rows] @ scored, count + scored.sum()
        return float(total / count)

    def take(self, rows: np.ndarray) -> "Split":
        """These examples, in memory."""
        return Split(*(None if array is None else np.asarray(array[rows]) for array in (self.x, self.y, self.bytes)))


def fingerprint(*splits: Split | None, settings: object = None) -> str:
    """Sixteen hexadecimal digits that identify the splits' arrays, and `settings` by its repr."""
    digest = hashlib.sha256(repr((REVISION, settings)).encode())
    for split in splits:
        digest.update(b"|")
        for array in () if split is None else (split.x, split.y):
            digest.update(repr((array.dtype.name, array.shape)).encode())
            for rows in blocks(array):
                digest.update(np.ascontiguousarray(array[rows]).data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class TrainingData:
    """All that training may see. It has no test examples."""

    task: Task
    train: Split
    val: Split | None
    fingerprint: str
    """Changes with anything here that could change a run's result, and with nothing else."""
    streamed: bool = field(default=False, kw_only=True)
    """Whether the host reads each batch and sends it over. Otherwise the device holds the splits. Batches are equal."""
    computed_order: ClassVar[bool] = False
    """Whether batches follow `permutation.permuted`, and not a shuffled array of all indices."""

    @property
    def in_shape(self) -> tuple[int, ...]:
        """One example's shape as a model receives it. Channels come last."""
        return self.train.x.shape[1:]

    @property
    def n_train(self) -> int:
        """`gather` and `read` take indices below this."""
        return len(self.train)

    @property
    def examples_per_epoch(self) -> float:
        """The examples that one pass over the training split takes."""
        return len(self.train)

    @functools.cached_property
    def sample(self) -> Split:
        """Fixed training examples, laid out like `val`, on which the training loss and the probes are measured."""
        rows = np.linspace(0, len(self.train) - 1, min(SAMPLE_SIZE, len(self.train))).astype(int)
        return self.train.take(rows)

    @property
    def resident_bytes(self) -> int:
        """What the device holds of the data during training."""
        return 0 if self.streamed else sum(split.nbytes for split in (self.train, self.val) if split)

    def val_subset(self, most: int | None) -> Split | None:
        """At most so many validation examples, drawn at random and the same for every arm and seed."""
        if self.val is None or most is None or most >= len(self.val):
            return self.val
        if most not in self._val_subsets:
            rows = np.sort(np.random.default_rng(0).choice(len(self.val), most, replace=False))
            self._val_subsets[most] = self.val.take(rows)
        return self._val_subsets[most]

    @functools.cached_property
    def _val_subsets(self) -> dict[int, Split]:
        return {}

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """On the host, the training examples that `gather` gives. `indices` may have any shape."""
        return np.asarray(self.train.x[indices]), np.asarray(self.train.y[indices])

    def gather(self, x: jax.Array, y: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A batch, laid out like `val`, from the device's copy of `train`."""
        return x.at[indices].get(mode="promise_in_bounds"), y.at[indices].get(mode="promise_in_bounds")

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        """A batch as a model receives it: float32, or integer tokens. `key` seeds the augmentations."""
        return x.astype(jnp.float32)

    def check_augment(self, augment: Sequence[str]) -> None:
        """Refuse augmentations that do not suit this data."""
        if augment:
            raise InputError(
                f"train.augment: {augment[0]} needs images, and an example here has shape {self.in_shape}. "
                "Empty train.augment."
            )


@dataclass(frozen=True)
class ImageData(TrainingData):
    """Examples of shape (height, width, channels), and each channel's scaling."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        mean, deviation = (np.array(each, np.float32).reshape(1, 1, 1, -1) for each in (self.mean, self.deviation))
        x = (x.astype(jnp.float32) - mean) / deviation
        if not augment:
            return x
        if key is None:
            raise ValueError("augmentation needs a key")
        crop_key, flip_key = jax.random.split(key)
        x = crop(x, crop_key) if "crop" in augment else x
        return flip(x, flip_key) if "flip" in augment else x

    def check_augment(self, augment: Sequence[str]) -> None:
        """Every augmentation suits images."""


def crop(x: jax.Array, key: jax.Array) -> jax.Array:
    """Shift each image by up to an eighth of its shorter side (4 pixels of 32), and fill the gap with zeros."""
    margin = max(1, min(x.shape[1:3]) // 8)
    padded = jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    corners = jax.random.randint(key, (len(x), 2), 0, 2 * margin + 1)

    def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), x.shape[1:])

    return jax.vmap(cut)(padded, corners)


def flip(x: jax.Array, key: jax.Array) -> jax.Array:
    """Mirror each image left to right, with probability one half."""
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)


@dataclass(frozen=True)
class ColumnNote:
    """How one column of the source was understood."""

    name: str
    kind: str
    detail: str = ""


@dataclass(frozen=True)
class Dataset:
    training: TrainingData
    test: Split | None
    test_fingerprint: str | None
    warnings: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """The label, or the character, that each class index stands for."""
    columns: tuple[ColumnNote, ...] = ()
    origins: Mapping[str, str] = field(default_factory=dict)
    """How each split came about, by its name."""
    vocabulary: tuple[str, ...] = ()
    """The spelling of each token, if a Hugging Face tokenizer defines them."""
    tokenizer: str | None = None
    """The tokenizer, in words, if the data has one."""
    unit: ClassVar[str] = "examples"
    """What the length of a split counts, before `for_context` is called."""

    @property
    def splits(self) -> dict[str, Split]:
        """Those of `train`, `val` and `test` that exist."""
        named = {"train": self.training.train, "val": self.training.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    def for_context(self, context: int | None) -> "Dataset":
        """The data as a model with this context length takes it. Only text depends on that."""
        return self
