"""Times the CPU engine for cpu_engine_suite.py, in a process that may have another trine.

Each line of its input names a measure and gives its arguments. It answers with a rate per second.
"""

import functools
import random
import sys
import time
from collections.abc import Callable

import trine
from trine import _core

PROMPT_TOKENS = 128


def serve(folder: str) -> None:
    model = trine.Model.load(folder, device="cpu")

    def new_prompts(count: int, length: int) -> list[list[int]]:
        return [random.choices(range(100_000), k=length) for _ in range(count)]

    def seconds(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        model.generate(prompts, max_tokens=tokens, ignore_eos=True)
        return time.perf_counter() - start

    @functools.cache
    def cached_prompts(count: int) -> list[list[int]]:
        prompts = new_prompts(count, PROMPT_TOKENS)
        seconds(prompts, 2)
        return prompts

    def decode(count: int, steps: int) -> float:
        """The prefix cache holds the prompts, and what remains of their prefill is subtracted."""
        prompts = cached_prompts(count)
        return count * steps / (seconds(prompts, 1 + steps) - seconds(prompts, 1))

    def prefill(length: int) -> float:
        return length / seconds(new_prompts(1, length), 1)

    probe = functools.cache(lambda: _core.Workload("read", -1))

    def read() -> float:
        return probe().bytes / probe().seconds(4)

    measures: dict[str, Callable[..., float]] = {"decode": decode, "prefill": prefill, "read": read}
    for name, *arguments in map(str.split, sys.stdin):
        print(measures[name](*map(int, arguments)), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
