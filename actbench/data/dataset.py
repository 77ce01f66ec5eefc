"""A `Dataset` is what every loader returns. Training receives only its `TrainingData`, which has no test examples."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data.scaling import blocks
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, Regression, Task

SAMPLE_SIZE = 512
REVISION = 1
"""Part of every fingerprint.

Increase it when a change to a task, a batch or an augmentation makes the same stored arrays give other results.
"""


@dataclass(frozen=True)
class Split:
    """The examples of one split as they are stored, which `TrainingData.inputs` makes ready for a model.

    In streamed data the arrays may stay on disk. They then offer only `len`, `shape`, `dtype` and indexing by rows.

    Attributes:
        x: The inputs, of shape (examples, ...), with channels last.
        y: The targets. Class indices have shape (examples,), soft labels (examples, classes), a regression's targets
            (examples, outputs), and held-out text (examples, context).
        bytes: For held-out text, the mean number of UTF-8 bytes that a scored target stands for, of shape (examples,).
    """

    x: Any
    y: Any
    bytes: Any = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + self.y.nbytes

    @property
    def bytes_per_target(self) -> float:
        """The mean number of bytes that a scored target stands for, over all windows of a text."""
        total = count = 0.0
        for rows in blocks(self.y):
            scored = (self.y[rows] != UNSCORED).sum(axis=-1)
            total, count = total + self.bytes[rows] @ scored, count + scored.sum()
        return float(total / count)

    def take(self, rows: np.ndarray) -> "Split":
        """Return the examples at these rows, read into memory."""
        return Split(*(None if array is None else np.asarray(array[rows]) for array in (self.x, self.y, self.bytes)))


def fingerprint(*splits: Split | None, settings: object = None) -> str:
    """Return sixteen hexadecimal digits that identify the splits' arrays and the repr of `settings`.

    Run IDs hash the result, so any change to it makes existing studies train again.
    """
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
    """The task, the training split and the validation split, which are all that training may see."""

    task: Task
    train: Split
    val: Split | None
    fingerprint: str
    """A digest that changes with anything in this data that could change a run's result, and with nothing else."""
    streamed: bool = field(default=False, kw_only=True)
    """Whether the host sends each batch, instead of the device holding the splits. The batches are the same."""
    computed_order: ClassVar[bool] = False
    """Whether batches follow `permutation.permuted`, and not a shuffled array of all indices."""
    _val_subsets: dict[int, Split] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def in_shape(self) -> tuple[int, ...]:
        """One example's shape as a model receives it. Channels come last."""
        return self.train.x.shape[1:]

    @property
    def n_train(self) -> int:
        """The number of training examples, which bounds the indices that `gather` and `read` take."""
        return len(self.train)

    @property
    def examples_per_epoch(self) -> float:
        """The number of examples in one pass over the training split."""
        return len(self.train)

    @functools.cached_property
    def sample(self) -> Split:
        """Fixed training examples, laid out like `val`, on which the training loss and the probes are measured."""
        rows = np.linspace(0, len(self.train) - 1, min(SAMPLE_SIZE, len(self.train))).astype(int)
        return self.train.take(rows)

    @property
    def resident_bytes(self) -> int:
        """The bytes of data that the device holds during training."""
        return 0 if self.streamed else sum(split.nbytes for split in (self.train, self.val) if split)

    def val_subset(self, most: int | None) -> Split | None:
        """Return at most `most` validation examples, drawn at random and the same for every arm and seed."""
        if self.val is None or most is None or most >= len(self.val):
            return self.val
        if most not in self._val_subsets:
            rows = np.sort(np.random.default_rng(0).choice(len(self.val), most, replace=False))
            self._val_subsets[most] = self.val.take(rows)
        return self._val_subsets[most]

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read on the host the training examples that `gather` gives on the device. `indices` may have any shape."""
        return np.asarray(self.train.x[indices]), np.asarray(self.train.y[indices])

    def gather(self, x: jax.Array, y: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Take a batch, laid out like `val`, from the device's copies `x` and `y` of the training split."""
        return x.at[indices].get(mode="promise_in_bounds"), y.at[indices].get(mode="promise_in_bounds")

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        """Convert stored inputs to what a model receives.

        Args:
            x: A batch of stored inputs, of shape (batch, *in_shape).
            augment: The augmentations to apply, as `train.augment` names them.
            key: The random key of the augmentations.

        Returns:
            An array of the same shape, in float32, or in int32 for tokens.
        """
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
    """Images of shape (height, width, channels), which are scaled by channel and augmented a batch at a time."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        mean, deviation = (np.array(each, np.float32).reshape(1, 1, 1, -1) for each in (self.mean, self.deviation))
        if not augment:
            return (x.astype(jnp.float32) - mean) / deviation
        if key is None:
            raise ValueError("augmentation needs a key")
        crop_key, flip_key = jax.random.split(key)
        x = self.inputs(crop(x, crop_key) if "crop_black" in augment else x)
        x = crop(x, crop_key) if "crop" in augment else x
        return flip(x, flip_key) if "flip" in augment else x

    def check_augment(self, augment: Sequence[str]) -> None:
        if {"crop", "crop_black"} <= set(augment):
            raise InputError("train.augment: crop and crop_black are the same shift with another filling. Keep one.")
        if "crop_black" in augment and self.train.x.dtype != np.uint8:
            raise InputError("train.augment: crop_black needs images in uint8, in which 0 is black. Use crop.")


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
    """A description of how one column of a table was read, for `actbench data` to show."""

    name: str
    kind: str
    detail: str = ""


@dataclass(frozen=True)
class Dataset:
    """A data source after it has been checked, split and scaled.

    Attributes:
        training: The task, with the training and validation splits.
        test: The test split, if there is one. A model sees it only after a look is written to the ledger.
        test_fingerprint: The test split's digest, which is no part of a run's ID.
        warnings: Sentences on anything in the data that may make a score mislead.
        classes: The label, or the character, that each class index stands for.
        columns: How each column of a table was read.
        origins: How each split was obtained, in words, by the split's name.
        vocabulary: The spelling of each token, if a Hugging Face tokenizer defines them.
        tokenizer: The tokenizer, in words, if the data has one.
        split_note: How the data was split, in whole sentences. They may name a column, and never quote a cell.
        test_blocks: Each test example's block, numbered from 0, if the examples of a block are not independent.
        test_unit: What the jackknife leaves out of the test split at a time, in words.
    """

    training: TrainingData
    test: Split | None
    test_fingerprint: str | None
    warnings: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    columns: tuple[ColumnNote, ...] = ()
    origins: Mapping[str, str] = field(default_factory=dict)
    vocabulary: tuple[str, ...] = ()
    tokenizer: str | None = None
    split_note: str = ""
    test_blocks: np.ndarray | None = None
    test_unit: str = "test examples"
    unit: ClassVar[str] = "examples"
    """What the length of a split counts, before `for_context` is called."""

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that exist among `train`, `val` and `test`, by name."""
        named = {"train": self.training.train, "val": self.training.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    def for_context(self, context: int | None) -> "Dataset":
        """Return the data cut into windows of a model's context length. Data other than text is returned as it is."""
        return self


def describe(dataset: Dataset, source: str) -> dict[str, Any]:
    """Return what `actbench data` shows, as JSON values. Of the test split it gives only the size.

    Fields:
        source, task, head, metrics: The data's name, its task, a regression's output function, and the task's metrics.
        in_shape, dtype, out_dim: The shape and type of one input, and the number of a model's outputs.
        unit, tokenizer: What the sizes of the splits count, and the tokenizer of a text.
        fingerprint: The digest of the training and validation data that is part of every run ID.
        split, splits: How the splits were chosen, and each one's `name`, `examples` and `origin`.
        classes, targets, columns: Each class's counts, each regression target's range, and how each column was read.
        warnings: What was noticed in the data.
    """
    training, task = dataset.training, dataset.training.task
    seen = {name: split for name, split in dataset.splits.items() if name != "test"}
    counts = {}
    if dataset.classes:
        labels = {name: task.labels(each.y) for name, each in seen.items()}
        counts = {name: np.bincount(y[y >= 0], minlength=len(dataset.classes)) for name, y in labels.items()}
    targets = []
    if isinstance(task, Regression):
        in_units = training.train.y * np.array(task.unit) + np.array(task.offset)
        targets = [{"min": float(y.min()), "mean": float(y.mean()), "max": float(y.max())} for y in in_units.T]
    return {
        "source": source,
        "task": task.name,
        "head": task.head if isinstance(task, Regression) else None,
        "metrics": list(task.metrics),
        "in_shape": None if task.name == "language" else list(training.in_shape),
        "dtype": training.train.x.dtype.name,
        "unit": dataset.unit,
        "tokenizer": dataset.tokenizer,
        "out_dim": task.out_dim,
        "fingerprint": training.fingerprint,
        "split": dataset.split_note,
        "splits": [
            {"name": name, "examples": len(split), "origin": dataset.origins.get(name, "")}
            for name, split in dataset.splits.items()
        ],
        "classes": [
            {"label": label} | {name: int(each[index]) for name, each in counts.items()}
            for index, label in enumerate(dataset.classes)
        ],
        "targets": targets,
        "columns": [asdict(column) for column in dataset.columns],
        "warnings": list(dataset.warnings),
    }
