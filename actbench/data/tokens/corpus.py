"""This module splits text by document and tokenises it, once, into files in the cache."""

import array
import contextlib
import hashlib
import itertools
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from actbench import activity
from actbench.config import DataSettings
from actbench.data.cache import cached_folder, file_digest, once_per_version
from actbench.data.dates import packed_dates, read_times
from actbench.data.passages import is_by_time, passages, split_field
from actbench.data.request import Request
from actbench.data.splits import SPLITS, fractions
from actbench.data.tokenizers import Bpe, Encoded, Tokenizer, Trained, find_tokenizer, read_tokenizer
from actbench.data.tokens.dataset import Part, TokenDataset, token_dataset
from actbench.data.tokens.division import LEFT_OUT, Census, divide, within_cap
from actbench.data.tokens.documents import Piece, read_pieces
from actbench.data.tokens.encoding import Encoder
from actbench.data.tokens.files import Files, Shard, Stream, listing
from actbench.data.tokens.padding import Padding, find_padding
from actbench.errors import InputError
from actbench.records.base import digest

_REVISION = 3
_BATCH_CHARACTERS = 2**20
_BPE_CHARACTERS = 2**28
"""A BPE is trained on an even sample of at most about this many characters of the training text."""
_KEYS = {
    *("source", "encoding", "text_field"),
    *("val_fraction", "test_fraction", "max_held_out", "split", "split_seed", "group", "time", "date_order"),
}
"""The `data` keys that the cached tokens depend on, beside the tokenizer."""
_SIZE = np.dtype("<u2")
"""The type in which the cache stores the number of bytes that a token stands for."""

Ranges = list[tuple[int, int]]


def from_text(files: Files, request: Request) -> TokenDataset:
    """Load text files as tokens, which are read from the cache if these files were tokenised before."""
    settings = request.settings
    name = settings.tokenizer or "bytes"
    chosen = find_tokenizer(name, request.root)
    paths = [file.path for own in files.values() for file in own]
    contents = once_per_version("texts", paths, None, lambda: {"digests": np.array(list(map(file_digest, paths)))})
    key = [
        _REVISION,
        {split: [file.name for file in own] for split, own in files.items()},
        contents["digests"].tolist(),
        settings.model_dump(include=_KEYS),
        file_digest(chosen.path) if isinstance(chosen, Trained) else chosen.size if isinstance(chosen, Bpe) else name,
        chosen.frame if isinstance(chosen, Trained) else None,
    ]
    folder = cached_folder(f"tokens-{digest(key)}", lambda folder: _tokenise(_Corpus(files, settings), chosen, folder))
    notes = json.loads((folder / "notes.json").read_bytes())
    tokenizer = read_tokenizer(folder / "tokenizer.json") if isinstance(chosen, Bpe) else chosen
    if isinstance(chosen, Bpe) and (most := settings.vocab_size or tokenizer.size) < tokenizer.size:
        fix = f'"bpe(vocab={most})"' if most > 256 else '"bytes"'
        raise InputError(
            f"data.vocab_size={most} is too small for the tokenizer, {name}. Set data.tokenizer={fix}, or unset "
            "data.vocab_size."
        )
    if isinstance(tokenizer, Trained) and notes["has_documents"]:
        tokenizer.check_frame()
    shards = {
        split: Shard.of(f"the {split} split of {settings.source}", folder / f"{split}.bin", _dtype(tokenizer))
        for split in notes["origins"]
    }
    may_be_padded = notes["has_special"] or isinstance(settings.padding, int)
    padding = (
        find_padding([*shards.values()], tokenizer, settings.padding, is_text=True) if may_be_padded else Padding()
    )
    parts = {}
    for split, shard in shards.items():
        parts[split] = Part(Stream([padding.removed_from(shard)]), notes["origins"][split], is_drawn=split not in files)
        if split != "train":
            sizes = Shard.of(f"the {split} bytes in {folder}", folder / f"{split}.sizes", _SIZE)
            groups = padding.moved(shard, np.array(notes["groups"][split])) if settings.group is not None else None
            sizes = padding.removed_from(shard, sizes)
            known = file_digest(sizes.path) if padding else notes["sizes"][split]
            parts[split] = replace(parts[split], sizes=Stream([sizes]), sizes_digest=known, groups=groups)
    clauses = padding.clauses(sum(map(len, shards.values())), sum(len(part.tokens) for part in parts.values()))
    warnings = notes["warnings"]
    if tokenizer.size < chosen.size and "data.tokenizer" in settings.customised():
        warnings.append(f"The training text fills only {tokenizer.size:,} of the BPE's {chosen.size:,} tokens.")
    dataset = token_dataset(parts, settings, chosen.size, name == "bytes", [*clauses, *notes["clauses"]])
    return replace(
        dataset,
        warnings=(*warnings, *dataset.warnings),
        vocabulary=tokenizer.vocabulary,
        made_by=tokenizer,
        tokenizer=f"{name}, kept as {folder / 'tokenizer.json'}" if isinstance(chosen, Bpe) else name,
    )


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")


