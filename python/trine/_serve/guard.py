"""Who may use the server. These are plain ASGI middleware, which do not hide a disconnect."""

import contextlib
import ipaddress
import secrets
from collections.abc import Callable, Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trine._serve.errors import ApiError

Rule = Callable[[Scope, Headers], ApiError | None]


class Guard:
    """Answers a request with the error that its rule finds, before any of the body is read."""

    def __init__(self, app: ASGIApp, rule: Rule) -> None:
        self._app = app
        self._rule = rule

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._rule(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._app if error is None else error.response())(scope, receive, send)


def route_of(scope: Scope) -> str:
    """The path without the prefix under which the application is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def needs_key(key: str, open_routes: Container[str]) -> Rule:
    if not (
        isinstance(key, str) and key and key.isascii() and key.isprintable() and " " not in key
    ):
        raise ValueError("the API key must be ASCII, with no spaces, and must not be empty")

    def rule(scope: Scope, headers: Headers) -> ApiError | None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), key.encode())
        if (is_right and scheme.lower() == "bearer") or route_of(scope) in open_routes:
            return None
        message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
        return ApiError(401, message, code="invalid_api_key")

    return rule


def browsers_send_json(scope: Scope, headers: Headers) -> ApiError | None:
    """Any site can make a browser post a form here. To post JSON it needs the consent of CORS."""
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if scope["method"] == "POST" and "origin" in headers and media_type != "application/json":
        return ApiError(415, "a browser must send the header `Content-Type: application/json`")
    return None


def names_this_machine(own_name: str) -> Rule:
    """Stops DNS rebinding, in which a site points its own name at loopback to get past CORS."""

    def rule(scope: Scope, headers: Headers) -> ApiError | None:
        host = headers.get("host", own_name).lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(name)
            return None
        if name in ("localhost", own_name.lower()) or name.endswith(".localhost"):
            return None
        return ApiError(403, f"the server needs an API key to answer as {name[:100]!r}")

    return rule
