"""This module tokenises documents that arrive in pieces, and gives the tokens that each would have as a whole.

A piece that continues a document is encoded after its *lead*, the text just before it, and the lead's tokens are then
dropped. So a tokenizer that marks the start of a text, as Llama 2's does, marks no cut. Each cut is checked, and two
pieces are joined if a token would have crossed it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from actbench.data.tokenizers import Bytes, Encoded, Tokenizer
from actbench.data.tokens.documents import Piece

_LEAD = 256
"""The characters in a lead."""
_AGREEING = 8
"""The last tokens of a lead, which must also be the last of the piece before it."""
_LONGEST_WORD = 2**22
"""The most characters without a space that are kept together for a Unigram model, which weighs a word as a whole."""


@dataclass
class _Stretch:
    """Consecutive pieces of one document that are encoded together."""

    text: str
    lead: str
    is_first: bool
    encoded: Encoded | None = None
    """The tokens of the lead and the text together."""
    lead_tokens: np.ndarray | None = None
    """The tokens of the lead alone, if there is one."""

    def can_follow(self, before: "_Stretch") -> bool:
        """Return whether the cut before this stretch lies between two tokens, and changes none of those before it."""
        if (lead := self.lead_tokens) is None or self.encoded is None:
            return True
        tokens, count = self.encoded[0], min(_AGREEING, -(-len(lead) // 2))
        if not (0 < len(lead) < len(tokens) and np.array_equal(tokens[: len(lead)], lead)):
            return False
        return before.encoded is None or np.array_equal(before.encoded[0][-count:], lead[-count:])


class Encoder:
    """Tokenises the pieces of one split in their order, and puts the tokenizer's frame around each document."""

    def __init__(self, tokenizer: Tokenizer, with_sizes: bool) -> None:
        self._tokenizer, self._with_sizes = tokenizer, with_sizes
        self._waiting: list[_Stretch] = []
        """The last stretch so far, which the next piece may have to join."""
        self.has_special = False
        """Whether the text has spelled out a special token."""

    def feed(self, pieces: Sequence[Piece]) -> Iterator[tuple[bool, Encoded]]:
        """Yield the tokens that are now final, in parts, each after whether it begins a document."""
        stretches, needs_leads = self._waiting, not isinstance(self._tokenizer, Bytes)
        for text, is_first, _ in pieces:
            lead = stretches[-1].lead + stretches[-1].text[-_LEAD:] if needs_leads and not is_first else ""
            stretches.append(_Stretch(text, lead[-_LEAD:], is_first))
        while new := [stretch for stretch in stretches if stretch.encoded is None]:
            self._encode(new)
            stretches = _joined(stretches, self._tokenizer.is_unigram)
        self._waiting = stretches[-1:]
        for stretch, following in itertools.pairwise(stretches):
            yield self._framed(stretch, is_last=following.is_first)

    def finish(self) -> Iterator[tuple[bool, Encoded]]:
        """Yield the end of the last document."""
        yield from (self._framed(stretch, is_last=True) for stretch in self._waiting)

    def _encode(self, stretches: Sequence[_Stretch]) -> None:
        tokenizer, led = self._tokenizer, [stretch for stretch in stretches if stretch.lead]
        found = tokenizer.encode([each.text for each in stretches], self._with_sizes, [each.lead for each in stretches])
        for stretch, encoded in zip(stretches, found, strict=True):
            stretch.encoded = encoded
        for stretch, (tokens, _) in zip(led, tokenizer.encode([each.lead for each in led], False), strict=True):
            stretch.lead_tokens = tokens
        self.has_special |= bool(np.isin(np.concatenate([tokens for tokens, _ in found]), tokenizer.special).any())

    def _framed(self, stretch: _Stretch, is_last: bool) -> tuple[bool, Encoded]:
        assert stretch.encoded is not None
        (tokens, sizes), frame = stretch.encoded, self._tokenizer.frame
        skipped = 0 if stretch.lead_tokens is None else len(stretch.lead_tokens)
        before, after = (
            np.array(own, tokens.dtype) for own in (frame.before * stretch.is_first, frame.after * is_last)
        )
        if sizes is not None:
            # An unknown token at the end of the lead may stand for text after it too, which counts with the next.
            own = np.diff(np.cumsum(sizes, dtype=np.int64)[skipped:], prepend=0)
            sizes = np.concatenate([np.zeros_like(before), own, np.zeros_like(after)])
        return stretch.is_first, (np.concatenate([before, tokens[skipped:], after]), sizes)


def _joined(stretches: Sequence[_Stretch], keeps_words: bool) -> list[_Stretch]:
    """Join each stretch that cannot follow the one before it to that one, which then has to be encoded again."""
    kept = [stretches[0]]
    for stretch in stretches[1:]:
        is_in_word = bool(stretch.lead) and not stretch.text.startswith(" ") and len(kept[-1].text) < _LONGEST_WORD
        if stretch.can_follow(kept[-1]) and not (keeps_words and is_in_word):
            kept.append(stretch)
        else:
            kept[-1].text, kept[-1].encoded = kept[-1].text + stretch.text, None
    return kept
