"""Requests in the native engine, and the polling that brings their tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trine import _core
from trine._engine.constraints import Constraint, Grammar
from trine._engine.request import Completion, Request


@dataclass
class Group:
    """Prompts that share their options, ready to be queued. Each has `n` requests."""

    prompts: list[list[int]]
    options: dict[str, Any]
    grammar: Grammar | None
    requests: list[Request]


class Job:
    """The requests of one call. Leaving a `with` block cancels the unfinished."""

    def __init__(self, model: _core.Model, groups: Sequence[Group]) -> None:
        self.requests = [request for group in groups for request in group.requests]
        self._model = model
        self._native = model.start()
        self._unfinished = len(self.requests)
        self._is_closed = False
        try:
            for group in groups:
                mask = group.grammar.first_mask if group.grammar else None
                model.add(self._native, group.prompts, group.options, mask)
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
        self._native.close()

    @property
    def has_ended(self) -> bool:
        return self._is_closed or not self._unfinished

    def poll(self) -> bool:
        """Takes the tokens that other steps have produced, or else runs one."""
        return bool(poll_together([self]))

    def completions(self) -> Iterator[Completion]:
        for request in self.requests:
            while request.completion is None:
                if self._is_closed:
                    raise RuntimeError("the request was cancelled")
                self.poll()
            yield request.completion

    def pieces(self) -> Iterator[str]:
        """Yields the new text of the job's only request after each step. It is often empty."""
        (request,) = self.requests
        while not self.has_ended:
            self.poll()
            yield request.take_text()
        request.check()

    def _end(self, index: int) -> None:
        """The engine does not know if a request has met a stop string, or its grammar's end."""
        self._native.cancel(index)
        self._unfinished -= 1


def poll_together(jobs: Sequence[Job]) -> set[Job]:
    """Polls jobs of one model at the cost of at most one step, and returns those that had news."""
    events = jobs[0]._model.poll([job._native for job in jobs])
    unmasked = []
    for place, index, token, finish, cached_tokens, details in events:
        job = jobs[place]
        request = job.requests[index]
        if request.completion is not None:
            continue
        request.cached_tokens = cached_tokens
        request.advance(token, finish, details)
        if request.completion is not None:
            job._end(index)
        elif token is not None and request.constraint is not None:
            unmasked.append((job, index, request.constraint))
    if unmasked:
        _give_masks(unmasked)
    return {jobs[event[0]] for event in events}


def _give_masks(unmasked: list[tuple[Job, int, Constraint]]) -> None:
    """On the GPU, the layers of the next step are running meanwhile."""
    masker = unmasked[0][2].grammar.masker
    masks = masker.masks([constraint.matcher for _, _, constraint in unmasked])
    for (job, index, constraint), mask in zip(unmasked, masks, strict=True):
        if error := constraint.error():
            job.requests[index].advance(None, "error", (None, [], error))
            job._end(index)
        else:
            job._native.allow(index, mask)
