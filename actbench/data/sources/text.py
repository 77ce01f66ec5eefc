"""A text file, modelled one character at a time."""

from dataclasses import replace

import numpy as np

from actbench.data.dataset import Dataset, Split, fingerprint
from actbench.data.leaks import repeated_passages
from actbench.data.request import Request, text_suffixes
from actbench.data.sources import source
from actbench.data.splits import passages
from actbench.data.windows import TextData, TextDataset
from actbench.errors import InputError
from actbench.tasks.heads import UNSCORED, Language

_BYTES_PER_CHARACTER = 24
"""At the peak of loading: the text, its code points, their counts' indices, the tokens and the windows."""


@source(*text_suffixes(".txt"), tasks=("language",), keys=("encoding",))
def load(request: Request) -> Dataset:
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
