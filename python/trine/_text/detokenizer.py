"""Tokens to text, one at a time.

A token's text is a fixed string of bytes, but for a space that some decoders drop at the start.
So each token is looked up once, and only the bytes of an unfinished character are ever held back.
"""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trine._text.untrusted import blaming

_RAW_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others in order from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def _kinds(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_kinds, decoder.get("decoders", ())))


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds to a text, found at its first use. A special one adds none."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        decoder = backend.decoder
        self._kinds = set() if decoder is None else _kinds(json.loads(decoder.__getstate__()))

    def __missing__(self, token: int) -> bytes:
        alone = self._decode([token])
        data = self._decode([token, token])[len(alone) :].encode()
        if "\ufffd" in alone:  # The token may hold a part of a character.
            name = self._backend.id_to_token(token)
            if "ByteLevel" in self._kinds and _BYTE_OF.keys() >= set(name):
                data = bytes(_BYTE_OF[letter] for letter in name)
            elif "ByteFallback" in self._kinds and (raw := _RAW_BYTE.fullmatch(name)):
                data = bytes.fromhex(raw[1])
        self[token] = data
        return data

    def at_start(self, token: int) -> bytes:
        """The token's bytes when no text comes before it."""
        data = self[token]
        return data if self._decode([token]).startswith(" ") else data.removeprefix(b" ")

    def _decode(self, ids: list[int]) -> str:
        with blaming("the tokenizer failed"):
            return str(self._backend.decode(ids))


class Detokenizer:
    """Gives the text that new tokens add to a prompt's.

    Args:
        spelled: The text of those special tokens that are not to be left out.
    """

    def __init__(
        self, table: TokenBytes, prompt: Sequence[int], spelled: Mapping[int, str]
    ) -> None:
        self._table = table
        self._spelled = spelled
        ending = b""
        for token in reversed(prompt):
            ending = table[token] + ending
            if len(ending) >= 3:  # No unfinished character is longer.
                break
        self._is_at_start = not ending
        self._held = ending[codecs.utf_8_decode(ending, "replace", False)[1] :]
        self._holds_prompt = bool(self._held)

    def push(self, token: int | None, last: bool) -> str:
        """Returns the new text. An unfinished character is held back, unless `last` is set."""
        data = self._held
        if token is not None and token in self._spelled:
            return self.push(None, True) + self._spelled[token]
        if token is not None and (added := self._table[token]):
            data += self._table.at_start(token) if self._is_at_start else added
            self._is_at_start = False
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._held = data[used:]
        if self._holds_prompt and text:
            # If the prompt's last character was never finished, that flaw is not the answer's.
            self._holds_prompt = False
            return text.removeprefix("\ufffd")
        return text
