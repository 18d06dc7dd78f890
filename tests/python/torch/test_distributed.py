"""The sharded example, on two gloo processes."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples/sharded.py"


def test_both_processes_get_the_whole_result():
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, EXAMPLE]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    reports = re.findall(r"rank (\d): (.+?) differs from float64 by (\S+)", run.stdout)
    errors = {(rank, name): float(error) for rank, name, error in reports}
    assert set(errors) == {(rank, name) for rank in "01" for name in ("the layer", "attention")}
    assert all(error < 1e-5 for error in errors.values()), errors
