"""This package loads token files, and text that it tokenises into such files. They are memory-mapped and streamed.

`files` finds and opens the files, `documents` reads text, `division` splits it, `encoding` tokenises it, `corpus`
keeps the result in the cache, `padding` removes what is not text, and `dataset` cuts tokens into windows.
"""

import hashlib
from dataclasses import replace

from actbench.data.dataset import Dataset
from actbench.data.passages import passages, refuse_field
from actbench.data.request import Request
from actbench.data.splits import SPLITS
from actbench.data.tokenizers import Bpe, find_tokenizer
from actbench.data.tokens.corpus import from_text
from actbench.data.tokens.dataset import Part, TokenDataset, token_dataset, usable_tokens
from actbench.data.tokens.files import TOKEN_SUFFIXES, Files, Stream, find_files, listing, open_shard
from actbench.data.tokens.padding import find_padding
from actbench.errors import InputError


def load_tokens(request: Request) -> Dataset:
    """Load tokens, or text to tokenise (`.txt` and `.parquet` too), from a file, a folder or a glob."""
    files, warnings = find_files(request)
    dataset = (_from_tokens if files["train"][0].suffix in TOKEN_SUFFIXES else from_text)(files, request)
    return replace(dataset, warnings=(*warnings, *dataset.warnings))


def _from_tokens(files: Files, request: Request) -> TokenDataset:
    """Load token files. A split that has no files of its own is a passage from the end of the training tokens."""
    settings = request.settings
    refuse_field(settings, files["train"][0].name)
    tokenizer = None if settings.tokenizer is None else find_tokenizer(settings.tokenizer, request.root)
    if isinstance(tokenizer, Bpe):
        raise InputError(
            f"data.tokenizer: a BPE is trained on text, and {settings.source} holds tokens. "
            "Name the tokenizer that made them, or set data.vocab_size instead."
        )
    vocabulary = usable_tokens(settings, None if tokenizer is None else tokenizer.size)
    shards = {name: [open_shard(file, vocabulary) for file in own] for name, own in files.items()}
    every = [shard for own in shards.values() for shard in own]
    padding = find_padding(every, tokenizer, settings.padding, is_text=False)
    shards = {name: list(map(padding.removed_from, own)) for name, own in shards.items()}
    clauses = padding.clauses(sum(map(len, every)), sum(len(shard) for own in shards.values() for shard in own))
    parts = {name: Part(Stream(own), listing(files[name])) for name, own in shards.items()}
    whole = parts["train"]
    if len(spans := passages(settings, len(whole.tokens), parts)) > 1:
        for name, (start, end) in spans.items():
            origin = f"tokens {start + 1:,} to {end:,} of {whole.origin}"
            parts[name] = Part(whole.tokens[start:end], origin, is_drawn=name != "train")
    parts = {name: parts[name] for name in SPLITS if name in parts}
    if tokenizer is None:
        return token_dataset(parts, settings, None, clauses=clauses)
    if (sizes := tokenizer.sizes_by_token()) is not None:
        known = hashlib.sha256(sizes.astype("<i4").tobytes()).hexdigest()
        parts = {name: replace(part, sizes=sizes, sizes_digest=known) for name, part in parts.items()}
    dataset = token_dataset(parts, settings, tokenizer.size, settings.tokenizer == "bytes", clauses)
    unknown = (
        f"{settings.tokenizer} is not a byte-level tokenizer, so its tokens alone do not tell the bytes of the text. "
        "For bits per byte, give the text as data.source."
    )
    warnings = (*dataset.warnings, *[unknown] * (sizes is None))
    return replace(
        dataset, warnings=warnings, vocabulary=tokenizer.vocabulary, tokenizer=settings.tokenizer, made_by=tokenizer
    )
