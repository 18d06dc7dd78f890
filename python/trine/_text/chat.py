"""A chat's token ids, through the model's template."""

from collections.abc import Mapping, Sequence
from typing import Any

from trine._text.long_text import TooLongError, check_characters
from trine._text.quoting import Quoting
from trine._text.template import render
from trine._text.tokenizer import Tokenizer

_MAX_DEPTH = 100


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
    *,
    reply: bool = True,
    context: int | None = None,
) -> list[int]:
    """With `reply`, the ids end with the generation prompt. `options` are those of `generate`."""
    template = tokenizer.chat_template
    if template is None:
        raise ValueError("this model has no chat template; give the prompt as a string")
    given = {"messages": messages, "tools": None, "documents": None}
    _check_size(given, context)
    sanitizes = options.get("sanitize_control_tokens")
    quoting = None
    if tokenizer.sanitizes if sanitizes is None else sanitizes:
        quoting = Quoting(tokenizer.control_tokens(template))
        given = quoting.marked(given)
    text = render(template, {**tokenizer.named, **given, "add_generation_prompt": reply})
    if quoting is None:
        return tokenizer.encode(text, special_tokens=False, context=context)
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
        if isinstance(value, Mapping | list | tuple):
            for item in value.items() if isinstance(value, Mapping) else value:
                visit(item, depth + 1)

    visit(data, 0)
