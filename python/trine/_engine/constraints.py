"""Masks of the tokens that a grammar allows next, which llguidance computes."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trine._text.tokenizer import Tokenizer
from trine._text.untrusted import blaming, quote

Masks = NDArray[np.int32]

FAILURE = "the constraint could not be followed"
# Fewer masks than this take less time than waking other threads does.
_LEAST_IN_PARALLEL = 4
# Copies of a matcher share its lexer and that one's lock, so their masks come one after another.
_COPIES_A_COMPILE = 4
# llguidance takes a slice of the vocabulary whole where the grammar allows all of it. Its own
# slices have few lengths, so a string near its maxLength would need twice the time.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_IN_STRING}{{1,{length}}}" for length in (4, 7, 10, 14, 20, 30)),
    f"{_IN_STRING}+",
]


@functools.lru_cache(1)
def _threads(process: int) -> Any:
    """The threads do not survive a fork, so each process has its own."""
    import llguidance

    return llguidance.LLExecutor()


class Masker:
    """Compiles grammars for one model, and computes their masks."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: Sequence[int]) -> None:
        import llguidance

        ends = [token for token in dict.fromkeys(stop_tokens) if 0 <= token < vocab]
        with blaming("constrained output cannot use this model's tokenizer"):
            self._tokenizer = llguidance.LLTokenizer(
                tokenizer.to_json(), max(vocab, tokenizer.size), ends or None, _SLICES
            )
        self._words = (vocab + 31) // 32

    def matcher(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def masks(self, matchers: Sequence[Any]) -> Masks:
        from llguidance import numpy as fills

        masks = np.empty(
            fills.get_bitmask_shape(len(matchers), self._tokenizer.vocab_size), np.int32
        )
        if len(matchers) >= _LEAST_IN_PARALLEL:
            rows = [(matcher, row) for row, matcher in enumerate(matchers)]
            fills.fill_next_token_bitmask_par(_threads(os.getpid()), rows, masks)
        else:
            for row, matcher in enumerate(matchers):
                fills.fill_next_token_bitmask(matcher, masks, row)
        return masks[:, : self._words]


class Grammar:
    """A grammar that has been checked, for the requests of one call. `name` is for its errors."""

    def __init__(self, masker: Masker, text: str, name: str) -> None:
        self.masker = masker
        self._text = text
        self._at_start = masker.matcher(text)
        self._copies = 0
        (self.first_mask,) = masker.masks([self._at_start])
        if self._at_start.is_error():
            raise ValueError(f"{name} cannot be enforced: {quote(self._at_start.get_error())}")

    def new_matcher(self) -> Any:
        if self._copies == _COPIES_A_COMPILE:
            self._at_start, self._copies = self.masker.matcher(self._text), 0
        self._copies += 1
        return self._at_start.deep_copy()


class Constraint:
    """How far one request has come in its grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar

    @functools.cached_property
    def matcher(self) -> Any:
        """It is made at the first token, so that requests which wait take little memory."""
        return self.grammar.new_matcher()

    def error(self) -> str | None:
        if not self.matcher.is_error():
            return None
        return f"{FAILURE}: {quote(self.matcher.get_error())}"
