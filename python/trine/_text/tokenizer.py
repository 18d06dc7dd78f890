"""Text and chats to token ids, and back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trine._text.template import render
from trine._text.untrusted import is_listed, quote, read_object, read_text

_MAX_TOKENIZER_BYTES = 64 << 20
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Turns an error of the tokenizers library into a ValueError that starts with `what`.

    The library raises a bare Exception, or a BaseException if its Rust code panics.
    """
    try:
        yield
    except (KeyboardInterrupt, MemoryError, SystemExit):
        raise
    except BaseException as error:
        raise ValueError(f"{what}: {quote(error)}") from None


def _read_settings(folder: Path) -> dict[str, Any]:
    """Reads tokenizer_config.json. As in transformers, special_tokens_map.json may override it."""
    path, older = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    settings = read_object(path) if is_listed(path) else {}
    if "added_tokens_decoder" not in settings and is_listed(older):
        settings |= read_object(older)
    return settings


def _text_of(token: Any) -> str | None:
    """A token is saved as a string, or as an object with its content and flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the special tokens that a chat template may use by name, such as `bos_token`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if _text_of(token) is not None}


def _add_tokens(tokenizer: Any, settings: dict[str, Any]) -> None:
    """Adds the tokens that the settings list. Their flags override those in tokenizer.json."""
    from tokenizers import AddedToken

    def parse(token: Any, **forced: bool) -> Any:
        if (text := _text_of(token)) is None:
            raise ValueError(f"{token!r} is not a token")
        saved = token if isinstance(token, dict) else {}
        flags = {flag: saved[flag] for flag in _TOKEN_FLAGS if flag in saved}
        return AddedToken(text, **flags | forced)

    numbered = settings.get("added_tokens_decoder") or {}
    tokenizer.add_tokens([parse(numbered[number]) for number in sorted(numbered, key=int)])
    special = list(_named_tokens(settings).values())
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(key), list):
            special += settings[key]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [parse(token, special=True) for token in special if _text_of(token) not in known]
    )


def _saved_template(settings: dict[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        raise ValueError(f"expected a string, got {type(template).__name__}")
    return template


class Tokenizer:
    """A folder's tokenizer.json, with the tokens and the chat template that are saved beside it."""

    def __init__(self, folder: Path) -> None:
        import tokenizers

        settings = _read_settings(folder)
        source = folder / "tokenizer_config.json"
        self.chat_template: str | None
        if is_listed(path := folder / "chat_template.jinja"):
            self.chat_template = read_text(path)
        else:
            with _blaming(f"{source} has a bad chat_template"):
                self.chat_template = _saved_template(settings)
        self._named = {name: _text_of(token) for name, token in _named_tokens(settings).items()}

        path = folder / "tokenizer.json"
        text = read_text(path, _MAX_TOKENIZER_BYTES)
        with _blaming(f"{path} is not a valid tokenizer"):
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        with _blaming(f"{source} has a bad list of tokens"):
            _add_tokens(self._tokenizer, settings)
        self._tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
        # Some files keep these settings from training, which would silently cut or pad prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @classmethod
    def of(cls, folder: Path) -> Tokenizer | None:
        return cls(folder) if is_listed(folder / "tokenizer.json") else None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        text.encode()  # This reports a lone surrogate, for which tokenizers only says "wrong type".
        with _blaming("the tokenizer failed"):
            return list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], *, reply: bool) -> list[int]:
        """Encodes a chat through its template. With `reply`, it ends with the generation prompt."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; give the prompt as a string")
        chat = {"messages": messages, "add_generation_prompt": reply}
        variables = {**self._named, **chat, "tools": None, "documents": None}
        return self.encode(render(self.chat_template, variables), special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        with _blaming("the tokenizer failed"):
            return str(self._tokenizer.decode(ids))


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
