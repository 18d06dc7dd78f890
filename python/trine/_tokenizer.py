"""Text and chats to token ids, and back."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import jinja2

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# transformers' own tag, which marks the assistant's words for training and changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error


def _read_settings(path: Path) -> dict[str, Any]:
    """The object in an optional JSON file."""
    try:
        settings = json.loads(_read_text(path)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(settings).__name__}")
    return settings


def _refuse_chat(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=8)
def _compile_template(source: str) -> jinja2.Template:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    return environment.from_string(_GENERATION_TAG.sub(r"\1\2with", source))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        path = folder / "tokenizer.json"
        text = _read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
        # Some files keep these from training, and would cut or pad prompts in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        settings = _read_settings(folder / "special_tokens_map.json")
        settings |= _read_settings(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name in _SPECIAL_TOKENS
            if (token := settings.get(name)) is not None
        }
        file = folder / "chat_template.jinja"
        template = _read_text(file) if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {named["name"]: named["template"] for named in template}.get("default")
        self.chat_template: str | None = template

    @classmethod
    def of(cls, folder: Path) -> Tokenizer | None:
        return cls(folder) if (folder / "tokenizer.json").exists() else None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        text.encode()  # Names a lone surrogate, which tokenizers only calls a wrong type.
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], *, reply: bool) -> list[int]:
        """The chat as its template writes it; with `reply`, ready for the assistant's turn."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; give the prompt as a string")
        try:
            text = _compile_template(self.chat_template).render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=reply,
                raise_exception=_refuse_chat,
                strftime_now=lambda pattern: datetime.now().strftime(pattern),
                **self._special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template failed: {error}") from error
        return self.encode(text, special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids))


class Detokenizer:
    """Decodes token by token. A token's text depends on its neighbours, so a few are kept."""

    _PROMPT_TOKENS = 4

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # With byte fallback, a start inside a character spoils every byte token that follows.
        endings = (list(prompt[-self._PROMPT_TOKENS - extra :]) for extra in range(4))
        self._shown = min(endings, key=lambda ids: tokenizer.decode(ids).startswith("\ufffd"))
        self._held: list[int] = []

    def push(self, token: int | None, *, last: bool) -> str:
        """The new text. Part of a character is held back, unless nothing more is to come."""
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
