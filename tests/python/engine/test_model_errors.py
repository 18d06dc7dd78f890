"""A bad checkpoint or argument gives one error that names its cause."""

import json
import math
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import checkpoints
import torch
import trine
from checkpoints import VOCAB, edit_json, edit_tensors

Q_PROJ = "model.layers.1.self_attn.q_proj"
INDEX = "model.safetensors.index.json"
QWEN3 = {"architectures": ["Qwen3ForCausalLM"]}
MISTRAL = {"architectures": ["MistralForCausalLM"]}
OLD_BITNET = {"architectures": ["BitnetForCausalLM"]}
HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def refused(kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        yield
    assert "\n" not in str(caught.value)


def load(folder, **options):
    return trine.Model.load(folder, **{"device": "cpu"} | options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"))
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return checkpoints.write_dense(tmp_path / "sharded", shard_size="1MB")


@pytest.fixture
def model(original):
    """After the test it must answer as before, and have every page of its cache free."""
    model = load(original, dtype="f32", cache_bytes=64 * 2048)
    before = model.generate([[1, 2]], max_tokens=4)
    yield model
    assert len(model.logits([0] * 64)) == 64
    assert model.generate([[1, 2]], max_tokens=4) == before
    assert len(model.logits([0] * 64)) == 64


def test_missing_folder(tmp_path):
    with refused(OSError, "nowhere"):
        load(tmp_path / "nowhere")
    with refused(OSError, "nowhere"):
        load(str(tmp_path / "nowhere"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_missing_file(name, folder):
    (folder / name).unlink()
    with refused(OSError, name):
        load(folder)


def test_missing_shard(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    with refused(OSError, shard.name):
        load(sharded)


def test_tensor_in_two_shards(sharded):
    shutil.copy(max(sharded.glob("*.safetensors")), sharded / "copy.safetensors")
    shards = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map=shards | {"copy": "copy.safetensors"})
    with refused(ValueError, "is in two shards"):
        load(sharded)


@pytest.mark.parametrize("end", [0, 5, 100, 100_000, -1])
def test_cut_off_weights(end, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:end])
    with refused(OSError, r"model\.safetensors is cut off"):
        load(folder)


def test_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused(OSError, "git lfs pull"):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_infinity_and_nan_under_keys_that_are_not_read(name, folder):
    expected = load(folder).logits([1, 2])
    unread = {"folder": "C:\\", "time_step_limit": [0.0, math.inf], "loss": {"last": math.nan}}
    edit_json(folder / name, **unread, floor=-math.inf)
    assert (load(folder).logits([1, 2]) == expected).all()


@pytest.mark.parametrize("text", ["{NaN: 1}", '{"a": -NaN}', '{"a": NaN1}', '{"a": 1Infinity}'])
def test_infinity_and_nan_where_python_refuses_them(text, folder):
    (folder / "config.json").write_text(text)
    with refused(ValueError, "config.json: not valid JSON"):
        load(folder)


@pytest.mark.parametrize("text", ['{"vocab_size": 2', "[]"])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_broken_json(name, text, folder):
    (folder / name).write_text(text)
    with refused(ValueError, f"/{name}"):
        load(folder).generate([HELLO])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MixtralForCausalLM"]}, "architecture MixtralForCausalLM"),
        (OLD_BITNET, r"inner_attn_ln\.weight is missing"),
        (OLD_BITNET | {"input_bits": 4}, r"activations of 4 bits \(input_bits\)"),
        ({"architectures": ["Qwen2MoeForCausalLM"]}, "architecture Qwen2MoeForCausalLM"),
        ({"num_local_experts": 8}, r"mixtures of experts \(num_local_experts\)"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer type linear_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer type sliding_attention"),
        ({"sliding_window": 64}, "sliding-window layers"),
        (QWEN3 | {"layer_types": ["sliding_attention"] * 2}, "the window is turned off"),
        (MISTRAL | {"layer_types": ["sliding_attention"]}, "must list 2 layers, got 1"),
        (MISTRAL | {"sliding_window": 0}, "sliding_window must be a whole number"),
        ({"architectures": ["Qwen2ForCausalLM"]}, r"q_proj\.bias is missing"),
        (QWEN3, r"q_norm\.weight is missing"),
        ({"rope_parameters": {"full_attention": {}}}, "RoPE settings for full_attention"),
        ({"rope_scaling": {"type": "yarn", "beta_fast": -1}}, "beta_fast must be a number"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"is_causal": False}, "not causal"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights.*got other"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantisation method gptq"),
        ({"quantization_config": {"quant_method": "bitnet", "linear_class": "x"}}, "linear_class"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "must be packed uint8"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "256"}, 'hidden_size must be a whole number.*got "256"'),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads, got 4 and 3"),
        ({"head_dim": 63}, "must be even.*got 63"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps must be a number.*got NaN$"),
        ({"sliding_window": math.inf}, "sliding_window must be a number.*got Infinity$"),
        ({"max_position_embeddings": math.inf}, "max_position_embeddings must.*got Infinity$"),
        ({"eos_token_id": [1, -math.inf]}, r"eos_token_id must.*got \[1,-Infinity\]$"),
        ({"rope_scaling": math.nan}, "rope_scaling must be an object, got NaN$"),
        ({"hidden_act": '\\" NaN, '}, r'activation \\" NaN,  is'),
    ],
)
def test_bad_config(changes, cause, folder, device):
    edit_json(folder / "config.json", **changes)
    with refused(ValueError, cause):
        load(folder, device=device)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_is_not_utf_8(name, encoding, folder):
    (folder / name).write_text('{"name": "Grüße"}', encoding=encoding)
    with refused(ValueError, f"/{name}.*UTF-8"):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": 7}, "chat_template"),
        ({"chat_template": [{"template": "no name"}]}, "chat_template"),
        ({"added_tokens_decoder": {"first": {"content": "x"}}}, "list of tokens"),
        ({"added_tokens_decoder": {"1": 7}}, "list of tokens"),
    ],
)
def test_bad_tokenizer_settings(settings, cause, folder):
    with refused(ValueError, f"tokenizer_config.json has a bad {cause}"):
        load(checkpoints.add_tokenizer(folder, **settings))


