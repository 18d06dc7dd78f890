"""Renders chat templates. A template is untrusted code, so it runs in a process with limits."""

import atexit
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trine._text.untrusted import quote

_MAX_WORKERS = 4
_MAX_SECONDS = 2
_MAX_BYTES = 512 << 20
# A template's output may be four times as long as its input, plus this many characters.
_MAX_EXTRA_CHARACTERS = 1 << 20


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    """A pipe's reader and writer, on descriptors above 2.

    If the program has closed a standard stream, a new pipe takes its descriptor. What the program
    then prints would be mixed into the pipe.
    """
    ends = os.pipe()
    try:
        reader, writer = (fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends)
    finally:
        for end in ends:
            os.close(end)
    return open(reader, "rb"), open(writer, "wb")


class _Worker:
    def __init__(self) -> None:
        program = Path(__file__).with_name("template_worker.py")
        its_stdin, self._requests = _pipe()
        self._answers, its_stdout = _pipe()
        with its_stdin, its_stdout:
            self.process = subprocess.Popen(
                [sys.executable, program, str(_MAX_SECONDS), str(_MAX_BYTES)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=its_stdin,
                stdout=its_stdout,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C in the terminal must not reach it.
            )

    def ask(self, request: str) -> dict[str, str]:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(f"{request}\n".encode())
            self._requests.flush()
        if (line := self._answers.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if self.process.wait() == -signal.SIGPROF:
            return {"error": f"it ran past the limit of {_MAX_SECONDS} seconds"}
        return {"error": f"its process ended with status {self.process.returncode}"}

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process, self._requests, self._answers:
            self.process.kill()


# Starting a worker takes far longer than rendering a chat, so idle workers are kept for reuse. A
# thread holds a permit, and removes a worker from the list, while it uses one.
_idle: list[_Worker] = []
_permits = threading.Semaphore(_MAX_WORKERS)


def _forget_workers() -> None:
    global _permits
    _idle.clear()
    _permits = threading.Semaphore(_MAX_WORKERS)


os.register_at_fork(after_in_child=_forget_workers)


@atexit.register
def _stop_workers() -> None:
    while _idle:
        _idle.pop().stop()


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.stop()
        return worker
    return _Worker()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"chat messages may hold only what JSON can, got {type(value).__name__}")


def render(template: str, variables: dict[str, Any]) -> str:
    data = json.dumps(variables, default=_plain)
    request = f"[{json.dumps(template)}, {data}, {4 * len(data) + _MAX_EXTRA_CHARACTERS}]"
    with _permits:
        worker = _take_worker()
        try:
            answer = worker.ask(request)
            if "error" in answer:
                raise ValueError(f"the chat template failed: {quote(answer['error'])}")
        except BaseException:
            worker.stop()
            raise
        _idle.append(worker)
    return answer["text"]
