"""Batch jobs: a file in JSON Lines with a request on each line, and a record for each result."""

import inspect
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from trine._engine.job import Job, poll_together
from trine._engine.model import Model, Prompt
from trine._engine.options import samples_in
from trine._engine.request import Completion
from trine._text.untrusted import brief, quote

_LONGEST_LINE = 1 << 24
_OPTIONS = inspect.signature(Model.generate).parameters.keys() - {"self", "prompts"}


def record_of(prompt: Any, completion: Completion) -> dict[str, Any]:
    record = {
        "prompt": prompt,
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
    }
    for name in ("reasoning", "logprobs", "top_logprobs", "prompt_logprobs", "error"):
        if (value := getattr(completion, name)) is not None:
            record[name] = value
    if completion.tool_calls:
        record["tool_calls"] = list(map(vars, completion.tool_calls))
    return record


def open_lines(path: Path) -> TextIO:
    """Opens the file so that a byte that is not UTF-8 spoils only its own line."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, and their numbers. One that is too long is cut."""
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
        rest = line
        while len(rest) > _LONGEST_LINE and not rest.endswith("\n"):
            rest = file.readline(_LONGEST_LINE + 1)
        if len(line) > _LONGEST_LINE or not line.isspace():
            yield number, line


def _parse(line: str) -> tuple[Any, dict[str, Any]]:
    """A line's prompt or messages, and its options."""
    if len(line) > _LONGEST_LINE:
        raise ValueError(f"the line is past the limit of {_LONGEST_LINE} characters")
    try:
        fields = json.loads(line.encode())
    except UnicodeError:
        raise ValueError("the line is not text in UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"the line is not valid JSON: {quote(error)}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"a line must be a JSON object, got {brief(fields)}")
    options = {name: value for name, value in fields.items() if value is not None}
    prompt, messages = options.pop("prompt", None), options.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise ValueError('a line must have either "prompt" or "messages"')
    if prompt is None and not (
        isinstance(messages, list) and all(isinstance(message, dict) for message in messages)
    ):
        raise ValueError(f'"messages" must be a list of objects, got {brief(messages)}')
    if unknown := options.keys() - _OPTIONS:
        raise ValueError(f"there is no option {brief(min(unknown))}")
    return messages if prompt is None else prompt, options


def run(
    model: Model, file: TextIO, defaults: dict[str, Any], as_prompt: Callable[[str], Prompt]
) -> Iterator[dict[str, Any]]:
    """Yields each line's records as it finishes. It reads only enough ahead to fill the batch."""
    running: dict[Job, tuple[int, Any]] = {}

    def advance() -> Iterator[dict[str, Any]]:
        with_news = poll_together(list(running))
        for job in [job for job in running if job in with_news and job.has_ended]:
            number, prompt = running.pop(job)
            for sample, completion in enumerate(job.completions()):
                which = {"sample": sample} if len(job.requests) > 1 else {}
                yield {"line": number, **which, **record_of(prompt, completion)}

    for index, (number, line) in enumerate(_lines(file)):
        seed = defaults["seed"]
        if seed is not None:
            seed += index * samples_in(defaults)
        try:
            given, options = _parse(line)
            prompt = as_prompt(given) if isinstance(given, str) else given
            running[model._start([prompt], defaults | {"seed": seed} | options)] = number, given
        except (OverflowError, TypeError, ValueError) as error:
            yield {"line": number, "error": str(error)}
        while len(running) > model._info["max_batch"]:
            yield from advance()
    while running:
        yield from advance()