@pytest.mark.parametrize(
    ("layout", "suffix", "tensor", "cause"),
    [
        (None, "weight", None, "is missing"),
        (None, "bias", torch.zeros(256), "has no place"),
        (None, "weight", torch.zeros(256, 255), r"must be \[256, 256\].*got \[256, 255\]"),
        (None, "weight", torch.zeros(64, 256, dtype=torch.uint8), "must be f32, f16 or bf16"),
        (None, "weight", torch.zeros(256, 256, dtype=torch.float64), "dtype F64"),
        ("packed", "weight", torch.full((64, 256), 0b01110101, dtype=torch.uint8), "code 3"),
        ("packed", "weight", torch.zeros(256, 64, dtype=torch.uint8), r"must be \[64, 256\]"),
        ("packed", "weight_scale", None, "is missing"),
        ("bitlinear", "weight_scale", torch.zeros(1), "no scale"),
        ("unpacked", "weight", torch.arange(256.0).expand(256, 256), "not ternary"),
        ("online", "weight", torch.full((256, 256), math.nan), "NaN"),
    ],
)
def test_bad_tensor(layout, suffix, tensor, cause, folder, device):
    if layout:
        checkpoints.ternarise(folder, layout)
    edit_tensors(folder, {f"{Q_PROJ}.{suffix}": tensor})
    with refused(ValueError, f"{Q_PROJ}.{suffix}.*{cause}"):
        load(folder, device=device)


@pytest.mark.parametrize(
    ("option", "value", "kind"),
    [
        ("dtype", "int8", ValueError),
        ("device", "tpu", ValueError),
        ("device", "cuda:x", ValueError),
        ("max_context", 0, ValueError),
        ("max_context", 4097, ValueError),
        ("max_context", "64", TypeError),
        ("cache_bytes", 100, ValueError),
        ("cache_bytes", -1, ValueError),
        ("cache_bytes", 2**60, MemoryError),
        ("max_batch", 0, ValueError),
        ("max_batch", 4097, ValueError),
        ("max_batch", 8.0, TypeError),
        ("threads", 0, ValueError),
        ("threads", 2**32 + 1, ValueError),
        ("threads", "2", TypeError),
        ("screen_head", "no", TypeError),
        ("batch_invariant", None, TypeError),
    ],
)
def test_bad_load_option(option, value, kind, original):
    with refused(kind, option):
        load(original, **{option: value})


