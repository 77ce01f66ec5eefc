"""This module makes a data set from streams of tokens, after one pass over them that checks, counts and hashes them."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.cache import Arrays, once_per_version
from actbench.data.dataset import Dataset, Split, fingerprint
from actbench.data.repeated_text import (
    NO_SPANS,
    Repeats,
    ScoredWindows,
    Spans,
    find_repeats,
    is_within,
    passage_length,
    size_of,
)
from actbench.data.text import NEEDS_CONTEXT, PASSAGES, TextData, bytes_per_target
from actbench.data.tokenizers import Tokenizer
from actbench.data.tokens.files import Shard, Stream
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, TextTokens, Tokens

MOST_TOKENS = 2**21
"""The largest vocabulary that is accepted."""
_REVISION = 2
_BLOCK = 2**20
_SAMPLED = 2**22
"""Where repeats are scored and only draw a warning, they are looked for in this many tokens of a held-out split."""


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
    is_drawn: bool = False
    """Whether a fraction made the split, which has no files of its own."""
    groups: np.ndarray | None = None
    """The position at which each group of documents starts, if they have groups."""
    repeats: Spans = field(default_factory=lambda: NO_SPANS)
    """The targets that are not scored. The target at position i is the token at i + 1."""

    def windows(self, context: int) -> Split:
        """Cut the tokens into windows that do not overlap and are read on demand.

        Repeats and the padding of the last window are not scored, and a window that holds nothing else is left out.
        """
        x, y = self.tokens[:-1], self.tokens[1:]
        scored = ScoredWindows(self.repeats, len(y), context)

        def targets(rows: np.ndarray) -> np.ndarray:
            starts = scored[rows] * context
            positions = starts[..., None] + np.arange(context)
            is_scored = (positions < len(y)) & ~is_within(self.repeats, positions)
            return np.where(is_scored, y.windows(starts, context), np.int32(UNSCORED))

        def mean_sizes(known: Stream | np.ndarray, rows: np.ndarray) -> np.ndarray:
            tokens = targets(rows)
            found = known.windows(scored[rows] * context + 1, context) if isinstance(known, Stream) else known[tokens]
            return bytes_per_target(found, tokens)

        shape = (scored.count, context)
        return Split(
            Rows(shape, x.dtype, lambda rows: x.windows(scored[rows] * context, context)),
            Rows(shape, y.dtype, targets),
            None if self.sizes is None else Rows(shape[:1], np.dtype(float), functools.partial(mean_sizes, self.sizes)),
        )

    def blocks(self, context: int) -> np.ndarray | None:
        """Return the jackknife's block of each window, which is the group that it starts in, or None without groups."""
        if self.groups is None:
            return None
        scored = ScoredWindows(self.repeats, len(self.tokens) - 1, context)
        groups = np.searchsorted(self.groups, scored[np.arange(scored.count)] * context + 1, "right")
        return np.unique(groups, return_inverse=True)[1]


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
        return Part(self.tokens, "").windows(self.context)


@dataclass(frozen=True)
class TokenDataset(Dataset):
    """A data set of tokens. It is loaded with a context of 1, so a split's length is its number of predictions."""

    parts: Mapping[str, Part] = field(default_factory=dict)
    settings: DataSettings = field(kw_only=True)
    made_by: Tokenizer | None = field(default=None, kw_only=True)
    """The tokenizer that made the tokens, if it is known."""
    unit = "tokens"

    def for_context(self, context: int | None) -> "TokenDataset":
        if context is None:
            raise InputError(NEEDS_CONTEXT)
        for name, part in self.parts.items():
            if len(part.tokens) <= context and (more := self._remedy(name, context)):
                raise InputError(
                    f"the {name} split ({part.origin}) has {len(part.tokens):,} tokens, and is too short for "
                    f"context={context}, which needs {context + 1:,}. Shorten the context, or {more}."
                )
        cut = {name: part.windows(context) for name, part in self.parts.items() if name != "train"}
        training = replace(self.training, val=cut.get("val"), context=context)  # type: ignore[call-arg]
        blocks = self.parts["test"].blocks(context) if "test" in cut else None
        return replace(self, training=training, test=cut.get("test"), test_blocks=blocks)

    def _remedy(self, name: str, context: int) -> str | None:
        """Say how to lengthen a split that is shorter than one window. A small text's share is padded instead."""
        if not self.parts[name].is_drawn:
            return "give more data"
        if (self.settings.max_held_out or math.inf) <= context:
            return "raise data.max_held_out"
        return f"give more data, or raise data.{name}_fraction" if self.settings.split == "random" else None


def usable_tokens(settings: DataSettings, tokenizer_size: int | None) -> int | None:
    """Return the number of tokens that the data may use, if it is known.

    A model's table may be padded beyond its tokenizer, or lack tokens that were added to the tokenizer later.
    """
    return min(filter(None, [tokenizer_size, settings.vocab_size]), default=None)


