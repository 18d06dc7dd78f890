"""The program that `./dev demo` runs, with the hub out of reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = EXAMPLES / "story_model/model"


def run_demo(*arguments):
    command = [sys.executable, EXAMPLES / "demo.py", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_it_tells_a_story_and_reports_on_the_model(device, record_property):
    done = run_demo("--seed=0", f"--device={device}")
    record_property("output", done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    story, report = done.stdout.split("\n\nWeights: ")

    assert story.startswith("Once upon a time")
    words = re.findall(r"[a-z]+", story.lower())
    known = set(re.findall(r"[a-z]+", (MODEL / "held-out.json").read_text().lower()))
    assert len(words) > 40
    assert sum(word in known for word in words) > 0.9 * len(words)

    megabytes = float(report.partition(" MB")[0])
    assert megabytes == pytest.approx((MODEL / "model.safetensors").stat().st_size / 1e6, rel=0.1)
    assert re.search(r"Speed: +[1-9][\d,]* tokens/s", report)
    assert ("on CPU" in report) == (device == "cpu")
    assert re.findall(r"trine'? chat (\S+)", report) == [
        "microsoft/bitnet-b1.58-2B-4T",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ]


def test_a_prompt_starts_the_story_but_cannot_drive_the_terminal():
    done = run_demo("A small\x1b[2J dragon ")
    assert done.returncode == 0
    assert done.stdout.startswith("A small[2J dragon")


def test_a_prompt_that_is_too_long_gets_one_line():
    done = run_demo("dragon " * 600)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"demo: .*do not fit the context of 512\n", done.stderr)


def test_a_full_stdout_gets_one_line():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, EXAMPLES / "demo.py"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "demo: [Errno 28] No space left on device\n")
