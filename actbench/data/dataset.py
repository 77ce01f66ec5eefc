"""A data set as training and testing receive it."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from actbench.errors import InputError
from actbench.tasks.heads import Task

SAMPLE_SIZE = 512
REVISION = 1
"""Raise this when the same stored arrays would give other results: a change to a task, a batch or an augmentation."""


@dataclass(frozen=True)
class Split:
    """Examples along the first axis, as they are stored: `TrainingData.inputs` makes them ready for a model."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.x)


def fingerprint(*splits: Split | None, settings: object = None) -> str:
    """Sixteen hexadecimal digits that identify the splits' arrays, and `settings` by its repr."""
    digest = hashlib.sha256(repr((REVISION, settings)).encode())
    for split in splits:
        digest.update(b"|")
        for array in () if split is None else (split.x, split.y):
            digest.update(repr((array.dtype.name, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class TrainingData:
    """All that training may see. It has no test examples."""

    task: Task
    train: Split
    val: Split | None
    fingerprint: str
    """Changes with anything here that could change a run's result, and with nothing else."""

    @property
    def in_shape(self) -> tuple[int, ...]:
        """One example's shape as a model receives it. Channels come last."""
        return self.train.x.shape[1:]

    @property
    def n_train(self) -> int:
        """`gather` takes indices below this."""
        return len(self.train)

    @property
    def examples_per_epoch(self) -> float:
        """The examples that one pass over the training split takes."""
        return len(self.train)

    @functools.cached_property
    def sample(self) -> Split:
        """Fixed training examples, laid out like `val`, on which the training loss and the probes are measured."""
        rows = np.linspace(0, len(self.train) - 1, min(SAMPLE_SIZE, len(self.train))).astype(int)
        return Split(self.train.x[rows], self.train.y[rows])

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

    @property
    def splits(self) -> dict[str, Split]:
        """Those of `train`, `val` and `test` that exist."""
        named = {"train": self.training.train, "val": self.training.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    def for_context(self, context: int | None) -> "Dataset":
        """The data as a model with this context length takes it. Only text depends on that."""
        return self