def token_dataset(
    parts: Mapping[str, Part],
    settings: DataSettings,
    tokenizer_size: int | None,
    is_utf8: bool = False,
    clauses: Sequence[str] = (),
) -> TokenDataset:
    """Check the tokens of each split, find their repeats, and return their data set.

    Args:
        parts: The splits, in the order of train, val and test. Bits per byte need `sizes` in all that are held out.
        settings: The config's `data` section.
        tokenizer_size: The size of the tokenizer's vocabulary, if the tokenizer is known.
        is_utf8: Whether the tokens are the bytes of UTF-8.
        clauses: What the sentence on the split says before it turns to repeats.
    """
    for name, part in parts.items():
        if len(part.tokens) < 2:
            raise InputError(f"{settings.source}: the {name} split ({part.origin}) has fewer than two tokens")
    vocabulary = usable_tokens(settings, tokenizer_size)
    authority = f"the tokenizer {settings.tokenizer}" if vocabulary == tokenizer_size else "data.vocab_size"
    streams = {name: part.tokens for name, part in parts.items()}
    shards = [(name, shard) for name, stream in streams.items() for shard in stream.shards]
    key = [_REVISION, [(name, shard.start, shard.stop) for name, shard in shards], vocabulary]
    paths = [shard.path for _, shard in shards]
    found = once_per_version("survey", paths, key, lambda: _surveyed(streams, vocabulary, authority))
    counts = found["counts"]
    if np.count_nonzero(counts) < 2:
        raise InputError(f"{settings.source}: all training tokens are the same, so there is nothing to learn")
    length, most = passage_length(counts, is_utf8), _SAMPLED if settings.split == "random" else None
    searched = {name: stream if name == "train" else stream[:most] for name, stream in streams.items()}
    spans = once_per_version("repeats", paths, [key, length, most], lambda: find_repeats(searched, length))
    # A split's first token is no target.
    spans = {name: np.maximum(own - 1, 0) for name, own in spans.items()}
    totals = {name: len(searched[name]) - 1 for name in spans}
    repeats = Repeats(spans, totals, length, "bytes" if is_utf8 else "tokens", settings)
    parts = {name: replace(part, repeats=repeats.unscored(name)) for name, part in parts.items()}
    warnings = list(repeats.warnings())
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
        own = {name: parts[name] for name in names if name in parts}
        contents: list[object] = [(digests[name], part.sizes_digest) for name, part in own.items()]
        contents += [(name, part.repeats.tolist()) for name, part in own.items() if size_of(part.repeats)]
        contents += [part.groups.tolist() for part in own.values() if part.groups is not None]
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
        split_note=repeats.note(*clauses),
        test_unit=PASSAGES if settings.group is None else "whole groups of test documents",
        parts=parts,
        settings=settings,
    ).for_context(1)


def _surveyed(streams: Mapping[str, Stream], vocabulary: int | None, authority: str) -> Arrays:
    """Return each split's `digests`, and the training `counts` up to the highest token.

    A digest depends on the tokens alone, and not on their dtype or on how files divide them. A token that is not below
    `vocabulary` is refused, and the message names `authority` as the source of that limit.
    """
    counts, digests, highest = np.zeros(vocabulary or MOST_TOKENS, np.int64), [], 0
    for split, stream in streams.items():
        digest, blocks, work = hashlib.sha256(), stream.blocks(_BLOCK), f"checking the {split} tokens"
        for shard, position, block in activity.weighed(work, blocks, lambda item: len(item[2]), len(stream)):
            highest = max(highest, _highest(shard, position, block, vocabulary, authority))
            tokens = block.astype("<u4")
            digest.update(tokens.data)
            if split == "train":
                own = np.bincount(tokens)
                counts[: len(own)] += own
        digests.append(digest.hexdigest())
    return {"digests": np.array(digests), "counts": counts[: highest + 1]}


def _highest(shard: Shard, position: int, block: np.ndarray, vocabulary: int | None, authority: str) -> int:
    """Return the highest token of a block, and refuse one that is negative or beyond the vocabulary."""
    lowest, highest, limit = int(block.min()), int(block.max()), vocabulary or MOST_TOKENS
    if lowest >= 0 and highest < limit:
        return highest
    index = int(block.argmin() if lowest < 0 else block.argmax())
    place = f"{shard.name} has the token {int(block[index])} at position {position + index:,}"
    if lowest < 0:
        raise InputError(
            f"{place}, and no token is negative. If it is padding, set data.padding={lowest}. Otherwise check the "
            "integer type."
        )
    bound = f"the vocabulary of {limit} that {authority} gives" if vocabulary else f"the largest vocabulary, {limit}"
    raise InputError(
        f"{place}, beyond {bound}. Check the vocabulary and the tokenizer, and that the tokens are {shard.dtype.name}."
    )
