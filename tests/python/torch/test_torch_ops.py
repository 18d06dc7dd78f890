"""The cache, attention and ternary ops as PyTorch sees them: checked, compiled and captured."""

import copy
import pickle
import subprocess
import sys

import pytest
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torch
import trine
import trine.torch
from references import assert_attention, assert_paged, attend, error


def cache_inputs(device, dtype=torch.float32):
    """Two sequences of 20 and 3 tokens, and a cache whose K and V share one buffer."""
    torch.manual_seed(0)
    k, v = torch.randn(2, 23, 2, 64, device=device)
    cache = torch.zeros(4, 2, 16, 2, 64, device=device).to(dtype)
    slots = torch.tensor([*range(48, 64), *range(16, 20), 0, 1, 2], device=device)
    table = torch.tensor([[3, 1], [0, 2]], device=device)
    q = torch.randn(2, 4, 64, device=device)
    return q, k.clone(), v.clone(), cache, slots, table, torch.tensor([20, 3], device=device)


def decode_step(q, k, v, cache, slots, table, lengths):
    trine.cache_write(k, v, cache[:, 0], cache[:, 1], slots)
    return trine.paged_attention(q, cache[:, 0], cache[:, 1], table, lengths, return_lse=True)


def assert_decoded(result, q, k, v, cache, slots, table, lengths):
    assert torch.equal(cache[:, 0].flatten(0, 1)[slots], k)
    assert torch.equal(cache[:, 1].flatten(0, 1)[slots], v)
    assert_paged(result, q, cache[:, 0], cache[:, 1], table, lengths)


def ternary_inputs(device):
    torch.manual_seed(0)
    trits = torch.randint(-1, 2, (70, 128), dtype=torch.int8, device=device)
    scale = torch.rand(70, 2, device=device) + 0.5
    dense = trits.double() * scale.repeat_interleave(64, 1)
    x, bias = torch.randn(2, 3, 128, device=device), torch.randn(70, device=device)
    return x, trine.TernaryWeight.from_trits(trits, scale), bias, dense


def op_arguments(device):
    q, k, v, cache, slots, table, lengths = cache_inputs(device)
    caches = cache[:, 0].normal_().clone(), cache[:, 1].normal_().clone()
    scales = 1.0, None, 1.0, None
    softmax = True, 0.2, 7, None, 30.0, None, torch.randn(4, device=device), False
    paged = q, *caches, table, lengths, None, None, *scales, *softmax
    starts = torch.tensor([0, 1, 2], device=device), torch.tensor([0, 20, 23], device=device)
    x, w, bias, dense = ternary_inputs(device)
    trainable = x.requires_grad_(), *w._torch_tiles(), bias.requires_grad_()
    return {
        "cache_write": (k, v, *caches, slots, *scales, False),
        "paged_attention": (*paged, False, torch.float32),
        "paged_attention with lse": (*paged, True, torch.float32),
        "attention": (q[None], k[None], v[None], None, None, *softmax, True, torch.float32),
        "attention packed": (q, k, v, *starts, *softmax, False, torch.float32),
        "merge_attention": ([k, v], [k[..., 0], v[..., 0]], torch.float32),
        "linear": (*trainable, False, "linear", torch.float32),
        "linear int8": (*trainable, True, "linear", torch.bfloat16),
        "linear dense": (x, dense.float().requires_grad_(), None, bias, False, "linear", x.dtype),
        "dequantize": (*w._torch_tiles(), torch.float16),
    }


