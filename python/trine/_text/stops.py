"""Finding strings in a text that arrives in pieces, and ending an answer at its stop strings."""

import re
from collections.abc import Mapping, Sequence

# Decoded text never holds a surrogate, so one can stand for a special token while we search.
_STAND_INS = range(0xD800, 0xE000)


class Scanner:
    """Passes text on until one of the strings appears. It holds back a possible start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._initials = {string[0] for string in strings}
        self._held = ""

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        """Returns the text to pass on, and then the rest from the start of a string, or None."""
        if not self._held and self._initials.isdisjoint(text):
            return text, None
        text, self._held = self._held + text, ""
        if places := [place for place in map(text.find, self._strings) if place >= 0]:
            return text[: min(places)], text[min(places) :]
        if last:
            return text, None
        end = min(_start_of_overlap(text, string) for string in self._strings)
        self._held = text[end:]
        return text[:end], None


def _start_of_overlap(text: str, string: str) -> int:
    """Where the longest ending of `text` starts that is also a beginning of `string`."""
    place = text.find(string[0], max(len(text) - len(string), 0))
    while place >= 0 and not string.startswith(text[place:]):
        place = text.find(string[0], place + 1)
    return len(text) if place < 0 else place


class Stops:
    """Stop strings, which may hold special tokens though an answer's text leaves those out.

    Such a token matches only as a whole, so the stop string ">" does not match `<|im_start|>`.

    Args:
        special: The ids of the special tokens, by their text.
    """

    def __init__(self, strings: Sequence[str], special: Mapping[str, int]) -> None:
        joined = "\0".join(strings)
        joined.encode()  # This reports a lone surrogate.
        quoted = sorted((name for name in special if name in joined), key=len, reverse=True)
        marks = dict(zip(quoted, map(chr, _STAND_INS), strict=False))
        self.stand_ins = {special[name]: mark for name, mark in marks.items()}
        self.strings = list(strings)  # A model may also spell a special token out.
        if marks:
            pattern = re.compile("|".join(map(re.escape, marks)))
            self.strings += [pattern.sub(lambda name: marks[name[0]], text) for text in strings]

    def restoring(self, spelled: Mapping[int, str]) -> dict[int, str | None]:
        """The table for `str.translate` that removes the stand-ins, or spells their tokens out."""
        return {ord(mark): spelled.get(token) for token, mark in self.stand_ins.items()}
