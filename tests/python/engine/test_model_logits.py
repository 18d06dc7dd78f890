"""Model.logits against transformers, for each kind of checkpoint that the loader reads."""

import numpy as np
import pytest
from transformers.integrations.bitnet import AutoBitLinear, BitLinear

import checkpoints
import torch
import trine
from checkpoints import load_oracle, oracle_logits, random_ids, relative_error

BIASES = {"attention_bias": True, "mlp_bias": True}
# With an original context of 64, a head of 64 has kept, blended and slowed frequencies.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
DENSE = {
    "f32": {},
    "f16": {"storage": torch.float16},
    "bf16-tied": {"storage": torch.bfloat16, "tie_word_embeddings": True},
    "sharded": {"shard_size": "1MB"},
    "attention-bias": {"attention_bias": True},
    "mlp-bias": {"mlp_bias": True},
    "wide-heads": {"head_dim": 128, "num_key_value_heads": 1},
    "odd-sizes": {"hidden_size": 75, "intermediate_size": 101, "head_dim": 46}
    | {"num_attention_heads": 3, "num_key_value_heads": 3},
    "large-epsilon": {"rms_norm_eps": 0.01},
    "bitnet": {"family": "bitnet"},
    "bitnet-silu-bias": {"family": "bitnet", "hidden_act": "silu", "attention_bias": True},
    "qwen3": {"family": "qwen3"},
    "qwen3-tied-bias": {"family": "qwen3", "head_dim": 48, "attention_bias": True}
    | {"tie_word_embeddings": True, "rms_norm_eps": 0.01},
    "qwen2": {"family": "qwen2"},
    "qwen2-tied": {"family": "qwen2", "tie_word_embeddings": True, "storage": torch.bfloat16},
    "qwen2-head-dim": {"family": "qwen2", "head_dim": 48},
    # Qwen2 has biases on q, k and v alone, and Mistral has none, whatever these keys say.
    "qwen2-ignores-bias-keys": {"family": "qwen2"} | BIASES,
    "mistral-ignores-bias-keys": {"family": "mistral"} | BIASES,
    "mistral-head-dim-tied": {"family": "mistral", "head_dim": 48, "tie_word_embeddings": True},
}
FULL, SLIDING = "full_attention", "sliding_attention"
# A window of 20 tokens ends inside a page. Qwen's is on the layers from max_window_layers up.
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
# Changes to QWEN_WINDOW in the config.json of a model with three layers. None removes a key.
QWEN_WINDOWS = {
    "later-layers": {},
    "every-layer": {"max_window_layers": 0},
    "no-layer": {"max_window_layers": 3},
    "switched-off": {"use_sliding_window": False},
    "off-by-default": {"use_sliding_window": None},
    "layer-types-come-first": {"layer_types": [SLIDING, FULL, SLIDING]},
}
ROPE = {
    "default": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    "llama3": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "old-default": {"rope_theta": 500.0},
    "old-linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "old-llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "yarn": {"rope_parameters": YARN | {"rope_theta": 500.0}},
    "old-yarn": {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    "empty-old-settings": {"rope_parameters": YARN, "rope_scaling": {}},
    "outer-original-length": {"rope_scaling": YARN, "original_max_position_embeddings": 128},
}
YARN_OPTIONS = {
    "implied-factor": {"factor": None, "original_max_position_embeddings": 512},
    "factor-below-1": {"factor": 0.5},
    "attention-factor": {"attention_factor": 0.8, "mscale": 2.0, "mscale_all_dim": 1.0},
    "mscales": {"mscale": 2.0, "mscale_all_dim": 0.5},
    "one-mscale": {"mscale": 2.0, "mscale_all_dim": 0},
    "betas": {"beta_fast": 8, "beta_slow": 2.5},
    "zero-betas": {"beta_fast": 0, "beta_slow": 0},
    "clamped-betas": {"beta_fast": 1000, "beta_slow": 1e-9},
    "equal-betas": {"beta_fast": 4, "beta_slow": 4, "truncate": False},
    "untruncated": {"truncate": False},
    "null-truncate": {"truncate": None},
}
ROPE |= {f"yarn-{name}": {"rope_parameters": YARN | YARN_OPTIONS[name]} for name in YARN_OPTIONS}
LAYOUTS = ["bitlinear", "packed", "unpacked", "online"]


@pytest.fixture
def check_floats(device, record_property):
    def check(folder, length=200):
        ids = random_ids(length)
        logits = trine.Model.load(folder, device=device, dtype="f32").logits(ids)
        assert logits.dtype == np.float32
        error = relative_error(logits, oracle_logits(load_oracle(folder), [ids])[0])
        record_property("relative_error", float(error))
        assert error < 1e-4

    return check


def logits_and_margins(oracle, prompts):
    """Also returns how near any int8 rounding came to a tie, at each token or an earlier one."""
    margins = []

    def measure(layer, inputs):
        x = inputs[0] if layer.rms_norm is None else layer.rms_norm(inputs[0])
        steps = x * 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
        margins.append((steps % 1 - 0.5).abs().amin(-1))

    for layer in oracle.modules():
        if isinstance(layer, BitLinear | AutoBitLinear):
            layer.register_forward_pre_hook(measure)
    logits = oracle_logits(oracle, prompts)
    return logits, torch.stack(margins).amin(0).cummin(-1).values.numpy()


@pytest.fixture
def check_int8(device, record_property):
    """Logits must agree as closely as floats do, unless an activation lay on a rounding tie.

    There a last-bit difference flips the int8 value, which moves that token's logits and all later
    ones by a few percent. Short prompts keep this rare: it happens to about one token in thirty.
    """

    def check(folder, oracle=None):
        prompts = random_ids(64, 4)
        model = trine.Model.load(folder, device=device, dtype="f32")
        logits = np.stack([model.logits(prompt) for prompt in prompts])
        expected, margins = logits_and_margins(oracle or load_oracle(folder), prompts)
        errors = relative_error(logits, expected, axis=-1)
        differs = errors >= 1e-5
        widest_margin = margins[differs].max(initial=0)
        record_property("share_that_differs", float(differs.mean()))
        record_property("widest_margin_of_a_flip", float(widest_margin))
        record_property("worst_relative_error", float(errors.max()))
        assert widest_margin < 1e-4, "a token differs though no rounding was near a tie"
        assert differs.mean(0).max() < 0.5, "most tokens differ at one position"
        assert errors.max() < 0.07  # The worst flip measured costs 0.047.

    return check


@pytest.mark.parametrize("variant", DENSE)
def test_dense(variant, tmp_path, check_floats):
    checkpoints.write_dense(tmp_path, **DENSE[variant])
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (variant == "sharded")
    check_floats(tmp_path)


def test_prefill_in_chunks(tmp_path, device, check_floats):
    # A step reads 512 tokens on the CPU and 4096 on the GPU.
    checkpoints.write_dense(tmp_path, max_position_embeddings=8192)
    check_floats(tmp_path, length=1100 if device == "cpu" else 4200)


@pytest.mark.parametrize("variant", ROPE)
def test_rope(variant, tmp_path, check_floats):
    checkpoints.write_dense(tmp_path)
    checkpoints.edit_json(tmp_path / "config.json", **{"rope_parameters": None} | ROPE[variant])
    check_floats(tmp_path)


@pytest.mark.parametrize(
    ("family", "hidden", "heads", "kv_heads"),
    [
        ("llama", 80, 4, 4),
        ("bitnet", 80, 10, 5),
        ("qwen2", 256, 64, 32),
        ("qwen3", 80, 64, 32),
        ("mistral", 128, 16, 8),
    ],
)
def test_absent_keys_take_the_defaults_of_transformers(
    family, hidden, heads, kv_heads, tmp_path, check_floats
):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    checkpoints.write_dense(tmp_path, family, **sizes)
    absent = ["architectures", "rope_parameters", "rms_norm_eps", "hidden_act", "head_dim"]
    absent += ["tie_word_embeddings", "attention_bias", "max_position_embeddings", "layer_types"]
    absent += ["num_key_value_heads", "use_sliding_window", "sliding_window", "max_window_layers"]
    checkpoints.edit_json(tmp_path / "config.json", **dict.fromkeys(absent))
    check_floats(tmp_path)


def write_qwen(folder, family, changes, **settings):
    """transformers always saves `layer_types`, which published files mostly lack."""
    checkpoints.write_dense(folder, family, **{"num_hidden_layers": 3} | settings)
    checkpoints.edit_json(folder / "config.json", **{"layer_types": None} | QWEN_WINDOW | changes)
    return folder


class TestSlidingWindow:
    @pytest.mark.parametrize("variant", QWEN_WINDOWS)
    @pytest.mark.parametrize("family", ["qwen2", "qwen3"])
    def test_qwen(self, family, variant, tmp_path, check_floats):
        check_floats(write_qwen(tmp_path, family, QWEN_WINDOWS[variant]))

    @pytest.mark.parametrize("family", ["qwen2", "qwen3"])
    def test_qwen_starts_at_layer_28_by_default(self, family, tmp_path, check_floats):
        sizes = {"num_hidden_layers": 29, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
        check_floats(write_qwen(tmp_path, family, {"max_window_layers": None}, **sizes))

    @pytest.mark.parametrize("window", [1, 20, 199, 200])
    def test_mistral(self, window, tmp_path, check_floats):
        check_floats(checkpoints.write_dense(tmp_path, "mistral", sliding_window=window))

    def test_mistral_with_layer_types(self, tmp_path, check_floats):
        # transformers runs such a file as Ministral, which has the window on the listed layers.
        checkpoints.write_dense(tmp_path, "mistral", sliding_window=20)
        checkpoints.edit_json(tmp_path / "config.json", layer_types=[FULL, SLIDING])
        check_floats(tmp_path)

    @pytest.mark.parametrize("key", ["null", "absent"])
    @pytest.mark.parametrize("family", ["mistral", "qwen2"])
    def test_null_means_none_and_absent_means_4096(self, family, key, tmp_path, check_floats):
        # This many tokens also take more than one step, on either device.
        settings = {"num_hidden_layers": 1, "hidden_size": 64, "max_position_embeddings": 8192}
        checkpoints.write_dense(tmp_path, family, sliding_window=None, **settings)
        path = tmp_path / "config.json"
        assert '"sliding_window": null' in path.read_text()
        if family == "qwen2":
            checkpoints.edit_json(path, use_sliding_window=True, max_window_layers=0)
        checkpoints.edit_json(path, layer_types=None)
        if key == "absent":
            checkpoints.edit_json(path, sliding_window=None)
        check_floats(tmp_path, length=4200)

    @pytest.mark.parametrize(("family", "layout"), [("qwen2", "packed"), ("mistral", "bitlinear")])
    def test_ternary(self, family, layout, tmp_path, check_int8):
        # The prompts have four tokens.
        window = (QWEN_WINDOW if family == "qwen2" else {}) | {"sliding_window": 2}
        checkpoints.write_dense(tmp_path, family, storage=torch.bfloat16, **window)
        check_int8(checkpoints.ternarise(tmp_path, layout))

    @pytest.mark.parametrize("family", ["mistral", "qwen2"])
    def test_greedy_decoding(self, family, tmp_path, device):
        window = QWEN_WINDOW if family == "qwen2" else {"sliding_window": 20}
        checkpoints.write_dense(tmp_path, family, **window)
        model = trine.Model.load(tmp_path, device=device, dtype="f32")
        oracle = load_oracle(tmp_path)
        # One request grows past the window while it decodes, and the others start at or beyond it.
        prompts = [random_ids(length) for length in (3, 20, 70)]
        for _ in range(2):  # The second turn reuses the cached pages of the first.
            for prompt, result in zip(prompts, model.generate(prompts, max_tokens=40), strict=True):
                prompt += result.token_ids
                logits = oracle_logits(oracle, [prompt[:-1]])[0, -40:]
                chosen = logits[range(40), result.token_ids]
                np.testing.assert_allclose(chosen, logits.max(-1), rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["bitnet", "llama", "qwen3"])
class TestTernary:
    def test_as_published(self, family, layout, tmp_path, check_int8):
        checkpoints.write_dense(tmp_path, family, storage=torch.bfloat16, tie_word_embeddings=True)
        check_int8(checkpoints.ternarise(tmp_path, layout))

    def test_biases(self, family, layout, tmp_path, check_int8):
        checkpoints.write_dense(tmp_path, family, **BIASES)
        check_int8(checkpoints.ternarise(tmp_path, layout))

    def test_a_norm_in_each_projection(self, family, layout, tmp_path, check_int8):
        checkpoints.write_dense(tmp_path, family)
        check_int8(checkpoints.ternarise(tmp_path, layout, use_rms_norm=True, rms_norm_eps=0.05))


@pytest.mark.parametrize(
    ("family", "layout", "listed", "floats"),
    [
        ("bitnet", "bitlinear", ["lm_head", "k_proj"], ["lm_head", "k_proj"]),
        ("llama", "packed", ["lm_head", "model.layers.1.mlp"], ["lm_head", "1.mlp"]),
        ("llama", "online", ["lm_head", "model.layers.*.up_proj"], ["lm_head", "up_proj"]),
        ("llama", "bitlinear", ["down_proj"], ["down_proj"]),
        ("bitnet", "packed", [], []),
        (
            "llama",
            "packed",
            ["lm_head$", r".*\.1\..*(q|up)_proj"],
            ["head", "1.mlp.up", "1.self_attn.q"],
        ),
    ],
    ids=["suffix", "prefix", "wildcard", "ternary-head", "empty", "expressions"],
)
def test_modules_to_not_convert(family, layout, listed, floats, tmp_path, check_int8):
    checkpoints.write_dense(tmp_path, family, **BIASES)
    checkpoints.ternarise(tmp_path, layout, floats=floats, modules_to_not_convert=listed)
    check_int8(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"tie_word_embeddings": True}, {"attention_bias": True, "num_key_value_heads": 1}],
    ids=["as-published", "bias-grouped"],
)
def test_old_bitnet(settings, tmp_path, check_int8):
    """It is transformers' BitNet with SiLU and master weights, under other names and defaults."""
    sizes = {"hidden_size": 200, "intermediate_size": 540, "num_attention_heads": 2}
    llama = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
    llama["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
    checkpoints.write_dense(tmp_path, "bitnet", **sizes | llama | settings)
    oracle = load_oracle(checkpoints.ternarise(tmp_path, "online"))

    changes = {}
    for name, tensor in checkpoints.read_tensors(tmp_path).items():
        old = name.replace("attn_sub_norm", "inner_attn_ln").replace(
            "ffn_sub_norm", "ffn_layernorm"
        )
        changes |= {name: None, old: tensor}
    changes["model.layers.0.self_attn.rotary_emb.inv_freq"] = 1e4 ** -torch.arange(0, 1, 0.02)
    checkpoints.edit_tensors(tmp_path, changes)
    config = {"architectures": ["BitnetForCausalLM"], "model_type": "llama"}
    config |= {"weight_bits": 1, "input_bits": 8} | dict.fromkeys(["quantization_config", *llama])
    checkpoints.edit_json(tmp_path / "config.json", **config)
    check_int8(tmp_path, oracle)


def narrow_oracle_logits(folder, ids, dtype):
    """The logits of transformers when it computes in `dtype`. RoPE's frequencies stay in f32."""
    oracle = load_oracle(folder)
    for tensor in oracle.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.to(dtype)
    return oracle(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


@pytest.mark.parametrize("dtype", ["f16", "bf16", "auto"])
@pytest.mark.parametrize("ternary", [False, True], ids=["dense", "ternary"])
def test_narrow_dtypes(ternary, dtype, tmp_path, device, record_property):
    """trine must lose no more to a narrow dtype than transformers does.

    A narrow dtype flips int8 roundings at every token, so the worst logit says little about a
    ternary model. The root mean square of all the errors is steady enough for a tight bound.
    """
    checkpoints.write_dense(tmp_path, "bitnet" if ternary else "llama", storage=torch.bfloat16)
    if ternary:
        checkpoints.ternarise(tmp_path, "packed")
    ids = random_ids(200)
    logits = trine.Model.load(tmp_path, device=device, dtype=dtype).logits(ids)
    expected = oracle_logits(load_oracle(tmp_path), [ids])[0]
    theirs = narrow_oracle_logits(tmp_path, ids, torch.half if dtype == "f16" else torch.bfloat16)
    ratio = np.linalg.norm(logits - expected) / np.linalg.norm(theirs - expected)
    error = relative_error(logits, expected)
    record_property("rms_error_over_that_of_transformers", float(ratio))
    record_property("relative_error", float(error))
    assert ratio < 1.1
    f16_bound, bf16_bound = (5e-2, 6.5e-2) if ternary else (4e-3, 3e-2)
    assert error < (f16_bound if dtype == "f16" else bf16_bound)


@pytest.mark.parametrize(("layout", "expected"), [("bitlinear", 2), ("packed", 8), ("unpacked", 8)])
def test_weight_scale_divides_or_multiplies(layout, expected, tmp_path, device):
    checkpoints.write_transparent(tmp_path, 4)
    checkpoints.edit_tensors(tmp_path, {"lm_head.weight": torch.ones(4, 4)})
    checkpoints.ternarise(tmp_path, layout, floats=["_proj"], modules_to_not_convert=["model"])
    checkpoints.edit_tensors(tmp_path, {"lm_head.weight_scale": torch.tensor([2.0])})
    logits = trine.Model.load(tmp_path, device=device, dtype="f32").logits([0])
    np.testing.assert_allclose(logits, np.full((1, 4), expected), rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "gate", "up", "expected"),
    [
        ("llama", [-1, 2, 0, 0], 3, [0, 12, 0, 0]),
        ("bitnet", [300, 300, 0, 0], 2, [1.41421, 1.41421, 0, 0]),
    ],
    ids=["plain", "past-the-range-of-f16-before-its-norm"],
)
def test_relu2(family, gate, up, expected, tmp_path, device):
    checkpoints.write_transparent(tmp_path, 4, family, hidden_act="relu2")
    # The block's input is all ones, so these diagonals are the gate and up values.
    diagonals = {"gate": gate, "up": [up] * 4, "down": [1] * 4}
    for name, diagonal in diagonals.items():
        weight = torch.tensor(diagonal).float().diag()
        checkpoints.edit_tensors(tmp_path, {f"model.layers.0.mlp.{name}_proj.weight": weight})
    (logits,) = trine.Model.load(tmp_path, device=device, dtype="f16").logits([0])
    # The logits are a multiple of 1 + the block's output, whose last value is 0.
    np.testing.assert_allclose(logits / logits[-1] - 1, expected, rtol=2e-3)


@pytest.mark.parametrize("layout", [None, "unpacked"])
def test_tensors_that_are_not_aligned(layout, tmp_path, device):
    checkpoints.write_dense(tmp_path, tie_word_embeddings=True)
    if layout:
        checkpoints.ternarise(tmp_path, layout)
    expected = trine.Model.load(tmp_path, device=device).logits([1, 2, 3])
    path = tmp_path / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    logits = trine.Model.load(tmp_path, device=device).logits([1, 2, 3])
    np.testing.assert_array_equal(logits, expected)


def test_yarn_lengthens_the_context(tmp_path, device):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    checkpoints.write_dense(tmp_path, max_position_embeddings=16, rope_parameters=yarn)
    model = trine.Model.load(tmp_path, device=device)
    assert len(model.logits([1] * 64)) == 64
    with pytest.raises(ValueError, match="context of 64"):
        model.logits([1] * 65)
