"""Each option of attention through Python. The C++ tests cover shapes and layouts in depth."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torch
import trine
from references import TOLERANCES, assert_attention, assert_paged, attend, error

HEADS, KV_HEADS, DIM, PAGE = 6, 2, 64, 16
OPTIONS = {
    "causal": {"causal": True},
    "full": {"causal": False},
    "scale": {"causal": True, "scale": 0.05},
    "window": {"causal": True, "window": 37},
    "window pair": {"causal": False, "window": (36, 0)},
    "softcap": {"causal": True, "softcap": 1.5},
    "sinks": {"causal": True, "sinks": [-2.0, 0.0, 1.0, 3.0, 5.0, 8.0]},
}
OPTIONS["all"] = {name: value for each in OPTIONS.values() for name, value in each.items()}

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def _seeded_on_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield
    trine.check(device)


@pytest.fixture(params=OPTIONS)
def options(request):
    given = OPTIONS[request.param].items()
    return {name: torch.tensor(value) if name == "sinks" else value for name, value in given}


def random_cache(lengths, dtype, dim=DIM):
    """k_cache, v_cache, page_table and seq_lens, with shuffled pages."""
    pages = len(lengths) * -(-max(lengths) // PAGE)
    k, v = torch.randn(2, pages, PAGE, KV_HEADS, dim, dtype=dtype)
    return k, v, torch.randperm(pages).view(len(lengths), -1), torch.tensor(lengths)


def random_batch(batch, queries, keys, dtype, dim=DIM):
    q = torch.randn(batch, queries, HEADS, dim, dtype=dtype)
    return q, *torch.randn(2, batch, keys, KV_HEADS, dim, dtype=dtype)


@each_dtype
def test_decode(dtype, options):
    arguments = torch.randn(4, HEADS, DIM, dtype=dtype), *random_cache([1500, 0, 1, 40], dtype)
    result = trine.paged_attention(*arguments, return_lse=True, **options)
    assert_paged(result, *arguments, **options)


@each_dtype
def test_decode_and_prefill_in_one_call(dtype, options):
    arguments = torch.randn(154, HEADS, DIM, dtype=dtype), *random_cache([470, 9, 200], dtype)
    starts = torch.tensor([0, 1, 1, 151])
    out, lse = trine.paged_attention(*arguments, q_starts=starts, return_lse=True, **options)
    assert out.dtype == dtype
    assert_paged((out, lse), *arguments, starts, **options)
    assert not out[151:].any()


@each_dtype
@pytest.mark.parametrize(("queries", "keys"), [(150, 200), (9, 5)])
def test_batched(dtype, options, queries, keys):
    q, k, v = random_batch(2, queries, keys, dtype)
    out, lse = trine.attention(q, k, v, return_lse=True, **options)
    for seq in range(2):
        assert_attention((out[seq], lse[seq]), attend(q[seq], k[seq], v[seq], **options))


@each_dtype
def test_packed(dtype, options):
    q, k, v = (x[0] for x in random_batch(1, 150, 400, dtype))
    q_starts, kv_starts = [0, 140, 141, 146], [0, 140, 390, 390]
    starts = {"q_starts": torch.tensor(q_starts), "kv_starts": torch.tensor(kv_starts).int()}
    out, lse = trine.attention(q, k, v, return_lse=True, **starts, **options)
    for seq in range(3):
        rows, keys = (slice(*each[seq : seq + 2]) for each in (q_starts, kv_starts))
        assert_attention((out[rows], lse[rows]), attend(q[rows], k[keys], v[keys], **options))
    assert not out[146:].any()


def test_out_takes_the_result_and_its_lse():
    q, k, v = random_batch(1, 20, 30, torch.float16)
    out, lse = torch.full_like(q, torch.nan), torch.full((1, HEADS, 20), torch.nan).mT
    result = trine.attention(q, k, v, return_lse=True, out=(out, lse))
    assert type(result) is tuple
    assert result[0] is out
    assert result[1] is lse
    assert_attention((out[0], lse[0]), attend(q[0], k[0], v[0], causal=False))
    assert torch.equal(trine.attention(q, k, v), out)


def test_options_may_be_numpy_scalars():
    arguments = random_batch(1, 20, 30, torch.float32)
    plain = {"causal": True, "scale": 0.25, "window": 5, "softcap": 2}
    scalars = {
        "causal": np.True_,
        "scale": np.float16(0.25),
        "window": np.int32(5),
        "softcap": ml_dtypes.bfloat16(2),
    }
    assert torch.equal(trine.attention(*arguments, **scalars), trine.attention(*arguments, **plain))


def test_a_window_may_be_any_size():
    arguments = random_batch(1, 20, 30, torch.float32)
    out = trine.attention(*arguments, causal=True, window=10**30)
    assert error(out, trine.attention(*arguments, causal=True)) < 1e-6


@each_dtype
def test_merge(dtype):
    q, k, v = random_batch(1, 5, 300, dtype)
    sinks = torch.randn(HEADS) + 4
    parts = [
        trine.attention(q, k[:, a:b], v[:, a:b], sinks=None if a else sinks, return_lse=True)
        for a, b in itertools.pairwise([0, 7, 7, 300])
    ]
    outs, lses = zip(*parts, strict=True)
    out, lse = trine.merge_attention(outs, lses)
    assert out.dtype == dtype
    assert_attention((out[0], lse[0]), attend(q[0], k[0], v[0], causal=False, sinks=sinks))
    given = torch.full_like(out, torch.nan), torch.full_like(lse, torch.nan)
    assert trine.merge_attention(list(outs), list(lses), out=given)[0] is given[0]
    assert torch.equal(given[0], out)
    assert torch.equal(given[1], lse)


def test_merge_takes_32_parts():
    outs = list(torch.arange(32.0).view(32, 1))
    out, lse = trine.merge_attention(outs, [torch.zeros(())] * 32)
    assert (out.item(), lse.item()) == pytest.approx((15.5, np.log(32)))


@each_dtype
def test_batch_invariant(dtype):
    q = torch.randn(33, HEADS, DIM, dtype=dtype)
    k, v, table, _ = random_cache([3000], dtype)
    lengths = torch.randint(1, 3000, (33,))
    lengths[-1] = 3000
    together = trine.paged_attention(q, k, v, table.expand(33, -1), lengths, batch_invariant=True)
    alone = trine.paged_attention(q[-1:], k, v, table, lengths[-1:], batch_invariant=True)
    assert torch.equal(alone, together[-1:])


# Powers of two, so that dividing and multiplying by the inverse round alike.
SCALES = {
    "number": lambda: (2**-8, 2),
    "numpy scalar": lambda: (np.float32(2**-8), np.int64(2)),
    "array": lambda: (torch.tensor(2**-8), torch.tensor([2.0, 2**-4])),
}


@each_dtype
@pytest.mark.parametrize("kind", SCALES)
def test_fp8_cache(dtype, kind):
    k_scale, v_scale = SCALES[kind]()
    k, v = torch.randn(2, 20 * PAGE, KV_HEADS, DIM, dtype=dtype)
    caches = torch.zeros(2, 20, PAGE, KV_HEADS, DIM, dtype=torch.uint8).view(torch.float8_e4m3fn)
    trine.cache_write(k, v, *caches, torch.arange(len(k)), k_scale=k_scale, v_scale=v_scale)
    held = []
    for rows, cache, scale in zip((k, v), caches, (k_scale, v_scale), strict=True):
        per_head = torch.as_tensor(scale).float().view(-1, 1)
        stored = (rows / per_head).clamp(-448, 448).to(cache.dtype)
        assert torch.equal(cache.float().flatten(0, 1), stored.float())
        held.append(cache.float() * per_head)
    assert caches[0].float().max() == 448

    q = torch.randn(101, HEADS, DIM, dtype=dtype)
    indices = torch.randperm(20).view(2, 10), torch.tensor([155, 130])
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    for rows, starts in ((q[:2], None), (q, torch.tensor([0, 1, 101]))):
        result = trine.paged_attention(
            rows, *caches, *indices, q_starts=starts, return_lse=True, **scales
        )
        assert_paged(result, rows, *held, *indices, starts)


@each_dtype
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("work", ["decode", "causal"])
def test_error_is_at_most_twice_pytorchs(dtype, dim, work):
    causal = work == "causal"
    if causal:
        q, k, v = random_batch(2, 512, 512, dtype, dim)
        ours = trine.attention(q, k, v, causal=True)
    else:
        q = torch.randn(16, 1, HEADS, dim, dtype=dtype)
        *caches, table, lengths = random_cache([1024] * 16, dtype, dim)
        k, v = (cache[table].flatten(1, 2) for cache in caches)
        ours = trine.paged_attention(q[:, 0], *caches, table, lengths)[:, None]
    by_head = (x.transpose(1, 2).repeat_interleave(HEADS // x.shape[2], 1) for x in (q, k, v))
    # Its fused kernels only: the fallback computes in f32 whatever the dtype.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        theirs = scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)
    exact = torch.stack([attend(*seq, causal=causal)[0] for seq in zip(q, k, v, strict=True)])
    mine, other = error(ours, exact), error(theirs, exact)
    assert mine <= 2 * other, f"trine is off by {mine:.2e} and PyTorch by {other:.2e}"
