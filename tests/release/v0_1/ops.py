"""The ops of version 0.1 on NumPy arrays, against NumPy in float64. Frozen: see README.md."""

import math

import ml_dtypes
import numpy as np

import trine
from trine import TernaryWeight

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, dtype=np.float32)


def close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)


def attend(q, k, v, causal=False, scale=0.25, window=math.inf, softcap=None, sinks=-np.inf):
    """The result and the log-sum-exp of one sequence, with two query heads to a KV head."""
    k, v = (np.repeat(x.astype(np.float64), 2, axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->qhk", q, k) * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    age = np.arange(len(k) - len(q), len(k))[:, None, None] - np.arange(len(k))
    weights = np.exp(scores) * ((age >= 0) & (age < window) if causal else 1)
    total = weights.sum(-1) + np.exp(sinks)
    return np.einsum("qhk,khd->qhd", weights / total[..., None], v), np.log(total)


def attention():
    q, k, v = normal(3, 4, 16), normal(6, 2, 16), normal(6, 2, 16)
    close(trine.attention(q[None], k[None], v[None])[0], attend(q, k, v)[0])

    softmax = {"causal": True, "scale": 0.3, "window": 4, "softcap": 2.0, "sinks": normal(4)}
    out, lse = np.empty_like(q), np.empty((3, 4), np.float32)
    common = {"q_starts": np.array([0, 3]), "batch_invariant": True, "return_lse": True}
    trine.attention(q=q, k=k, v=v, kv_starts=np.array([0, 6]), out=(out, lse), **softmax, **common)
    for actual, expected in zip((out, lse), attend(q, k, v, **softmax), strict=True):
        close(actual, expected)

    parts = [
        trine.attention(q[None], k[None, keys], v[None, keys], return_lse=True)
        for keys in (slice(2), slice(2, 6))
    ]
    outs, lses = zip(*parts, strict=True)
    close(trine.merge_attention(outs, lses)[0][0], attend(q, k, v)[0])
    trine.merge_attention(outs=outs, lses=lses, out=(out[None], lse[None]))
    close(lse, attend(q, k, v)[1])

    # The six tokens fill page 2 and half of page 0.
    slots, table, lengths = np.array([8, 9, 10, 11, 0, 1]), np.array([[2, 0]]), np.array([6])
    k_cache, v_cache = np.zeros((2, 3, 4, 2, 16), np.float32)
    trine.cache_write(k, v, k_cache, v_cache, slots)
    close(k_cache[2], k[:4])
    close(trine.paged_attention(q[:1], k_cache, v_cache, table, lengths), attend(q[:1], k, v)[0])

    fp8 = ml_dtypes.float8_e4m3fn
    cache = {name: np.zeros((3, 4, 2, 16), fp8) for name in ("k_cache", "v_cache")}
    cache |= {"k_scale": 0.5, "v_scale": np.array([2, 2], np.float32)}
    trine.cache_write(k=k, v=v, slots=slots, **cache)
    trine.paged_attention(
        q=q, page_table=table, seq_lens=lengths, out=(out, lse), **cache, **softmax, **common
    )
    k, v = ((x / scale).astype(fp8).astype(np.float32) * scale for x, scale in [(k, 0.5), (v, 2)])
    for actual, expected in zip((out, lse), attend(q, k, v, **softmax), strict=True):
        close(actual, expected)
    trine.check("cpu")
    trine.check(device="cpu")


def ternary():
    trits = random.integers(-1, 2, (8, 128), dtype=np.int8)
    x, bias, scale = normal(3, 128), normal(8), np.abs(normal(8, 2))
    dense = trits * np.repeat(scale, 64, axis=1)
    w = TernaryWeight.from_trits(trits=trits, scale=scale)
    assert (w.shape, w.device, w.to("cpu").device) == ((8, 128), "cpu", "cpu")
    assert w.nbytes >= 8 * 128 // 4
    for same in (
        w.to(device="cpu"),
        TernaryWeight.from_packed(w.to_packed("row2"), "row2", scale),
        TernaryWeight.from_packed(data=w.to_packed(format="hf"), format="hf", scale=scale),
        TernaryWeight.from_dense(matrix=dense),
    ):
        close(same.trits(), trits)
        close(same.scale(), scale)
    close(trine.ternary_linear(x, TernaryWeight.from_trits(trits)), x.astype(float) @ trits.T)

    rounded, mean = TernaryWeight.quantize(matrix=x), np.abs(x).mean()
    close(rounded.scale(), mean)
    close(rounded.trits(), np.round(x / mean).clip(-1, 1))

    out, step = np.empty((3, 8), np.float32), np.abs(x).max(-1, keepdims=True) / 127
    for activations, inputs in [("float", x), ("int8", np.round(x / step) * step)]:
        trine.ternary_linear(x=x, w=w, bias=bias, activations=activations, out=out)
        close(out, inputs.astype(float) @ dense.T + bias)


def operators(x, y):
    """This runs on traced values and on NumPy arrays alike."""
    return (
        (+x + y) * (-x - y) / y + abs(x) ** y,
        (1 + x) * (2 - x) + 3 * (4 / y) + 2**x,
        *(test * x for test in (x < y, x <= y, x > y, x >= y, x == y, x != y)),
        x.astype(np.float16).astype(dtype=np.float32),
        *(x.sum(), x.mean(0), x.max(-1), x.min((0, 1))),
        *(reduce(axis=1, keepdims=True) for reduce in (x.sum, x.mean, x.max, x.min)),
    )


def fused():
    x, y = normal(3, 5), np.abs(normal(3, 5)) + 0.5
    x[0] = y[0]
    expected = operators(x.astype(float), y.astype(float))
    for pair in zip(trine.fuse(function=operators)(x, y), expected, strict=True):
        close(*pair)

    @trine.fuse
    def functions(x, y, *, gain=2.0):
        return (
            *(f(x=y) for f in (trine.exp, trine.log, trine.sqrt, trine.rsqrt)),
            *(f(x=x) for f in (trine.tanh, trine.sigmoid, trine.erf)),
            *(f(a=x, b=y) for f in (trine.maximum, trine.minimum)),
            trine.where(condition=x > 0, a=x * gain, b=0) + trine.where(x < 0, 1, 0),
            x.astype("bf16").astype("f16").astype("f32"),
            x - x.max(-1, True),
        )

    expected = (
        *(np.exp(y), np.log(y), np.sqrt(y), y**-0.5),
        *(np.tanh(x), 1 / (1 + np.exp(-x)), np.vectorize(math.erf)(x)),
        *(np.maximum(x, y), np.minimum(x, y)),
        np.where(x > 0, 3 * x, 1),
        x.astype(ml_dtypes.bfloat16).astype(float),
        x - x.max(-1, keepdims=True),
    )
    for pair in zip(functions(x, y=y, gain=3), expected, strict=True):
        close(*pair)
    assert functions.explain(x, y).strip()

    out = tuple(np.empty((4, 3, 5), np.float32))
    trine.add(a=x, b=y, out=out[0])
    close(out[0], x + y)
    close(trine.add(x, 1), x + 1)
    loss = np.empty((), np.float32)
    trine.tanh_l1(x=x, target=y, out=(*out[:2], loss))
    close(np.stack(out[:2]), [np.tanh(x), np.tanh(x) - y])
    close(loss, np.abs(np.tanh(x) - y).sum())
    g = np.array([3], np.float32)
    close(trine.lsgan(x, y, g)[0], (x - 1) ** 2)
    trine.lsgan(a=x, b=y, g=g, label=0.5, out=out)
    close(np.stack(out), [(x - 0.5) ** 2, (y - 0.5) ** 2, (x - 0.5) / 5, (y - 0.5) / 5])


def errors():
    w = TernaryWeight.from_trits(np.ones((2, 4), np.int8))
    np.testing.assert_raises(ValueError, trine.ternary_linear, normal(5), w)
    np.testing.assert_raises(TypeError, trine.ternary_linear, np.ones(4, np.int32), w)


assert isinstance(trine.__version__, str)
attention()
ternary()
fused()
errors()
