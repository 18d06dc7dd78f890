"""The thread that runs a model's steps for asyncio.

A step blocks, so it cannot run in an event loop, and a thread for each request would cap the batch
at the size of a thread pool. So one thread polls all of the jobs, and wakes each loop once a step.
"""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import Iterable

from trine._engine.job import Job, poll_together


class Watch:
    """A job that the driver runs, as its event loop sees it."""

    def __init__(self, job: Job, wants_text: bool) -> None:
        self.job = job
        self.wants_text = wants_text
        self.loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.error: Exception | None = None

    async def wait(self) -> None:
        """Returns when there may be news. Cancelling the wait cancels the job."""
        try:
            await self.changed.wait()
        except BaseException:
            self.job.close()
            raise
        self.changed.clear()

    def check(self) -> None:
        if self.error is not None:
            raise self.error


def _wake(watches: Iterable[Watch]) -> None:
    for watch in watches:
        watch.changed.set()


class Driver:
    """Its thread lives only while there are jobs."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._watches: list[Watch] = []  # The thread runs until it finds this empty.

    def watch(self, job: Job, *, wants_text: bool) -> Watch:
        """Runs the job. Its watch is woken at the end, and with `wants_text` at each new text."""
        if self._process != os.getpid():  # The thread did not survive the fork.
            self._reset()
        watch = Watch(job, wants_text)
        with self._lock:
            if not self._watches:
                threading.Thread(target=self._run, name="trine", daemon=True).start()
            self._watches.append(watch)
        return watch

    def _run(self) -> None:
        ended: set[Watch] = set()
        while True:
            with self._lock:
                self._watches = [watch for watch in self._watches if watch not in ended]
                watches = list(self._watches)
            if not watches:
                return
            ended = _advance(watches)


def _advance(watches: list[Watch]) -> set[Watch]:
    """Runs at most one step, and returns the watches that have ended."""
    ended = set()
    woken = defaultdict(list)
    try:
        with_news = poll_together([watch.job for watch in watches])
    except Exception as error:  # It is raised in the tasks that wait for the jobs.
        with_news = set()
        for watch in watches:
            watch.error = error
            watch.job.close()
    for watch in watches:
        job = watch.job
        if job.has_ended:
            ended.add(watch)
        if watch in ended or (
            watch.wants_text and job in with_news and any(each.has_text for each in job.requests)
        ):
            woken[watch.loop].append(watch)
    for loop, its_watches in woken.items():
        try:
            loop.call_soon_threadsafe(_wake, its_watches)
        except RuntimeError:  # The loop is closed, so nobody will read these.
            for watch in its_watches:
                watch.job.close()
    return ended
