"""Text to token ids, and back."""

import functools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trine._text.detokenizer import TokenBytes
from trine._text.long_text import WINDOW, TooLongError, check_characters, encode_in_windows
from trine._text.untrusted import blaming


class NoTokenizerError(Exception):
    """Says why a model has no tokenizer that trine can use. It still works with token ids."""


class Tokenizer:
    """A tokenizer of the tokenizers library, with the model's settings for chats.

    Args:
        named: The tokens that the template may use by name, such as `bos_token`.
        stop_tokens: Ids that end an answer, beside those that the native loader finds.
        tool_template: The template for chats with tools, if the model has a separate one.
        sanitizes: The model's default for `sanitize_control_tokens`.
        chat_control_tokens: The control tokens that are not special, if the model lists them.
    """

    def __init__(
        self,
        backend: Any,
        chat_template: str | None,
        named: Mapping[str, str | None],
        stop_tokens: Iterable[int] = (),
        *,
        tool_template: str | None = None,
        sanitizes: bool = False,
        chat_control_tokens: Sequence[str] | None = None,
    ) -> None:
        self._backend = backend
        self._chat_control_tokens = chat_control_tokens
        self.named = named
        self.chat_template = chat_template
        self.tool_template = tool_template
        self.stop_tokens = sorted(stop_tokens)
        self.sanitizes = sanitizes
        self.token_bytes = TokenBytes(backend)
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        self.special = {token.content: index for index, token in added.items() if token.special}

    @property
    def size(self) -> int:
        """One more than the highest token id."""
        return int(max(self._backend.get_vocab().values())) + 1

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(
        self, text: str, *, special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """A long text raises TooLongError as soon as it is known not to fit `context`."""
        if len(text) > WINDOW:
            return self.encode_compactly(text, special_tokens, context).tolist()
        text.encode()  # This reports a lone surrogate, for which tokenizers only says "wrong type".
        with blaming("the tokenizer failed"):
            return list(self._backend.encode(text, add_special_tokens=special_tokens).ids)

    def encode_compactly(
        self, text: str, special_tokens: bool = True, context: int | None = None
    ) -> "array[int]":
        """The same ids as `encode`, in four bytes each."""
        check_characters(len(text), context)
        with blaming("the tokenizer failed"):
            ids = encode_in_windows(self._backend, text, context)
        if context is not None and len(ids) > context:
            raise TooLongError(f"{len(ids)} tokens or more do not fit the context of {context}")
        if special_tokens:
            before, after = self.frame
            ids[:0] = array("i", before)
            ids.extend(after)
        return ids

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a string, such as a BOS, and those that go after it."""
        with blaming("the tokenizer failed"):
            encoding = self._backend.encode("a")
        own = [place for place, part in enumerate(encoding.sequence_ids) if part is not None]
        ids = encoding.ids
        return (ids[: own[0]], ids[own[-1] + 1 :]) if own else (ids, [])

    def control_tokens(self, template: str) -> frozenset[str]:
        """The special tokens, and those other added tokens that give a chat its structure."""
        listed = self._chat_control_tokens
        others = self.added.keys() - self.special.keys()
        if listed is None:
            listed = [name for name in others if name.strip() and name in template]
        return frozenset(self.special.keys() | others.intersection(listed))

    def encode_continuation(self, text: str, context: int | None) -> list[int]:
        """Encodes a later part of a text, so without the space that SentencePiece puts first."""
        lead = self.encode("\n", special_tokens=False)
        room = None if context is None else context + len(lead)
        ids = self.encode("\n" + text, special_tokens=False, context=room)
        if ids[: len(lead)] == lead:
            return ids[len(lead) :]
        return self.encode(text, special_tokens=False, context=context)

    def spell_out(self, control_token: str) -> list[int]:
        """Encodes a control token's text as ordinary text."""
        ids = self._plain.encode_continuation(control_token, None)
        if self.added[control_token] in ids:
            raise ValueError(f"the tokenizer has no way to write {control_token!r} as plain text")
        return ids

    @functools.cached_property
    def _plain(self) -> "Tokenizer":
        """This tokenizer without its added tokens."""
        backend = type(self._backend)(self._backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if (value := getattr(self._backend, step)) is not None:
                setattr(backend, step, value)
        return Tokenizer(backend, None, {})

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        with blaming("the tokenizer failed"):
            return str(self._backend.decode(ids, skip_special_tokens=not special_tokens))
