"""Reading and quoting files that strangers wrote. The limits match those of the native readers."""

import json
import os
import stat
from pathlib import Path
from typing import Any

_MAX_TEXT_BYTES = 4 << 20
_MAX_DEPTH = 32
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
}


def printable(text: str) -> str:
    """With control characters, other than tabs and newlines, spelled out for a terminal."""
    return text.translate(_CONTROLS)


def quote(error: object) -> str:
    """Another library's message, which may repeat any part of a file, as one short line.

    Raise the new error `from None`, or a traceback shows the message raw.
    """
    return printable(" ".join(str(error)[:300].split()))


def is_listed(path: Path) -> bool:
    """A broken link counts, so that an optional file which has been lost is an error."""
    return os.path.lexists(path)


def read_text(path: Path, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    status = path.stat()
    # Opening a pipe or a device could wait for ever.
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"cannot read {path}: it is not a regular file")
    if status.st_size > max_bytes:
        raise ValueError(f"{path}: {status.st_size} bytes is past the limit of {max_bytes}")
    with path.open("rb") as file:
        data = file.read(status.st_size)
    if b"\0" in data:
        raise ValueError(f"{path} is not text in UTF-8: it has a zero byte")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    text = read_text(path)
    too_deep = ValueError(f"{path}: JSON nests past the limit of {_MAX_DEPTH} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON: {quote(error)}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        members = (outer.values() if isinstance(outer, dict) else outer for outer in level if outer)
        level = [inner for group in members for inner in group if isinstance(inner, (dict, list))]
    if level:
        raise too_deep
    return value
