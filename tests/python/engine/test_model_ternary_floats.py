"""Float checkpoints that are already ternary run on the ternary kernels, or say why they cannot."""

from pathlib import Path

import numpy as np
import pytest

import checkpoints
import torch
import trine
from checkpoints import VOCAB, load_oracle, oracle_logits, random_ids, relative_error

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
UP_PROJ = "model.layers.1.mlp.up_proj.weight"
BONSAI = {"family": "qwen3", "intermediate_size": 384, "storage": torch.float16}

# A model that loads as it should gives no warning.
pytestmark = pytest.mark.filterwarnings("error:.*mostly ternary")


def check(folder: Path, device: str, ternary: list[str], dtype: str = "f32") -> trine.Model:
    """The logits are those of transformers, and exactly these tensors became ternary."""
    model = trine.Model.load(folder, device=device, dtype=dtype)
    tensors = checkpoints.read_tensors(folder)
    assert model._info["ternary_parameters"] == sum(tensors[name].numel() for name in ternary)
    ids = random_ids(100)
    error = relative_error(model.logits(ids), oracle_logits(load_oracle(folder), [ids])[0])
    assert error < {"f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}[dtype]
    return model


def write_trilm(folder: Path, shards: int, **settings: object) -> list[str]:
    """Each shard of a layer had its own scale: columns in o_proj and down_proj, else rows."""
    checkpoints.write_dense(folder, storage=torch.float16, **settings)
    by_row = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    return checkpoints.round_to_ternary(folder, by_row, rows=shards) + checkpoints.round_to_ternary(
        folder, ("o_proj", "down_proj"), columns=shards
    )


def write_bonsai(folder: Path, **settings: object) -> list[str]:
    checkpoints.write_dense(folder, **BONSAI | settings)
    return checkpoints.round_to_ternary(folder, ("_proj", "embed_tokens", "lm_head"), group=128)


@pytest.mark.parametrize(
    ("shards", "settings"),
    [
        (1, {}),
        (2, {"intermediate_size": 384}),
        (2, {}),
        (6, {"hidden_size": 288, "num_attention_heads": 6, "intermediate_size": 600}),
        (3, {"attention_bias": True, "mlp_bias": True}),
    ],
    ids=["whole", "widths-of-64", "width-172", "widths-48-and-100", "uneven-with-biases"],
)
def test_trilm(shards: int, settings: dict, tmp_path: Path, device: str) -> None:
    check(tmp_path, device, write_trilm(tmp_path, shards, **settings))


@pytest.mark.parametrize("storage", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_bonsai(tied: bool, storage: torch.dtype, tmp_path: Path, device: str) -> None:
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    names = write_bonsai(tmp_path, tie_word_embeddings=tied, storage=storage, rope_parameters=yarn)
    assert (HEAD in names) != tied
    check(tmp_path, device, names)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("kind", ["trilm", "bonsai"])
def test_narrow_dtypes(kind: str, dtype: str, tmp_path: Path, device: str) -> None:
    names = write_trilm(tmp_path, 3) if kind == "trilm" else write_bonsai(tmp_path)
    check(tmp_path, device, names, dtype)


@pytest.mark.parametrize("same", [True, False], ids=["same", "different"])
def test_tied_head_that_is_stored_too(same: bool, tmp_path: Path, device: str) -> None:
    names = write_bonsai(tmp_path, tie_word_embeddings=True)
    alone = trine.Model.load(tmp_path, device=device, dtype="f32")._info["weight_bytes"]
    head = checkpoints.read_tensors(tmp_path)[EMBEDDING].clone()
    head[VOCAB - 1] *= 1 if same else -1
    checkpoints.edit_tensors(tmp_path, {HEAD: head})
    model = check(tmp_path, device, names if same else [*names, HEAD])
    assert (model._info["weight_bytes"] == alone) == same


def test_each_kind_of_matrix_in_one_projection(tmp_path: Path, device: str) -> None:
    checkpoints.write_dense(tmp_path, hidden_size=384, attention_bias=True)
    kinds = {
        "0.self_attn.q_proj": {"group": 128},
        "0.self_attn.k_proj": {"group": 192},
        "0.self_attn.v_proj": {"rows": 3},
        "1.self_attn.q_proj": {"columns": 5},
        "1.self_attn.v_proj": {},
        "0.mlp.gate_proj": {"columns": 4},
        "0.mlp.up_proj": {"columns": 5},
        "lm_head": {"columns": 5},
    }
    names = []
    for part, blocks in kinds.items():
        names += checkpoints.round_to_ternary(tmp_path, (part,), **blocks)
    check(tmp_path, device, names)


def nudge(weight: torch.Tensor, row: int, columns: slice, steps: int) -> None:
    """Moves the nonzero weights there away from zero, by so many steps of their type."""
    part = weight[row, columns]
    bits = part.view(torch.int32 if weight.dtype == torch.float32 else torch.int16)
    bits += (part != 0) * steps * (2**13 if weight.dtype == torch.float32 else 1)


@pytest.mark.parametrize("storage", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_magnitudes_a_step_apart_become_the_commoner(
    storage: torch.dtype, tmp_path: Path, device: str
) -> None:
    names = write_bonsai(tmp_path, tie_word_embeddings=True, storage=storage)
    exact = trine.Model.load(tmp_path, device=device)
    ids = list(range(VOCAB))
    expected, size = exact.logits(ids), exact._info["weight_bytes"]
    del exact
    tensors = checkpoints.read_tensors(tmp_path)
    for name in names:
        nudge(tensors[name], 0, slice(0, 8), 1)
        nudge(tensors[name], -1, slice(-40, None), -1)  # Most of one half of its group.
    checkpoints.edit_tensors(tmp_path, tensors)
    model = trine.Model.load(tmp_path, device=device)
    assert model._info["weight_bytes"] == size
    np.testing.assert_array_equal(model.logits(ids), expected)
    with pytest.raises(ValueError, match="not ternary"):
        trine.TernaryWeight.from_dense(tensors[UP_PROJ])


@pytest.mark.parametrize("row", [0, 200])
@pytest.mark.parametrize("name", [UP_PROJ, EMBEDDING])
def test_two_steps_keep_a_matrix_dense(name: str, row: int, tmp_path: Path, device: str) -> None:
    names = write_bonsai(tmp_path, tie_word_embeddings=True)
    weight = checkpoints.read_tensors(tmp_path)[name]
    weight[row, 255] = weight[row, 128:].abs().max()
    nudge(weight, row, slice(255, None), 2)
    checkpoints.edit_tensors(tmp_path, {name: weight})
    names.remove(name)
    with pytest.warns(UserWarning, match=rf"{name} .* stays dense: \[{row}, 255\] is") as caught:
        check(tmp_path, device, names)
    assert sum("ternary" in str(warning.message) for warning in caught) == 1


def test_groups_that_the_kernels_cannot_hold_stay_dense(tmp_path: Path, device: str) -> None:
    checkpoints.write_dense(tmp_path)
    checkpoints.round_to_ternary(tmp_path, ("up_proj",), group=32)
    checkpoints.round_to_ternary(tmp_path, ("down_proj",), group=128)  # 344 leaves a short group.
    with pytest.warns(UserWarning, match="mostly ternary|The same goes") as caught:
        check(tmp_path, device, [])
    lines = [str(warning.message) for warning in caught]
    assert len(lines) == 4
    assert "0.mlp.up_proj.weight is mostly ternary, but stays dense: [0, 3" in lines[0]
    assert "344 columns do not divide into groups of 64" in lines[1]
    assert "for 1 more" in lines[3]
