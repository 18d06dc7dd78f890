"""Files that llama.cpp has quantised, and its tokenizers as the oracle of ours.

The first run installs llama.cpp from conda-forge with micromamba, and downloads SmolLM2.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest

import gguf_files
import torch
import transformers
import trine
import vocabularies
from checkpoints import load_oracle, oracle_logits, relative_error, write_dense
from conftest import device, gpu  # noqa: F401 (fixtures)
from trine import _core
from trine._text.gguf_tokenizer import RULES, gguf_tokenizer
from vocabularies import PAGE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX = Path(__file__).parents[2] / "build/llama-cpp"
CHAT = "<|im_start|>user\n Hello <|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def llama_cpp():
    """Runs one of llama.cpp's programs, and returns its output."""
    if not (PREFIX / "bin/llama-quantize").exists():
        install = ["micromamba", "create", "-y", "-p", PREFIX, "-c", "conda-forge", "llama.cpp"]
        subprocess.run(install, check=True)
    return lambda program, *arguments: subprocess.check_output(
        [PREFIX / f"bin/llama-{program}", *arguments], text=True
    )


@pytest.fixture
def our_tokenizer(path):
    return gguf_tokenizer(_core.gguf_metadata(path), str(path))


def their_ids(llama_cpp, tmp_path):
    def tokenize(model, text):
        (tmp_path / "text").write_bytes(text.encode())
        options = ["--ids", "--no-escape", "--log-disable"]
        return json.loads(llama_cpp("tokenize", "-m", model, "-f", tmp_path / "text", *options))

    return tokenize


@pytest.fixture(scope="module")
def folder():
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        path = huggingface_hub.hf_hub_download(MODEL, file)
    return Path(path).parent


@pytest.fixture(scope="module")
def q4_k_m(folder, llama_cpp, tmp_path_factory):
    place = tmp_path_factory.mktemp("smollm2")
    floats, quantised = place / "f16.gguf", place / "smollm2-q4_k_m.gguf"
    gguf_files.convert(folder, floats, "F16", keys={"tokenizer.ggml.pre": "smollm"})
    llama_cpp("quantize", floats, quantised, "Q4_K_M")
    floats.unlink()
    return quantised


@pytest.fixture(scope="module")
def ids(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(PAGE)[:200]


@pytest.fixture(scope="module")
def expected(q4_k_m, folder, ids):
    """The logits of transformers on the weights that the gguf package dequantises."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(q4_k_m).tensors}
    types = {tensor.tensor_type.name for tensor in stored.values()}
    assert types == {"F32", "Q4_K", "Q5_0", "Q6_K", "Q8_0"}
    oracle = load_oracle(folder)
    for name, weight in oracle.named_parameters():
        tensor = stored.pop(gguf_files.gguf_name(name))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # The file interleaves the two halves of each head.
            values = values.view(-1, oracle.config.head_dim // 2, 2, weight.shape[1]).transpose(
                1, 2
            )
        weight.copy_(values.reshape(weight.shape))
    assert not stored
    return oracle_logits(oracle, [ids])[0]


def test_smollm2_has_the_tokens_of_llama_cpp_and_of_its_tokenizer_json(q4_k_m, folder, their_ids):
    ours, text = our_tokenizer(q4_k_m), PAGE + vocabularies.DECOMPOSED + CHAT
    assert ours.encode(text) == their_ids(q4_k_m, text)
    assert ours.encode(text) == transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(
        text
    )


# Only bitnet.cpp knows falcon_e.
@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"falcon_e"}))
def test_each_rule_has_the_tokens_of_llama_cpp(rule, their_ids, tmp_path):
    path = gguf_files.write_file(
        tmp_path / "v.gguf", "llama", vocabularies.byte_level_keys(rule), {}
    )
    text = PAGE + "</s> and<s>"
    if rule == "tekken":  # It splits by case, which llama.cpp does only for ASCII letters.
        text = text.encode("ascii", "ignore").decode()
    assert our_tokenizer(path).encode(text) == their_ids(path, text)


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece_has_the_tokens_of_llama_cpp(add_space_prefix, their_ids, tmp_path):
    _, keys = vocabularies.sentencepiece(add_space_prefix)
    path = gguf_files.write_file(tmp_path / "v.gguf", "llama", keys, {})
    text = PAGE + "</s> and<s>then</s></s>"
    assert our_tokenizer(path).encode(text) == their_ids(path, text)


def test_logits_are_those_of_the_dequantised_weights(q4_k_m, ids, expected, device):  # noqa: F811
    logits = trine.Model.load(q4_k_m, device=device, dtype="f32").logits(ids)
    assert relative_error(logits, expected) < 1e-4


def test_the_splits_of_llama_cpp_give_the_same_model(q4_k_m, llama_cpp, ids, expected, tmp_path):
    llama_cpp("gguf-split", "--split-max-tensors", "100", q4_k_m, tmp_path / "part")
    assert len(list(tmp_path.iterdir())) == 3
    logits = trine.Model.load(tmp_path, device="cpu", dtype="f32").logits(ids[:16])
    assert relative_error(logits, expected[:16]) < 1e-4


def test_a_mixture_of_experts_has_the_logits_of_llama_cpp(llama_cpp, tmp_path):
    keys = vocabularies.byte_level_keys("qwen2")
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    write_dense(tmp_path, "qwen3_moe", vocab_size=len(keys["tokenizer.ggml.tokens"]), **sizes)
    floats, path = tmp_path / "f16.gguf", tmp_path / "moe.gguf"
    gguf_files.convert(tmp_path, floats, "F16", keys=keys)
    llama_cpp("quantize", floats, path, "Q4_K_M")
    llama_cpp(
        "debug", "-m", path, "-p", PAGE[:40], "--save-logits", "--logits-output-dir", tmp_path
    )
    ids = np.fromfile(tmp_path / "llamacpp-moe-tokens.bin", np.int32).tolist()
    logits = trine.Model.load(path, device="cpu", dtype="f32").logits(ids)[-1]
    # llama.cpp rounds its activations to 8 bits.
    assert relative_error(logits, np.fromfile(tmp_path / "llamacpp-moe.bin", np.float32)) < 0.05


def test_the_chat_command_answers_and_stops(q4_k_m, device):  # noqa: F811
    command = [sys.executable, "-m", "trine", "chat", q4_k_m, f"--device={device}"]
    done = subprocess.run(
        [*command, "--max-tokens=200"],
        input="What is the capital of France?\n",
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.startswith("The capital of France is Paris")
    assert int(done.stderr.split()[0]) < 200
