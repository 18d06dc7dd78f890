"""Tokenising a long text in windows.

The tokenizers library needs over 100 bytes for each character that it is given, and holds the GIL
meanwhile. A cut changes only the tokens near it. So our windows overlap, and are joined where both
give the same tokens at the same places, which yields the tokens of the whole text.
"""

from array import array
from typing import Any

WINDOW = 1 << 15  # In characters.
_MARGIN = 64  # So many tokens at a window's end are not trusted.
_AGREEMENT = 16  # So many tokens must be the same in both windows.
# No text that fits a context comes near this mean length of a token.
_MOST_CHARACTERS_A_TOKEN = 256


class TooLongError(ValueError):
    """A prompt does not fit the context."""


def check_characters(count: int, context: int | None) -> None:
    """Refuses, before any work, an amount of text that cannot fit."""
    if context is not None and count > max(context * _MOST_CHARACTERS_A_TOKEN, WINDOW):
        raise TooLongError(f"{count} characters or more do not fit the context of {context}")


def _tokens(backend: Any, text: str, start: int, size: int) -> list[tuple[int, int]]:
    """The place in the text and the id of each token of a window."""
    encoding = backend.encode(text[start : start + size], add_special_tokens=False)
    places = (start + first for first, _ in encoding.offsets)
    return list(zip(places, encoding.ids, strict=True))


def encode_in_windows(backend: Any, text: str, context: int | None) -> "array[int]":
    """Adds no special tokens. It stops early, with more than `context` ids, if they cannot fit."""
    ids = array("i")
    start, size, taken = 0, WINDOW, 0  # The window's first `taken` tokens are already dealt with.
    tokens = _tokens(backend, text, start, size)
    while start + size < len(text):
        end = len(tokens) - _MARGIN
        if context is not None and len(ids) + end - taken > context:
            break
        if end - _MARGIN > taken:
            next_start = tokens[end - _MARGIN][0]
            following = _tokens(backend, text, next_start, WINDOW)
            shared = tokens[end - _AGREEMENT : end]
            ends = range(_AGREEMENT, min(2 * _MARGIN, len(following) - _MARGIN))
            if join := next((at for at in ends if following[at - _AGREEMENT : at] == shared), 0):
                ids.extend(token for _, token in tokens[taken:end])
                start, size, taken, tokens = next_start, WINDOW, join, following
                continue
        size *= 2  # The cut fell in something long, such as a run of one letter.
        tokens = _tokens(backend, text, start, size)
    ids.extend(token for _, token in tokens[taken:])
    return ids
