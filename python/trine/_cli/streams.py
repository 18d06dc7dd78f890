"""The command's standard streams, which must give no traceback whatever state they are in.

If stdout or stdin cannot be used, the command ends with an error of one line. It ends silently if
the reader of its output has gone, as after `| head -1`. If stderr cannot be used, the command goes
on without it.
"""

import contextlib
import io
import os
import sys
from typing import Any

from trine._streams import STREAM_ERRORS, is_terminal


class _Output(io.TextIOBase):
    """Wraps stdout or stderr. It flushes each write, and escapes what the encoding cannot hold."""

    def __init__(self, stream: Any, *, essential: bool) -> None:
        self._stream = stream
        self._essential = essential

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def fileno(self) -> int:
        try:
            return int(self._stream.fileno())
        except Exception:
            return super().fileno()  # It raises what callers expect of a stream with no descriptor.

    def isatty(self) -> bool:
        return is_terminal(self._stream)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if not text and isinstance(text, str):  # click probes a stream with "" and with b"".
            return 0
        escaped = str.encode(text, self.encoding, "backslashreplace").decode(self.encoding)
        try:
            self._stream.write(escaped)
            if hasattr(self._stream, "flush"):
                self._stream.flush()
        except STREAM_ERRORS as error:
            # Python would try to flush the stream's buffer again at exit, and report the failure.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self.fileno())
            if self._essential and isinstance(error, BrokenPipeError):
                sys.exit(1)
            if self._essential:
                raise OSError(f"cannot write to stdout: {_cause(error)}") from None
        return len(text)


def _cause(error: Exception) -> str:
    return (error.strerror or str(error)) if isinstance(error, OSError) else "it is not open"


def guard_streams() -> None:
    """Replaces the standard streams for the rest of the process, so a library must not call it."""
    # A closed descriptor would go to the next file that is opened, and stray output with it. Each
    # is filled with /dev/null opened the wrong way round, so that using it still fails.
    for descriptor, mode in enumerate([os.O_WRONLY, os.O_RDONLY, os.O_RDONLY]):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, mode)  # It takes the lowest free descriptor, which is this one.
    sys.stdout = _Output(sys.stdout, essential=True)
    sys.stderr = _Output(sys.stderr, essential=False)
    if isinstance(sys.stdin, io.TextIOWrapper):
        # A bad byte then spoils only its own line, and not all that was read with it.
        with contextlib.suppress(*STREAM_ERRORS):
            sys.stdin.reconfigure(errors="surrogateescape")


def read_line() -> str:
    """The next line of stdin, or "" at its end. Pass it to `decoded` before use."""
    try:
        return sys.stdin.readline()
    except UnicodeError as error:
        raise ValueError(f"stdin is not text in its encoding: {error}") from None
    except STREAM_ERRORS as error:
        raise OSError(f"cannot read stdin: {_cause(error)}") from None


def decoded(text: str, source: str) -> str:
    """Reads as UTF-8 any bytes of an argument or a line that the locale's encoding could not."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8")
    except UnicodeError:
        raise ValueError(f"{source} is not text in UTF-8 or in the locale's encoding") from None
