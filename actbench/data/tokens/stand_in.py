"""This module stands in for a language model's data where that is missing, so that its programs can still be costed."""

from pathlib import Path

import numpy as np

from actbench.config import DataSettings
from actbench.data.dataset import Split, fingerprint
from actbench.data.request import Request
from actbench.data.splits import fractions
from actbench.data.tokens.dataset import MOST_TOKENS, Part, TokenData, TokenDataset
from actbench.data.tokens.files import TOKEN_SUFFIXES, Stream, listed_files
from actbench.errors import InputError
from actbench.tasks.heads import TextTokens, Tokens

_TRAINING_TOKENS = 2**50
_HELD_OUT_TOKENS = 2**17


class StandInData(TokenData):
    """Tokens that give programs their shapes. Their amount says nothing, and no run may train on them."""


class _Counting(Stream):
    """A stream of any length that counts through the vocabulary, and is in no file."""

    def __init__(self, length: int, vocabulary: int) -> None:
        super().__init__(())
        self._length, self._vocabulary = length, vocabulary

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> "_Counting":
        return _Counting(len(range(self._length)[span]), self._vocabulary)

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return ((starts[..., None] + np.arange(length)) % self._vocabulary).astype(self.dtype)


def is_missing(settings: DataSettings, root: Path) -> bool:
    """Return whether the source names a file, a folder or a glob at which there is nothing."""
    return settings.names_file and not any(file.path.exists() for file in listed_files(Request(settings, root)))


def stand_in_tokens(settings: DataSettings) -> TokenDataset:
    """Return streamed tokens of `data.vocab_size`, with more to train on than any run takes.

    Each held-out split has `data.max_held_out` tokens, as if it were drawn from a large training set.
    """
    size, held_out = settings.vocab_size, settings.max_held_out or _HELD_OUT_TOKENS
    assert size is not None
    if not 2 <= size <= MOST_TOKENS:
        raise InputError(f"data.vocab_size must be from 2 to {MOST_TOKENS:,}, not {size:,}")
    knows_bytes = settings.tokenizer is not None or Path(settings.source).suffix not in TOKEN_SUFFIXES
    sizes = np.ones(size, np.int32) if knows_bytes else None
    train = _Counting(_TRAINING_TOKENS, size)
    parts = {"train": Part(train, "a stand-in")}
    parts |= {name: Part(_Counting(held_out, size), "a stand-in", sizes, is_drawn=True) for name in fractions(settings)}
    task = (TextTokens if knows_bytes else Tokens)((1 / size,) * size)
    identity = fingerprint(settings=("stand-in", size, held_out))
    return TokenDataset(
        training=StandInData(task, Split(train[:-1], train[1:]), None, identity, streamed=True, tokens=train),
        test=None,
        test_fingerprint=identity if "test" in parts else None,
        parts=parts,
        settings=settings,
    ).for_context(1)
