"""The progress of prompts: their tokens, their text and their stop strings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trine import _core
from trine._text.detokenizer import Detokenizer
from trine._text.stops import Scanner, Stops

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

    def __init__(self, detokenizer: Detokenizer | None, stops: Stops | None) -> None:
        self.token_ids: list[int] = []
        self.completion: Completion | None = None
        self._detokenizer = detokenizer
        self._scanner = Scanner(stops.strings) if stops else None
        self._erasures = stops.erasures if stops else None
        self._pieces: list[str] = []
        self._taken = 0

    def advance(self, token: int | None, finish: FinishReason | None) -> None:
        if token is not None:
            self.token_ids.append(token)
        if self._detokenizer is not None:
            text = self._detokenizer.push(token, finish is not None)
            if self._scanner is not None:
                text, stop = self._scanner.push(text, finish is not None)
                finish = finish if stop is None else "stop"
                text = text.translate(self._erasures) if self._erasures else text
            if text:
                self._pieces.append(text)
        if finish is not None:
            whole = None if self._detokenizer is None else "".join(self._pieces)
            self.completion = Completion(whole, self.token_ids, finish)

    def take_text(self) -> str:
        """The text since the last call, but for an ending that may become a stop string."""
        pieces = self._pieces[self._taken :]
        self._taken += len(pieces)
        return "".join(pieces)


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
