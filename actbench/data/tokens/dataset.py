"""This module makes a data set from streams of tokens, after one pass over them that checks, counts and hashes them."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.cache import Arrays, once_per_version
from actbench.data.dataset import Dataset, Split, fingerprint
from actbench.data.leaks import PassageSample, duplicates_warning
from actbench.data.text import NEEDS_CONTEXT, TextData, bytes_per_target
from actbench.data.tokens.files import Shard, Stream
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, TextTokens, Tokens

MOST_TOKENS = 2**21
"""The largest vocabulary that is accepted."""
_REVISION = 1
_BLOCK = 2**20
_PASSAGE_NATS = 200
"""The entropy that a passage would have if its tokens were independent. It makes about 30 words, or 64 letters."""
_STOCK_PHRASES = 0.01
"""The share of passages that may recur without a warning."""


@dataclass(frozen=True)
class Rows:
    """An array whose rows are read only when they are indexed."""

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
    """The tokens of one split, with a description of where they came from."""

    tokens: Stream
    origin: str
    sizes: Stream | np.ndarray | None = None
    """The bytes of text that the tokens stand for, if known, as a stream by position or a table by token."""
    sizes_digest: str | None = None


def windows(x: Stream, y: Stream, context: int, sizes: Stream | np.ndarray | None = None) -> Split:
    """Cut streams into windows that do not overlap and are read on demand. The padding of the last is not scored."""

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
    """Tokens whose training windows do not overlap, so that a pass over the data predicts each token once."""

    tokens: Stream = field(kw_only=True)
    """All training tokens, of which `train.x` lacks the last and `train.y` the first."""
    computed_order: ClassVar[bool] = True

    @property
    def stride(self) -> int:
        return self.context

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens = self.tokens.windows(indices.astype(np.int64) * self.context, self.context + 1)
        return tokens[..., :-1], tokens[..., 1:]

    def train_windows(self) -> Split:
        return windows(self.train.x, self.train.y, self.context)


@dataclass(frozen=True)
class TokenDataset(Dataset):
    """A data set of tokens. It is loaded with a context of 1, so a split's length is its number of predictions."""

    parts: Mapping[str, Part] = field(default_factory=dict)
    unit = "tokens"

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
    """Check the tokens of each split, and return their data set.

    `parts` are in the order of train, val and test. Bits per byte are reported if all held-out parts have `sizes`.
    """
    for name, part in parts.items():
        if len(part.tokens) < 2:
            raise InputError(f"{settings.source}: the {name} split ({part.origin}) has fewer than two tokens")
    if tokenizer_size and settings.vocab_size and settings.vocab_size < tokenizer_size:
        raise InputError(
            f"data.vocab_size={settings.vocab_size} is below the {tokenizer_size} tokens of data.tokenizer. "
            "It may only pad a tokenizer's vocabulary."
        )
    authority = f"the tokenizer {settings.tokenizer}" if tokenizer_size else "data.vocab_size"
    streams, vocabulary = {name: part.tokens for name, part in parts.items()}, tokenizer_size or settings.vocab_size
    shards = [(name, shard) for name, stream in streams.items() for shard in stream.shards]
    key = [_REVISION, [(name, shard.start, shard.stop) for name, shard in shards], vocabulary]
    paths = [shard.path for _, shard in shards]
    found = once_per_version("survey", paths, key, lambda: _surveyed(streams, vocabulary, authority))
    counts, warnings = found["counts"], found["warnings"].tolist()
    if np.count_nonzero(counts) < 2:
        raise InputError(f"{settings.source}: all training tokens are the same, so there is nothing to learn")
    size = settings.vocab_size or tokenizer_size or len(counts)
    if not vocabulary:
        warnings.append(
            f"The vocabulary is taken to have {size:,} tokens, one more than the highest in {settings.source}. "
            "Set data.vocab_size to confirm it, or data.tokenizer, which also gives bits per byte."
        )
    # Half a count for every token keeps the constant predictor's loss finite on those that training lacks.
    counts = np.pad(counts, (0, size - len(counts))) + 0.5
    knows_bytes = all(part.sizes is not None for name, part in parts.items() if name != "train")
    task = (TextTokens if knows_bytes else Tokens)(tuple((counts / counts.sum()).tolist()))
    digests = dict(zip(parts, found["digests"].tolist(), strict=True))

    def identity(*names: str) -> str:
        contents = [(digests[name], parts[name].sizes_digest) for name in names if name in parts]
        return fingerprint(settings=("tokens", size, contents))

    train = streams["train"]
    return TokenDataset(
        training=TokenData(
            task, Split(train[:-1], train[1:]), None, identity("train", "val"), streamed=True, tokens=train
        ),
        test=None,
        test_fingerprint=identity("test") if "test" in parts else None,
        warnings=tuple(warnings),
        origins={name: part.origin for name, part in parts.items()},
        parts=parts,
    ).for_context(1)


