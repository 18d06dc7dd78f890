"""Questions about the standard streams that are safe to ask whatever state they are in.

A stream may be None, closed, or an object with nothing but `write`, and its descriptor may be
closed, a broken pipe or a full device. A program's own stream class may raise anything.
"""

import os
from typing import Any

STREAM_ERRORS = (AttributeError, OSError, ValueError)
"""What using such a stream raises, if its class is one of Python's own."""


def is_terminal(stream: Any) -> bool:
    try:
        return os.isatty(stream.fileno())
    except Exception:
        return False


def is_writable(stream: Any) -> bool:
    """Whether it is an open file object that can be flushed, as other libraries assume."""
    try:
        stream.flush()
        return not stream.closed
    except Exception:
        return False
