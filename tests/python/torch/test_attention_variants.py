"""Trees, ALiBi, windows that look ahead and latent attention: eager, compiled and in training."""

import pytest

import torch
import trine
from references import TOLERANCES, assert_attention, assert_paged, attend, error

each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def _seeded_on_device(compiling, device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def prepared(function, compiled):
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function


@each_mode
def test_each_path_of_a_tree_is_a_causal_sequence(compiled):
    tree = torch.tensor([-1, 0, 0, 2, -1, 1, 3], dtype=torch.int32)
    q, (k, v) = torch.randn(7, 4, 32), torch.randn(2, 1, 67, 2, 32)
    cache = k, v, torch.tensor([[0]]), torch.tensor([67])
    starts = torch.tensor([0, 7])
    call = prepared(trine.paged_attention, compiled)
    out, lse = call(q, *cache, q_starts=starts, tree=tree, return_lse=True)
    assert_paged((out, lse), q, *cache, starts, tree=tree)
    for path in [0, 1, 5], [0, 2, 3, 6], [4]:
        keys = [*range(60), *(60 + node for node in path)]
        expected = attend(q[path], k[0, keys], v[0, keys], causal=True)
        assert_attention((out[path], lse[path]), expected)


@each_mode
def test_latent_attention_reads_v_from_the_keys(compiled):
    def step(q, latent, rotary, cache, slots, table, lengths):
        trine.cache_write(latent, rotary, cache[..., :512], cache[..., 512:], slots)
        return trine.paged_attention(q, cache, cache[..., :512], table, lengths, return_lse=True)

    cache = torch.zeros(4, 16, 1, 576, dtype=torch.bfloat16)
    q, latent, rotary = (
        torch.randn(shape, dtype=cache.dtype) for shape in [(2, 16, 576), (64, 1, 512), (64, 1, 64)]
    )
    indices = torch.tensor([[3, 1], [0, 2]]), torch.tensor([20, 32])
    result = prepared(step, compiled)(q, latent, rotary, cache, torch.arange(64), *indices)
    assert torch.equal(cache.flatten(0, 1), torch.cat([latent, rotary], -1))
    assert_paged(result, q, cache, cache[..., :512], *indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_latent_decode_and_prefill_share_a_batch(dtype, batch_invariant):
    cache = torch.randn(3 * 90, 16, 1, 576).to(dtype)
    q = torch.randn(12, 20, 576, dtype=torch.bfloat16)
    indices = torch.randperm(3 * 90).view(3, 90), torch.tensor([1430, 75, 600])
    starts = torch.tensor([0, 1, 11, 12])
    options = {"q_starts": starts, "batch_invariant": batch_invariant, "return_lse": True}
    result = trine.paged_attention(q, cache, cache[..., :512], *indices, **options)
    assert_paged(result, q, cache, cache[..., :512], *indices, starts)


@each_mode
def test_a_step_as_vllm_passes_it(compiled, device):
    def step(q, k, v, cache, slots, table, lengths, one):
        caches = cache.transpose(1, 2).split(64, -1)
        trine.cache_write(k, v, *caches, slots, k_scale=one, v_scale=one, padded=True)
        return trine.paged_attention(q, *caches, table, lengths, k_scale=one, v_scale=one)

    cache = torch.zeros(2, 2, 16, 2 * 64)
    q, (k, v) = torch.randn(1, 4, 64), torch.randn(2, 24, 2, 64)
    indices = torch.arange(20), torch.tensor([[0, 1]]), torch.tensor([20])
    call = prepared(step, compiled)

    def with_a_bad_scale():
        call(q, k, v, cache, *indices, torch.tensor(0.5))
        trine.check(device=device)

    value = r", got 0\.5" if device == "cpu" else ""  # The host never reads a GPU's scales.
    with pytest.raises(ValueError, match=r"cache_write: k_scale .* must be 1" + value):
        with_a_bad_scale()
    assert not cache.any()
    out = call(q, k, v, cache, *indices, torch.tensor(1.0))
    assert error(out, attend(q, k[:20], v[:20], causal=True)[0]) < TOLERANCES[out.dtype]
    assert not cache[1, :, 4:].any()


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim", "options"),
    [
        (150, 200, 64, 64, {"causal": False, "window": (20, 7)}),
        (200, 190, 46, 46, {"causal": False, "window": (0, 130)}),
        (140, 140, 32, 32, {"causal": False, "window": (-1, 3), "alibi": True}),
        (140, 300, 32, 32, {"causal": False, "window": (9, -1)}),
        (100, 260, 32, 32, {"causal": True, "alibi": True, "softcap": 3.0}),
        (130, 125, 32, 32, {"causal": False, "alibi": True}),
        (130, 130, 192, 128, {"causal": True}),
        (130, 130, 20, 150, {"causal": True, "window": (40, 40)}),
        (130, 130, 128, 64, {"causal": True, "alibi": True}),
        (70, 90, 100, 300, {"causal": False, "window": (30, 9), "alibi": True}),
        (40, 140, 576, 512, {"causal": True}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_and_gradients_match_float64(queries, keys, dim, value_dim, options, dtype):
    options = dict(options)
    if options.pop("alibi", False):
        options["alibi_slopes"] = 0.5 ** torch.arange(1.0, 9, 2)
    shapes = (queries, 4, dim), (keys, 2, dim), (keys, 2, value_dim)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    exact = [one.detach().double().requires_grad_() for one in inputs]
    out, lse = trine.attention(*(x[None] for x in inputs), return_lse=True, **options)
    expected = attend(*exact, **options)
    assert_attention((out[0].detach(), lse[0].detach()), [x.detach() for x in expected])
    gradient = torch.randn_like(out[0])
    for actual, reference in zip(
        torch.autograd.grad(out[0], inputs, gradient),
        torch.autograd.grad(expected[0], exact, gradient.double()),
        strict=True,
    ):
        assert error(actual, reference) < TOLERANCES[dtype]


def test_the_backward_pass_compiles():
    def loss(q, k, v, slopes):
        return trine.attention(q, k, v, window=(3, 2), alibi_slopes=slopes).square().sum()

    inputs = [torch.randn(1, 9, 2, dim, requires_grad=True) for dim in (16, 16, 24)]
    slopes = torch.tensor([0.5, 0.1])
    eager, compiled = (
        torch.autograd.grad(prepared(loss, mode)(*inputs, slopes), inputs) for mode in (False, True)
    )
    torch.testing.assert_close(compiled, eager)


def test_slopes_that_need_a_gradient_are_refused():
    q = torch.randn(1, 3, 1, 8)
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes"):
        trine.attention(q, q, q, alibi_slopes=torch.ones(1, requires_grad=True))