class _Corpus:
    """The documents of each split. The constructor reads all files, to check them and to count their documents."""

    def __init__(self, files: Files, settings: DataSettings) -> None:
        self.files, self.settings = files, settings
        self._census = census = _census(files, settings)
        self.division = divide(census, settings)
        self.spans: dict[str, tuple[int, int]] = {}
        """Each split's range of characters in the training files, if they have too few documents to draw from."""
        self.characters = {
            name: int(census.lengths[self._is_in(name)].sum()) for name in (*files, *self.division.drawn)
        }
        if fractions(settings, files) and not self.division.drawn:
            # The cap counts tokens, so it applies once these passages are tokenised.
            self.spans = passages(settings.model_copy(update={"max_held_out": None}), self.characters["train"], files)
            self.characters |= {name: end - start for name, (start, end) in self.spans.items()}

    def _is_in(self, split: str) -> np.ndarray:
        return self.division.owners == SPLITS.index(split)

    def units(self, split: str) -> np.ndarray:
        """Return the place in the queue of each document of a split."""
        return self.division.units[self._is_in(split)]

    def origin(self, split: str, documents: int | None = None) -> str:
        """Say where a split came from, given the number of its `documents` if a cap has changed that."""
        if split in self.spans:
            start, end = self.spans[split]
            return f"characters {start + 1:,} to {end:,} of {listing(self.files['train'])}"
        counted = _documents(documents or len(self.units(split)))
        if not self.division.drawn or (split in self.files and split != "train"):
            return f"{counted} of {listing(self.files[split])}"
        how = "in the order of time" if is_by_time(self.settings) else f"drawn with seed {self.settings.split_seed}"
        return f"{counted}, {how}"

    def clauses(self) -> Iterator[str]:
        """Yield what a sentence on the split says of the documents."""
        settings = self.settings
        if settings.group is not None:
            yield f"documents with the same {settings.group!r} stay in one split"
        elif settings.time is not None:
            yield f"the latest documents by {settings.time!r} are held out"
        elif self.division.drawn:
            yield f"{'the last' if settings.split == 'time' else 'whole'} documents are held out"
        if copies := int((self.division.owners == LEFT_OUT).sum()):
            yield f"held-out copies of another document are left out ({copies:,} in all)"

    def warnings(self, kept: Mapping[str, float]) -> Iterator[str]:
        """Yield the warnings on the splits, given the share of its text that a cap has `kept` from training."""
        census, shares = self._census, fractions(self.settings)
        for name in self.division.drawn:
            share = kept.get(name, 1) * self.characters[name] / census.lengths[census.named == 0].sum()
            if share > 2 * shares[name]:
                yield (
                    f"The {name} split takes {share:.0%} of the text, and not {shares[name]:.2%}, because it is made "
                    f"of whole {'documents' if self.settings.group is None else 'groups'}."
                )
        owners = self.division.owners
        for index in np.unique(owners[owners > 0]):
            own = census.hashes[owners == index]
            if count := np.isin(own, census.hashes[(owners >= 0) & (owners < index)]).sum():
                yield (
                    f"{count:,} of the {len(own):,} {SPLITS[index]} documents repeat one of an earlier split, so their "
                    'scores are too good. With data.split="auto", they are left out.'
                )

    def pieces(self, held_out_files: bool = True) -> Iterator[tuple[str, Piece]]:
        """Yield each piece of text with the name of its split, in the order of the files."""
        document, position = -1, 0
        for named in self.files if held_out_files else ["train"]:
            for piece in (piece for file in self.files[named] for piece in read_pieces(file)):
                document += piece.is_first
                if named == "train" and self.spans:
                    for split, (start, end) in self.spans.items():
                        if text := piece.text[max(0, start - position) : max(0, end - position)]:
                            yield split, Piece(text, piece.is_first or start >= position)
                    position += len(piece.text)
                elif (owner := self.division.owners[document]) != LEFT_OUT:
                    yield SPLITS[owner], piece


