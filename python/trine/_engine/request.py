"""The progress of a prompt: its tokens, its text and its stop strings."""

from dataclasses import dataclass, field
from typing import Literal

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
    prompt_tokens: int = field(default=0, compare=False)
    """The number of tokens in the prompt."""


class Request:
    """One prompt's new tokens and text. It has ended once `completion` is set."""

    def __init__(
        self, prompt_tokens: int, detokenizer: Detokenizer | None, stops: Stops | None
    ) -> None:
        self._prompt_tokens = prompt_tokens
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
            self.completion = Completion(whole, self.token_ids, finish, self._prompt_tokens)

    @property
    def has_text(self) -> bool:
        return self._taken < len(self._pieces)

    def take_text(self) -> str:
        """The text since the last call, but for an ending that may become a stop string."""
        pieces = self._pieces[self._taken :]
        self._taken += len(pieces)
        return "".join(pieces)
