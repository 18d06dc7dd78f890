"""`trine bench` with no model. Nothing here depends on how fast the machine is."""

import json
import subprocess
import sys

import pytest

from trine import _core
from trine._cli import kernel_bench
from trine._ops.device import CPU

# The command, as it runs where these packages are not installed.
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from trine._cli import main
main()
"""


def bench(*arguments, without="torch cupy jax"):
    command = [sys.executable, "-c", WITHOUT, without, "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def test_records_and_a_plot(device, tmp_path):
    plot = tmp_path / "kernels.svg"
    done = bench("--json", "--repeats=1", f"--device={device}", "--plot", plot)
    assert done.returncode == 0, done.stderr
    records = {one["kernel"]: one for one in map(json.loads, done.stdout.splitlines())}
    assert len(records) == 10
    for kernel, record in records.items():
        assert record["share"] == pytest.approx(record["rate"] / record["ceiling"])
        assert record["share"] > 0
        assert kernel in plot.read_text()

    def work(kernel):
        return records[kernel]["rate"] * records[kernel]["microseconds"] / 1e6

    tokens, size = (256, 4) if device == "cpu" else (4096, 2)
    assert records["ternary int8, many"]["bound"] == "int8"
    assert work("ternary int8, many") == pytest.approx(2 * tokens * 13824 * 2560)
    rows = int(records["fused RMSNorm"]["shape"].split()[0])
    assert records["fused RMSNorm"]["bound"] == "memory"
    assert work("fused RMSNorm") == pytest.approx(2 * rows * 4096 * size)


def test_decode_counts_its_cache_and_outgrows_the_caches():
    decode = _core.Workload("paged decode", CPU)
    cache = 2 * 8 * 2048 * 8 * 128 * 4
    assert decode.bytes == pytest.approx(cache, rel=0.01)
    assert decode.operations == 4 * 8 * 32 * 2048 * 128
    assert decode.calls * cache >= 500e6


class Known:
    """A machine that reads 20 GB/s and multiplies 100 GFLOP/s; every kernel takes 10 ms."""

    shape, calls = "3 x 4", 1

    def __init__(self, name, device):
        self.bytes, self.operations = {
            "read": (2e8, 0),
            "copy": (1e8, 0),
            "float": (0, 1e9),
            "int8": (0, 4e9),
            "causal attention": (1e6, 9e8),
            "ternary int8, many": (1e6, 1e9),
        }.get(name, (1e8, 1e8))

    def seconds(self, passes):
        return 0.01


def test_the_table_names_the_ceiling_that_takes_longest(monkeypatch):
    monkeypatch.setattr(_core, "Workload", Known)
    table = kernel_bench.table(kernel_bench.measure(CPU, 3))
    assert {
        "paged decode 3 x 4 memory 10,000.0 us 10.0 GB/s 20.0 GB/s 50%",
        "causal attention 3 x 4 f32 10,000.0 us 90 GOP/s 100 GOP/s 90%",
        "ternary int8, many 3 x 4 int8 10,000.0 us 100 GOP/s 400 GOP/s 25%",
    } <= {" ".join(line.split()) for line in table.splitlines()}


def test_a_gpu_without_nvrtc_still_gets_the_other_kernels(monkeypatch, capsys):
    monkeypatch.setattr(_core, "Workload", Known)
    monkeypatch.setattr(_core, "describe", lambda device: "a GPU")
    monkeypatch.setattr(_core, "describe_libraries", lambda: {"nvrtc": "install it"})
    assert len(kernel_bench.measure(0, 1)) == 8
    assert "fused kernels: install it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "without", "cause"),
    [
        (["--plot={folder}/a.png"], "matplotlib", "pip install 'trine[plot]'"),
        (["--plot={folder}/a.txt"], "", ".png, .svg or .pdf"),
        (["--plot={folder}/nowhere/a.png"], "", "nowhere/a.png"),
        (["{folder}", "--plot={folder}/a.png"], "", "leave out MODEL"),
        (["--batch=1"], "", "--batch needs a MODEL"),
        (["--device=tpu"], "", "tpu"),
    ],
)
def test_an_error_comes_before_any_timing(arguments, without, cause, tmp_path):
    done = bench(*(argument.format(folder=tmp_path) for argument in arguments), without=without)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert cause in line
