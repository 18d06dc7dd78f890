"""Times the CPU engine at BitNet 2B-4T's size on each number of threads, and beside a busy core.

plot_threads.py draws the results.
"""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from engine_suite import Generate, decode_rate, loaded, prefill_rate
from timing import Bench, Result


def _measures(threads: int) -> dict[str, Callable[[Generate], float]]:
    """More threads decode more tokens, so that each timing takes about as long."""
    return {
        "decode": partial(decode_rate, count=1, tokens=min(8 * threads, 48)),
        "prefill of 512": partial(prefill_rate, count=1, length=512),
    }


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            yield
        finally:
            process.kill()


def record_rate(bench: Bench, name: str, rate: float, peer: str, peer_rate: float) -> None:
    bench.record(Result(name, 1e6 / rate, f"{rate:,.1f} tokens/s", peer, 1e6 / peer_rate, None))


def threads(bench: Bench, counts: Sequence[int] = ()) -> None:
    """By default the counts are the powers of two, and the number of logical CPUs."""
    cpus = len(os.sched_getaffinity(0))
    counts = counts or sorted({cpus, *(2**power for power in range(cpus.bit_length()))})
    first: dict[str, float] = {}
    for count in counts:
        with loaded(Bench("cpu", bench.models), threads=count) as generate:
            generate(1, 8, 2)
            for what, measure in _measures(count).items():
                name, rate = f"CPU {what}, threads {count}", measure(generate)
                record_rate(bench, name, rate, f"threads {counts[0]}", first.setdefault(what, rate))
                if count == counts[-1]:
                    with busy_core():
                        record_rate(
                            bench, f"{name}, one core busy", measure(generate), "quiet", rate
                        )
