"""The routes."""

import asyncio
import time
from importlib import resources

import prometheus_client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from trine._engine.model import Model
from trine._serve import bodies, guard, limits
from trine._serve.answer import Answer
from trine._serve.errors import HANDLERS, ApiError, json_response
from trine._serve.generation import Engine, as_bad_request
from trine._serve.metrics import CountResponses
from trine._text.chat import ChatOptions
from trine._text.untrusted import brief

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
# With these the browser itself keeps the page from loading or sending anything elsewhere.
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def _page_route(path: str, file: str, media_type: str) -> Route:
    content = (resources.files("trine._serve") / "page" / file).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route(path, endpoint)


class _Endpoints:
    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._name = name
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "trine",
            "max_model_len": engine.context,
            "has_chat_template": engine.tokenizer.chat_template is not None,
        }

    async def chat(self, request: Request) -> Response:
        body = bodies.checked(bodies.ChatBody, await bodies.read_json(request))
        self._check_template()
        return Answer(self._engine, self._name, body)

    async def complete(self, request: Request) -> Response:
        body = bodies.checked(bodies.TextBody, await bodies.read_json(request))
        return Answer(self._engine, self._name, body)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) != self._name:
            message = f"the model here is {self._name!r}, not {brief(name)}"
            raise ApiError(404, message, "model", "model_not_found")
        return json_response(self._card)

    async def tokenize(self, request: Request) -> Response:
        given, engine = await bodies.read_json(request), self._engine
        if isinstance(given, dict) and given.get("messages") is not None:
            chat = bodies.checked(bodies.Chat, given)
            self._check_template()
            with as_bad_request("messages"):
                options = ChatOptions.among(chat.chat_options())
                ids = await asyncio.to_thread(
                    engine.model._preparer.encode, chat.messages, options, limits.TOKENS
                )
        else:
            text = bodies.checked(bodies.TokenizeText, given)
            with as_bad_request("prompt"):
                ids = await asyncio.to_thread(
                    engine.tokenizer.encode,
                    text.prompt,
                    special_tokens=text.add_special_tokens,
                    context=limits.TOKENS,
                )
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": engine.context})

    async def detokenize(self, request: Request) -> Response:
        body = bodies.checked(bodies.Detokenize, await bodies.read_json(request))
        with as_bad_request("tokens"):
            text = await asyncio.to_thread(self._engine.model.detokenize, body.tokens)
        return json_response({"prompt": text})

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._engine.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def _check_template(self) -> None:
        if not self._card["has_chat_template"]:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")


def create_app(model: Model, *, name: str | None = None, api_key: str | None = None) -> Starlette:
    """Returns the ASGI application that `trine serve` runs.

    Args:
        model: A loaded model, with a tokenizer. Other threads may go on using it.
        name: The model's name in `/v1/models` and in answers. By default its architecture.
        api_key: If it is given, everything but `/health` and the page needs it as a bearer token.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from trine.Model.load, got {brief(model)}")
    engine = Engine(model)
    endpoints = _Endpoints(engine, name or model._info["architecture"])
    routes = [
        Route("/v1/chat/completions", endpoints.chat, methods=["POST"]),
        Route("/v1/completions", endpoints.complete, methods=["POST"]),
        Route("/v1/models", endpoints.models),
        Route("/v1/models/{name:path}", endpoints.model),
        Route("/tokenize", endpoints.tokenize, methods=["POST"]),
        Route("/detokenize", endpoints.detokenize, methods=["POST"]),
        Route("/health", endpoints.health),
        Route("/metrics", endpoints.metrics),
        *(_page_route(path, *file) for path, file in _PAGE.items()),
    ]
    rules = [] if api_key is None else [guard.needs_key(api_key, {"", "/health", *_PAGE})]
    middleware = [
        Middleware(CountResponses, engine.metrics),
        *(Middleware(guard.Guard, rule) for rule in (*rules, guard.browsers_send_json)),
    ]
    return Starlette(routes=routes, middleware=middleware, exception_handlers=HANDLERS)
