"""A progress bar on stderr that shares the terminal with the rest of the program.

The usual libraries either replace `sys.stdout` or redraw by erasing the whole line, and both lose
what other threads print. This bar is drawn to the right of the cursor, which it then puts back, and
it erases only from the cursor on. Whatever the program has printed lies before the cursor.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from trine._streams import STREAM_ERRORS, is_terminal

Progress: TypeAlias = Callable[[int, int], None]
"""Takes the amount of work that is done, and the total."""

_Item = TypeVar("_Item")

_WIDTH = 30
_SECONDS_BETWEEN_DRAWS = 0.1
# This erases to the end of the line, saves the cursor and turns off wrapping. After the text, it
# turns wrapping back on and restores the cursor.
_FRAME = "\x1b[K\x1b7\x1b[?7l{}\x1b[?7h\x1b8"


def loading_bar() -> contextlib.AbstractContextManager[Progress]:
    """Yields the function that updates the bar, which is shown only on a terminal."""
    return _bar("Loading")


def tracked(items: Sequence[_Item], label: str) -> Iterator[_Item]:
    """Yields the items. The bar is drawn only between them, so it disturbs no timing."""
    with _bar(label) as progress:
        for done, item in enumerate(items):
            progress(done, len(items))
            yield item


@contextlib.contextmanager
def _bar(label: str) -> Iterator[Progress]:
    if not _is_wanted():
        yield lambda done, total: None
        return
    started, last_drawn = time.monotonic(), -_SECONDS_BETWEEN_DRAWS

    def progress(done: int, total: int) -> None:
        nonlocal last_drawn
        elapsed = time.monotonic() - started
        if elapsed - last_drawn < _SECONDS_BETWEEN_DRAWS:
            return
        last_drawn = elapsed
        share = done / max(total, 1)
        left = f", {elapsed * (1 - share) / share:.0f} s left" if share else ""
        _draw(f"{label} [{'#' * int(share * _WIDTH):{_WIDTH}}] {share:.0%}{left}")

    try:
        yield progress
    finally:
        _draw("")


def _is_wanted() -> bool:
    # Another thread's short line would be printed over the bar and keep the rest of it as a tail.
    # Daemon threads do not count, because libraries leave silent ones running.
    others = set(threading.enumerate()) - {threading.current_thread()}
    alone = all(thread.daemon for thread in others)
    return alone and is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"


def _draw(text: str) -> None:
    # With one system call, no other output comes in between and a failure leaves nothing buffered.
    with contextlib.suppress(*STREAM_ERRORS):
        if is_terminal(sys.stderr):
            os.write(sys.stderr.fileno(), _FRAME.format(text).encode())
