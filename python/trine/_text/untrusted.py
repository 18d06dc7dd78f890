"""Reading and quoting files that are not trusted, within the limits of the native readers."""

import contextlib
import json
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trine import _core

_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
}


def printable(text: str) -> str:
    """Spells out control characters other than tabs and newlines, which could drive a terminal."""
    return text.translate(_CONTROLS)


def quote(error: object, longest: int = 300) -> str:
    """Another library's message, which may repeat any part of a file, as one short line.

    Raise the new error `from None`, or a traceback shows the message raw.
    """
    return printable(" ".join(str(error)[:longest].split()))


def brief(value: object) -> str:
    """A caller's value for an error message, which stays short however large the value is."""
    return reprlib.repr(value[:40] if isinstance(value, bytes | bytearray) else value)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns an error of the tokenizers library into a ValueError that starts with `what`.

    The library raises a bare Exception, or a BaseException if its Rust code panics.
    """
    try:
        yield
    except (KeyboardInterrupt, MemoryError, SystemExit):
        raise
    except BaseException as error:
        raise ValueError(f"{what}: {quote(error)}") from None


def is_listed(path: Path) -> bool:
    """A broken link counts, so that an optional file which has been lost is an error."""
    return os.path.lexists(path)


def read_text(path: Path, max_bytes: int = _core.MAX_JSON_BYTES) -> str:
    data = _core.read_file(path, max_bytes)
    if b"\0" in data:
        raise ValueError(f"{path} is not text in UTF-8: it has a zero byte")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Python parses it, since tokenizer settings may hold Infinity."""
    text = read_text(path)
    too_deep = ValueError(f"{path}: JSON nests past the limit of {_core.MAX_JSON_DEPTH} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON: {quote(error)}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(_core.MAX_JSON_DEPTH):
        members = (outer.values() if isinstance(outer, dict) else outer for outer in level if outer)
        level = [inner for group in members for inner in group if isinstance(inner, (dict, list))]
    if level:
        raise too_deep
    return value