def _census(files: Files, settings: DataSettings) -> Census:
    """Read all files, and return the length, a hash and the label of each document."""
    named, lengths, hashes, codes = array.array("b"), array.array("q"), bytearray(), array.array("q")
    labels: dict[str, int] = {}
    for split, own in files.items():
        before = len(lengths)
        for file in activity.counted(f"reading the {split} text", own):
            for text, is_first, label in read_pieces(file):
                if is_first:
                    named.append(SPLITS.index(split))
                    codes.append(labels.setdefault(label, len(labels)))
                    lengths.append(0)
                    hashes += bytes(8)
                lengths[-1] += len(text)
                hashes[-8:] = hashlib.blake2b(hashes[-8:] + text.strip().encode(), digest_size=8).digest()
        if len(lengths) == before:
            raise InputError(f"{settings.source} has no {split} text: {listing(own)} is blank")
    values = _groups(list(labels)) if settings.time is None else _times(list(labels), settings)
    ranks = np.unique(values, return_inverse=True)[1]
    return Census(np.array(named), np.array(lengths), np.frombuffer(hashes, np.uint64), ranks[np.array(codes)])


def _groups(labels: list[str]) -> np.ndarray:
    """Return one spelling for the labels that differ only in case, spacing or the encoding of accents."""
    return np.array([" ".join(unicodedata.normalize("NFKC", label).casefold().split()) for label in labels], object)


def _times(labels: list[str], settings: DataSettings) -> np.ndarray:
    """Return a number for each distinct label that puts it in the order of time."""
    with contextlib.suppress(ValueError):
        numbers = np.array(labels, float)
        if not (labels := packed_dates(numbers)):
            return numbers
    subject = f"the field {settings.time!r} of {settings.source}"
    return read_times(labels, np.arange(len(labels)), settings.date_order, lambda _: subject, subject)


def _documents(count: int) -> str:
    return f"{count:,} document{'s' * (count != 1)}"


