"""Times each kernel against its roofline. docs/benchmarks.md gives the method.

A probe is a workload that measures one peak rate of the machine, either memory bandwidth or
arithmetic. A kernel's ceiling is the peak rate that limits it.
"""

import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trine import _core
from trine._ops.device import CPU
from trine._progress import tracked

# This maps each native workload to the probe that does the same kind of arithmetic.
_KERNELS = {
    "cache write": "float",
    "paged decode": "float",
    "causal attention": "float",
    "merge attention": "float",
    "ternary float, one token": "float",
    "ternary float, many": "float",
    "ternary int8, one token": "int8",
    "ternary int8, many": "int8",
    "fused tanh_l1": "float",
    "fused RMSNorm": "float",
}
_SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Record:
    device: str
    kernel: str
    shape: str
    dtype: str
    microseconds: float
    bound: str
    """What limits the kernel: memory, or arithmetic in f32, bf16 or int8."""
    rate: float
    """In bytes per second if the bound is memory, and else in operations, as is `ceiling`."""
    ceiling: float
    share: float

    def with_unit(self, rate: float) -> str:
        scale, prefix = (1e12, "T") if self.ceiling >= 1e12 else (1e9, "G")
        digits = 2 if self.ceiling < 10 * scale else 1 if self.ceiling < 100 * scale else 0
        return f"{rate / scale:.{digits}f} {prefix}{'B' if self.bound == 'memory' else 'OP'}/s"


def _timer(workload: _core.Workload) -> Callable[[], float]:
    """Returns a function that times one call, averaged over enough to hide the clock's cost."""
    one_pass = workload.seconds(1) * workload.calls  # This is also the warm-up.
    if one_pass < 10 * _SAMPLE_SECONDS:
        one_pass = workload.seconds(1) * workload.calls
    passes = max(1, round(_SAMPLE_SECONDS / one_pass))
    return lambda: workload.seconds(passes)


def _runnable_kernels(device: int) -> list[str]:
    if device == CPU or os.path.isfile(nvrtc := _core.describe_libraries()["nvrtc"]):
        return list(_KERNELS)
    print(f"Leaving out the fused kernels: {nvrtc}", file=sys.stderr)
    return [kernel for kernel in _KERNELS if not kernel.startswith("fused")]


def measure(device: int, repeats: int) -> list[Record]:
    """Takes each kernel's median and each probe's best. They alternate, because speeds drift."""
    probes = {name: _core.Workload(name, device) for name in ("read", "copy", "float", "int8")}
    timers = {name: _timer(probe) for name, probe in probes.items()}
    best = dict.fromkeys(probes, 0.0)

    def time_kernel(kernel: str) -> tuple[str, str, float, float, float]:
        workload = _core.Workload(kernel, device)
        timer = _timer(workload)
        samples = []
        for _ in range(repeats):
            samples.append(timer())
            for name, probe in probes.items():
                best[name] = max(best[name], (probe.bytes or probe.operations) / timers[name]())
        seconds = statistics.median(samples)
        return kernel, workload.shape, seconds, workload.bytes, workload.operations

    timings = [time_kernel(kernel) for kernel in tracked(_runnable_kernels(device), "Timing")]
    name, dtype = _core.describe(device), "f32" if device == CPU else "bf16"
    records = []
    for kernel, shape, seconds, moved, operations in timings:
        arithmetic = _KERNELS[kernel]
        limits = [
            ("memory", moved / seconds, max(best["read"], best["copy"])),
            (dtype if arithmetic == "float" else "int8", operations / seconds, best[arithmetic]),
        ]
        bound, rate, ceiling = max(limits, key=lambda limit: limit[1] / limit[2])
        records.append(
            Record(name, kernel, shape, dtype, seconds * 1e6, bound, rate, ceiling, rate / ceiling)
        )
    return records


def _title(records: list[Record]) -> str:
    return f"{records[0].device}, {records[0].dtype} data"


def table(records: list[Record]) -> str:
    rows = [("kernel", "shape", "bound by", "time", "rate", "ceiling", "share")]
    for one in records:
        rates = one.with_unit(one.rate), one.with_unit(one.ceiling)
        time = f"{one.microseconds:,.1f} us"
        rows.append((one.kernel, one.shape, one.bound, time, *rates, f"{one.share:.0%}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map("{:{}{}}".format, row, "<<<>>>>", widths)) for row in rows)
    return "\n".join([_title(records), "", *lines])


def plotter(path: Path) -> Callable[[list[Record]], None]:
    """Returns the function that draws the plot. A bad path raises now, before any timing."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise RuntimeError("--plot needs matplotlib: pip install 'trine[plot]'") from error
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must name a .png, .svg or .pdf file, got {path}")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OSError(f"--plot must name a file in a folder that can be written, got {path}")

    def draw(records: list[Record]) -> None:
        figure = Figure(figsize=(9, 5.2), layout="constrained")
        axes = figure.subplots()
        for bound, ceiling in {one.bound: one.with_unit(one.ceiling) for one in records}.items():
            rows = {row: one for row, one in enumerate(records) if one.bound == bound}
            shares = [100 * one.share for one in rows.values()]
            bars = axes.barh(list(rows), shares, label=f"{bound}: {ceiling}")
            axes.bar_label(bars, [one.with_unit(one.rate) for one in rows.values()], padding=4)
        names = [f"{one.kernel}\n{one.shape}" for one in records]
        axes.set_yticks(range(len(records)), names, fontsize=8)
        axes.invert_yaxis()
        axes.axvline(100, color="grey", linestyle=":", linewidth=1)
        axes.set_xlim(0, 17 + 100 * max(1, *(one.share for one in records)))
        axes.set(title=_title(records), xlabel="Share of the measured ceiling, %")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=130)

    return draw
