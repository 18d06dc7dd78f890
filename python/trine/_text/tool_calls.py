"""The formats of tool calls: how to read one that a model has written, and how to force one."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

_HERMES, _HERMES_END = "<tool_call>", "</tool_call>"
_MISTRAL = "[TOOL_CALLS]"
# Mistral's later models write the name and the arguments apart.
_MISTRAL_NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_SEPARATOR = re.compile(r"[\s;]*")
MARKERS = (_HERMES, _HERMES_END, _MISTRAL, "[CALL_ID]", "[ARGS]")
"""The parts of these formats that a tokenizer may hold as special tokens."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse)


def opener_in(template: str) -> str | None:
    """The text that starts a call. With None, as in Llama 3, a call is a whole answer of JSON."""
    return next((opener for opener in (_HERMES, _MISTRAL) if opener in template), None)


def lark_rule(
    template: str, arguments: Mapping[str, str], marker: Callable[[str], str], *, many: bool
) -> str:
    """What a forced call matches, in Lark.

    Args:
        arguments: For each tool's name, the rule of its arguments.
        marker: Gives the rule of a tag.
        many: Allow more calls after the first, where the format can hold them.
    """

    def text(literal: str) -> str:
        return json.dumps(literal, ensure_ascii=False)

    def objects(key: str) -> str:
        heads = {name: text(f'{{"name": {text(name)}, "{key}": ') for name in arguments}
        return f'({" | ".join(f"{heads[name]} {rule}" for name, rule in arguments.items())}) "}}"'

    def repeated(call: str, separator: str) -> str:
        return f"{call} ({separator} {call})*" if many else call

    opener = opener_in(template)
    if opener == _HERMES:
        call = f'{marker(_HERMES)} "\\n" {objects("arguments")} "\\n" {marker(_HERMES_END)}'
        return repeated(call, '"\\n"')
    if opener == _MISTRAL and "[ARGS]" in template:
        calls = (f"{text(name)} {marker('[ARGS]')} {rule}" for name, rule in arguments.items())
        return repeated(f"{marker(_MISTRAL)} ({' | '.join(calls)})", "")
    if opener == _MISTRAL:
        calls_in_list = repeated(objects("arguments"), '", "')
        return f'{marker(_MISTRAL)} " "? "[" {calls_in_list} "]"'
    return objects("parameters")


def _call(value: Any) -> SimpleNamespace:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("a call needs a name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    # Mistral's templates refuse any id but one of nine letters and digits.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return SimpleNamespace(id=identifier, name=value["name"], arguments=arguments)


def _skip(text: str, place: int) -> int:
    separator = _SEPARATOR.match(text, place)
    return separator.end() if separator else place


def _read(text: str, place: int) -> tuple[list[SimpleNamespace], int]:
    """The call or the list of calls at `place`, and where it ends."""
    named = _MISTRAL_NAME.match(text, place)
    value, end = _JSON.raw_decode(text, _skip(text, named.end() if named else place))
    if named:
        value = {"name": named[1], "arguments": value}
    calls = list(map(_call, value if isinstance(value, list) and value else [value]))
    end = _skip(text, end)
    if text.startswith(_HERMES_END, end):
        end = _skip(text, end + len(_HERMES_END))
    return calls, end


def split_calls(
    text: str, opener: str | None, names: list[str]
) -> tuple[str, list[SimpleNamespace]]:
    """Returns the text that is no call, and the calls. A call that cannot be read stays text."""
    calls: list[SimpleNamespace] = []
    if opener is None:
        place = 0
        try:
            while place < len(text):
                found, place = _read(text, place)
                calls += found
        except (RecursionError, ValueError):
            return text, []
        # With no opener, only the name tells a call from an answer that happens to be JSON.
        return ("", calls) if all(call.name in names for call in calls) else (text, [])
    kept, done, place = [], 0, 0
    while (start := text.find(opener, place)) >= 0:
        place = start + len(opener)
        try:
            found, place = _read(text, place)
        except (RecursionError, ValueError):
            continue
        kept.append(text[done:start])
        calls += found
        done = place
    return "".join([*kept, text[done:]]), calls
