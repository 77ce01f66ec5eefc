"""One pass over the tokens, which checks, counts and hashes them, and looks for held-out passages among the others."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from actbench import activity
from actbench.data.cache import Arrays, once_per_version
from actbench.data.leaks import row_hashes
from actbench.data.tokens.shards import Shard, Stream
from actbench.errors import InputError

MOST_TOKENS = 2**21
"""The largest vocabulary."""
_REVISION = 1
_BLOCK = 2**20
_PASSAGE_NATS = 200
"""A passage is long enough to have this entropy if its tokens were independent: about 30 words, or 64 letters."""
_SAMPLE_PASSAGES = 2000
_STOCK_PHRASES = 0.01
"""The share of passages that may recur without a warning."""


@dataclass(frozen=True)
class Survey:
    digests: dict[str, str]
    """By split. They depend on the tokens alone, and not on their type or on how files divide them."""
    counts: np.ndarray
    """How often training has each token, up to the highest of any split."""
    warnings: tuple[str, ...]


def survey(streams: Mapping[str, Stream], vocabulary: int | None, authority: str) -> Survey:
    """Refuse a token that is not below `vocabulary`, which `authority` states. Large files are read only once."""
    shards = [(split, shard) for split, stream in streams.items() for shard in stream.shards]
    spans = [(split, shard.start, shard.stop) for split, shard in shards]
    found = once_per_version(
        "survey",
        [shard.path for _, shard in shards],
        [_REVISION, spans, vocabulary],
        lambda: _surveyed(streams, vocabulary, authority),
    )
    digests = dict(zip(streams, found["digests"].tolist(), strict=True))
    return Survey(digests, found["counts"], tuple(found["warnings"].tolist()))


def _surveyed(streams: Mapping[str, Stream], vocabulary: int | None, authority: str) -> Arrays:
    length = _passage_length(streams["train"])
    held_out = {name: each for name, each in streams.items() if name != "train" and len(each) >= length}
    samples = {name: _Sample(stream, length) for name, stream in held_out.items()}
    counts, digests, warnings = np.zeros(vocabulary or MOST_TOKENS, np.int64), [], []
    highest = 0
    for split, stream in streams.items():
        samples.pop(split, None)
        found = {name: np.zeros(len(sample.hashes), bool) for name, sample in samples.items()}
        digest = hashlib.sha256()
        for shard, position, block in _counted(split, stream, _BLOCK // length * length):
            highest = max(highest, _highest(shard, position, block, vocabulary, authority))
            tokens = block.astype("<u4")
            digest.update(tokens.data)
            if split == "train":
                own = np.bincount(tokens)
                counts[: len(own)] += own
            if samples and len(tokens) >= length:
                hashes = np.sort(row_hashes(tokens[: len(tokens) // length * length].reshape(-1, length), 0))
                for name, sample in samples.items():
                    found[name][sample.places_of(hashes)] = True
        digests.append(digest.hexdigest())
        for name, sample in samples.items():
            if (share := sample.share(found[name])) > _STOCK_PHRASES:
                warnings.append(
                    f"About {share:.0%} of the {name} passages repeat {length} or more tokens of the {split} split. "
                    f"If they are duplicates, {name} scores are too good."
                )
    return {"digests": np.array(digests), "counts": counts[: highest + 1], "warnings": np.array(warnings, str)}


def _counted(split: str, stream: Stream, size: int) -> Iterator[tuple[Shard, int, np.ndarray]]:
    done = 0
    with activity.measured(f"checking the {split} tokens") as show:
        for shard, position, block in stream.blocks(size):
            yield shard, position, block
            done += len(block)
            show(done / len(stream))


def _highest(shard: Shard, position: int, block: np.ndarray, vocabulary: int | None, authority: str) -> int:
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


class _Sample:
    """Passages of a held-out split, each at every alignment, so that other splits need be cut up only once."""

    def __init__(self, stream: Stream, length: int) -> None:
        span = min(len(stream), 2 * length - 1)
        starts = np.linspace(0, len(stream) - span, min(_SAMPLE_PASSAGES, len(stream) // length)).astype(np.int64)
        shifted = sliding_window_view(stream.windows(starts, span), length, axis=1)
        hashes = np.stack([row_hashes(passages, 0) for passages in shifted])
        self.hashes, places = np.unique(hashes, return_inverse=True)
        self._places = places.reshape(hashes.shape)

    def places_of(self, hashes: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return places[self.hashes[places] == hashes]

    def share(self, found: np.ndarray) -> float:
        """The share of passages that were found at some alignment."""
        return float(found[self._places].any(axis=1).mean())
