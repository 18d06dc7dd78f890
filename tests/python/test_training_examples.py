"""The story model's training script, on two processes, and its LoRA fine-tune."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trine

STORY = Path(__file__).parents[2] / "examples/story_model"
pytestmark = pytest.mark.skipif(os.environ.get("TRINE_SLOW_TESTS") != "1", reason="--full only")


def output_of(*arguments):
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_training_under_torchrun_writes_a_model_for_the_engine(tmp_path):
    stories = json.loads((STORY / "model/held-out.json").read_text())[:19]
    text = tmp_path / "stories.jsonl"
    text.write_text("".join(json.dumps(story[:600]) + "\n" for story in stories))
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    options = ["--steps", "3", "--batch", "2", "--device", "cpu"]
    folder = tmp_path / "model"
    output = output_of(
        "-m", "torch.distributed.run", *launch, STORY / "train.py", text, folder, *options
    )
    (loss,) = map(float, re.findall(r"3 steps; .* held-out loss (\S+)", output))
    assert loss < np.log(4096) - 0.5
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    engine = trine.Model.load(folder, device="cpu")
    (scores,) = engine.score(json.loads((folder / "held-out.json").read_text()))
    assert -scores.mean() == pytest.approx(loss, rel=0.01)  # The script also scores the final </s>.


def test_lora_changes_the_style_of_the_frozen_model(tmp_path):
    pytest.importorskip("peft")
    before, after = output_of(STORY / "lora.py", tmp_path, "--steps", "12").splitlines()
    assert before.count(".") > before.count("!")
    assert after.count("!") > after.count(".")
    assert (tmp_path / "adapter_model.safetensors").exists()
