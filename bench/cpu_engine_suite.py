"""Times BitNet on the CPU against the read bandwidth, a busy core, and another version of trine.

Each version runs in a process of its own, on the default number of threads. They take turns.
"""

import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import cpu_engine_worker
import random_models
from engine_suite import checkpoint
from threads_suite import busy_core, record_rate
from timing import Bench

STEPS = 32
WORK = {
    "decode, batch 1": f"decode 1 {STEPS}",
    "prefill of 512": "prefill 512",
    "decode, batch 16": "decode 16 16",
}


@contextmanager
def _worker(python: Sequence[str], folder: Path) -> Iterator[Callable[[str], float]]:
    command = [*python, cpu_engine_worker.__file__, str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def measure(work: str) -> float:
            assert child.stdout
            time.sleep(0.02)  # The other process's threads may still be spinning.
            print(work, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield measure


def cpu_engine(bench: Bench, works: Sequence[str] = tuple(WORK), rounds: int = 5) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(checkpoint(bench, "bitnet"))
        ours = stack.enter_context(_worker([sys.executable], folder))
        theirs = bench.baseline and stack.enter_context(
            _worker(shlex.split(bench.baseline), folder)
        )
        length = cpu_engine_worker.PROMPT_TOKENS + STEPS / 2
        step_bytes = random_models.BITNET.step_bytes(1, length)

        def beside_a_busy_core(work: str) -> float:
            with busy_core():
                return ours(work)

        for name in works:
            sides = {"quiet": partial(ours, WORK[name])}
            if theirs:
                sides["baseline"] = partial(theirs, WORK[name])
            if name == "decode, batch 1":
                sides["floor"] = lambda: ours("read") / step_bytes
            sides["busy"] = partial(beside_a_busy_core, WORK[name])
            samples = [[side() for side in sides.values()] for _ in range(rounds)]
            rates = dict(
                zip(sides, map(statistics.median, zip(*samples, strict=True)), strict=True)
            )
            quiet, busy = rates.pop("quiet"), rates.pop("busy")
            for peer, rate in rates.items():
                record_rate(bench, f"CPU {name}", quiet, peer, rate)
            record_rate(bench, f"CPU {name}, one core busy", busy, "quiet", quiet)
