"""Measures time to first token and memory when loading a checkpoint of BitNet 2B-4T's size.

Each measurement runs this file in a fresh process, which does not import PyTorch.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import trine

if TYPE_CHECKING:
    from timing import Bench

PROMPT = list(range(1000, 1128))


def _status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def _measure(folder: str, device: str) -> dict[str, float]:
    """The figures include the CUDA driver's start-up and the prompt's KV cache pages."""
    before = _status_bytes("VmRSS")
    start, cpu_start = time.perf_counter(), time.process_time()
    model = trine.Model.load(folder, device=device)
    loaded, cpu_loaded = time.perf_counter(), time.process_time()
    model.generate([PROMPT], max_tokens=1, ignore_eos=True)
    return {
        "load": loaded - start,
        "total": time.perf_counter() - start,
        "cpu_load": cpu_loaded - cpu_start,
        "cpu_total": time.process_time() - cpu_start,
        "peak": _status_bytes("VmHWM") - before,
        "final": _status_bytes("VmRSS") - before,
    }


def _evict(path: Path) -> None:
    """Drops a file from the OS page cache. This has no effect on an in-memory file system."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _seconds_to_read(path: Path) -> float:
    buffer = bytearray(2**22)
    start = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


def load(bench: Bench) -> None:
    import random_models  # The measured process must not load what it imports.

    for name in "bitnet", "bitnet-gguf":
        with tempfile.TemporaryDirectory() as folder:
            _load_cold_and_warm(bench, folder, random_models.write(name, folder))


def _load_cold_and_warm(bench: Bench, model: str, path: Path) -> None:
    from timing import Result

    size = path.stat().st_size
    for source in ("disk", "file cache"):
        if source == "disk":
            _evict(path)
        floor = _seconds_to_read(path)
        if source == "disk":
            _evict(path)
        found = json.loads(subprocess.check_output([sys.executable, __file__, model, bench.device]))
        name = f"first token of 2B-4T's size, {path.suffix[1:]} from the {source}"
        memory = f"{found['peak'] / size:.2f}x resident"
        bench.record(Result(name, found["total"] * 1e6, memory, "reading it", floor * 1e6, None))
        print(
            f"  loading {found['load']:.2f} s of {found['total']:.2f} s; "
            f"in CPU time {found['cpu_load']:.2f} s of {found['cpu_total']:.2f} s; "
            f"resident {found['peak'] / 1e6:,.0f} MB at the peak and "
            f"{found['final'] / 1e6:,.0f} MB at the end, for a file of {size / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
