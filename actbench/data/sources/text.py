"""The sources of language data: a text file read by character, token files, and text that is to be tokenised."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from actbench.data.dataset import Dataset, Split, fingerprint
from actbench.data.leaks import repeated_passages
from actbench.data.request import Request, text_suffixes
from actbench.data.sources import source
from actbench.data.splits import passages
from actbench.data.tokenizers import Bpe, Tokenizer, find_tokenizer, read_tokenizer
from actbench.data.tokens.corpus import from_text
from actbench.data.tokens.dataset import Part, TokenDataset, token_dataset
from actbench.data.tokens.files import LINES_SUFFIXES, TOKEN_SUFFIXES, Files, Stream, find_files, listing, open_shard
from actbench.data.windows import TextData, TextDataset
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, Language

_BYTES_PER_CHARACTER = 24
"""At the peak of loading: the text, its code points, their counts' indices, the tokens and the windows."""


@source(*text_suffixes(".txt"), tasks=("language",), keys=("encoding",))
def load_characters(request: Request) -> Dataset:
    """The splits are consecutive passages: train, then val, then test."""
    name = request.settings.source
    if request.settings.target:
        raise InputError(f"data.target is set, but {name} is read as running text. Name a table .csv or .tsv.")
    request.check_memory(_BYTES_PER_CHARACTER)
    points = np.frombuffer(request.read_text().encode("utf-32-le"), "<u4")
    spans = passages(request.settings, len(points))
    end = spans["train"][1]
    counts = np.bincount(points[:end], minlength=int(points.max(initial=0)) + 1)
    vocabulary = np.flatnonzero(counts)
    if len(vocabulary) < 2:
        raise InputError(f"{name} has {len(points):,} characters, and its training part needs two that differ")

    lookup = np.full(len(counts), UNSCORED, np.int16 if len(vocabulary) < 2**15 else np.int32)
    lookup[vocabulary] = np.arange(len(vocabulary))
    targets = lookup[points]
    tokens = np.where(targets == UNSCORED, lookup[counts.argmax()], targets)
    # A split's first character is predicted from the one before it, so only the file's first is never a target.
    spans["train"] = (1, end)
    streams = {split: Split(tokens[start - 1 : end - 1], targets[start:end]) for split, (start, end) in spans.items()}
    sizes = (1 + np.searchsorted([0x80, 0x800, 0x10000], vocabulary, "right")).astype(np.uint8)
    streams |= {split: replace(stream, bytes=sizes[stream.y]) for split, stream in streams.items() if split != "train"}
    warnings = list(repeated_passages({split: points[start:end] for split, (start, end) in spans.items()}))
    for split, stream in streams.items():
        unseen = np.flatnonzero(stream.y == UNSCORED)
        if len(unseen) == len(stream):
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
        streams=streams,
    ).for_context(1)


_KEYS = ("tokenizer", "vocab_size", "text_field", "encoding")


@source(*TOKEN_SUFFIXES, *LINES_SUFFIXES, tasks=("language",), keys=_KEYS)
def load_tokens(request: Request) -> Dataset:
    files = find_files(request)
    dataset = (_from_tokens if files.are_tokens else from_text)(files, request)
    return replace(dataset, warnings=(*files.warnings, *dataset.warnings))


def _from_tokens(files: Files, request: Request) -> TokenDataset:
    """A split that has no files of its own is a passage from the end of the training tokens."""
    settings, tokenizer = request.settings, _tokenizer(request)
    parts = {name: Part(Stream(list(map(open_shard, own))), listing(own)) for name, own in files.by_split.items()}
    whole = parts["train"]
    if len(spans := passages(settings, len(whole.tokens), parts)) > 1:
        for name, (start, end) in spans.items():
            parts[name] = Part(whole.tokens[start:end], f"tokens {start + 1:,} to {end:,} of {whole.origin}")
    parts = {name: parts[name] for name in ("train", "val", "test") if name in parts}
    if tokenizer is None:
        return token_dataset(parts, settings, None)
    if (sizes := tokenizer.sizes_by_token()) is not None:
        known = hashlib.sha256(sizes.astype("<i4").tobytes()).hexdigest()
        parts = {name: replace(part, sizes=sizes, sizes_digest=known) for name, part in parts.items()}
    dataset = token_dataset(parts, settings, tokenizer.size)
    unknown = (
        f"{settings.tokenizer} is not a byte-level tokenizer, so its tokens alone do not tell the bytes of the text. "
        "For bits per byte, give the text as data.source."
    )
    warnings = (*dataset.warnings, *[unknown] * (sizes is None))
    return replace(dataset, warnings=warnings, vocabulary=tokenizer.vocabulary, tokenizer=settings.tokenizer)


def _tokenizer(request: Request) -> Tokenizer | None:
    if request.settings.tokenizer is None:
        return None
    chosen = find_tokenizer(request.settings.tokenizer, request.root)
    if isinstance(chosen, Bpe):
        raise InputError(
            f"data.tokenizer: a BPE is trained on text, and {request.settings.source} holds tokens. "
            "Name the tokenizer that made them, or set data.vocab_size instead."
        )
    return read_tokenizer(chosen) if isinstance(chosen, Path) else chosen
