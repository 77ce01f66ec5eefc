"""A sequence of tokens, cut into windows of a model's context length."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from actbench.data.dataset import Dataset, Split, TrainingData
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED

SAMPLE_WINDOWS = 128
NEEDS_CONTEXT = "text needs a language model, which has a `context` argument, such as transformer or llama"


def windows(stream: Split, context: int) -> Split:
    """Windows that do not overlap and hold every target once. The last is padded with positions that are not scored."""
    padding = (0, -len(stream) % context)
    x = np.pad(stream.x.astype(np.int32), padding)
    y = np.pad(stream.y.astype(np.int32), padding, constant_values=UNSCORED)
    x, y = x.reshape(-1, context), y.reshape(-1, context)
    if stream.bytes is None:
        return Split(x, y)
    return Split(x, y, bytes_per_target(np.pad(stream.bytes, padding).reshape(-1, context), y))


def bytes_per_target(sizes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each window's mean of the `sizes` of its scored targets."""
    scored = y != UNSCORED
    return np.where(scored, sizes, 0).sum(axis=-1) / np.maximum(scored.sum(axis=-1), 1)


@dataclass(frozen=True)
class TextData(TrainingData):
    """`train` is one stream, in which `y[i]` follows `x[i]`. A training window may start anywhere in it."""

    context: int = 1

    @property
    def in_shape(self) -> tuple[int, ...]:
        return (self.context,)

    @property
    def n_train(self) -> int:
        return len(self.train) - self.context + 1

    @property
    def examples_per_epoch(self) -> float:
        """Windows overlap, so an epoch is as many of them as hold the text's number of tokens."""
        return len(self.train) / self.context

    @functools.cached_property
    def sample(self) -> Split:
        whole = len(self.train) // self.context
        starts = self.context * np.linspace(0, whole - 1, min(SAMPLE_WINDOWS, whole)).astype(int)
        return Split(*self.read(starts))

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y = super().read(indices[..., None] + np.arange(self.context))
        return x.astype(np.int32), y.astype(np.int32)

    def train_windows(self) -> Split:
        """The training text, laid out like `val`."""
        return windows(self.train, self.context)

    def gather(self, x: jax.Array, y: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, y = super().gather(x, y, indices[:, None] + jnp.arange(self.context, dtype=indices.dtype)[None])
        return x.astype(jnp.int32), y.astype(jnp.int32)

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        return x.astype(jnp.int32)


@dataclass(frozen=True)
class TextDataset(Dataset):
    """As loaded, it has a context of 1, so the length of a split is its number of predictions."""

    streams: Mapping[str, Split] = field(default_factory=dict)
    """Each split before it is cut into windows."""

    def for_context(self, context: int | None) -> "TextDataset":
        if context is None:
            raise InputError(NEEDS_CONTEXT)
        train = self.streams["train"]
        if not 1 <= context <= len(train):
            raise InputError(f"context={context} does not fit the training text, which allows 1 to {len(train):,}")
        cut = {name: windows(stream, context) for name, stream in self.streams.items() if name != "train"}
        training = replace(self.training, val=cut.get("val"), context=context)  # type: ignore[call-arg]
        return replace(self, training=training, test=cut.get("test"))
