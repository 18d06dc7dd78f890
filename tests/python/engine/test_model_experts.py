"""Qwen3-MoE against transformers."""

import numpy as np
import pytest

import checkpoints
import torch
import trine
from checkpoints import load_oracle, oracle_logits, random_ids, relative_error
from model_kinds import SAMPLED, tokens, tokens_alone

SIZES = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
VARIANTS = {
    "plain": {},
    "normalised-bf16": {"norm_topk_prob": True, "storage": torch.bfloat16},
    "some-layers": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "window-bias": {"use_sliding_window": True, "sliding_window": 20, "attention_bias": True},
    "no-experts": {"num_experts": 0},
}


def write(folder, **settings):
    return checkpoints.write_dense(folder, "qwen3_moe", **SIZES | settings)


def check_logits(folder, device, oracle=None, **options):
    model, ids = trine.Model.load(folder, device=device, dtype="f32", **options), random_ids(70)
    expected = oracle_logits(oracle or load_oracle(folder), [ids])[0]
    assert relative_error(model.logits(ids), expected) < 1e-4
    return model._info


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits(variant, tmp_path, device):
    info = check_logits(write(tmp_path, **VARIANTS[variant]), device)
    assert info["parameters"] == sum(w.numel() for w in checkpoints.read_tensors(tmp_path).values())


def test_absent_keys_take_the_defaults_of_transformers(tmp_path, device):
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    write(tmp_path, hidden_size=16, num_key_value_heads=4, num_hidden_layers=1, **sizes)
    absent = [*sizes, "num_local_experts", "norm_topk_prob", "decoder_sparse_step"]
    absent += ["mlp_only_layers", "num_key_value_heads", "architectures", "rope_parameters"]
    checkpoints.edit_json(tmp_path / "config.json", **dict.fromkeys(absent))
    check_logits(tmp_path, device)


def test_published_configs_say_num_experts(tmp_path):
    checkpoints.edit_json(write(tmp_path) / "config.json", num_local_experts=None, num_experts=6)
    check_logits(tmp_path, "cpu")


def test_a_stack_is_ternary_if_all_its_matrices_are(tmp_path, device):
    write(tmp_path)
    # The first layer's experts are ternary. In the second, every stack has some that are not.
    checkpoints.round_to_ternary(tmp_path, ("0.mlp.experts", "experts.2.down", "up_proj"))
    assert check_logits(tmp_path, device)["ternary_parameters"] == 6 * 3 * 72 * 256


def test_quantize_rounds_the_experts_but_not_the_router(tmp_path, device):
    oracle = load_oracle(write(tmp_path))
    for name, weight in oracle.named_parameters():
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            group = 128 if weight.shape[-1] % 128 == 0 else None
            for matrix in weight.view(-1, *weight.shape[-2:]):
                packed = trine.IntWeight.quantize(matrix, bits=4, group=group)
                scales = packed.scale().reshape(len(matrix), -1, 1)
                values = packed.codes().reshape(*scales.shape[:2], -1) * scales
                matrix.copy_(torch.from_numpy(values).view_as(matrix))
    check_logits(tmp_path, device, oracle, quantize="int4")


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize(
    ("dtype", "chosen", "tolerance"),
    # In bf16 a near tie may choose another expert, so there a token takes them all.
    [("f32", 2, 1e-4), ("bf16", 6, 0.03)],
)
def test_generated_tokens(dtype, chosen, tolerance, batch, tmp_path, device):
    # The plain layer between the others is one that the GPU's persistent kernel takes.
    write(
        tmp_path,
        num_experts_per_tok=chosen,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        intermediate_size=256,
    )
    given = random_ids(batch, 9)
    answers = tokens(trine.Model.load(tmp_path, device=device, dtype=dtype), given)
    read = [prompt + answer[:-1] for prompt, answer in zip(given, answers, strict=True)]
    expected = oracle_logits(load_oracle(tmp_path), read)
    checkpoints.assert_likeliest(expected[:, 8:], answers, tolerance)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_text_is_the_same_alone_and_in_a_batch(quantize, tmp_path, device):
    write(tmp_path, moe_intermediate_size=128)
    model = trine.Model.load(tmp_path, device=device, quantize=quantize, batch_invariant=True)
    given = [random_ids(length) for length in range(1, 100, 5)]
    assert tokens(model, given, **SAMPLED) == tokens_alone(model, given, **SAMPLED)
    np.testing.assert_array_equal(model.logits(given[-1][:3]), model.logits(given[-1])[:3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok must be at most"),
        ({"num_local_experts": 5000}, "num_local_experts .*4096"),
        ({"num_local_experts": 4096, "num_hidden_layers": 1024}, r"mlp\.gate\.weight"),
        ({"moe_intermediate_size": 64}, r"experts\.0\.gate_proj\.weight"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "in a mixture of experts"),
    ],
)
def test_a_bad_config_is_refused(changes, message, tmp_path):
    checkpoints.edit_json(write(tmp_path, num_hidden_layers=1) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        trine.Model.load(tmp_path, device="cpu")
