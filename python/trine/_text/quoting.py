"""Keeping control tokens that a chat merely quotes from acting as control tokens.

Before the template runs, each quoted token is put between two marks. A mark is random digits, so
no message can forge one, and no filter of a template, such as `tojson` or `upper`, changes it.
"""

import functools
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any


@functools.lru_cache(maxsize=8)
def _any_of(tokens: frozenset[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def new_mark() -> str:
    """Its first digit comes nowhere else in it, so digits beside it cannot shift a match."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(24))


class Quoting:
    def __init__(self, control_tokens: frozenset[str]) -> None:
        self._tokens = control_tokens
        self._mark = new_mark()

    def marked(self, value: Any, spared: frozenset[str] = frozenset()) -> Any:
        """A copy of JSON-like data, with marks around the control tokens in its strings."""
        if isinstance(value, str):
            return _any_of(self._tokens - spared if spared else self._tokens).sub(
                rf"{self._mark}\g<0>{self._mark}", value
            )
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(item, spared) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(item, spared) for item in value]
        return value

    def pieces(self, text: str) -> Iterator[tuple[str, bool]]:
        """Cuts rendered text at the marks. Yields each piece, and whether it is a quoted token."""
        pieces = text.split(self._mark)
        for place, piece in enumerate(pieces):
            yield piece, 0 < place < len(pieces) - 1 and piece in self._tokens
