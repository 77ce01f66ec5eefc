"""This module writes a study's tokenizer in the form that `transformers` loads, with the same number for each token."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from actbench.data import Dataset
from actbench.data.tokenizers import END_OF_TEXT, Bytes, Trained
from actbench.data.tokens.dataset import TokenDataset


@dataclass(frozen=True)
class Exported:
    tokenizer: tokenizers.Tokenizer
    start: int | None
    """The token that a text follows."""
    end: int | None
    """The token that follows a text."""
    has_documents: bool = True
    """Whether that token ended a document in training, so that generation should stop at it."""

    def files(self, context: int) -> dict[str, str]:
        marks = {"bos_token": self.start, "eos_token": self.end, "pad_token": self.end}
        config: dict[str, object] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "added_tokens_decoder": {},  # Without this key, every token that has a role becomes a special one.
            **{role: self.tokenizer.id_to_token(token) for role, token in marks.items() if token is not None},
        }
        return {"tokenizer.json": self.tokenizer.to_str(), "tokenizer_config.json": json.dumps(config, indent=2)}


def exported(dataset: Dataset) -> Exported | None:
    """Return the tokenizer of a language model's data, or None for token files that name none."""
    if not isinstance(dataset, TokenDataset):
        return _of_characters(dataset.classes)
    if dataset.made_by is None:
        return None
    return _of_bytes() if isinstance(dataset.made_by, Bytes) else _of_trained(dataset.made_by)


def _of_trained(trained: Trained) -> Exported:
    tokenizer, (before, after) = trained.copy(), trained.frame
    if added := tokenizer.encode("").ids:
        # A prompt is to be continued, so of the tokens that the tokenizer adds, only those before a text stay.
        one = tokenizer.post_process(tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a")).encode("a"))
        leading = added[: one.special_tokens_mask.index(0)]
        start = {"id": "start", "ids": leading, "tokens": [*map(tokenizer.id_to_token, leading)]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A $B", [start])
    return Exported(tokenizer, next(iter(before), None), next(iter(after + before), None))


def _of_bytes() -> Exported:
    """A byte-level vocabulary spells a visible byte of Latin-1 as itself, and the others in turn from U+0100 on."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    others = iter(sorted(letter for letter in alphabet if ord(letter) >= Bytes.size))
    letters = [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(Bytes.size)]
    (start,) = Bytes.frame.before
    letters[start] = END_OF_TEXT
    tokenizer = tokenizers.Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return Exported(tokenizer, start, start)


def _of_characters(characters: Sequence[str]) -> Exported:
    """A character that training lacked has no token, and is an error. Dropping it would flatter a score.

    Running text has no documents. Harnesses need a token to begin with, which is the line end if there is one.
    """
    vocabulary = {character: index for index, character in enumerate(characters)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="a character that the training text lacks"))
    tokenizer.decoder = decoders.Fuse()
    start = vocabulary.get("\n", 0)
    tokenizer.add_tokens([AddedToken(characters[start], normalized=False)])  # It is not special, so decoding keeps it.
    return Exported(tokenizer, start, start, has_documents=False)