@pytest.mark.parametrize("case", op_arguments("cpu"))
def test_opcheck(device, compiling, case):
    op = getattr(torch.ops.trine, case.split()[0]).default
    assert set(torch.library.opcheck(op, op_arguments(device)[case]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_write_is_seen_by_attention_and_by_the_caller(device, compiling, backend):
    inputs = cache_inputs(device)
    result = torch.compile(decode_step, fullgraph=True, backend=backend)(*inputs)
    assert_decoded(result, *inputs)


def test_a_compiled_fp8_cache_takes_both_kinds_of_scale(device, compiling):
    def step(q, k, v, cache, slots, table, lengths, v_scale):
        scales = {"k_scale": 0.25, "v_scale": v_scale}
        trine.cache_write(k, v, cache[:, 0], cache[:, 1], slots, **scales)
        return trine.paged_attention(
            q, cache[:, 0], cache[:, 1], table, lengths, return_lse=True, **scales
        )

    q, k, _, cache, slots, table, lengths = inputs = cache_inputs(device, torch.float8_e4m3fn)
    v_scale = torch.tensor([0.5, 2.0], device=device)
    result = torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs, v_scale)
    k_cache, v_cache = cache[:, 0].float() * 0.25, cache[:, 1].float() * v_scale[:, None]
    assert error(k_cache.flatten(0, 1)[slots], k) < 2**-4
    assert_paged(result, q, k_cache, v_cache, table, lengths)


def test_one_dynamic_graph_serves_every_length(device, compiling):
    def split_attention(q, k, v):
        old = trine.attention(q, k[:, :16], v[:, :16], return_lse=True)
        new = trine.attention(q, k[:, 16:], v[:, 16:], causal=True, return_lse=True)
        return trine.merge_attention([old[0], new[0]], [old[1], new[1]])

    graphs = []
    compiled = torch.compile(
        split_attention,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for queries, keys in (5, 40), (9, 77):
        q = torch.randn(1, queries, 4, 64, device=device)
        k, v = (torch.randn(1, keys, 2, 64, device=device) for _ in "kv")
        out, lse = compiled(q, k, v)
        assert_attention((out[0], lse[0]), attend(q[0], k[0], v[0], causal=True))
    (graph,) = graphs
    assert "trine.merge_attention" in graph.code


def test_a_compiled_layer_fills_an_out_of_another_type(device, compiling):
    x, w, bias, dense = ternary_inputs(device)
    x, out = x.half(), torch.empty(2, 3, 70, device=device)
    compiled = torch.compile(trine.ternary_linear, fullgraph=True, backend="aot_eager")
    assert compiled(x, w, bias=bias, out=out) is out
    assert error(out, x.double() @ dense.T + bias) < 1e-5


def test_compiled_cuda_graphs_replay_with_new_lengths(gpu, compiling):
    q, k, v, cache, slots, table, lengths = inputs = cache_inputs(gpu)
    torch._dynamo.mark_static_address(cache)
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(decode_step, fullgraph=True, mode="reduce-overhead")
    for length in 20, 19, 17, 2:
        for tensor in q, k, v:
            tensor.normal_()
        lengths[0] = length
        assert_decoded(compiled(q, k, v, cache, slots, table, lengths), *inputs)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_the_plain_layer_is_differentiable(device):
    with torch.inference_mode():  # as when a model is loaded
        x, w, bias, dense = ternary_inputs(device)
    x, bias = x.clone().requires_grad_(), bias.clone().requires_grad_()
    y = trine.ternary_linear(x, w, bias=bias)
    gradient = torch.randn_like(y)
    y.backward(gradient)
    assert error(x.grad, gradient.double() @ dense) < 1e-5
    assert error(bias.grad, gradient.double().sum((0, 1))) < 1e-5


def calls_with_no_backward(device):
    q, k, v, cache, _, table, lengths = cache_inputs(device)
    k_cache, v_cache, sinks = cache[:, 0].normal_(), cache[:, 1].normal_(), q[0, :, 0]
    return {
        "paged_attention sinks": (
            lambda s: trine.paged_attention(q, k_cache, v_cache, table, lengths, sinks=s),
            sinks,
        ),
        "paged_attention": (
            lambda q: trine.paged_attention(q, k_cache, v_cache, table, lengths),
            q,
        ),
        "merge_attention": (lambda lse: trine.merge_attention([k, v], [lse, lse])[1], k[..., 0]),
    }


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", calls_with_no_backward("cpu"))
def test_an_op_with_no_backward_runs_forward_and_raises_backward(device, compiling, case, compiled):
    call, tensor = calls_with_no_backward(device)[case]
    expected = call(tensor)
    if compiled:
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    result = call(tensor.clone().requires_grad_())
    assert torch.equal(result, expected)
    with pytest.raises(RuntimeError, match=f"{case.split()[0]} has no backward"):
        result.sum().backward()


def test_writes_refuse_a_gradient_before_they_write(device):
    q, k, v, cache, slots, *_ = cache_inputs(device)
    with pytest.raises(RuntimeError, match="cache_write has no backward"):
        trine.cache_write(k, v.requires_grad_(), cache[:, 0], cache[:, 1], slots)
    out = torch.zeros_like(q[None])
    with pytest.raises(RuntimeError, match="attention: out= does not support gradients"):
        trine.attention(q[None], k[None], v[None], out=out)
    assert not cache.any()
    assert not out.any()
    with pytest.raises(RuntimeError, match="attention: out= does not support gradients"):
        trine.attention(q[None], k[None], k[None], out=out.requires_grad_())
    with torch.no_grad():
        trine.cache_write(k, v, cache[:, 0], cache[:, 1], slots)
    assert torch.equal(cache[:, 1].flatten(0, 1)[slots], v)


@pytest.mark.parametrize("case", [*calls_with_no_backward("cpu"), "attention", "ternary_linear"])
def test_forward_mode_is_refused(case):
    x, w, *_ = ternary_inputs("cpu")
    calls = calls_with_no_backward("cpu")
    calls["attention"] = lambda q: trine.attention(q, q, q), torch.ones(1, 2, 1, 8)
    call, tensor = calls.get(case, (lambda x: trine.ternary_linear(x, w), x))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        call(forward_ad.make_dual(tensor.clone(), torch.ones_like(tensor)))


@pytest.mark.parametrize("op", ["add", "attention", "cache_write", "ternary_linear"])
def test_a_backward_pass_notices_that_its_tensor_was_overwritten(device, op):
    new, saved = torch.ones(2, 1, 4, 1, 4, device=device)
    loss = (torch.ones_like(new, requires_grad=True) * saved).sum()
    new, w = new.clone(), trine.TernaryWeight.from_dense(torch.eye(4, device=device))
    slots = torch.arange(4, device=device)
    {
        "add": lambda: trine.add(new, new, out=saved),
        "attention": lambda: trine.attention(new, new, new, out=saved),
        "cache_write": lambda: trine.cache_write(new[0], new[0], new.clone(), saved, slots),
        "ternary_linear": lambda: trine.ternary_linear(new, w, out=saved),
    }[op]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_errors_keep_their_kind_when_a_gradient_is_wanted():
    q = torch.zeros(1, 2, 7, 64, requires_grad=True)
    with pytest.raises(ValueError, match="attention: "):
        trine.attention(q, q[:, :, :2], q[:, :, :2])


def jit_trace(function):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    return lambda *example: torch.jit.trace(function, example, check_trace=False)


def unary_calls():
    w = trine.TernaryWeight.from_dense(torch.eye(8))
    return {
        "add": lambda x, **out: trine.add(x, x, **out),
        "attention": lambda x, **out: trine.attention(x, x, x, **out),
        "merge_attention": lambda x: trine.merge_attention([x], [x[..., 0]])[0],
        "ternary_linear": lambda x, **out: trine.ternary_linear(x, w, **out),
        "TernaryLinear": trine.torch.TernaryLinear.from_weight(w),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", [make_fx, jit_trace])
@pytest.mark.parametrize("op", unary_calls())
def test_a_trace_records_the_call(op, tracer):
    call, (example, x) = unary_calls()[op], torch.randn(2, 1, 3, 2, 8)
    assert torch.equal(tracer(call)(example)(x), call(x))


@pytest.mark.parametrize("op", unary_calls())
def test_a_lazy_sign_is_not_lost(op):
    x = torch.randn(1, 3, 2, 8, dtype=torch.complex64).conj().imag
    with pytest.raises(ValueError, match="resolve_neg"):
        unary_calls()[op](x)


@pytest.mark.parametrize("op", unary_calls())
def test_other_arrays_need_no_op(op):
    call, x = unary_calls()[op], torch.randn(1, 3, 2, 8)
    with forward_ad.dual_level():
        result = call(x.numpy())
    assert torch.equal(torch.from_numpy(result), call(x))


@pytest.mark.parametrize("op", ["add", "attention", "ternary_linear"])
def test_an_op_refuses_what_pytorch_cannot_follow(op):
    call, x = unary_calls()[op], torch.randn(1, 3, 2, 8, requires_grad=True)
    with pytest.raises(TypeError, match=f"{op}: .* must be a PyTorch tensor, got ndarray"):
        call(x, out=x.detach().numpy().copy())
    with pytest.raises(ValueError, match=f"{op}: .* on meta"):
        call(x, out=x.to("meta"))


def test_a_weight_on_meta_gives_no_result():
    with pytest.raises(ValueError, match="on meta"):
        trine.torch.TernaryLinear(8, 3, device="meta")(torch.ones(8))


@pytest.mark.parametrize("route", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_what_a_module_may_hold_can_be_copied(device, route):
    x, w, _, dense = ternary_inputs(device)
    trine.add(x, x)
    copied, add = route((w, trine.add))
    assert add is trine.add
    assert error(trine.ternary_linear(x, copied), x.double() @ dense.T) < 1e-5


def test_compiling_needs_no_import_but_trine(compiling):
    program = """
import torch, trine
q, w = torch.randn(1, 1, 1, 8), trine.TernaryWeight.from_dense(torch.eye(8))
def every_family(q):
    return trine.ternary_linear(trine.attention(q, q, trine.add(q, q)), w)
assert torch.equal(torch.compile(every_family, fullgraph=True, backend="eager")(q), 2 * q)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
