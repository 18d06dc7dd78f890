"""The progress of a prompt: its tokens, its text and its stop strings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

from trine import _core
from trine._engine.constraints import Constraint
from trine._text.answer import AnswerSplitter
from trine._text.detokenizer import Detokenizer
from trine._text.stops import Scanner, Stops
from trine._text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "error"]
_NO_DETAILS: _core.Details = (None, [], "")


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
    logprobs: list[float] | None = field(default=None, compare=False)
    """With `logprobs`, the model's own log-probability of each new token."""
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False)
    """With `logprobs`, the likeliest tokens in each new token's place, in order."""
    prompt_logprobs: list[dict[int, float] | None] | None = field(default=None, compare=False)
    """With `prompt_logprobs`, None for the prompt's first token. Each other has the likeliest
    tokens in its place, and then itself if it is not among them."""
    cached_tokens: int = field(default=0, compare=False)
    """How many of the prompt's tokens came from the prefix cache."""
    error: str | None = field(default=None, compare=False)
    """Why the request failed, if `finish_reason` is "error"."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks some fields. Those with a plain default find it in the class."""
        vars(self).update({"tool_calls": [], **state})


class Request:
    """One prompt's new tokens and text. It has ended once `completion` is set."""

    def __init__(
        self,
        prompt: list[int],
        options: Mapping[str, Any],
        tokenizer: Tokenizer | None,
        stops: Stops | None,
        splitter: AnswerSplitter | None,
        constraint: Constraint | None,
    ) -> None:
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[dict[int, float] | None] = [None]
        self.cached_tokens = 0
        self.constraint = constraint
        self.completion: Completion | None = None
        self._wants_logprobs = options.get("logprobs") is not None
        self._wants_prompt_logprobs = options.get("prompt_logprobs") is not None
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
        self._thoughts = splitter.thoughts if splitter else []
        self._thoughts_taken = 0

    def advance(
        self, token: int | None, finish: FinishReason | None, details: _core.Details | None = None
    ) -> None:
        logprobs, of_prompt, error = details or _NO_DETAILS
        if of_prompt:
            self.prompt_logprobs += of_prompt
        if token is not None and (constraint := self.constraint) is not None:
            constraint.matcher.consume_token(token)
            if constraint.matcher.is_stopped():
                error = constraint.error() or ""
                finish = "error" if error else "stop"
                # Under ignore_eos, the engine takes the end of the grammar for a token.
                token = None if constraint.matcher.stop_reason() == "EndOfSentence" else token
        if token is not None:
            self.token_ids.append(token)
            if logprobs is not None:
                self.logprobs.append(logprobs[0])
                self.top_logprobs.append(logprobs[1])
        if self._detokenizer is not None:
            text = self._detokenizer.push(token, finish is not None)
            if self._scanner is not None:
                text, stop = self._scanner.push(text, finish is not None)
                finish = finish if stop is None or error else "stop"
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
                len(self.prompt),
                self._splitter.tool_calls if self._splitter else [],
                self._splitter.reasoning if self._splitter else None,
                self.logprobs if self._wants_logprobs else None,
                self.top_logprobs if self._wants_logprobs else None,
                self.prompt_logprobs if self._wants_prompt_logprobs else None,
                self.cached_tokens,
                error or None,
            )
            self.constraint = None

    def check(self) -> None:
        if self.completion is not None and self.completion.error is not None:
            raise RuntimeError(self.completion.error)

    @property
    def has_text(self) -> bool:
        return self._taken < len(self._pieces) or self._thoughts_taken < len(self._thoughts)

    def take_text(self) -> str:
        """The text since the last call, but for an ending that may become a stop string."""
        pieces = self._pieces[self._taken :]
        self._taken += len(pieces)
        return "".join(pieces)

    def take_reasoning(self) -> str:
        """The reasoning since the last call."""
        thoughts = self._thoughts[self._thoughts_taken :]
        self._thoughts_taken += len(thoughts)
        return "".join(thoughts)
