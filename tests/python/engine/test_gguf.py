"""GGUF files run as transformers, in f32, runs the weights that they stand for."""

import json
import math
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers

import checkpoints
import gguf_files
import torch
import trine
from checkpoints import EOS, VOCAB, load_oracle, oracle_logits, random_ids, relative_error
from gguf_files import convert
from trine import _core

STORY_MODEL = Path(__file__).parents[3] / "examples/story_model/model"
# Every row is whole blocks of every type.
SIZES = {"num_hidden_layers": 1, "intermediate_size": 512}
MATRICES = 2 * VOCAB * 256 + (2 * 256 + 2 * 128 + 3 * 512) * 256
TERNARY = ["TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "Q2_0_128", "PQ2_0"]
INTEGER = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.write_dense(tmp_path_factory.mktemp("llama"), attention_bias=True, **SIZES)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def check(device):
    """Compares a file with its checkpoint, once that holds the file's dequantised weights."""

    def check(folder, converted, dtype="f32"):
        changes = {name: torch.from_numpy(weight) for name, weight in converted.weights.items()}
        checkpoints.edit_tensors(folder, changes)
        model = trine.Model.load(converted.path, device=device, dtype=dtype)
        ids = random_ids(40)
        error = relative_error(model.logits(ids), oracle_logits(load_oracle(folder), [ids])[0])
        assert error < {"f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}[dtype]
        return model._info

    return check


@pytest.fixture
def check_int8(device):
    """A flipped rounding moves a few tokens by percents. Float activations move them all."""

    def check(folder, path):
        model = trine.Model.load(path, device=device, dtype="f32")
        prompts = random_ids(16, 4)
        logits = np.stack([model.logits(prompt) for prompt in prompts])
        errors = relative_error(logits, oracle_logits(load_oracle(folder), prompts), axis=-1)
        assert np.median(errors, axis=0).max() < 1e-5

    return check


def weight_bytes(path):
    return trine.Model.load(path, device="cpu")._info["weight_bytes"]


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *INTEGER])
def test_float_and_integer_types(kind, folder, path, check):
    assert check(folder, convert(folder, path, kind))["ternary_parameters"] == 0


@pytest.mark.parametrize("kind", [*TERNARY, "F16"])
def test_ternary_types(kind, folder, path, check):
    checkpoints.round_to_ternary(folder, ("",), group=64 if kind == "Q2_0" else 128)
    assert check(folder, convert(folder, path, kind))["ternary_parameters"] == MATRICES


@pytest.mark.parametrize("kind", ["Q2_0", "Q2_0_128"])
def test_the_code_for_plus_two_takes_four_bits(kind, folder, path, check):
    checkpoints.round_to_ternary(folder, ("",), group=128)
    name = "model.layers.0.self_attn.k_proj.weight"
    weight = checkpoints.read_tensors(folder)[name]
    weight[-1, -1] = 2 * weight[-1, -128:].abs().max()
    checkpoints.edit_tensors(folder, {name: weight})
    info = check(folder, convert(folder, path, kind))
    assert info["ternary_parameters"] == MATRICES - weight.numel()


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_types_mixed_in_one_projection(dtype, folder, path, check):
    types = {"attn_q": "Q5_0", "attn_k": "Q6_K", "attn_v": "F16", "gate": "Q4_K", "up": "Q4_0"}
    check(folder, convert(folder, path, types | {"down": "TQ2_0", "": "Q8_0"}), dtype)


@pytest.mark.parametrize("kind", ["TQ2_0", "Q2_0", "Q1_0"])
def test_equal_block_scales_become_one(kind, folder, path, check):
    """The blocks of zeros have a scale of 0, and in Q1_0 they have codes of -1."""
    name = "model.layers.0.mlp.down_proj.weight"
    weight = checkpoints.read_tensors(folder)[name].sign() / 32
    weight[0, :256] = weight[7] = 0
    checkpoints.edit_tensors(folder, {name: weight})
    check(folder, convert(folder, path, {"down": kind}))
    with_one_scale = convert(folder, path.with_stem("other"), {"down": "I2_S"}).path
    assert weight_bytes(path) == weight_bytes(with_one_scale)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True, "num_hidden_layers": 2},
    "llama-linear": {
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}
    },
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name, tmp_path, path, check):
    folder = checkpoints.write_dense(tmp_path, name.split("-")[0], **SIZES | ARCHITECTURES[name])
    check(folder, convert(folder, path, {"attn_k": "F16", "": "Q8_0"}))


