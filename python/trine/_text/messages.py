"""Messages and tools as clients send them, put into the form that chat templates expect."""

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from trine._text.untrusted import brief


def without_none(what: str, value: Any) -> dict[str, Any]:
    """Templates ask whether a key is defined, so one that holds None must be absent."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, got {brief(value)}")
    return {key: item for key, item in value.items() if item is not None}


def _listed(what: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{what} must be a list, got {brief(value)}")
    return list(value)


def _with_function(what: str, value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A copy of a tool or of a call, and its part that has the name, which may be the whole."""
    whole = function = without_none(what, value)
    if "function" in whole:
        function = whole["function"] = without_none(f"{what}'s function", whole["function"])
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f"{what} must have a name, got {brief(value)}")
    return whole, function


def tools_for_template(tools: Any) -> tuple[list[dict[str, Any]], list[str]]:
    """The tools and their names."""
    pairs = [_with_function("a tool", tool) for tool in _listed("tools", tools)]
    return [tool for tool, _ in pairs], [function["name"] for _, function in pairs]


def functions_in(tools: Any) -> list[dict[str, Any]]:
    """The part of each tool that has its name and its parameters."""
    return [_with_function("a tool", tool)[1] for tool in _listed("tools", tools)]


def forced_tool(choice: Any, tools: Any) -> str:
    """The name of the tool that a `tool_choice` names."""
    name: str = _with_function("tool_choice", choice)[1]["name"]
    if name not in (function["name"] for function in functions_in(tools)):
        raise ValueError(f"tool_choice names {brief(name)}, which is not among the tools")
    return name


def _call_for_template(given: Any) -> dict[str, Any]:
    if isinstance(given, SimpleNamespace):  # It is from a Completion.
        function = {"name": given.name, "arguments": given.arguments}
        given = {"id": given.id, "type": "function", "function": function}
    call, function = _with_function("a tool call", given)
    if isinstance(arguments := function.get("arguments", ""), str):
        try:
            function["arguments"] = json.loads(arguments or "{}")
        except (RecursionError, ValueError):
            raise ValueError(f"a tool call's arguments are not JSON: {brief(arguments)}") from None
    return call


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping):
        if (kind := part.get("type", "text")) != "text":
            raise ValueError(f"a message's content can only be text, got a part of {brief(kind)}")
        part = part.get("text")
    if not isinstance(part, str):
        raise TypeError(f"the text of a part of a message must be a string, got {brief(part)}")
    return part


def message_for_template(given: Mapping[str, Any], template: str) -> dict[str, Any]:
    message = without_none("a message", given)
    if isinstance(message.get("content"), list | tuple):
        message["content"] = "\n".join(map(_text_of, message["content"]))
    if message.get("role") == "developer" and "developer" not in template:
        message["role"] = "system"
    # Some templates take any message that has the key for a call, even if the list is empty.
    if calls := _listed("tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = list(map(_call_for_template, calls))
    # Clients and templates use either name.
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        message.setdefault("reasoning", reasoning)
        message.setdefault("reasoning_content", reasoning)
    return message
