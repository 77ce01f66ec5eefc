"""This module provides the tokenizers that `data.tokenizer` names: bytes, a BPE to train, a file, or a hub name.

The end of text starts each document. It is the first of these that the tokenizer has: `<|endoftext|>` or
`<|end_of_text|>`, since a chat model's `eos_token` only ends a turn; the `eos_token` or else the `bos_token` of its
tokenizer_config.json; or a spelling such as `</s>`. For `bytes` it is 255, which UTF-8 never has. A BPE is trained on
the training split alone, or on an even sample of 268 million characters of it.
"""

import functools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actbench.errors import InputError, brief, concerning, expanded
from actbench.hub import fetch, fetch_first
from actbench.specs import parse_spec

END_OF_TEXT = "<|endoftext|>"
_ENDS_OF_TEXT = (END_OF_TEXT, "<|end_of_text|>")
"""End-of-text tokens that outrank tokenizer_config.json's `eos_token`, which in a chat model ends only a turn."""
_USUAL_ENDS = ("</s>", "<eos>", "[EOS]", "[SEP]")
_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_BPE_SIZES = range(257, 2**21 + 1)
_FORMS = "Write bytes, bpe(vocab=2048), the path of a tokenizer.json, or a name on the Hugging Face Hub."

Encoded = tuple[np.ndarray, np.ndarray | None]
"""A text's tokens and, on request, the number of UTF-8 bytes that each stands for, which sum to the text's length."""


class Frame(NamedTuple):
    """The tokens that stand before and after each document."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class Fillers(NamedTuple):
    """The tokens with which a tokenizer's users pad."""

    pads: tuple[int, ...] = ()
    """Tokens that are never anything but padding."""
    marks: tuple[int, ...] = ()
    """Tokens that begin or end a text. They are padding where they repeat."""


class Bytes:
    """The tokenizer whose tokens are the bytes of UTF-8. The byte 255, which UTF-8 never has, starts a document."""

    size = 256
    frame = Frame((255,))
    special = (255,)
    is_unigram = False
    vocabulary: tuple[str, ...] = ()

    def fillers(self, among: Collection[int]) -> Fillers:
        return Fillers(marks=self.special)

    def encode(self, texts: Sequence[str], with_sizes: bool, leads: Sequence[str] = ()) -> list[Encoded]:
        """Return the tokens of each text. They do not depend on the text before it, so it needs no lead."""
        tokens = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [(each, np.ones(len(each), np.uint8) if with_sizes else None) for each in tokens]

    def restores(self, text: str) -> bool:
        return True

    def sizes_by_token(self) -> np.ndarray | None:
        return (np.arange(self.size) != 255).astype(np.int32)


