"""Text and chats to token ids, and back."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trine._text.template import render
from trine._text.untrusted import blaming


class NoTokenizerError(Exception):
    """Says why a model has no tokenizer that trine can use. It still works with token ids."""


class Tokenizer:
    """A tokenizer of the tokenizers library, with the model's chat template.

    Args:
        named: The tokens that the template may use by name, such as `bos_token`.
        stop_tokens: Ids that end an answer, beside those that the native loader finds.
    """

    def __init__(
        self,
        backend: Any,
        chat_template: str | None,
        named: Mapping[str, str | None],
        stop_tokens: Iterable[int] = (),
    ) -> None:
        self._backend = backend
        self._named = named
        self.chat_template = chat_template
        self.stop_tokens = sorted(stop_tokens)

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        text.encode()  # This reports a lone surrogate, for which tokenizers only says "wrong type".
        with blaming("the tokenizer failed"):
            return list(self._backend.encode(text, add_special_tokens=special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], *, reply: bool) -> list[int]:
        """Encodes a chat through its template. With `reply`, it ends with the generation prompt."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; give the prompt as a string")
        chat = {"messages": messages, "add_generation_prompt": reply}
        variables = {**self._named, **chat, "tools": None, "documents": None}
        return self.encode(render(self.chat_template, variables), special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        try:
            return str(self._backend.decode(ids))
        except BaseException:
            # This runs twice for each new token, and entering `blaming` takes longer than decoding.
            with blaming("the tokenizer failed"):
                raise


class Detokenizer:
    """Decodes incrementally. A token's text depends on those before it, so a few are kept."""

    _PROMPT_TOKENS = 4

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # With byte fallback, decoding from the middle of a character corrupts every byte token that
        # follows. So we go back up to three more tokens to find the start of one.
        endings = (list(prompt[-self._PROMPT_TOKENS - extra :]) for extra in range(4))
        self._shown = min(endings, key=lambda ids: tokenizer.decode(ids).startswith("\ufffd"))
        self._held: list[int] = []

    def push(self, token: int | None, *, last: bool) -> str:
        """Returns the new text. An incomplete character is held back, unless `last` is set."""
        if token is not None:
            self._held.append(token)
        text = self._tokenizer.decode(self._shown + self._held)
        if text.endswith("\ufffd") and not last:
            return ""
        shown = self._tokenizer.decode(self._shown)
        if not text.startswith(shown):
            shown = os.path.commonprefix([shown, text])  # noqa: RUF071 (not paths)
        new = text[len(shown) :]
        if new:
            self._shown, self._held = self._held, []
        return new
