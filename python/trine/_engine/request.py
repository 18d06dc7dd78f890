"""The progress of prompts: their tokens, their text and their stop strings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trine import _core
from trine._text.tokenizer import Detokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """What a model added to one prompt."""

    __module__ = "trine"  # The name that pickles keep.

    text: str | None
    """Up to any stop string. None if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, without a stop token."""
    finish_reason: FinishReason


class Request:
    """One prompt's new tokens and text. It has ended once `completion` is set."""

    def __init__(self, detokenizer: Detokenizer | None, stop: list[str]) -> None:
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
            if self._stop and (found := self._find_stops(known)):
                self._text, finish = self._text[: min(found)], "stop"
        if finish is not None:
            text = None if self._detokenizer is None else self._text
            self.completion = Completion(text, self.token_ids, finish)

    def _find_stops(self, known: int) -> list[int]:
        """Where stop strings start, given that the first `known` characters hold none."""
        places = (self._text.find(stop, max(known - len(stop), 0)) for stop in self._stop)
        return [place for place in places if place >= 0]

    def take_text(self) -> str:
        """The text since the last call, holding back an ending that may become a stop string."""
        end = len(self._text)
        if self.completion is None:
            starts = (stop[:size] for stop in self._stop for size in range(1, len(stop)))
            end -= max((len(start) for start in starts if self._text.endswith(start)), default=0)
        text, self._taken = self._text[self._taken : end], end
        return text


class Job:
    """Requests that were queued together. Leaving a `with` block cancels the unfinished."""

    def __init__(self, native: _core.Job, requests: list[Request]) -> None:
        self._native = native
        self.requests = requests

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        self._native.close()

    def poll(self) -> None:
        """Takes the tokens that other threads' steps have produced, or else runs a step."""
        for index, token, finish in self._native.poll():
            request = self.requests[index]
            if request.completion is None:
                request.advance(token, finish)
                if finish is None and request.completion is not None:  # It met a stop string.
                    self._native.cancel(index)

    def completions(self) -> Iterator[Completion]:
        for request in self.requests:
            while request.completion is None:
                self.poll()
            yield request.completion

    def pieces(self) -> Iterator[str]:
        """Yields the new text of the job's only request after each step. It is often empty."""
        (request,) = self.requests
        while request.completion is None:
            self.poll()
            yield request.take_text()