class Trained:
    """A tokenizer of Hugging Face's `tokenizers`, set to encode a text whole and without randomness."""

    def __init__(self, tokenizer: Any, path: Path, home: tuple[str, Path]) -> None:
        """`home` has the folder or hub name that may also hold a tokenizer_config.json, and the root of that path."""
        self._tokenizer, self.path, self._home = tokenizer, path, home
        self._own_pad = (tokenizer.padding or {}).get("pad_token")
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        self.is_unigram = type(tokenizer.model).__name__ == "Unigram"
        spellings = {index: token for token, index in tokenizer.get_vocab().items()}
        self.size = max(spellings, default=0) + 1
        self.vocabulary = tuple(spellings.get(index, "") for index in range(self.size))
        self._added = tokenizer.get_added_tokens_decoder()
        marked = ((index, re.fullmatch(r"[<[]\W*(\w+)\W*[]>]", token)) for index, token in spellings.items())
        self._words = {index: match[1].lower() for index, match in marked if match}
        special = (index for index, token in self._added.items() if token.special)
        self.special = tuple(sorted({*special, *self._called("pad")}))

    @functools.cached_property
    def _roles(self) -> dict[str, int | None]:
        """The token that tokenizer_config.json names for each role, such as `eos`, or None where it says null.

        The file is read only if it matters, because a cache that has the tokenizer may lack it.
        """
        name, root = self._home
        if (path := fetch_first(name, _CONFIG_FILES, root)) is None:
            return {}
        try:
            config = json.loads(path.read_bytes())
            named = {
                role: config[f"{role}_token"] for role in ("bos", "eos", "pad", "unk") if f"{role}_token" in config
            }
            spelled = {role: value["content"] if isinstance(value, dict) else value for role, value in named.items()}
            roles = {role: self._tokenizer.token_to_id(text) if text else None for role, text in spelled.items()}
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"data.tokenizer: {path} is not a readable {path.name} ({brief(error)})") from None
        return {role: token for role, token in roles.items() if token is not None or not spelled[role]}

    def copy(self) -> Any:
        """Return a tokenizer of the library that encodes as this one does."""
        return type(self._tokenizer).from_str(self._tokenizer.to_str())

    def _spelled(self, *names: str) -> list[int]:
        return [token for token in map(self._tokenizer.token_to_id, names) if token is not None]

    def _called(self, *words: str) -> list[int]:
        """Return the tokens in brackets whose letters are one of these words, as `pad` is of `<PAD>` and `[pad]`."""
        return sorted(index for index, word in self._words.items() if word in words)

    @functools.cached_property
    def frame(self) -> Frame:
        """What the tokenizer puts around a text. If that begins with nothing, the end of text starts each document."""
        if added := tuple(self._tokenizer.encode("").ids):
            # Only a text shows which of these come before it.
            one = self._tokenizer.post_process(_one_token())
            place = one.special_tokens_mask.index(0)
            return Frame(added[:place], added[place:]) if place else Frame(added)
        if ends := self._spelled(*_ENDS_OF_TEXT):
            return Frame((ends[0],))
        named = [token for token in map(self._roles.get, ("eos", "bos")) if token is not None]
        return Frame(tuple([*named, *self._spelled(*_USUAL_ENDS), *self._called("eos", "eod", "endoftext")][:1]))

    def check_frame(self) -> None:
        """Refuse to join documents with nothing between them, if one of the special tokens may be meant for that."""
        if self.frame.before or "eos" in self._roles:
            return
        known = {*self._roles.values(), *self._called("pad", "unk", "mask"), *self.fillers(self.special).pads}
        if unclear := [repr(self.vocabulary[token]) for token in self.special if token not in known]:
            raise InputError(
                f"data.tokenizer: nothing says which of its special tokens ends a document: {', '.join(unclear[:8])}. "
                f'Write {{"eos_token": "..."}} into a tokenizer_config.json beside {self.path.name}, with that token, '
                "or with null to join documents without one."
            )

    def fillers(self, among: Collection[int]) -> Fillers:
        """Return the tokens that may pad a text in which only these special tokens occur.

        A pad token that is also the unknown token is in neither group, since text has it too.
        """
        marks = {*self.frame.before, *self.frame.after}
        if marks >= set(among):
            return Fillers(marks=tuple(sorted(marks)))
        marks |= {token for token in map(self._roles.get, ("eos", "bos")) if token is not None}
        marks |= set(self._spelled(*_ENDS_OF_TEXT, *_USUAL_ENDS)) & set(self.special)
        pads = {self._roles.get("pad"), *self._called("pad"), *self._spelled(*filter(None, [self._own_pad]))}
        unknown = {self._roles.get("unk"), *self._called("unk")}
        return Fillers(tuple(sorted((set(self.special) & pads) - marks - unknown)), tuple(sorted(marks)))

    def encode(self, texts: Sequence[str], with_sizes: bool, leads: Sequence[str] = ()) -> list[Encoded]:
        """Return the tokens of each text, without the frame. A text is encoded together with its lead, if it has one.

        The bytes are those of the text alone, so the tokens of a lead stand for none.
        """
        encode = self._tokenizer.encode_batch if with_sizes else self._tokenizer.encode_batch_fast
        pairs = list(zip(leads or [""] * len(texts), texts, strict=True))
        try:
            encodings = encode([lead + text for lead, text in pairs], add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower, as for a word without an unknown token.
            raise InputError(f"data.tokenizer cannot encode this text ({brief(error)})") from None
        return [
            (np.array(each.ids, np.uint32), _sizes(text, each.offsets, len(lead)) if with_sizes else None)
            for (lead, text), each in zip(pairs, encodings, strict=True)
        ]

    def restores(self, text: str) -> bool:
        """Return whether decoding the text's tokens gives the text back, apart from the spaces at its ends."""
        tokens = self.encode([text], with_sizes=False)[0][0].tolist()
        return bool(self._tokenizer.decode(tokens, skip_special_tokens=False).strip() == text.strip())

    def sizes_by_token(self) -> np.ndarray | None:
        """Return the number of bytes of each token of a byte-level vocabulary, in which a letter stands for one byte.

        For any other vocabulary that number depends on the context, and the result is None.
        """
        if type(self._tokenizer.decoder).__name__ != "ByteLevel":
            return None
        sizes = np.array([len(token) for token in self.vocabulary], np.int32)
        for index, token in self._added.items():
            sizes[index] = 0 if token.special else len(token.content.encode())
        return sizes


Tokenizer = Bytes | Trained


def _one_token() -> Any:
    """Return an encoding of one token. No text is sure to give one with every tokenizer."""
    import tokenizers

    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")


def _sizes(text: str, offsets: list[tuple[int, int]], lead: int) -> np.ndarray:
    """Return the bytes of text since the previous token, for each token, so that text which is dropped still counts."""
    if not offsets:
        return np.zeros(0, np.int64)
    content = np.frombuffer(text.encode(), np.uint8)
    starts = np.append(np.flatnonzero(content & 0xC0 != 0x80), len(content))
    ends = starts[np.maximum.accumulate([end - lead for _, end in offsets]).clip(0, len(text))]
    ends[-1] = len(content)
    return np.diff(ends, prepend=0)


@dataclass(frozen=True)
class Bpe:
    """A byte-level BPE that is still to be trained."""

    size: int

    def train(self, texts: Iterable[str], path: Path) -> Trained:
        """Train the BPE on these texts, write its tokenizer.json to `path`, and return it as it is read from there."""
        import tokenizers

        byte_level = tokenizers.pre_tokenizers.ByteLevel
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=byte_level.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts, trainer)
        path.write_text(tokenizer.to_str(), "utf-8")
        return read_tokenizer(path)


def read_tokenizer(path: Path, home: tuple[str, Path] | None = None) -> Trained:
    """Read a tokenizer.json. Its tokenizer_config.json lies beside it, unless `home` says where it was fetched."""
    import tokenizers

    try:
        return Trained(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")), path, home or (".", path.parent))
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
    path = root / expanded(name)
    if path.is_file():
        return read_tokenizer(path)
    if name.lower().endswith(".json"):
        raise InputError(f"there is no file {path}. Paths are relative to the config file.")
    if name.endswith(")") or name.lower() in ("byte", "bytes", "bpe", "char", "chars", "characters"):
        raise InputError(f"cannot read {name!r}. {_FORMS}")
    if found := fetch(name, "tokenizer.json", root):
        return read_tokenizer(found, (name, root))
    raise InputError(f"no tokenizer.json was found for {name}. {_FORMS}")
