"""The ops through Python. The C++ tests cover their shapes and layouts on every target."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import torch
import trine
from references import TOLERANCES, error
from trine import TernaryWeight


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def golden(device):
    return load_file(Path(__file__).parents[2] / "data" / "golden.safetensors", device=device)


def test_golden_cache_write_and_paged_attention(golden):
    stored = [torch.zeros_like(golden["paged.k_cache"]) for _ in "kv"]
    caches = [cache.permute(0, 3, 1, 2) for cache in stored]
    trine.cache_write(golden["paged.key"], golden["paged.value"], *caches, golden["paged.slots"])
    assert torch.equal(stored[0], golden["paged.k_cache"])
    assert torch.equal(stored[1], golden["paged.v_cache"])
    indices = golden["paged.page_table"], golden["paged.seq_lens"]
    out = trine.paged_attention(golden["paged.q"], *caches, *indices)
    assert error(out, golden["paged.out"]) < 1e-5


def test_golden_causal_attention(golden):
    out = trine.attention(*(golden[f"causal.{name}"] for name in "qkv"), causal=True)
    assert error(out, golden["causal.out"]) < 1e-5


def test_golden_ternary_linear(golden):
    w = TernaryWeight.from_packed(golden["bit_linear.packed"], "row2", golden["bit_linear.scale"])
    assert error(trine.ternary_linear(golden["bit_linear.x"], w), golden["bit_linear.out"]) < 1e-5


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("scale_shape", [(), (40,), (40, 3)])
def test_ternary_weight_and_linear(device, dtype, scale_shape):
    trits = torch.randint(-1, 2, (40, 192), dtype=torch.int8, device=device)
    scale = torch.rand(scale_shape, device=device) + 0.5
    per_group = scale.expand(40)[:, None] if len(scale_shape) < 2 else scale
    dense = trits * per_group.repeat_interleave(192 // per_group.shape[1], 1)
    x, bias = torch.randn(2, 5, 192, device=device).to(dtype), torch.randn(40, device=device)
    direct = TernaryWeight.from_trits(trits, scale)
    repacked = [
        TernaryWeight.from_packed(direct.to_packed(name), name, direct.scale()).to(device)
        for name in ("row2", "hf")
    ]
    for w in (direct, TernaryWeight.from_dense(dense), direct.to("cpu").to(device), *repacked):
        assert (w.shape, w.device) == ((40, 192), str(x.device))
        np.testing.assert_array_equal(w.trits(), trits.cpu().numpy())
        np.testing.assert_array_equal(w.scale(), scale.cpu().numpy(), strict=True)
        y = trine.ternary_linear(x, w, bias=bias)
        assert y.dtype == dtype
        assert error(y, x.double() @ dense.double().T + bias) < TOLERANCES[dtype]


def test_quantize_and_int8_activations_follow_bitnet(device):
    matrix, x = torch.randn(33, 100, device=device), torch.randn(7, 100, device=device).half()
    mean = matrix.abs().mean()
    factor = torch.tensor(127.0) / x.float().abs().amax(-1, keepdim=True)
    sums = (x * factor).round().double() @ (matrix / mean).round().clamp(-1, 1).double().T
    out = torch.full((7, 33), torch.nan, device=device)
    assert (
        trine.ternary_linear(x, TernaryWeight.quantize(matrix), activations="int8", out=out) is out
    )
    assert error(out, sums * mean / factor) < 1e-6


def test_weights_take_two_bits_each():
    w = TernaryWeight.from_trits(np.ones((256, 1024), np.int8))
    assert w.nbytes == 256 * 1024 // 4 + 256 * 4


Q = np.ones((1, 2, 4, 8), np.float32)
W = TernaryWeight.from_trits(np.ones((3, 8), np.int8))


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: trine.attention(Q[0], Q, Q), ValueError, r"attention: q must be .*\[2, 4, 8\]"),
        (lambda: trine.attention(Q, Q[:, :, :3], Q[:, :, :3]), ValueError, "got 4 and 3"),
        (lambda: trine.attention(Q, Q, Q.astype("f2")), TypeError, "v must be f32, got f16"),
        (lambda: trine.attention(Q, Q.astype("f8"), Q), TypeError, "k has the dtype float64"),
        (lambda: trine.attention(Q, Q.astype(">f4"), Q), TypeError, "k has the dtype >f4"),
        (
            lambda: trine.attention(torch.ones(1).double(), Q, Q),
            TypeError,
            "q has the dtype float64",
        ),
        (lambda: trine.attention(Q, [1.0], Q), TypeError, "k must be an array .* got list"),
        (lambda: trine.attention(None, Q, Q), TypeError, "q must be an array .* got NoneType"),
        (lambda: trine.attention(Q, Q, Q, out=Q), ValueError, "out must not overlap q"),
        (
            lambda: trine.ternary_linear(Q[..., :7], W),
            ValueError,
            r"K = 8, got shape \[1, 2, 4, 7\]",
        ),
        (lambda: trine.ternary_linear(Q, Q), TypeError, "w must be a TernaryWeight"),
        (lambda: trine.ternary_linear(Q, W, activations="int4"), ValueError, "got 'int4'"),
        (lambda: TernaryWeight.from_packed(np.ones((1, 1), "u1"), "gguf"), ValueError, "gguf"),
        (lambda: TernaryWeight(Q), TypeError, "from_trits"),
        (lambda: W.to("tpu"), ValueError, "got 'tpu'"),
        (lambda: W.to("cuda:99"), RuntimeError, "cannot use cuda:99"),
    ],
)
def test_errors_name_the_cause(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


def test_arrays_on_another_device_are_refused(gpu):
    q = torch.from_numpy(Q).to(gpu)
    with pytest.raises(ValueError, match="k must be on cuda:0, got cpu"):
        trine.attention(q, Q, q)
    with pytest.raises(ValueError, match="weight must be on cuda:0, got cpu"):
        trine.ternary_linear(q, W)


def test_a_bad_slot_is_reported_once(device):
    rows, caches = torch.ones(1, 1, 8, device=device), torch.zeros(2, 2, 4, 1, 8, device=device)

    def write():
        trine.cache_write(rows, rows, *caches, torch.tensor([8], device=device))
        trine.check(device)

    with pytest.raises(ValueError, match="cache_write: slots"):
        write()
    trine.check(device)
    assert not caches.any()