@pytest.fixture
def mixture(tmp_path):
    experts = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    return checkpoints.write_dense(tmp_path, "qwen3_moe", norm_topk_prob=True, **SIZES | experts)


@pytest.mark.parametrize(
    "types",
    [
        {"": "BF16"},
        {"down": "Q6_K", "": "Q4_K"},
        {"gate": "TQ2_0", "up": "Q5_K", "": "Q4_0"},
    ],
    ids=lambda types: "-".join(types.values()),
)
def test_experts(types, mixture, path, check):
    # Without its key, an expert's size is the MLP's divided among the chosen.
    keys = {"qwen3moe.expert_feed_forward_length": None}
    check(mixture, convert(mixture, path, types, keys=keys))


def test_one_experts_code_for_plus_two_widens_its_stack(mixture, path, check):
    checkpoints.round_to_ternary(mixture, ("experts",), group=128)
    name = "model.layers.0.mlp.experts.10.down_proj.weight"
    weight = checkpoints.read_tensors(mixture)[name]
    weight[-1, -1] = 2 * weight[-1, -128:].abs().max()
    checkpoints.edit_tensors(mixture, {name: weight})
    info = check(mixture, convert(mixture, path, {"exps": "Q2_0_128"}))
    assert info["ternary_parameters"] == 11 * 2 * weight.numel()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"qwen3moe.expert_count": 12}}, "each of 12 experts"),
        ({"keys": {"qwen3moe.expert_used_count": 12}}, "expert_used_count .* from 1 to 11"),
        ({"keys": {"qwen3moe.expert_feed_forward_length": 64}}, r"blk\.0\.ffn_gate_exps\.weight"),
        ({"tensors": {"blk.0.ffn_up_exps.weight": None}}, r"ffn_up_exps\.weight is missing"),
        ({"tensors": {"blk.0.ffn_gate_inp.scale": [2.0]}}, r"ffn_gate_inp\.scale"),
        ({"types": {"up_exps": "Q8_0"}}, "all floats or all quantised"),
        ({"architecture": "qwen3"}, "only in qwen3moe"),
    ],
)
def test_bad_experts_are_refused(changes, message, mixture, path):
    with pytest.raises(ValueError, match=message):
        trine.Model.load(convert(mixture, path, **changes).path, device="cpu")


def test_rope_freqs_stand_for_llama3_scaling(tmp_path, path, check):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 64, "rope_theta": 10000.0}
    folder = checkpoints.write_dense(tmp_path, rope_parameters=rope, **SIZES)
    stretched = load_oracle(folder).model.rotary_emb.inv_freq.numpy()
    divisors = 10000 ** -(np.arange(32) / 32) / stretched
    check(folder, convert(folder, path, tensors={"rope_freqs.weight": divisors}))


@pytest.mark.parametrize("kind", ["F16", "Q4_1"])
def test_a_scale_tensor_multiplies_its_matrix(kind, folder, path, check):
    converted = convert(folder, path, kind, tensors={"blk.0.attn_k.scale": [0.3]})
    converted.weights["model.layers.0.self_attn.k_proj.weight"] *= 0.3
    check(folder, converted)


@pytest.mark.parametrize(
    ("architecture", "kind", "settings"),
    [
        ("bitnet-b1.58", "I2_S", {"tie_word_embeddings": True}),
        ("bitnet-25", "I2_S", {}),
        ("bitnet-b1.58", "F16", {}),
        ("bitnet", "TQ1_0", {"hidden_act": "silu", "tie_word_embeddings": True}),
        ("bitnet-b1.58", "I2_S", {"hidden_act": "silu", "vocab_size": 32002, "hidden_size": 32}),
        # Blocks of I2_S run on from one row into the next.
        ("llama", "I2_S", {"hidden_size": 160, "intermediate_size": 344}),
    ],
)
def test_int8_activations(architecture, kind, settings, tmp_path, path, check_int8):
    family = "llama" if architecture == "llama" else "bitnet"
    folder = checkpoints.write_dense(tmp_path, family, storage=torch.float16, **SIZES | settings)
    checkpoints.ternarise(folder, "packed")
    check_int8(folder, convert(folder, path, {"blk": kind}, architecture=architecture).path)


