"""Chat templates. Each is a stranger's program, so it runs in a process with limits."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trine._text.untrusted import quote

_MAX_SECONDS = 2
_MAX_BYTES = 512 << 20
# Beyond four times its input.
_MAX_EXTRA_CHARACTERS = 1 << 20


class _Worker:
    def __init__(self) -> None:
        program = Path(__file__).with_name("template_worker.py")
        self.process = subprocess.Popen(
            [sys.executable, program, str(_MAX_SECONDS), str(_MAX_BYTES)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Out of reach of Ctrl-C.
        )

    def ask(self, request: str) -> dict[str, str]:
        assert self.process.stdin
        assert self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self.process.stdin, flush=True)
        if (line := self.process.stdout.readline()).endswith("\n"):
            return dict(json.loads(line))
        if self.process.wait() == -signal.SIGPROF:
            return {"error": f"it ran past the limit of {_MAX_SECONDS} seconds"}
        return {"error": f"its process ended with status {self.process.returncode}"}

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


# Starting a worker takes far longer than a chat does, so they are kept. A thread takes one out.
_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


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
