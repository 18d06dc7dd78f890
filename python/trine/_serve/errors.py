"""Errors in OpenAI's shape. Clients retry a 5xx, so a fault of the request must never be one."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}

# This escapes all but ASCII. Some clients would end an event's line at U+2028 or U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class ApiError(Exception):
    """A refusal or a failure. `param` names the field of the request that caused it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        body = ApiError(error.status_code, message).body
        return json_response(body, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "the request's body was cut off").response()
    return ApiError(500, "the server failed, and its log says why").response()


HANDLERS = dict.fromkeys([ApiError, HTTPException, ClientDisconnect, Exception], _respond)
