"""Requests in the engine: admitting them, reading their progress, and cancelling them."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trine._engine import constraints
from trine._engine.driver import Watch
from trine._engine.model import Model
from trine._engine.request import Completion, Request
from trine._serve import limits
from trine._serve.bodies import ChatBody, TextBody
from trine._serve.errors import ApiError
from trine._serve.logprobs import Entry, NewEntries, Spelling
from trine._serve.metrics import Metrics
from trine._text.long_text import TooLongError
from trine._text.stops import Stops

Body = ChatBody | TextBody

# The fields behind those options of the engine that have other names.
_FIELDS = {"json_schema": "response_format", "template_args": "chat_template_kwargs"}


@contextlib.contextmanager
def as_bad_request(prompt_field: str, options: Sequence[str] = ()) -> Iterator[None]:
    """Turns the engine's refusal into a 400, which blames the first option that it names."""
    try:
        yield
    except TooLongError as error:
        raise ApiError(400, str(error), prompt_field, "context_length_exceeded") from None
    except (TypeError, ValueError) as error:
        message = str(error).removeprefix("Model.generate: ")
        named = next((word for word in re.findall(r"\w\w+", message) if word in options), "")
        raise ApiError(400, message, _FIELDS.get(named, named) or prompt_field) from None


@dataclass(slots=True)
class Delta:
    """What a choice has gained since its last delta."""

    index: int
    is_first: bool
    text: str
    reasoning: str
    entries: list[Entry] | None
    completion: Completion | None  # It is set in the last one.


class _Choice:
    def __init__(self, index: int, request: Request, entries: NewEntries | None) -> None:
        self._index = index
        self._request = request
        self._entries = entries
        self._is_first = True

    def take(self) -> Delta | None:
        request = self._request
        completion = request.completion  # The engine's thread may add text until this is set.
        if completion is not None and completion.error is not None:
            # A grammar that is too ambiguous would fail again, so the client should not retry.
            status = 400 if completion.error.startswith(constraints.FAILURE) else 500
            raise ApiError(status, completion.error)
        text, reasoning = request.take_text(), request.take_reasoning()
        if not (text or reasoning or completion):
            return None
        entries = None if self._entries is None else self._entries.take(completion is not None)
        is_first, self._is_first = self._is_first, False
        return Delta(self._index, is_first, text, reasoning, entries, completion)


class Generation:
    """The choices of one HTTP request. Choice `prompt * n + i` is sample `i` of that prompt."""

    def __init__(self, engine: "Engine", body: Body, watch: Watch, arrival: float) -> None:
        self.requests = watch.job.requests
        self._engine = engine
        self._body = body
        self._watch = watch
        self._arrival = arrival

    def usage(self) -> dict[str, Any]:
        prompts = self.requests[:: self._body.n]
        prompt = sum(len(request.prompt) for request in prompts)
        cached = sum(request.cached_tokens for request in prompts)
        new = sum(len(request.token_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def end(self) -> None:
        """Waits until every choice has ended."""
        await self._first_text()
        self._watch.wants_text = False
        while not self._watch.job.has_ended:
            await self._watch.wait()
        self._check()

    def whole_choices(self) -> Iterator[Delta]:
        return filter(None, (choice.take() for choice in self._choices()))

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yields all that is new, whenever it is read. The engine does not wait for the reader."""
        await self._first_text()
        choices = dict(enumerate(self._choices()))
        while True:
            self._check()
            deltas = [delta for choice in choices.values() if (delta := choice.take())]
            for delta in deltas:
                if delta.completion is not None:
                    del choices[delta.index]
            if deltas:
                yield deltas
            if not choices:
                return
            await self._watch.wait()

    async def _first_text(self) -> None:
        await self._watch.wait()
        self._engine.metrics.first_token.observe(time.perf_counter() - self._arrival)

    def _check(self) -> None:
        if self._watch.error is not None:
            raise ApiError(500, str(self._watch.error))

    def _choices(self) -> Iterator[_Choice]:
        tokenizer, has_entries = self._engine.tokenizer, self._body.alternatives is not None
        stops = Stops(self._body.stop, tokenizer.special) if has_entries else None
        for index, request in enumerate(self.requests):
            yield _Choice(index, request, NewEntries(tokenizer, request, stops) if stops else None)


class Engine:
    """A model, with the server's defaults and limits."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.tokenizer = model._preparer.needed_tokenizer("the server")
        self.context: int = model._info["max_context"]
        self.spelling = Spelling(self.tokenizer)
        self.metrics = Metrics(model._native.load)
        self._defaults = {"temperature": 1.0} | model.sampling_defaults
        self._arriving = 0  # Choices whose prompts are being tokenised.

    @contextlib.asynccontextmanager
    async def generating(self, body: Body) -> AsyncIterator[Generation]:
        """Queues the body's choices or raises ApiError. Leaving cancels any that are unfinished."""
        arrival = time.perf_counter()
        options = self._defaults | body.options()
        with self._place_in_queue(body), as_bad_request(body.prompt_field, list(options)):
            watch = await self.model._watch(body.prompts, options, wants_text=True)
        with watch.job:
            self._check_sizes(body, watch.job.requests)
            generation = Generation(self, body, watch, arrival)
            try:
                yield generation
            finally:
                self._count(generation, arrival)

    @contextlib.contextmanager
    def _place_in_queue(self, body: Body) -> Iterator[None]:
        count = len(body.prompts) * body.n
        if count > limits.CHOICES:
            message = f"{count} choices, prompts times n, are past the limit of {limits.CHOICES}"
            raise ApiError(400, message, "n")
        load = self.model._native.load()
        if load["running"] + load["waiting"] + self._arriving + count > limits.QUEUE:
            message = f"the queue is full, with its limit of {limits.QUEUE} choices; try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._arriving += count
        try:
            yield
        finally:
            self._arriving -= count

    def _check_sizes(self, body: Body, requests: Sequence[Request]) -> None:
        """Checks those limits that depend on the lengths of the prompts."""
        lengths = [len(request.prompt) for request in requests]
        if body.most_tokens and self.context in lengths:
            message = f"{self.context} tokens fill the context, and leave no room for an answer"
            raise ApiError(400, message, body.prompt_field, "context_length_exceeded")
        entries = sum(lengths) if body.echoes else 0
        if body.alternatives is not None:
            entries += sum(min(body.most_tokens, self.context - length) for length in lengths)
            entries *= 1 + body.alternatives
        if entries > limits.ENTRIES:
            message = (
                f"the answer could hold {entries} echoed tokens and log-probabilities, past the "
                f"limit of {limits.ENTRIES}; lower max_tokens, or ask for fewer choices"
            )
            raise ApiError(400, message, "echo" if body.alternatives is None else "logprobs")

    def _count(self, generation: Generation, arrival: float) -> None:
        metrics, usage = self.metrics, generation.usage()
        metrics.duration.observe(time.perf_counter() - arrival)
        metrics.prompt_tokens.inc(usage["prompt_tokens"])
        metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        metrics.completion_tokens.inc(usage["completion_tokens"])
        for request in generation.requests:
            completion = request.completion
            metrics.choices.labels(completion.finish_reason if completion else "cancelled").inc()