def test_trits_with_scale_tensors(tmp_path, path, check_int8):
    folder = checkpoints.write_dense(tmp_path, "bitnet", hidden_act="silu", **SIZES)
    checkpoints.ternarise(folder, "packed")
    tensors = {}
    for name, weight in gguf_files.read_floats(folder).items():
        if "_proj" in name:
            module = gguf_files.gguf_name(name).removesuffix(".weight")
            tensors |= {f"{module}.weight": np.sign(weight), f"{module}.scale": [weight.max()]}
    check_int8(folder, convert(folder, path, architecture="bitnet", tensors=tensors).path)


def test_story_model_has_the_perplexity_of_its_safetensors(path, device):
    tokenizer = tokenizers.Tokenizer.from_file(str(STORY_MODEL / "tokenizer.json"))
    texts = json.loads((STORY_MODEL / "held-out.json").read_text())[:8]
    stories = [story.ids[:512] for story in tokenizer.encode_batch(texts)]
    convert(STORY_MODEL, path, {"blk": "I2_S", "": "BF16"})
    models = [trine.Model.load(source, device=device) for source in (STORY_MODEL, path)]
    assert models[0]._info["ternary_parameters"] == models[1]._info["ternary_parameters"]
    expected, actual = (math.exp(-np.concatenate(model.score(stories)).mean()) for model in models)
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("layout", [{"split": 5}, {"alignment": 1}, {"alignment": 4096}], ids=str)
@pytest.mark.parametrize("kind", ["Q2_0", "Q2_0_128"])
def test_splits_and_alignments(kind, layout, folder, path, check):
    """The two layouts of Q2_0 take the same room when the alignment is large."""
    checkpoints.round_to_ternary(folder, ("_proj",), group=128)
    check(folder, convert(folder, path, {"blk": kind, "": "Q6_K"}, **layout))


def test_the_paths_of_a_model(folder, tmp_path):
    first = convert(folder, tmp_path / "model.gguf", split=6).path
    assert first.name == "model-00001-of-00003.gguf"
    for given in (first, tmp_path, tmp_path / "model-00003-of-00003.gguf"):
        assert _core.find_gguf(given) == first
    assert weight_bytes(tmp_path) == weight_bytes(folder)

    whole = convert(folder, folder / "model.gguf").path
    assert _core.find_gguf(folder) is None
    (folder / "model.safetensors").unlink()
    assert _core.find_gguf(folder) == whole
    unnamed = whole.rename(folder / "sha256-1234")
    assert _core.find_gguf(unnamed) == unnamed

    (tmp_path / "other.gguf").touch()
    with pytest.raises(ValueError, match=r"2 GGUF models.*00001-of-00003\.gguf, other\.gguf"):
        _core.find_gguf(tmp_path)


def test_metadata_has_every_type_of_value(path):
    kinds = gguf.GGUFValueType
    values = {"UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -3, "UINT32": 2**32 - 1}
    values |= {"INT32": -5, "UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.5, "FLOAT64": 0.1}
    values |= {"BOOL": True, "STRING": "né\0"}
    writer = gguf.GGUFWriter(path, "any")
    for kind, value in values.items():
        writer.add_key_value(kind, value, kinds[kind])
        writer.add_key_value(f"{kind}S", [value, value], kinds.ARRAY, kinds[kind])
    writer.add_key_value("broken", b"a\xffb", kinds.STRING)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = values | {f"{kind}S": [value, value] for kind, value in values.items()}
    found = _core.gguf_metadata(path)
    assert found == expected | {"general.architecture": "any", "broken": "a\ufffdb"}
    assert found["BOOL"] is True


@pytest.mark.parametrize(
    ("keys", "stops"),
    [
        ({}, False),
        ({"tokenizer.ggml.eos_token_id": EOS}, True),
        ({"tokenizer.ggml.eot_token_id": EOS}, True),
        ({"tokenizer.ggml.eos_token_id": 9, "tokenizer.ggml.tokens": "<|eot_id|>"}, True),
        ({"tokenizer.ggml.eos_token_id": 9, "tokenizer.ggml.tokens": "<|other|>"}, False),
    ],
)
def test_stop_tokens(keys, stops, tmp_path, path):
    checkpoints.write_scripted(tmp_path, [1, 2, EOS, 3, 4])
    if text := keys.get("tokenizer.ggml.tokens"):
        keys = keys | {"tokenizer.ggml.tokens": [*map(str, range(EOS)), text]}
    convert(tmp_path, path, keys=keys)
    (result,) = trine.Model.load(path, device="cpu").generate([[1]], max_tokens=4)
    assert result.finish_reason == ("stop" if stops else "length")
