"""This module loads a text file by characters, and cuts a sequence into windows of a model's context length."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from actbench.config import DataSettings
from actbench.data.dataset import Dataset, Split, TrainingData, fingerprint
from actbench.data.passages import passages, refuse_field
from actbench.data.repeated_text import Repeats, ScoredWindows, Spans, find_repeats, is_within, passage_length
from actbench.data.request import Request
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, Language

_SAMPLE_WINDOWS = 128
NEEDS_CONTEXT = "text needs a language model, which has a `context` argument, such as transformer or llama"
PASSAGES = "contiguous passages of the test text"
_BYTES_PER_CHARACTER = 24
"""The memory that loading needs at its peak, for the text, its code points and indices, the tokens and windows."""


def windows(stream: Split, context: int) -> Split:
    """Cut a stream into windows that do not overlap. The last is padded with positions that are not scored."""
    padding = (0, -len(stream) % context)
    x = np.pad(stream.x.astype(np.int32), padding)
    y = np.pad(stream.y.astype(np.int32), padding, constant_values=UNSCORED)
    x, y = x.reshape(-1, context), y.reshape(-1, context)
    if stream.bytes is None:
        return Split(x, y)
    return Split(x, y, bytes_per_target(np.pad(stream.bytes, padding).reshape(-1, context), y))


def bytes_per_target(sizes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return for each window the mean of `sizes` over its scored targets."""
    scored = y != UNSCORED
    return np.where(scored, sizes, 0).sum(axis=-1) / np.maximum(scored.sum(axis=-1), 1)


@dataclass(frozen=True)
class TextData(TrainingData):
    """Text whose `train` is one stream, in which `y[i]` follows `x[i]`. A training window may start anywhere in it."""

    context: int = 1

    @property
    def in_shape(self) -> tuple[int, ...]:
        return (self.context,)

    @property
    def stride(self) -> int:
        """The number of positions from the start of one training window to that of the next."""
        return 1

    @property
    def n_train(self) -> int:
        return (len(self.train) - self.context) // self.stride + 1

    @property
    def examples_per_epoch(self) -> float:
        """The number of windows that together hold as many tokens as the training text, since windows may overlap."""
        return len(self.train) / self.context

    @functools.cached_property
    def sample(self) -> Split:
        whole = len(self.train) // self.context
        starts = self.context * np.linspace(0, whole - 1, min(_SAMPLE_WINDOWS, whole)).astype(int)
        return Split(*self.read(starts // self.stride))

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y = super().read(indices[..., None] + np.arange(self.context))
        return x.astype(np.int32), y.astype(np.int32)

    def train_windows(self) -> Split:
        """Return the training text cut into windows, as `val` is."""
        return windows(self.train, self.context)

    def gather(self, x: jax.Array, y: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, y = super().gather(x, y, indices[:, None] + jnp.arange(self.context, dtype=indices.dtype)[None])
        return x.astype(jnp.int32), y.astype(jnp.int32)

    def inputs(self, x: jax.Array, augment: Sequence[str] = (), key: jax.Array | None = None) -> jax.Array:
        return x.astype(jnp.int32)


@dataclass(frozen=True)
class TextDataset(Dataset):
    """Text that is modelled by characters. It is loaded with a context of 1, so a split's length is its predictions."""

    streams: Mapping[str, Split] = field(default_factory=dict)
    """The characters of each split, before they are cut into windows."""
    repeats: Mapping[str, Spans] = field(default_factory=dict)
    """The targets of each held-out split that are not scored because they repeat an earlier split."""
    unit = "characters"

    def for_context(self, context: int | None) -> "TextDataset":
        if context is None:
            raise InputError(NEEDS_CONTEXT)
        train = self.streams["train"]
        if not 1 <= context <= len(train):
            raise InputError(f"context={context} does not fit the training text, which allows 1 to {len(train):,}")
        cut = {}
        for name, repeats in self.repeats.items():
            scored = ScoredWindows(repeats, len(self.streams[name]), context)
            cut[name] = windows(self.streams[name], context).take(scored[np.arange(scored.count)])
        training = replace(self.training, val=cut.get("val"), context=context)  # type: ignore[call-arg]
        return replace(self, training=training, test=cut.get("test"))


def load_characters(request: Request) -> Dataset:
    """Load one text by characters, if `data.tokenizer` is `None`. Its splits are consecutive passages."""
    name = request.settings.source
    if request.settings.target:
        raise InputError(f"data.target is set, but {name} is read as running text. Name a table .csv or .tsv.")
    refuse_field(request.settings, name)
    request.check_memory(_BYTES_PER_CHARACTER)
    return characters(request.read_text(), request.settings)


def characters(text: str, settings: DataSettings) -> Dataset:
    """Make a data set of a text's characters, as `load_characters` does of a file's."""
    name, points = settings.source, np.frombuffer(text.encode("utf-32-le"), "<u4")
    spans = passages(settings, len(points))
    end = spans["train"][1]
    counts = np.bincount(points[:end], minlength=int(points.max(initial=0)) + 1)
    vocabulary = np.flatnonzero(counts)
    if len(vocabulary) < 2:
        raise InputError(f"{name} has {len(points):,} characters, and its training part needs two that differ")

    lookup = np.full(len(counts), UNSCORED, np.int16 if len(vocabulary) < 2**15 else np.int32)
    lookup[vocabulary] = np.arange(len(vocabulary))
    targets = lookup[points]
    tokens = np.where(targets == UNSCORED, lookup[counts.argmax()], targets)
    length = passage_length(counts)
    found = find_repeats({split: points[start:end] for split, (start, end) in spans.items()}, length)
    totals = {split: end - start for split, (start, end) in spans.items() if split in found}
    repeats = Repeats(found, totals, length, "characters", settings)
    # A split's first character is predicted from the one before it, so only the file's first is never a target.
    spans["train"] = (1, end)
    streams = {split: Split(tokens[start - 1 : end - 1], targets[start:end]) for split, (start, end) in spans.items()}
    sizes = (1 + np.searchsorted([0x80, 0x800, 0x10000], vocabulary, "right")).astype(np.uint8)
    streams |= {split: replace(stream, bytes=sizes[stream.y]) for split, stream in streams.items() if split != "train"}
    warnings = list(repeats.warnings())
    for split in found:
        stream = streams[split]
        unseen = np.flatnonzero(stream.y == UNSCORED)
        stream.y[is_within(repeats.unscored(split), np.arange(len(stream)))] = UNSCORED
        if (stream.y == UNSCORED).all():
            raise InputError(f"{name}: no character of the {split} text occurs in the training text")
        if len(unseen):
            warnings.append(
                f"{len(unseen):,} of the {len(stream):,} {split} characters, such as "
                f"{chr(points[spans[split][0] + unseen[0]])!r}, are not in the training text, and are not scored."
            )

    task = Language(tuple((counts[vocabulary] / end).tolist()))
    train, test = streams["train"], streams.get("test")
    return TextDataset(
        training=TextData(task, train, None, fingerprint(train, streams.get("val"), settings=task)),
        test=None,
        test_fingerprint=None if test is None else fingerprint(test),
        warnings=tuple(warnings),
        classes=tuple(map(chr, vocabulary)),
        origins={split: f"characters {start + 1:,} to {end:,}" for split, (start, end) in spans.items()},
        split_note=repeats.note(),
        test_unit=PASSAGES,
        streams=streams,
        repeats={split: repeats.unscored(split) for split in found},
    ).for_context(1)