def _tokenise(corpus: _Corpus, chosen: Tokenizer | Bpe, folder: Path) -> None:
    """Write into the folder each split's tokens, the bytes that each held-out token stands for, and notes on both."""
    warnings = []
    tokenizer = _trained(corpus, chosen, folder / "tokenizer.json") if isinstance(chosen, Bpe) else chosen
    splits = [split for split in SPLITS if split in corpus.characters]
    dtype = _dtype(tokenizer)
    encoders = {split: Encoder(tokenizer, with_sizes=split != "train") for split in splits}
    lengths = {split: array.array("q") for split in splits[1:]}
    with contextlib.ExitStack() as stack:
        tokens_out = {split: stack.enter_context((folder / f"{split}.bin").open("wb")) for split in splits}
        sizes_out = {split: stack.enter_context((folder / f"{split}.sizes").open("wb")) for split in splits[1:]}

        def write(split: str, parts: Iterable[tuple[bool, Encoded]]) -> None:
            for is_first, (tokens, sizes) in parts:
                tokens_out[split].write(tokens.astype(dtype).tobytes())
                if sizes is not None:
                    sizes_out[split].write(sizes.clip(max=np.iinfo(_SIZE).max).astype(_SIZE).tobytes())
                    lengths[split].extend([0] * is_first)
                    lengths[split][-1] += len(tokens)

        shown = _shown("tokenising", corpus.pieces(), sum(corpus.characters.values()))
        for number, (split, batch) in enumerate(_batches(shown)):
            if not number and not all(tokenizer.restores(piece.text) for piece in batch[:16]):
                warnings.append(
                    "The tokenizer does not give the text back: it drops or rewrites some of it, which no model then "
                    "has to predict. Its bits per byte are too low to compare with another tokenizer's."
                )
            write(split, encoders[split].feed(batch))
        for split, encoder in encoders.items():
            write(split, encoder.finish())
    held = _HeldOut(corpus, folder, dtype, {split: np.array(own, np.int64) for split, own in lengths.items()})
    notes = {
        "origins": {split: held.origins.get(split) or corpus.origin(split) for split in splits},
        "sizes": {split: file_digest(folder / f"{split}.sizes") for split in splits[1:]},
        "groups": held.groups,
        "has_documents": len(corpus.division.owners) > len(corpus.files),
        "has_special": any(encoder.has_special for encoder in encoders.values()),
        "clauses": list(corpus.clauses()),
        "warnings": [*corpus.warnings(held.shares), *warnings],
    }
    (folder / "notes.json").write_text(json.dumps(notes))


