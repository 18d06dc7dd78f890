"""One prompt's progress: its tokens, its text and its stop strings."""

from dataclasses import dataclass
from typing import Literal

from trine._tokenizer import Detokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """What a model added to one prompt."""

    text: str | None
    """Up to any stop string. None if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, without a stop token."""
    finish_reason: FinishReason


class Request:
    def __init__(self, number: int, detokenizer: Detokenizer | None, stop: list[str]) -> None:
        self.number = number
        self.token_ids: list[int] = []
        self.completion: Completion | None = None
        self._detokenizer = detokenizer
        self._stop = stop
        self._text = ""
        self._taken = 0

    def advance(self, token: int | None, finish: FinishReason | None) -> None:
        if token is not None:
            self.token_ids.append(token)
        if self._detokenizer is not None:
            known = len(self._text)
            self._text += self._detokenizer.push(token, last=finish is not None)
            places = [self._text.find(stop, max(known - len(stop), 0)) for stop in self._stop]
            if found := [place for place in places if place >= 0]:
                self._text, finish = self._text[: min(found)], "stop"
        if finish is not None:
            text = None if self._detokenizer is None else self._text
            self.completion = Completion(text, self.token_ids, finish)

    def take_text(self) -> str:
        """The text since the last call, less an ending that may yet become a stop string."""
        end = len(self._text)
        if self.completion is None:
            starts = (stop[:size] for stop in self._stop for size in range(1, len(stop)))
            end -= max((len(start) for start in starts if self._text.endswith(start)), default=0)
        text, self._taken = self._text[self._taken : end], end
        return text
