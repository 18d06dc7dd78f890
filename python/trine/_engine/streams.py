"""One prompt's text as it is generated. Closing or dropping a stream cancels its request."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from trine._engine.driver import Watch
from trine._engine.job import Job
from trine._engine.request import Completion


class Stream(Iterator[str]):
    """An iterator of text. `completion` is None until it has ended by itself."""

    def __init__(self, job: Job) -> None:
        self.completion: Completion | None = None
        self._job = job
        self._pieces = filter(None, job.pieces())

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration:
            self.completion = self._job.requests[0].completion
            raise
        except BaseException:
            self.completion = self._job.requests[0].completion
            self.close()
            raise

    def close(self) -> None:
        """Cancels the request. Any thread may call it."""
        self._pieces = filter(None, ())
        self._job.close()

    def __del__(self) -> None:
        self._job.close()


def _close_if_cancelled(job: Job, task: "asyncio.Task[Any]") -> None:
    if task.cancelled():
        job.close()


class AsyncStream(AsyncIterator[str]):
    """An asynchronous iterator of text. `completion` is None until it has ended by itself."""

    def __init__(self, start: Callable[[], Awaitable[Watch]]) -> None:
        self.completion: Completion | None = None
        self._start = start
        self._watch: Watch | None = None
        self._is_closed = False
        self._is_reading = False
        self._leave_task: Callable[[], object] = lambda: None

    async def __anext__(self) -> str:
        if self._is_reading:
            raise RuntimeError("another task is already waiting for this stream")
        self._is_reading = True
        try:
            return await self._read()
        except BaseException:
            self.close()
            raise
        finally:
            self._is_reading = False

    async def _read(self) -> str:
        if self._watch is None and not self._is_closed:
            self._watch = await self._start()
            # The task may be cancelled between two reads, while something still holds the stream.
            if task := asyncio.current_task():
                callback = functools.partial(_close_if_cancelled, self._watch.job)
                task.add_done_callback(callback)
                self._leave_task = functools.partial(task.remove_done_callback, callback)
        while (watch := self._watch) and not self._is_closed:
            (request,) = watch.job.requests
            has_ended = watch.job.has_ended  # The driver may add text until this is true.
            if text := request.take_text():
                return text
            if has_ended:
                watch.check()
                self.completion = request.completion
                request.check()
                if self.completion is None:
                    raise RuntimeError("the task that started this stream was cancelled")
                break
            await watch.wait()
        raise StopAsyncIteration

    def close(self) -> None:
        """Cancels the request."""
        self._is_closed = True
        self._leave_task()
        if self._watch is not None:
            self._watch.job.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()

    def __del__(self) -> None:
        self.close()
