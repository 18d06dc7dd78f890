"""Sending an answer, whole or as server-sent events, for as long as the client stays."""

import asyncio
import contextlib
import secrets
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trine._serve.bodies import ChatBody
from trine._serve.errors import ApiError, to_json
from trine._serve.generation import Body, Delta, Engine, Generation
from trine._serve.shapes import ChatShape, Json, TextShape

# Echoed prompts and log-probabilities can take seconds to write, so a thread does that.
_MOST_ENTRIES_IN_LOOP = 256
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold events back.
]


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


class Answer(Response):
    """It starts its own generation, so that one place sees a disconnect at any stage."""

    def __init__(self, engine: Engine, model_name: str, body: Body) -> None:
        self._engine = engine
        self._model_name = model_name
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(scope, receive, send))
        listener = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([work, listener], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            listener.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine, body = self._engine, self._body
        async with engine.generating(body) as generation:
            writer = _Writer(engine, self._model_name, body, generation)
            if body.stream:
                return await _stream(generation, writer, send)
            await generation.end()
        is_bulky = body.echoes or body.alternatives is not None
        content = await asyncio.to_thread(writer.whole) if is_bulky else writer.whole()
        await Response(content, media_type="application/json")(scope, receive, send)


class _Writer:
    """Puts choices into the object or the events that carry them."""

    def __init__(self, engine: Engine, model: str, body: Body, generation: Generation) -> None:
        self._generation = generation
        self._shape = shape = (
            ChatShape(engine, body)
            if isinstance(body, ChatBody)
            else TextShape(engine, body, generation)
        )
        self._options = body.stream_options
        self._echoes = body.echoes
        self._head: Json = {
            "id": f"{shape.id_prefix}-{secrets.token_hex(12)}",
            "object": shape.chunk_kind if body.stream else shape.kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> str:
        # The encoder holds the GIL, so it gets one choice at a time.
        choices = map(to_json, map(self._shape.whole, self._generation.whole_choices()))
        rest = to_json(self._head | {"usage": self._generation.usage()})
        return f'{rest[:-1]},"choices":[{",".join(choices)}]}}'

    async def events(self, deltas: list[Delta]) -> bytes:
        size = sum(len(delta.entries or ()) for delta in deltas)
        if size > _MOST_ENTRIES_IN_LOOP or (self._echoes and any(d.is_first for d in deltas)):
            return await asyncio.to_thread(self._events, deltas)
        return self._events(deltas)

    def _events(self, deltas: list[Delta]) -> bytes:
        head = self._head
        if self._options.include_usage:
            usage = self._generation.usage() if self._options.continuous_usage_stats else None
            head = head | {"usage": usage}
        choices = (choice for delta in deltas for choice in self._shape.chunks(delta))
        return "".join(_event({**head, "choices": [choice]}) for choice in choices).encode()

    def ending(self) -> str:
        last = self._head | {"choices": [], "usage": self._generation.usage()}
        return (_event(last) if self._options.include_usage else "") + "data: [DONE]\n\n"


async def _stream(generation: Generation, writer: _Writer, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
    try:
        async with contextlib.aclosing(generation.deltas()) as updates:
            async for deltas in updates:
                events = await writer.events(deltas)
                await send({"type": "http.response.body", "body": events, "more_body": True})
        ending = writer.ending()
    except ApiError as error:
        ending = _event(error.body)
    await send({"type": "http.response.body", "body": ending.encode()})
