"""The options that constrain an answer, as one grammar in llguidance's format."""

import json
from collections.abc import Mapping
from typing import Any

from trine._text import tool_calls
from trine._text.answer import open_reasoning
from trine._text.chat import REASONING_ENDS, ChatOptions
from trine._text.messages import functions_in
from trine._text.tokenizer import Tokenizer
from trine._text.untrusted import brief, quote

OPTIONS = ("json_schema", "regex", "grammar")
MAX_CHARACTERS = 1 << 20
# With free white space, a small model may pad its JSON without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# By default llguidance tokenises any text that the grammar leaves no choice in, and allows only
# those tokens. They are wrong if the tokenizer normalises the text, or finds a special token in it.
_SETTINGS = '%llguidance {"no_forcing": true}'

Part = dict[str, Any]


def is_constrained(options: Mapping[str, Any], chat: ChatOptions) -> bool:
    has_strict_tool = chat.finds_calls and any(map(_is_strict, functions_in(chat.tools)))
    is_given = any(options.get(name) is not None for name in OPTIONS)
    return chat.forces_call or has_strict_tool or is_given


def _is_strict(function: Mapping[str, Any]) -> bool:
    return function.get("strict") is True


def _checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, got {brief(text)}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} is past the limit of {MAX_CHARACTERS} characters")
    return text


def _json_text(schema: dict[str, Any]) -> str:
    """It stops once the text is past the limit."""
    pieces, size = [], 0
    for piece in json.JSONEncoder(allow_nan=False).iterencode(schema):
        pieces.append(piece[: MAX_CHARACTERS + 1])
        if (size := size + len(piece)) > MAX_CHARACTERS:
            break
    return "".join(pieces)


def _schema_part(name: str, schema: Any) -> Part:
    if not isinstance(schema, str | dict):
        raise TypeError(f"{name} must be a dict or its JSON text, got {brief(schema)}")
    try:
        text = schema if isinstance(schema, str) else _json_text(schema)
        parsed = json.loads(text) if len(text) <= MAX_CHARACTERS else None
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not valid JSON: {quote(error)}") from None
    _checked_text(name, text)
    if not (isinstance(parsed, dict) and isinstance(own := parsed.get("x-guidance", {}), dict)):
        raise ValueError(f"{name} must be a JSON object, got {brief(schema)}")
    # A lenient schema would have its unsupported keywords ignored.
    return {"json_schema": {**parsed, "x-guidance": _LAYOUT | own | {"lenient": False}}}


def _answer_part(name: str, value: Any) -> Part:
    import llguidance

    if name == "json_schema":
        return _schema_part(name, value)
    text = _checked_text(name, value)
    if name == "regex":
        rule = f"/{llguidance.regex_to_lark(text, 'd')}/" if text else '""'
        return {"lark_grammar": f"start: {rule}"}
    try:
        return {"lark_grammar": llguidance.grammar_from("grammar", text)}
    except ValueError as error:
        raise ValueError(f"grammar is neither Lark nor GBNF: {quote(error)}") from None


class _Writer:
    """Writes a Lark grammar whose rules refer to other grammars, its parts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._parts: list[Part] = []

    def part(self, part: Part) -> str:
        self._parts.append({**part, "name": (name := f"part{len(self._parts)}")})
        return f"@{name}"

    def marker(self, text: str) -> str:
        """A tag, which is one token if the tokenizer has one for it."""
        token = self._tokenizer.added.get(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def reasoning_until(self, end: str) -> str:
        if end in self._tokenizer.added:
            return f"/(?s:.*)/ {self.marker(end)} /\\n{{0,2}}/"
        name = f"thought{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: /(?s:.*)/ {json.dumps(end)}")
        return f"{name} /\\n{{0,2}}/"

    def text_or(self, calls: str, opener: str | None) -> str:
        """Free text, which goes on with `calls` if it opens a call."""
        if opener is None:
            return f"/\\s*([^{{\\s](?s:.*))?/ | /\\s+/? {calls}"
        opened = f"/(?s:.*)/ {json.dumps(opener)}"
        self._rules.append(f"TEXT: /(?s:.*)/ & ~({opened} /(?s:.*)/)")
        if opener in self._tokenizer.added:
            return f"TEXT ({calls})?"
        self._rules.append(f"opened[lazy]: {opened}")
        return f"TEXT | opened {calls.removeprefix(self.marker(opener))}"

    def grammar(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([_SETTINGS, f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._parts]})


def _close(parameters: dict[str, Any]) -> None:
    """A function takes only the arguments that it lists, though a schema allows more by default."""
    parameters.setdefault("type", "object")
    listed, required = parameters.get("properties"), parameters.get("required", [])
    has_others = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    if has_others or not (isinstance(listed, dict) and isinstance(required, list)):
        return
    if all(isinstance(name, str) and name in listed for name in required):
        parameters.setdefault("additionalProperties", False)


def _calls(writer: _Writer, tokenizer: Tokenizer, chat: ChatOptions, is_free: bool) -> str:
    """With `is_free` the answer may be text too, and only strict tools keep to their schemas."""
    arguments = {}
    for function in functions_in(chat.tools):
        name = function["name"]
        if chat.forced_tool in (None, name):
            schema = function.get("parameters") or {"properties": {}}
            schema = {} if is_free and not _is_strict(function) else schema
            part = _schema_part(f"the parameters of the tool {brief(name)}", schema)
            _close(part["json_schema"])
            arguments[name] = writer.part(part)
    template = chat.template(tokenizer)
    calls = tool_calls.lark_rule(template, arguments, writer.marker, many=chat.allows_many_calls)
    return writer.text_or(calls, tool_calls.opener_in(template)) if is_free else calls


def _reasoning(
    writer: _Writer, tokenizer: Tokenizer, prompt: list[int], chat: ChatOptions, may_open: bool
) -> str:
    if not chat.splits_answer:
        return ""
    if end := open_reasoning(tokenizer, prompt, chat):
        return writer.reasoning_until(end)
    blocks = [
        f"{writer.marker(tag)} {writer.reasoning_until(end)}"
        for tag, end in REASONING_ENDS.items()
        if may_open and tag in tokenizer.added
    ]
    return f"({' | '.join(blocks)})?" if blocks else ""


def grammar_for(
    tokenizer: Tokenizer, prompt: list[int], options: Mapping[str, Any], chat: ChatOptions
) -> tuple[str, str]:
    """The grammar of a constrained answer, and what to call it in an error."""
    given = [name for name in OPTIONS if options.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} cannot be used together")
    writer, choices = _Writer(tokenizer), []
    is_free = not (given or chat.forces_call)
    reasoning = _reasoning(writer, tokenizer, prompt, chat, chat.split_reasoning or is_free)
    if given and not chat.forces_call:
        part = _answer_part(given[0], options[given[0]])
        choices.append((writer.part(part), given[0]))
    if chat.finds_calls:
        choices.append((_calls(writer, tokenizer, chat, is_free), "a schema in tools"))
    rules, names = zip(*choices, strict=True)
    return writer.grammar(f"{reasoning} ({' | '.join(rules)})"), " or ".join(names)
