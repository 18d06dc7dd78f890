"""The progress of a prompt: its tokens, its text and its stop strings."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

from trine._text.answer import AnswerSplitter
from trine._text.detokenizer import Detokenizer
from trine._text.stops import Scanner, Stops
from trine._text.tokenizer import Tokenizer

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
    tool_calls: list[SimpleNamespace] = field(default_factory=list, compare=False)
    """With `tools`, the calls that the model made. Each has `id`, `name` and `arguments`."""
    reasoning: str | None = field(default=None, compare=False)
    """With `split_reasoning`, what the model thought before its answer, if anything."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks some fields. Those with a plain default find it in the class."""
        vars(self).update({"tool_calls": [], **state})


class Request:
    """One prompt's new tokens and text. It has ended once `completion` is set."""

    def __init__(
        self,
        prompt: list[int],
        tokenizer: Tokenizer | None,
        stops: Stops | None,
        splitter: AnswerSplitter | None,
    ) -> None:
        self.token_ids: list[int] = []
        self.completion: Completion | None = None
        self._prompt_tokens = len(prompt)
        self._splitter = splitter
        spelled = splitter.spelled if splitter else {}
        self._scanner = Scanner(stops.strings) if stops else None
        self._restoring = stops.restoring(spelled) if stops else None
        spelled = spelled | stops.stand_ins if stops else spelled
        self._detokenizer = (
            Detokenizer(tokenizer.token_bytes, prompt, spelled) if tokenizer else None
        )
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
                text = text.translate(self._restoring) if self._restoring else text
            if self._splitter is not None:
                text = self._splitter.push(text, finish is not None)
            if text:
                self._pieces.append(text)
        if finish is not None:
            self.completion = Completion(
                None if self._detokenizer is None else "".join(self._pieces),
                self.token_ids,
                finish,
                self._prompt_tokens,
                self._splitter.tool_calls if self._splitter else [],
                self._splitter.reasoning if self._splitter else None,
            )

    @property
    def has_text(self) -> bool:
        return self._taken < len(self._pieces)

    def take_text(self) -> str:
        """The text since the last call, but for an ending that may become a stop string."""
        pieces = self._pieces[self._taken :]
        self._taken += len(pieces)
        return "".join(pieces)