def _surveyed(streams: Mapping[str, Stream], vocabulary: int | None, authority: str) -> Arrays:
    """Return each split's `digests`, the training `counts` up to the highest token, and `warnings` of shared passages.

    A digest depends on the tokens alone, and not on their dtype or on how files divide them. A token that is not below
    `vocabulary` is refused, and the message names `authority` as the source of that limit.
    """
    length = _passage_length(streams["train"])
    sampled = {
        name: stream.windows(*PassageSample.positions(len(stream), length))
        for name, stream in streams.items()
        if name != "train" and len(stream) >= length
    }
    counts, digests, warnings = np.zeros(vocabulary or MOST_TOKENS, np.int64), [], []
    highest = 0
    for split, stream in streams.items():
        sampled.pop(split, None)
        samples = {name: PassageSample(windows, length) for name, windows in sampled.items()}
        digest, blocks = hashlib.sha256(), stream.blocks(_BLOCK // length * length)
        work = f"checking the {split} tokens"
        for shard, position, block in activity.weighed(work, blocks, lambda item: len(item[2]), len(stream)):
            highest = max(highest, _highest(shard, position, block, vocabulary, authority))
            tokens = block.astype("<u4")
            digest.update(tokens.data)
            if split == "train":
                own = np.bincount(tokens)
                counts[: len(own)] += own
            for sample in samples.values():
                sample.look_in(tokens)
        digests.append(digest.hexdigest())
        for name, sample in samples.items():
            if (share := sample.share) > _STOCK_PHRASES:
                what = f"About {share:.0%} of the {name} passages repeat {length} or more tokens of the {split} split"
                warnings.append(duplicates_warning(what, name))
    return {"digests": np.array(digests), "counts": counts[: highest + 1], "warnings": np.array(warnings, str)}


def _highest(shard: Shard, position: int, block: np.ndarray, vocabulary: int | None, authority: str) -> int:
    """Return the highest token of a block, and refuse one that is negative or beyond the vocabulary."""
    lowest, highest, limit = int(block.min()), int(block.max()), vocabulary or MOST_TOKENS
    if lowest >= 0 and highest < limit:
        return highest
    index = int(block.argmin() if lowest < 0 else block.argmax())
    place = f"{shard.name} has the token {int(block[index])} at position {position + index:,}"
    if lowest < 0:
        raise InputError(f"{place}, and no token is negative. Remove any padding, and check the integer type.")
    bound = f"the vocabulary of {limit} that {authority} gives" if vocabulary else f"the largest vocabulary, {limit}"
    raise InputError(f"{place}, beyond {bound}. Check the vocabulary, and that the file holds {shard.dtype.name}.")


def _passage_length(train: Stream) -> int:
    counts = np.unique(train.shards[0].read(0, 2**16), return_counts=True)[1]
    shares = counts / counts.sum()
    return min(1024, max(32, math.ceil(_PASSAGE_NATS / max(-float(shares @ np.log(shares)), 0.1))))