class _HeldOut:
    """Puts the tokenised held-out documents in the order of their units, and caps the splits that a fraction made.

    A cap counts tokens, and a BPE must not be trained on held-out text. So all that the fractions hold out is tokenised
    first, and what exceeds the cap is then added to the training tokens.
    """

    def __init__(self, corpus: _Corpus, folder: Path, dtype: np.dtype, lengths: Mapping[str, np.ndarray]) -> None:
        """`lengths` has the tokens of each document of each held-out split."""
        self._corpus, self._folder, self._dtype = corpus, folder, dtype
        self.origins: dict[str, str] = {}
        """The origin of each split that the cap has changed."""
        self.shares: dict[str, float] = {}
        """The tokens of the units that each capped split takes, over those of the units that it drew."""
        self.groups: dict[str, list[int]] = {}
        """The position at which each group starts in each split, if documents have groups."""
        settings = corpus.settings
        totals = {split: int(lengths[split].sum()) for split in fractions(settings, corpus.files) if split in lengths}
        cap = settings.max_held_out if max(totals.values(), default=0) > (settings.max_held_out or math.inf) else None
        units = {
            split: self._sort(split, own)
            for split, own in lengths.items()
            if split_field(settings) or (cap and split in corpus.division.drawn)
        }
        if cap and corpus.spans:
            self._cap_passages(totals, cap)
        elif cap:
            self._cap_units({split: units[split] for split in totals}, cap)

    def _sort(self, split: str, lengths: np.ndarray) -> np.ndarray:
        """Rewrite a split in the order of its units. Returns the tokens and the documents of each, as two columns."""
        units, ends = self._corpus.units(split), np.cumsum(lengths)
        order = np.argsort(units, kind="stable")
        self._rewrite([split], {split: np.stack([ends - lengths, ends], axis=1)[order].tolist()})
        _, numbers, documents = np.unique(units, return_inverse=True, return_counts=True)
        sizes = np.bincount(numbers, lengths).astype(np.int64)
        self._note_groups(split, sizes)
        return np.stack([sizes, documents], axis=1)

    def _note_groups(self, split: str, sizes: np.ndarray) -> None:
        if self._corpus.settings.group is not None:
            self.groups[split] = (np.cumsum(sizes) - sizes).tolist()

    def _cap_passages(self, totals: Mapping[str, int], cap: int) -> None:
        """Keep the last tokens for the test split, and those before them for validation."""
        ranges: dict[str, Ranges] = {}
        end, place = sum(totals.values()), listing(self._corpus.files["train"])
        for split, total in totals.items():
            size = min(total, cap)
            self.origins[split] = (
                f"the {size:,} tokens before the test split" if ranges else f"the last {size:,} tokens"
            )
            ranges[split], end = [(end - size, end)], end - size
        self.origins = {split: f"{origin} of {place}" for split, origin in self.origins.items()}
        self.origins["train"] = f"the rest of {place}"
        self._rewrite(list(totals)[::-1], ranges | {"train": [(0, end)]})

    def _cap_units(self, units: Mapping[str, np.ndarray], cap: int) -> None:
        """Keep as many whole units as fit, or else a passage from the middle of each, after its first token."""
        sizes, documents = np.concatenate(list(units.values())).T
        starts, used = np.append(0, np.cumsum(sizes)).tolist(), 0
        ranges: dict[str, Ranges] = {}
        for split, (own, excerpt) in within_cap(sizes, {name: len(each) for name, each in units.items()}, cap).items():
            kept, ranges[split], used = np.minimum(sizes[own], excerpt or cap), [], own.stop
            for unit, size in zip(own, kept.tolist(), strict=True):
                first = starts[unit] + 1 + (int(sizes[unit]) - size) // 2
                ranges[split] += [(starts[unit], starts[unit] + min(1, size)), (first, first + size - 1)]
            origin = self._corpus.origin(split, int(documents[own].sum()))
            self.origins[split] = f"passages of up to {excerpt:,} tokens from {origin}" if excerpt else origin
            self.shares[split] = sizes[own].sum() / units[split][:, 0].sum()
            self._note_groups(split, kept)
        trained_on = len(self._corpus.units("train")) + int(documents[used:].sum())
        self.origins["train"] = self._corpus.origin("train", trained_on)
        self._rewrite(list(units), ranges | {"train": [(starts[used], starts[-1])]})

    def _rewrite(self, sources: list[str], ranges: Mapping[str, Ranges]) -> None:
        """Join the files of the splits `sources`, and give each split its ranges of that. Training's are added."""
        for suffix, dtype in (("bin", self._dtype), ("sizes", _SIZE)):
            moved = [(self._folder / f"{split}.{suffix}").replace(self._folder / f"{split}.old") for split in sources]
            joined = Stream([Shard.of(path.name, path, dtype) for path in moved])
            for split in (split for split in ranges if split != "train" or suffix == "bin"):
                with (self._folder / f"{split}.{suffix}").open("ab") as stream:
                    for start, end in ranges[split]:
                        stream.writelines(block.data for _, _, block in joined[start:end].blocks(_BATCH_CHARACTERS))
            for path in moved:
                path.unlink()


def _trained(corpus: _Corpus, bpe: Bpe, path: Path) -> Tokenizer:
    """Train a BPE on the training split, save it at `path`, and return it."""
    own = (pair for pair in corpus.pieces(held_out_files=False) if pair[0] == "train")
    texts = (piece.text for _, piece in _shown("training the tokenizer", own, corpus.characters["train"]))
    every = max(1, math.ceil(corpus.characters["train"] / _BPE_CHARACTERS))
    with activity.doing("training the tokenizer"):
        return bpe.train(itertools.islice(texts, 0, None, every), path)


def _shown(description: str, found: Iterable[tuple[str, Piece]], characters: int) -> Iterator[tuple[str, Piece]]:
    """Pass the pieces on, and meanwhile report which share of the characters is done."""
    return activity.weighed(description, found, lambda item: len(item[1].text), characters)


def _batches(found: Iterable[tuple[str, Piece]]) -> Iterator[tuple[str, list[Piece]]]:
    """Yield each split's pieces in their order, in batches large enough to keep the tokenizer's threads busy."""
    waiting: dict[str, list[Piece]] = {}
    characters = dict.fromkeys(SPLITS, 0)
    for split, piece in found:
        waiting.setdefault(split, []).append(piece)
        characters[split] += len(piece.text)
        if characters[split] >= _BATCH_CHARACTERS:
            characters[split] = 0
            yield split, waiting.pop(split)
    yield from waiting.items()
