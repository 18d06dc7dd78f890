"""The sharded example, and training under DDP and FSDP2, on two gloo processes."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


def output_of_two(*script):
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *script]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_ddp_and_fsdp2_train_as_one_process_does():
    assert output_of_two(Path(__file__).with_name("two_processes.py")).count("both agree") == 2


def test_both_processes_get_the_whole_result():
    output = output_of_two(EXAMPLES / "sharded.py")
    reports = re.findall(r"rank (\d): (.+?) differs from float64 by (\S+)", output)
    errors = {(rank, name): float(error) for rank, name, error in reports}
    assert set(errors) == {(rank, name) for rank in "01" for name in ("the layer", "attention")}
    assert all(error < 1e-5 for error in errors.values()), errors
