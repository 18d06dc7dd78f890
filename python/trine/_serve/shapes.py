"""OpenAI's shapes for a choice of a chat or of a text, whole or as the chunks of a stream."""

import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from trine._engine.request import Completion
from trine._serve.bodies import ChatBody, TextBody
from trine._serve.generation import Delta, Engine, Generation

Json = dict[str, Any]


class ChatShape:
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, engine: Engine, body: ChatBody) -> None:
        self._spelling = engine.spelling
        self._most_calls = None if body.parallel_tool_calls else 1

    def whole(self, delta: Delta) -> Json:
        assert delta.completion is not None
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        message |= _reasoning(delta)
        if calls := self._calls(delta.completion):
            message |= {"content": delta.text or None, "tool_calls": calls}
        return self._choice(delta, "message", message, _finish_reason(delta.completion))

    def chunks(self, delta: Delta) -> Iterator[Json]:
        bare = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        completion = delta.completion
        # OpenAI's client would count any log-probabilities of the first chunk twice.
        if delta.is_first:
            yield bare | {"delta": {"role": "assistant"}}
        fields = _reasoning(delta)
        if delta.text or (completion and not (completion.text or completion.tool_calls)):
            fields["content"] = delta.text
        if fields or delta.entries:
            yield self._choice(delta, "delta", fields, None)
        if completion is not None:
            # Each call is sent whole, since clients' parsers lose parts of one that is split.
            for index, call in enumerate(self._calls(completion)):
                yield bare | {"delta": {"tool_calls": [{"index": index, **call}]}}
            yield bare | {"finish_reason": _finish_reason(completion)}

    def _choice(self, delta: Delta, key: str, fields: Json, finish_reason: str | None) -> Json:
        scores = None if delta.entries is None else self._spelling.for_chat(delta.entries)
        return {
            "index": delta.index,
            key: fields,
            "logprobs": scores,
            "finish_reason": finish_reason,
        }

    def _calls(self, completion: Completion) -> list[Json]:
        return list(map(_call, completion.tool_calls[: self._most_calls]))


def _call(call: SimpleNamespace) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _reasoning(delta: Delta) -> Json:
    """Clients know it by either name."""
    names = ("reasoning", "reasoning_content") if delta.reasoning else ()
    return dict.fromkeys(names, delta.reasoning)


def _finish_reason(completion: Completion) -> str:
    has_called = completion.tool_calls and completion.finish_reason == "stop"
    return "tool_calls" if has_called else completion.finish_reason


class TextShape:
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, engine: Engine, body: TextBody, generation: Generation) -> None:
        self._engine = engine
        self._body = body
        self._requests = generation.requests
        self._echoed: dict[int, int] = {}  # For each choice, the length of its echo.

    def whole(self, delta: Delta) -> Json:
        text, entries = delta.text, delta.entries
        if self._body.echo:
            echo = self._echo(delta.index) if delta.is_first else ""
            shift = self._echoed.setdefault(delta.index, len(echo))
            text = echo + text
            if entries is not None:
                entries = [entry._replace(offset=entry.offset + shift) for entry in entries]
                if delta.is_first:
                    request = self._requests[delta.index]
                    entries[:0] = self._engine.spelling.prompt_entries(request, echo)
        return {
            "index": delta.index,
            "text": text,
            "logprobs": None if entries is None else self._engine.spelling.for_text(entries),
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        yield self.whole(delta)

    def _echo(self, index: int) -> str:
        prompt = self._body.prompt[index // self._body.n]
        return prompt if isinstance(prompt, str) else self._engine.model.detokenize(prompt)