def test_weights_that_do_not_fit(folder, device):
    # An embedding of 2 TB, in a sparse file. Its first rows show that it is dense.
    vocab, hidden = 2**24, 2**16
    size = 2 * vocab * hidden
    entry = {"dtype": "BF16", "shape": [vocab, hidden], "data_offsets": [0, size]}
    header = json.dumps({"model.embed_tokens.weight": entry}).ljust(256).encode()
    path = folder / "model.safetensors"
    rows = torch.randn(4, hidden).bfloat16().view(torch.uint8).numpy().tobytes()
    path.write_bytes(len(header).to_bytes(8, "little") + header + rows)
    os.truncate(path, 8 + len(header) + size)
    edit_json(folder / "config.json", vocab_size=vocab, hidden_size=hidden)
    with refused(MemoryError, rf"need at least {size} bytes.*{device}.* has \d+ bytes.*free"):
        load(folder, device=device)
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.unlink()


def test_gpu_that_is_not_there(original):
    with refused(
        (RuntimeError, ValueError) if torch.cuda.is_available() else RuntimeError, "CUDA|GPU"
    ):
        load(original, device="cuda:99")


@pytest.mark.parametrize(
    ("ids", "kind", "cause"),
    [
        ([1, VOCAB], ValueError, f"token ids must be from 0 to {VOCAB - 1}, got {VOCAB}"),
        ([-1], ValueError, "token ids.*got -1"),
        ([2**32 + 1], ValueError, f"token ids.*got {2**32 + 1}"),
        ([1.5], TypeError, "token ids"),
        ([[1, 2]], TypeError, "token ids"),
        (None, TypeError, "token ids"),
        ([1] * 65, ValueError, "65 tokens do not fit the context of 64"),
    ],
)
def test_bad_token_ids(ids, kind, cause, model):
    with refused(kind, cause):
        model.logits(ids)
    # The good prompt is queued first, and must not be left behind.
    with refused(kind, cause):
        model.generate([[1, 2], ids])


@pytest.mark.parametrize(
    ("prompts", "kind", "cause"),
    [
        ("Hello", TypeError, "list of prompts"),
        ([1, 2], TypeError, "prompt"),
        (HELLO, TypeError, "prompt"),
        ([b"Hello"], TypeError, "prompt"),
        ([[]], ValueError, "at least one token"),
        (["x" * 64], ValueError, "65 tokens do not fit the context of 64"),
        ([[{"role": "cook", "content": "Hello"}]], ValueError, "no such role: cook"),
    ],
)
def test_bad_prompts(prompts, kind, cause, model):
    with refused(kind, cause):
        model.generate(prompts)


@pytest.mark.parametrize(
    ("option", "value", "kind"),
    [
        ("max_tokens", -1, ValueError),
        ("max_tokens", 1.5, TypeError),
        ("temperature", -0.5, ValueError),
        ("temperature", math.nan, ValueError),
        ("temperature", "hot", TypeError),
        ("top_k", -1, ValueError),
        ("top_p", 0.0, ValueError),
        ("top_p", 1.5, ValueError),
        ("seed", "7", TypeError),
        ("stop", [""], ValueError),
        ("stop", [7], ValueError),
    ],
)
def test_bad_generate_option(option, value, kind, model):
    with refused(kind, option):
        model.generate([[1]], **{option: value})
    with refused(kind, option):
        list(model.stream([1], **{option: value}))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(["Hello"]),
        lambda model: model.generate([HELLO]),
        lambda model: model.generate([[1]], stop=["."]),
        lambda model: list(model.stream([1])),
    ],
    ids=["string", "chat", "stop", "stream"],
)
def test_text_without_a_tokenizer(call, folder):
    (folder / "tokenizer.json").unlink()
    model = load(folder)
    with refused(ValueError, "tokenizer"):
        call(model)
    assert len(model.generate([[1]], max_tokens=2)[0].token_ids) == 2


@pytest.mark.parametrize(
    "template",
    [None, "{% if %}", "{{ 1 + messages }}", "{{ messages.append(1) }}"],
    ids=["absent", "bad-syntax", "bad-types", "changes-its-input"],
)
def test_unusable_chat_template(template, folder):
    model = load(checkpoints.add_tokenizer(folder, chat_template=template))
    with refused(ValueError, "chat template"):
        model.generate([HELLO])
    assert len(model.generate(["Hello"], max_tokens=2)[0].token_ids) == 2
