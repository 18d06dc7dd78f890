"""Requests in the native engine, and the polling that brings their tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trine import _core
from trine._engine.request import Completion, Request


@dataclass
class Group:
    """Prompts that share their sampling options, ready to be queued."""

    prompts: list[list[int]]
    options: dict[str, Any]
    requests: list[Request]


class _Queued:
    def __init__(self, model: _core.Model, group: Group) -> None:
        self.native = model.start(group.prompts, group.options)
        self.unfinished = len(group.requests)
        self._requests = group.requests

    def poll(self) -> bool:
        events = self.native.poll()
        for index, token, finish in events:
            request = self._requests[index]
            if request.completion is None:
                request.advance(token, finish)
                if request.completion is not None:
                    self.unfinished -= 1
                    if finish is None:  # It met a stop string.
                        self.native.cancel(index)
        return bool(events)


def poll_in_order(jobs: Iterable["Job | _Queued"]) -> bool:
    """Polls jobs, oldest first, at the cost of about one step. Returns whether all had tokens.

    A poll runs a step only if its job has no tokens to take, so the first job's step serves the
    others. Requests are admitted in order, so once a job gets nothing the rest are waiting too.
    """
    return all(job.poll() for job in jobs)


class Job:
    """The requests of one call. Leaving a `with` block cancels the unfinished."""

    def __init__(self, model: _core.Model, groups: Sequence[Group]) -> None:
        self.requests = [request for group in groups for request in group.requests]
        self._live: list[_Queued] = []
        self._is_closed = False
        try:
            self._live.extend(_Queued(model, group) for group in groups)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the unfinished requests. Any thread may call it."""
        self._is_closed = True
        for queued in self._live:
            queued.native.close()

    @property
    def has_ended(self) -> bool:
        return self._is_closed or not any(queued.unfinished for queued in self._live)

    def poll(self) -> bool:
        """Takes the tokens that other steps have produced, or else runs one. See poll_in_order."""
        if len(self._live) == 1:
            return self._live[0].poll()
        self._live = [queued for queued in self._live if queued.unfinished]
        return poll_in_order(self._live)

    def completions(self) -> Iterator[Completion]:
        for request in self.requests:
            while request.completion is None:
                self.poll()
            yield request.completion

    def pieces(self) -> Iterator[str]:
        """Yields the new text of the job's only request after each step. It is often empty."""
        (request,) = self.requests
        while request.completion is None:
            self.poll()
            yield request.take_text()
