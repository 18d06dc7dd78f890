"""What `/metrics` reports. Each application has a registry of its own."""

from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_GAUGES = {
    "running": ("trine_choices_running", "Choices in the batch"),
    "waiting": ("trine_choices_waiting", "Choices that wait for a place in the batch"),
    "pages": ("trine_cache_pages", "Pages of the KV cache"),
    "free_pages": ("trine_cache_pages_free", "Pages that no request holds"),
    "guessed": ("trine_draft_tokens", "Tokens that speculative decoding has guessed"),
    "accepted": ("trine_draft_tokens_accepted", "Those of them that were right"),
}


class Metrics:
    def __init__(self, load: Callable[[], Mapping[str, int]]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        for key, (name, meaning) in _GAUGES.items():
            gauge = Gauge(name, meaning, registry=registry)
            gauge.set_function(lambda key=key: load()[key])  # type: ignore[misc]

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"trine_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"trine_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("responses", "HTTP responses", "status")
        self.choices = counter("choices", "Choices that have ended", "finish_reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were in the cache")
        self.completion_tokens = counter("completion_tokens", "Generated tokens")
        self.first_token = histogram("time_to_first_token", "From a request to its first text")
        self.duration = histogram("request_duration", "From a request to the end of its answer")


class CountResponses:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._responses = metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counting)
