"""This module provides the tokenizers that `data.tokenizer` names: bytes, a BPE to train, a file, or a hub name."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actbench.errors import InputError, brief, concerning
from actbench.hub import fetch, llm_library
from actbench.specs import parse_spec

END_OF_TEXT = "<|endoftext|>"
_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_BPE_SIZES = range(257, 2**21 + 1)
_FORMS = "Write bytes, bpe(vocab=2048), the path of a tokenizer.json, or a name on the Hugging Face Hub."

Encoded = tuple[np.ndarray, np.ndarray | None]
"""A text's tokens and, on request, the number of UTF-8 bytes that each stands for, which sum to the text's length."""


class Bytes:
    """The tokenizer whose tokens are the bytes of UTF-8. The byte 255, which UTF-8 never has, starts a document."""

    size = 256
    separator: int | None = 255
    vocabulary: tuple[str, ...] = ()

    def encode(self, texts: Sequence[str], with_sizes: bool) -> list[Encoded]:
        tokens = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [(each, np.ones(len(each), np.uint8) if with_sizes else None) for each in tokens]

    def restores(self, text: str) -> bool:
        return True

    def sizes_by_token(self) -> np.ndarray | None:
        return (np.arange(self.size) != self.separator).astype(np.int32)


class Trained:
    """A tokenizer of Hugging Face's `tokenizers`, set to encode a text whole, literally and without randomness."""

    def __init__(self, tokenizer: Any, path: Path) -> None:
        self._tokenizer, self.path = tokenizer, path
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # A special token's spelling within a document is only text.
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        spellings = {index: token for token, index in tokenizer.get_vocab().items()}
        self.size = max(spellings, default=0) + 1
        self.vocabulary = tuple(spellings.get(index, "") for index in range(self.size))

    @functools.cached_property
    def separator(self) -> int | None:
        """The token that starts a document: the one that the tokenizer adds itself, or else its end of text."""
        named = (self._tokenizer.token_to_id(name) for name in _SEPARATORS)
        return next((token for token in (*self._tokenizer.encode("").ids, *named) if token is not None), None)

    def encode(self, texts: Sequence[str], with_sizes: bool) -> list[Encoded]:
        encode = self._tokenizer.encode_batch if with_sizes else self._tokenizer.encode_batch_fast
        try:
            encodings = encode(list(texts), add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower, as for a word without an unknown token.
            raise InputError(f"data.tokenizer cannot encode this text ({brief(error)})") from None
        return [
            (np.array(each.ids, np.uint32), _sizes(text, each.offsets) if with_sizes else None)
            for text, each in zip(texts, encodings, strict=True)
        ]

    def restores(self, text: str) -> bool:
        """Return whether decoding the text's tokens gives the text back, apart from the spaces at its ends."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return bool(self._tokenizer.decode(tokens, skip_special_tokens=False).strip() == text.strip())

    def sizes_by_token(self) -> np.ndarray | None:
        """Return the number of bytes of each token of a byte-level vocabulary, in which a letter stands for one byte.

        For any other vocabulary that number depends on the context, and the result is None.
        """
        if type(self._tokenizer.decoder).__name__ != "ByteLevel":
            return None
        sizes = np.array([len(token) for token in self.vocabulary], np.int32)
        for index, token in self._tokenizer.get_added_tokens_decoder().items():
            sizes[index] = 0 if token.special else len(token.content.encode())
        return sizes


Tokenizer = Bytes | Trained


def _sizes(text: str, offsets: list[tuple[int, int]]) -> np.ndarray:
    """Return the bytes of text since the previous token, for each token, so that text which is dropped still counts."""
    if not offsets:
        return np.zeros(0, np.int64)
    content = np.frombuffer(text.encode(), np.uint8)
    starts = np.append(np.flatnonzero(content & 0xC0 != 0x80), len(content))
    ends = starts[np.maximum.accumulate([end for _, end in offsets]).clip(max=len(text))]
    ends[-1] = len(content)
    return np.diff(ends, prepend=0)


@dataclass(frozen=True)
class Bpe:
    """A byte-level BPE that is still to be trained."""

    size: int

    def train(self, texts: Iterable[str], path: Path) -> Trained:
        """Train the BPE on these texts, write its tokenizer.json to `path`, and return it as it is read from there."""
        library = llm_library("tokenizers", "data.tokenizer")
        byte_level = library.pre_tokenizers.ByteLevel
        tokenizer = library.Tokenizer(library.models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=self.size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=byte_level.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts, trainer)
        path.write_text(tokenizer.to_str(), "utf-8")
        return read_tokenizer(path)


def read_tokenizer(path: Path) -> Trained:
    library = llm_library("tokenizers", "data.tokenizer")
    try:
        return Trained(library.Tokenizer.from_str(path.read_text("utf-8-sig")), path)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"data.tokenizer: {path} is not a readable tokenizer.json ({brief(error)})") from None


@concerning("data.tokenizer")
def find_tokenizer(name: str, root: Path) -> Tokenizer | Bpe:
    """Return the tokenizer that `data.tokenizer` names, after downloading it if need be."""
    if name == "bytes":
        return Bytes()
    if re.fullmatch(r"bpe *(\(.*\))?", name, re.DOTALL):
        spec = parse_spec(name)
        vocab, *others = [*spec.args, *spec.kwargs.values()] or [2048]
        if others or spec.kwargs.keys() - {"vocab"} or type(vocab) is not int or vocab not in _BPE_SIZES:
            raise InputError(
                f"write bpe(vocab=N), with N from {_BPE_SIZES[0]} to {_BPE_SIZES[-1]}: it counts the 256 bytes and "
                "the token that starts a document"
            )
        return Bpe(vocab)
    path = root / Path(name).expanduser()
    if path.is_file():
        return read_tokenizer(path)
    if name.lower().endswith(".json"):
        raise InputError(f"there is no file {path}. Paths are relative to the config file.")
    if name.endswith(")") or name.lower() in ("byte", "bytes", "bpe", "char", "chars", "characters"):
        raise InputError(f"cannot read {name!r}. {_FORMS}")
    if found := fetch(name, "tokenizer.json", root):
        return read_tokenizer(found)
    raise InputError(f"no tokenizer.json was found for {name}. {_FORMS}")
