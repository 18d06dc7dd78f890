"""What attention says about wrong arguments, and what the other ops say about fp8."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import torch
import trine
from trine import TernaryWeight

Q = np.ones((1, 2, 4, 8), np.float32)
LSE = np.zeros((1, 2, 4), np.float32)
FP8 = Q.astype(ml_dtypes.float8_e4m3fn)
STARTS = np.array([0, 2])
OPS = {
    "attention": partial(trine.attention, q=Q, k=Q, v=Q),
    "paged_attention": partial(
        trine.paged_attention,
        q=Q[:, 0],
        k_cache=FP8,
        v_cache=FP8,
        page_table=np.array([[0]]),
        seq_lens=np.array([2]),
    ),
    "cache_write": partial(
        trine.cache_write,
        k=Q[0],
        v=Q[0],
        k_cache=FP8.copy(),
        v_cache=FP8.copy(),
        slots=np.arange(2),
    ),
    "merge_attention": partial(trine.merge_attention, outs=[Q, Q], lses=[LSE, LSE]),
}


def assert_refused(op, arguments, kind, text):
    with pytest.raises(kind, match=f"^{op}: .*{text}"):
        OPS[op](**arguments)


@pytest.mark.parametrize("op", ["attention", "paged_attention"])
@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"causal": "no"}, TypeError, "causal must be a bool, got str"),
        ({"return_lse": None}, TypeError, "return_lse must be a bool, got NoneType"),
        ({"batch_invariant": LSE}, TypeError, "batch_invariant must be a bool, got .*ndarray"),
        ({"scale": "1"}, TypeError, "scale must be a number or None, got str"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number or None, got torch.Tensor"),
        ({"softcap": True}, TypeError, "softcap must be a number or None, got bool"),
        ({"softcap": 0}, ValueError, "softcap must be positive and finite, got 0"),
        ({"window": 4.0}, TypeError, "window must be an integer or None, got float"),
        ({"window": (4.0, 0)}, TypeError, "window must be an integer or None, got float"),
        ({"window": (4, 0, 0)}, ValueError, r"a number or \(back, ahead\), got 3 items"),
        ({"window": (-2, 0)}, ValueError, r"-1 for no limit, got \(-2, 0\)"),
        ({"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be an array"),
        ({"window": 0}, ValueError, "window must be at least 1, got 0"),
        ({"window": 4, "causal": False}, ValueError, "causal must be true"),
        ({"sinks": [0.0] * 4}, TypeError, "sinks must be an array with DLPack, got list"),
        ({"sinks": LSE}, ValueError, r"sinks must be \[heads\] = \[4\]"),
        ({"q_starts": [0, 1]}, TypeError, "q_starts must be an array with DLPack, got list"),
        ({"out": (Q, LSE)}, TypeError, "out must be an array with DLPack, got tuple"),
        ({"out": Q, "return_lse": True}, TypeError, r"out must be a tuple \(out, lse\)"),
        ({"out": (Q,), "return_lse": True}, ValueError, "out must be a tuple .* length of 1"),
        ({"q": np.float32(1), "return_lse": True}, ValueError, r"q must be .* got shape \[\]"),
        ({"q": FP8}, TypeError, "q must be f32, f16 or bf16, got fp8 e4m3"),
    ],
)
def test_wrong_options(op, arguments, kind, text):
    assert_refused(op, arguments, kind, text)


@pytest.mark.parametrize("op", ["cache_write", "paged_attention"])
@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"k_scale": None}, TypeError, "k_scale must be a number or an array, got NoneType"),
        ({"v_scale": [1.0]}, TypeError, "v_scale must be a number or an array, got list"),
        ({"k_scale": -1}, ValueError, "k_scale must be positive and finite, got -1"),
        ({"k_scale": np.ones(4, np.float16)}, TypeError, "k_scale must be f32, got f16"),
        ({"v_scale": np.ones(3, np.float32)}, ValueError, r"v_scale must be \[\] or \[kv_heads\]"),
        ({"k_cache": Q, "v_cache": Q, "k_scale": 2}, ValueError, "k_scale is only for an fp8"),
        ({"v_cache": Q}, TypeError, "v_cache must be fp8 e4m3, got f32"),
    ],
)
def test_wrong_caches_and_scales(op, arguments, kind, text):
    assert_refused(op, arguments, kind, text)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"outs": Q}, TypeError, "outs must be a list of arrays, got .*ndarray"),
        ({"lses": None}, TypeError, "lses must be a list of arrays, got NoneType"),
        ({"outs": [Q, None]}, TypeError, r"outs\[1\] must be an array with DLPack"),
        ({"outs": [Q, FP8]}, TypeError, r"outs\[1\] must be f32, f16 or bf16"),
        ({"outs": [], "lses": []}, ValueError, "outs must hold at least one"),
        ({"outs": [Q] * 33, "lses": [LSE] * 33}, ValueError, "from 1 to 32 results, got 33"),
        ({"lses": [LSE]}, ValueError, "one for each of the 2 outs, got 1"),
        ({"lses": [LSE, Q]}, ValueError, r"lses\[1\] must be the shape"),
        ({"out": Q.copy()}, TypeError, r"out must be a tuple \(out, lse\)"),
        ({"out": (Q.copy(), LSE)}, ValueError, r"lse must not overlap lses\[0\]"),
    ],
)
def test_wrong_merges(arguments, kind, text):
    assert_refused("merge_attention", arguments, kind, text)


def test_a_packed_batch_needs_both_offsets_and_no_batch_axis():
    assert_refused("attention", {"q_starts": STARTS}, ValueError, "got only q_starts")
    assert_refused(
        "attention", {"q_starts": STARTS, "kv_starts": STARTS}, ValueError, "q must be packed"
    )


@pytest.mark.parametrize("name", ["float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_other_kinds_of_fp8_are_refused(name):
    for cache in (Q.astype(getattr(ml_dtypes, name)), torch.tensor(Q).to(getattr(torch, name))):
        text = f"k_cache has the dtype {name}, .* float8_e4m3fn"
        assert_refused("cache_write", {"k_cache": cache}, TypeError, text)


@pytest.mark.parametrize(
    "x", [FP8, torch.tensor(Q).to(torch.float8_e4m3fn)], ids=["numpy", "torch"]
)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: trine.attention(Q, x, x),
        lambda x: trine.attention(Q, Q, Q, out=x),
        lambda x: OPS["cache_write"](k=x[0], v=x[0]),
        lambda x: trine.add(x, x),
        lambda x: trine.add(Q, Q, out=x),
        lambda x: trine.fuse(lambda y: y.astype(x.dtype))(Q),
        lambda x: trine.ternary_linear(x, TernaryWeight.quantize(Q[0, 0])),
        lambda x: TernaryWeight.quantize(x[0, 0]),
        lambda x: TernaryWeight.from_dense(x[0, 0]),
        lambda x: TernaryWeight.from_trits(np.ones((8, 8), np.int8), x[0, 0, 0]),
    ],
)
def test_only_a_cache_may_be_fp8(call, x):
    with pytest.raises(TypeError, match=r"fp8 e4m3|float8_e4m3fn"):
        call(x)
