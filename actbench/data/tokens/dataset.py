"""Streams of tokens as a data set, whose windows are read when a batch needs them."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from actbench.config import DataSettings
from actbench.data.dataset import Dataset, Split, fingerprint
from actbench.data.tokens.shards import Stream
from actbench.data.tokens.survey import survey
from actbench.data.windows import NEEDS_CONTEXT, SAMPLE_WINDOWS, TextData, bytes_per_target
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, TextTokens, Tokens


@dataclass(frozen=True)
class Rows:
    """An array whose rows are made when they are indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: int | slice | np.ndarray) -> np.ndarray:
        chosen = range(len(self))[rows] if isinstance(rows, int | slice) else rows
        return self.read(np.asarray(chosen, np.int64))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclass(frozen=True)
class Part:
    """The tokens of one split."""

    tokens: Stream
    origin: str
    sizes: Stream | np.ndarray | None = None
    """The bytes of text that its tokens stand for, if they are known: one for each position, or a table by token."""
    sizes_digest: str | None = None


def windows(x: Stream, y: Stream, context: int, sizes: Stream | np.ndarray | None = None) -> Split:
    """Windows that do not overlap and hold every target once. The last is padded with positions that are not scored."""

    def targets(rows: np.ndarray) -> np.ndarray:
        is_inside = (rows[..., None] * context + np.arange(context)) < len(y)
        return np.where(is_inside, y.windows(rows * context, context), np.int32(UNSCORED))

    def mean_sizes(known: Stream | np.ndarray, rows: np.ndarray) -> np.ndarray:
        tokens = targets(rows)
        found = known.windows(rows * context + 1, context) if isinstance(known, Stream) else known[tokens]
        return bytes_per_target(found, tokens)

    shape = (-(-len(y) // context), context)
    return Split(
        Rows(shape, x.dtype, lambda rows: x.windows(rows * context, context)),
        Rows(shape, y.dtype, targets),
        None if sizes is None else Rows(shape[:1], np.dtype(float), functools.partial(mean_sizes, sizes)),
    )


@dataclass(frozen=True)
class TokenData(TextData):
    """Training windows do not overlap, so a pass over the data predicts each token once."""

    tokens: Stream = field(kw_only=True)
    """All training tokens, of which `train.x` lacks the last and `train.y` the first."""
    computed_order: ClassVar[bool] = True

    @property
    def n_train(self) -> int:
        return len(self.train) // self.context

    @functools.cached_property
    def sample(self) -> Split:
        return Split(*self.read(np.linspace(0, self.n_train - 1, min(SAMPLE_WINDOWS, self.n_train)).astype(np.int64)))

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens = self.tokens.windows(indices.astype(np.int64) * self.context, self.context + 1)
        return tokens[..., :-1], tokens[..., 1:]

    def train_windows(self) -> Split:
        return windows(self.train.x, self.train.y, self.context)


@dataclass(frozen=True)
class TokenDataset(Dataset):
    """As loaded, it has a context of 1, so the length of a split is its number of predictions."""

    parts: Mapping[str, Part] = field(default_factory=dict)
    tokenizer: str | None = None
    """The tokenizer, in words."""

    def for_context(self, context: int | None) -> "TokenDataset":
        if context is None:
            raise InputError(NEEDS_CONTEXT)
        for name, part in self.parts.items():
            if len(part.tokens) <= context:
                more = "give more data" if name == "train" else f"give more data, or raise data.{name}_fraction"
                raise InputError(
                    f"the {name} split ({part.origin}) has {len(part.tokens):,} tokens, and is too short for "
                    f"context={context}, which needs {context + 1:,}. Shorten the context, or {more}."
                )
        cut = {
            name: windows(part.tokens[:-1], part.tokens[1:], context, part.sizes) for name, part in self.parts.items()
        }
        training = replace(self.training, val=cut.get("val"), context=context)  # type: ignore[call-arg]
        return replace(self, training=training, test=cut.get("test"))


def token_dataset(parts: Mapping[str, Part], settings: DataSettings, tokenizer_size: int | None) -> TokenDataset:
    """`parts` are in the order of train, val and test. Bits per byte are reported if all held-out ones have `sizes`."""
    for name, part in parts.items():
        if len(part.tokens) < 2:
            raise InputError(f"{settings.source}: the {name} split ({part.origin}) has fewer than two tokens")
    if tokenizer_size and settings.vocab_size and settings.vocab_size < tokenizer_size:
        raise InputError(
            f"data.vocab_size={settings.vocab_size} is below the {tokenizer_size} tokens of data.tokenizer. "
            "It may only pad a tokenizer's vocabulary."
        )
    authority = f"the tokenizer {settings.tokenizer}" if tokenizer_size else "data.vocab_size"
    found = survey(
        {name: part.tokens for name, part in parts.items()}, tokenizer_size or settings.vocab_size, authority
    )
    if np.count_nonzero(found.counts) < 2:
        raise InputError(f"{settings.source}: all training tokens are the same, so there is nothing to learn")
    size, warnings = settings.vocab_size or tokenizer_size or len(found.counts), found.warnings
    if not (settings.vocab_size or tokenizer_size):
        warnings += (
            f"The vocabulary is taken to have {size:,} tokens, one more than the highest in {settings.source}. "
            "Set data.vocab_size to confirm it, or data.tokenizer, which also gives bits per byte.",
        )
    # Half a count for every token keeps the constant predictor's loss finite on those that training lacks.
    counts = np.pad(found.counts, (0, size - len(found.counts))) + 0.5
    knows_bytes = all(part.sizes is not None for name, part in parts.items() if name != "train")
    task = (TextTokens if knows_bytes else Tokens)(tuple((counts / counts.sum()).tolist()))

    def identity(*names: str) -> str:
        contents = [(found.digests[name], parts[name].sizes_digest) for name in names if name in parts]
        return fingerprint(settings=("tokens", size, contents))

    train = parts["train"].tokens
    return TokenDataset(
        training=TokenData(
            task, Split(train[:-1], train[1:]), None, identity("train", "val"), streamed=True, tokens=train
        ),
        test=None,
        test_fingerprint=identity("test") if "test" in parts else None,
        warnings=warnings,
        origins={name: part.origin for name, part in parts.items()},
        parts=parts,
    ).for_context(1)
