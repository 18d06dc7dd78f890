"""A published checkpoint against transformers. The first run downloads 270 MB."""

import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

import torch
import transformers
import trine
from checkpoints import load_oracle, oracle_logits, relative_error

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LICENSE = Path(__file__).parents[3] / "LICENSE"


@pytest.fixture(scope="module", autouse=True)
def _skip_when_out_of_reach():
    cached = huggingface_hub.try_to_load_from_cache(MODEL, "model.safetensors")
    if huggingface_hub.constants.HF_HUB_OFFLINE and not isinstance(cached, str):
        pytest.skip(f"HF_HUB_OFFLINE is set and {MODEL} is not cached")


@pytest.fixture(scope="module")
def ids():
    # One token more than the positions compared, so that each has a target.
    return transformers.AutoTokenizer.from_pretrained(MODEL).encode(LICENSE.read_text())[:1001]


@pytest.fixture(scope="module")
def expected(ids):
    return oracle_logits(load_oracle(MODEL), [ids[:-1]])[0]


def perplexity(logits, targets):
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(targets))
    return loss.exp().item()


def test_f32_logits(ids, expected, device, record_property):
    logits = trine.Model.load(MODEL, device=device, dtype="f32").logits(ids[:300])
    error = relative_error(logits, expected[:300])
    record_property("relative_error", float(error))
    assert error < 1e-4


def test_default_dtype_keeps_choices_and_perplexity(ids, expected, device, record_property):
    logits = trine.Model.load(MODEL, device=device).logits(ids[:-1])
    assert len(logits) == 1000
    agreement = (logits.argmax(-1) == expected.argmax(-1)).mean()
    ours, theirs = perplexity(logits, ids[1:]), perplexity(expected, ids[1:])
    record_property("top_1_agreement", float(agreement))
    record_property("perplexity", ours)
    record_property("perplexity_of_transformers", theirs)
    assert agreement >= 0.95
    assert ours == pytest.approx(theirs, rel=0.01)


def test_the_perplexity_command(device, tmp_path, record_property):
    window, stride = 256, 160
    text = LICENSE.read_text()[:3000].strip()
    # AutoTokenizer would leave out tokenizer.json's rule for digits.
    ids = torch.tensor([transformers.PreTrainedTokenizerFast.from_pretrained(MODEL).encode(text)])
    oracle = load_oracle(MODEL)
    total, done = 0.0, 1
    for start in range(0, ids.shape[1] - window + stride, stride):
        inputs = ids[:, start : start + window]
        labels = inputs.clone()
        labels[:, : done - start] = -100
        new = start + inputs.shape[1] - done
        total += oracle(inputs, labels=labels).loss * new
        done += new
    theirs = (total / (done - 1)).exp().item()

    (tmp_path / "text").write_text(text)
    command = [sys.executable, "-m", "trine", "perplexity", MODEL, tmp_path / "text", "--json"]
    options = [f"--window={window}", f"--stride={stride}", f"--device={device}"]
    record = json.loads(subprocess.check_output(command + options))
    record_property("perplexity", record["perplexity"])
    record_property("perplexity_of_transformers", theirs)
    assert record["scored_tokens"] == done - 1 == ids.shape[1] - 1
    assert record["perplexity"] == pytest.approx(theirs, rel=0.01)


def test_chat(device, record_property):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = trine.Model.load(MODEL, device=device).generate([chat], max_tokens=16)
    record_property("answer", result.text)
    assert result.text.startswith("The capital of France is Paris")
