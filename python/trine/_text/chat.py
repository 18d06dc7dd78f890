"""A chat's token ids, through the model's template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from trine._text.long_text import TooLongError, check_characters
from trine._text.messages import forced_tool, message_for_template, tools_for_template, without_none
from trine._text.quoting import Quoting, new_mark
from trine._text.template import render
from trine._text.tokenizer import Tokenizer
from trine._text.untrusted import brief

REASONING_ENDS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_REASONING_TAGS = frozenset([*REASONING_ENDS, *REASONING_ENDS.values()])
_MAX_DEPTH = 100
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


def _flag(options: Mapping[str, Any], name: str) -> bool | None:
    if not isinstance(value := options.get(name), bool | np.bool_ | None):
        raise TypeError(f"{name} must be True or False, got {brief(value)}")
    return None if value is None else bool(value)


@dataclass(frozen=True)
class ChatOptions:
    """Those options of `generate` that shape a chat or its answer."""

    tools: Any = None
    finds_calls: bool = False
    chat_template: str | None = None
    template_args: Any = None
    continue_final_message: bool = False
    split_reasoning: bool = False
    sanitize_control_tokens: bool | None = None
    forces_call: bool = False
    forced_tool: str | None = None
    allows_many_calls: bool = True  # Only the server can turn it off.

    @property
    def splits_answer(self) -> bool:
        return self.finds_calls or self.split_reasoning

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "ChatOptions":
        tools, choice = options.get("tools") or None, options.get("tool_choice")
        forces_call = choice not in (None, "auto", "none")
        if forces_call and choice != "required" and not isinstance(choice, Mapping):
            raise ValueError(
                'tool_choice must be "auto", "none", "required" or '
                f'{{"type": "function", "function": {{"name": ...}}}}, got {brief(choice)}'
            )
        if forces_call and tools is None:
            raise ValueError("tool_choice forces a call, but there are no tools")
        if not isinstance(template := options.get("chat_template"), str | None):
            raise TypeError(f"chat_template must be a template's text, got {brief(template)}")
        return cls(
            tools,
            tools is not None and choice != "none",
            template,
            options.get("template_args") or None,
            bool(_flag(options, "continue_final_message")),
            bool(_flag(options, "split_reasoning")),
            _flag(options, "sanitize_control_tokens"),
            forces_call,
            forced_tool(choice, tools) if isinstance(choice, Mapping) else None,
            not isinstance(choice, Mapping) and options.get("parallel_tool_calls", True),
        )

    def check_for_plain_prompt(self) -> None:
        for name in ("tools", "chat_template", "template_args", "continue_final_message"):
            if getattr(self, name):
                raise ValueError(f"{name} needs a prompt that is a list of chat messages")

    def template(self, tokenizer: Tokenizer) -> str:
        template = self.chat_template
        if template is None:
            template = (self.tools and tokenizer.tool_template) or tokenizer.chat_template
        if template is None:
            raise ValueError("this model has no chat template; give the prompt as a string")
        return template


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    options: ChatOptions,
    *,
    reply: bool = True,
    context: int | None = None,
) -> list[int]:
    """With `reply`, the ids end where the assistant's next words go."""
    template = options.template(tokenizer)
    _check_size([messages, options.tools, options.template_args], context)
    given = without_none("template_args", options.template_args or {})
    if taken := _OWN_VARIABLES & given.keys():
        raise ValueError(f"template_args cannot set {min(taken)}")
    given["messages"] = [message_for_template(message, template) for message in messages]
    tool_names: list[str] = []
    if options.tools is not None:
        given["tools"], tool_names = tools_for_template(options.tools)

    sanitizes = options.sanitize_control_tokens
    quoting = None
    if tokenizer.sanitizes if sanitizes is None else sanitizes:
        quoting = Quoting(tokenizer.control_tokens(template))
        shown = given.pop("messages")
        given = quoting.marked(given)
        # An assistant's tags of reasoning cannot pose as another role, and templates parse them.
        given["messages"] = [
            quoting.marked(one, _REASONING_TAGS if one.get("role") == "assistant" else frozenset())
            for one in shown
        ]
    variables = {**tokenizer.named, "tools": None, "documents": None, **given}
    if options.continue_final_message:
        text = _render_unfinished(template, variables)
    else:
        text = render(template, {**variables, "add_generation_prompt": reply})
    for name in tool_names:
        if "tools" not in template or not (name in text or json.dumps(name) in text):
            raise ValueError(
                f"the chat template does not show the model the tool {brief(name)}; "
                "leave out tools, or give a chat_template that uses them"
            )
    if quoting is None:
        return tokenizer.encode(text, special_tokens=False, context=context)
    return _encode_marked(tokenizer, text, quoting, context)


def _render_unfinished(template: str, variables: dict[str, Any]) -> str:
    """Renders a chat up to the end of its last message's content."""
    *earlier, last = variables["messages"]
    if not isinstance(last.get("content"), str):
        raise ValueError("continue_final_message needs a last message with content")
    # The space after the mark shows whether the template trims the content.
    mark = new_mark()
    messages = [*earlier, {**last, "content": f"{last['content']}{mark} "}]
    text = render(template, {**variables, "messages": messages, "add_generation_prompt": False})
    before, found, after = text.rpartition(mark)
    if not found:
        raise ValueError("continue_final_message is set, but the chat template drops that message")
    return before if after.startswith(" ") else before.rstrip()


def _encode_marked(
    tokenizer: Tokenizer, text: str, quoting: Quoting, context: int | None
) -> list[int]:
    pieces = quoting.pieces(text)
    ids = tokenizer.encode(next(pieces)[0], special_tokens=False, context=context)
    for piece, is_quoted in pieces:
        if context is not None and len(ids) > context:
            raise TooLongError(f"{len(ids)} tokens or more do not fit the context of {context}")
        if is_quoted:
            ids += tokenizer.spell_out(piece)
        elif piece:
            ids += tokenizer.encode_continuation(piece, context)
    return ids


def _check_size(data: Any, context: int | None) -> None:
    """Refuses JSON-like data that is too large or too deep, before anything copies it."""
    size = 0

    def visit(value: Any, depth: int) -> None:
        nonlocal size
        if depth > _MAX_DEPTH:
            raise ValueError(f"a chat nests past the limit of {_MAX_DEPTH} levels")
        size += len(value) if isinstance(value, str) else 1
        check_characters(size, context)
        if isinstance(value, SimpleNamespace):
            value = vars(value)
        if isinstance(value, Mapping | list | tuple):
            for item in value.items() if isinstance(value, Mapping) else value:
                visit(item, depth + 1)

    visit(data, 0)
