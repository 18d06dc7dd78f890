"""`quantize` rounds the dense matrices of a model as IntWeight.quantize does, and no others."""

import numpy as np
import pytest

import checkpoints
import torch
import trine
from checkpoints import load_oracle, oracle_logits, random_ids, relative_error
from gguf_files import convert

# The group for each width.
GROUPS = {256: 128, 192: 64, 96: 32, 48: 16, 344: None}


def rounded(weight, bits):
    packed = trine.IntWeight.quantize(weight.float(), bits=bits, group=GROUPS[weight.shape[1]])
    codes, scale = np.asarray(packed.codes()), np.asarray(packed.scale())
    groups = scale.reshape(len(weight), -1, 1)
    values = codes.reshape(*groups.shape[:2], -1) * groups
    return torch.from_numpy(values.reshape(weight.shape))


def check(source, folder, device, bits, dense):
    """The tensors of `folder` whose names have a part in `dense` are the ones to round."""
    model = trine.Model.load(source, device=device, dtype="f32", quantize=f"int{bits}")
    ids = random_ids(40)
    logits = model.logits(ids)
    oracle = load_oracle(folder)
    for name, weight in oracle.named_parameters():
        if weight.ndim == 2 and any(part in name for part in dense):
            weight.copy_(rounded(weight, bits))
    assert relative_error(logits, oracle_logits(oracle, [ids])[0]) < 1e-4
    return model._info


@pytest.mark.parametrize(
    ("bits", "hidden", "inner", "tied"),
    [(4, 256, 344, False), (8, 192, 344, True), (4, 96, 48, True), (8, 48, 256, False)],
)
def test_dense_checkpoints(bits, hidden, inner, tied, tmp_path, device):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 1}
    checkpoints.write_dense(tmp_path, tie_word_embeddings=tied, attention_bias=True, **sizes)
    info = check(tmp_path, tmp_path, device, bits, [""])
    assert info["parameters"] == sum(w.numel() for w in checkpoints.read_tensors(tmp_path).values())


def test_ternary_matrices_are_left_alone(tmp_path, device):
    checkpoints.write_dense(tmp_path, num_hidden_layers=1)
    checkpoints.round_to_ternary(tmp_path, ("_proj",))
    info = check(tmp_path, tmp_path, device, 4, ["embed_tokens", "lm_head"])
    assert info["ternary_parameters"] == (2 * 256 + 2 * 128 + 3 * 344) * 256


def test_only_the_floats_of_a_gguf_file(tmp_path, device):
    checkpoints.write_dense(tmp_path, num_hidden_layers=1)
    path, weights = convert(tmp_path, tmp_path / "a.gguf", {"attn_k": "Q8_0", "": "F16"})
    checkpoints.edit_tensors(tmp_path, {name: torch.from_numpy(w) for name, w in weights.items()})
    check(path, tmp_path, device, 4, ["embed", "head", "mlp", "q_proj", "v_proj", "o_proj"])


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    checkpoints.write_dense(tmp_path, num_hidden_layers=1)
    head = checkpoints.read_tensors(tmp_path)["lm_head.weight"]
    head[3, 5] = torch.inf
    checkpoints.edit_tensors(tmp_path, {"lm_head.weight": head})
    with pytest.raises(ValueError, match=r"lm_head\.weight .*inf"):
        trine.Model.load(tmp_path, device="cpu", quantize="int8")
