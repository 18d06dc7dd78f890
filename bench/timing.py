"""Timing and reporting for all suites. docs/benchmarks.md explains the method.

In names, `ours` and `mine` are trine, and `peer`, `theirs` and `other` are the baseline.
"""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

Call = Callable[[], object]


@dataclass
class Result:
    name: str
    microseconds: float
    rate: str
    peer: str
    peer_microseconds: float
    error: float | None

    def line(self) -> str:
        error = "" if self.error is None else f"  differs by {self.error:.0e}"
        return (
            f"{self.name:<54}{self.microseconds:>11.1f} us {self.rate:>15}  "
            f"{self.peer:<14}{self.peer_microseconds:>11.1f} us "
            f"{self.peer_microseconds / self.microseconds:>6.2f}x{error}"
        )


def _graph_timer(calls: Sequence[Call]) -> Callable[[], float]:
    """Captures about 4 ms of calls in a CUDA graph, and returns a timer of seconds per call."""
    for call in calls:
        call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(run: Call) -> float:
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    count = len(calls) * max(1, min(100 // len(calls), int(4e-3 / len(calls) / seconds(calls[0]))))
    graph = torch.cuda.CUDAGraph()
    # Each stream has its own trine context, so capture on the caller's stream. The default stream
    # cannot be captured, so in that case PyTorch picks another.
    stream = torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        for call in itertools.islice(itertools.cycle(calls), count):
            call()
    graph.replay()
    return lambda: seconds(graph.replay) / count


def _clock_timer(calls: Sequence[Call]) -> Callable[[], float]:
    def seconds(rounds: int) -> float:
        start = time.perf_counter()
        for call in list(calls) * rounds:
            call()
        return (time.perf_counter() - start) / (rounds * len(calls))

    rounds = max(1, int(0.02 / len(calls) / seconds(1)))
    return lambda: seconds(rounds)


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.float() - theirs.float()).abs().max() / theirs.float().abs().max())


@dataclass
class Bench:
    device: str
    models: Path | None = None  # Where random checkpoints are kept between runs.
    baseline: str | None = None  # A command that runs Python with another version of trine.
    results: list[Result] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def copies(self, nbytes: int) -> range:
        """Returns a range over as many copies of the data as overflow L2 or the CPU's caches."""
        return range(-(-(200 if self.on_gpu else 500) * 10**6 // nbytes))

    def time(self, *sides: Sequence[Call]) -> list[float]:
        """Returns the median seconds per call of each side, such as trine and a baseline.

        A side cycles through its calls. The sides are timed alternately, so drift affects them all.
        """
        timers = [(_graph_timer if self.on_gpu else _clock_timer)(calls) for calls in sides]
        samples: list[list[float]] = [[] for _ in sides]
        for turn in range(9 if self.on_gpu else 5):
            for index in sorted(range(len(sides)), reverse=turn % 2 == 1):
                samples[index].append(timers[index]())
        return [statistics.median(side) for side in samples]

    def compare(
        self,
        name: str,
        ours: Sequence[Call],
        peer: str,
        theirs: Sequence[Call],
        *,
        error: float | None,
        tolerance: float = 0.02,
        moved: int = 0,
        operations: int = 0,
    ) -> Result:
        """Times trine and the baseline, or exits if their results' `error` exceeds `tolerance`."""
        if error is not None and not error <= tolerance:
            raise SystemExit(f"{name}: trine and {peer} differ by {error:.1e}")
        mine, other = self.time(ours, theirs)
        unit, prefix = (1e12, "T") if self.on_gpu else (1e9, "G")
        rate = f"{(operations or moved) / mine / unit:.2f} {prefix}{'OP' if operations else 'B'}/s"
        return self.record(Result(name, mine * 1e6, rate, peer, other * 1e6, error))

    def record(self, result: Result) -> Result:
        print(result.line(), flush=True)
        self.results.append(result)
        return result

    def save(self, path: Path, machine: str) -> None:
        results = [asdict(result) for result in self.results]
        path.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")
