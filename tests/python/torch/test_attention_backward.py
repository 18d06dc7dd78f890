"""The gradients of attention, against autograd in float64 and beside PyTorch's own kernels."""

import itertools
import os
import random
from unittest import mock

import pytest
from torch.nn.functional import scaled_dot_product_attention

import torch
import trine
from references import TOLERANCES, attend, error

# A stream's context reads TRINE_CUDA_TARGET once. No other test uses these priorities.
PRIORITIES = {"sm80": -2, "general": -3}


@pytest.fixture(params=["cpu", "cuda", *PRIORITIES])
def target(request):
    """A device, with each of the GPU's code paths in turn."""
    if request.param != "cpu":
        request.getfixturevalue("gpu")
    if request.param not in PRIORITIES:
        yield request.param
        return
    stream = torch.cuda.Stream(priority=PRIORITIES[request.param])
    with mock.patch.dict(os.environ, TRINE_CUDA_TARGET=request.param), torch.cuda.stream(stream):
        yield "cuda"


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def in_float64(*tensors):
    return [one.detach().double().requires_grad_() for one in tensors]


def attend_seen(q, k, v, causal, **options):
    """`attend`, with no NaN in the gradient of a query that sees no key."""
    blind = len(q) if len(k) == 0 else max(len(q) - len(k), 0) if causal else 0
    out, lse = attend(q[blind:], k, v, causal=causal, **options)
    return torch.cat([q[:blind] * 0, out]), torch.cat([q[:blind, :, 0] * 0, lse])


def draw_problem(seed):
    draw = random.Random(seed)
    dtype = list(TOLERANCES)[seed % 3]
    kv_heads, group = draw.choice([(1, 1), (2, 1), (1, 3), (2, 4)])
    dim = draw.choice([8, 46, 64, 64, 72, 128, 128, 128, 200, 256])
    options = {"causal": draw.random() < 0.7}
    if options["causal"] and draw.random() < 0.4:
        options["window"] = draw.choice([2, 17, 64, 150])
    if draw.random() < 0.3:
        options["softcap"] = draw.choice([0.5, 30.0])
    if draw.random() < 0.3:
        options["scale"] = draw.choice([-0.1, 0.2])
    sizes = [0, 1, 2, 31, 64, 65, 127, 128, 129, 200, 257, 400]

    def lengths():
        queries = draw.choice(sizes)
        return queries, queries if draw.random() < 0.5 else draw.choice(sizes)

    packed = seed % 2 == 1
    sequences = [lengths() for _ in range(3)] if packed else [lengths()] * draw.choice([1, 2])
    return draw, dtype, (kv_heads * group, kv_heads, dim), sequences, packed, options


@pytest.mark.parametrize("seed", range(200 if os.environ.get("TRINE_SLOW_TESTS") == "1" else 72))
def test_drawn_problems_match_float64(target, seed):
    draw, dtype, (heads, kv_heads, dim), sequences, packed, options = draw_problem(seed)
    torch.manual_seed(seed)
    starts = [[0, *itertools.accumulate(side)] for side in zip(*sequences, strict=True)]
    padding = draw.choice([0, 5, 140]) if packed else 0
    queries, keys = (side[-1] + padding for side in starts)
    q, k, v, gradient = (
        torch.randn(shape, device=target, dtype=dtype)
        for shape in [(queries, heads, dim), *[(keys, kv_heads, dim)] * 2, (queries, heads, dim)]
    )
    of_lse = torch.randn(queries, heads, device=target) * (draw.random() < 0.3)
    for tensor in q, k, v, gradient:
        tensor[len(tensor) - padding :] = torch.nan
    if draw.random() < 0.3:  # Head-major.
        q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    inputs += leaves(target, torch.float32, heads) if draw.random() < 0.4 else []

    exact = in_float64(*inputs)
    loss = sum(one.sum() for one in exact).nan_to_num() * 0
    sink_terms = torch.zeros(heads, dtype=torch.float64, device=target)
    for seq in range(len(sequences)):
        rows, columns = (slice(*side[seq : seq + 2]) for side in starts)
        sinks = exact[3] if len(exact) > 3 else None
        out, lse = attend_seen(
            exact[0][rows], *(x[columns] for x in exact[1:3]), sinks=sinks, **options
        )
        seen = slice(rows.start, rows.start + max(len(out) - (columns.stop - columns.start), 0))
        if options["causal"] or columns.start == columns.stop:
            of_lse[seen] = 0  # The reference leaves out the LSE of a query that sees no key.
        loss = loss + (out * gradient[rows]).sum() + (lse * of_lse[rows].clone()).sum()
        if sinks is not None:
            terms = (sinks - lse).exp()[..., None] * out * gradient[rows]
            sink_terms += terms.detach().square().sum((0, 2))
    expected = torch.autograd.grad(loss, exact)

    if packed:
        q_starts, kv_starts = torch.tensor(starts, device=target)
        arrays, options = (q, k, v), options | {"q_starts": q_starts, "kv_starts": kv_starts}
    else:
        batch = len(sequences)
        *arrays, gradient, of_lse = (
            x.unflatten(0, (batch, len(x) // batch)) for x in (q, k, v, gradient, of_lse)
        )
    sinks = inputs[3] if len(inputs) > 3 else None
    results = trine.attention(*arrays, sinks=sinks, return_lse=True, **options)
    actual = torch.autograd.grad(results, inputs, (gradient, of_lse))
    for result, reference, like in zip(actual, expected, inputs, strict=True):
        assert result.dtype == like.dtype
        # A gradient can be far smaller than the terms that cancel in it. A sink's has one for each
        # element of O, and their rounding errors add up as a root of squares.
        terms = max(1, float(sink_terms.max()) ** 0.5) if like is sinks else 1
        size = max(terms, float(reference.abs().max())) if reference.numel() else 0
        limit = TOLERANCES[dtype] * size
        torch.testing.assert_close(result.double(), reference, rtol=0, atol=limit)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("dim", "kv_heads", "causal"), [(64, 4, False), (128, 1, True), (256, 2, True)]
)
def test_the_error_is_at_most_twice_pytorchs(target, dtype, dim, kv_heads, causal):
    torch.manual_seed(dim)
    length = 300 if target == "cpu" else 1500
    inputs = leaves(target, dtype, (1, length, 4, dim), *[(1, length, kv_heads, dim)] * 2)
    gradient = torch.randn_like(inputs[0])

    def pytorch(tensors):
        by_head = (x.transpose(1, 2).repeat_interleave(4 // x.shape[2], 1) for x in tensors)
        out = scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)
        return torch.autograd.grad(out, tensors, gradient.to(out.dtype))

    ours = torch.autograd.grad(trine.attention(*inputs, causal=causal), inputs, gradient)
    for mine, theirs, exact in zip(
        ours, pytorch(inputs), pytorch(in_float64(*inputs)), strict=True
    ):
        assert (mine - exact).norm() <= 2 * (theirs - exact).norm()


def causal_gradients(inputs, gradient, **options):
    return torch.autograd.grad(trine.attention(*inputs, causal=True, **options), inputs, gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bits_are_the_same_on_every_run(target, dtype):
    length = 500 if target == "cpu" else 3000
    inputs = leaves(target, dtype, (1, length, 4, 128), *[(1, length, 1, 128)] * 2)
    gradient = torch.randn_like(inputs[0])
    first, threads = causal_gradients(inputs, gradient), torch.get_num_threads()
    try:
        for count in 1, 2, 5:  # One thread takes a head whole, and more threads split it.
            torch.set_num_threads(count)
            assert all(map(torch.equal, first, causal_gradients(inputs, gradient)))
    finally:
        torch.set_num_threads(threads)


def test_memory_is_linear_in_the_length(gpu):
    inputs = leaves(gpu, torch.bfloat16, *[(1, 65536, 2, 64)] * 3)
    gradient = torch.randn_like(inputs[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    causal_gradients(inputs, gradient)
    assert torch.cuda.max_memory_allocated() - before < 4.5 * gradient.nbytes


def test_keys_of_another_dtype_and_a_broadcast_gradient(target):
    (q,) = leaves(target, torch.float32, (1, 70, 2, 64))
    k, v = leaves(target, torch.bfloat16, *[(1, 90, 1, 64)] * 2)
    trine.attention(q, k, v).sum().backward()
    exact = in_float64(q[0], k[0], v[0])
    attend(*exact, causal=False)[0].sum().backward()
    for tensor, reference in zip((q, k, v), exact, strict=True):
        assert error(tensor.grad[0], reference.grad) < TOLERANCES[tensor.dtype]


@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
def test_either_result_alone_trains(device, compiling, mode, result):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, sinks):
            results = trine.attention(q, k, v, sinks=sinks, causal=True, return_lse=result == 1)
            return (results[1] if result == 1 else results).square().sum()

    model = Model()
    for length in 9, 20:
        inputs = leaves(device, torch.float32, (1, length, 4, 16), *[(1, length, 2, 16)] * 2, 4)
        call = model
        if mode == "compiled":
            call = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        elif mode == "exported":  # No gradient is wanted while it is traced.
            call = torch.export.export(model, tuple(x.detach() for x in inputs)).module()
        exact = in_float64(*inputs)
        loss = (
            attend(*(x[0] for x in exact[:3]), sinks=exact[3], causal=True)[result].square().sum()
        )
        expected = torch.autograd.grad(loss, exact, materialize_grads=True)
        for actual, reference in zip(
            torch.autograd.grad(call(*inputs), inputs), expected, strict=True
        ):
            torch.testing.assert_close(actual.double(), reference, rtol=1e-4, atol=1e-4)


def test_a_second_derivative_is_refused():
    (q,) = leaves("cpu", torch.float32, (1, 3, 1, 8))
    (first,) = torch.autograd.grad(trine.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="the gradient of attention has no backward"):
        first.sum().backward()


@pytest.mark.parametrize("option", ["scale", "softcap"])
def test_a_number_that_needs_a_gradient_is_refused(option):
    q, number = leaves("cpu", torch.float32, (1, 3, 1, 8), ())
    with pytest.raises(TypeError, match=f"{option} must be a number"):
        trine.attention(q, q, q, **{option: number.abs()})


@pytest.mark.parametrize("offsets", [[0, 90, 40], [1, 40, 90], [0, 40, 2**40], [0, -3, 90]])
def test_bad_offsets_give_nan_and_an_error(gpu, offsets):
    inputs = leaves(gpu, torch.bfloat16, *[(90, 2, 64)] * 3)
    good, bad = torch.tensor([[0, 40, 90], offsets], device=gpu)
    out = trine.attention(*inputs, q_starts=good, kv_starts=bad)
    with pytest.raises(ValueError, match="kv_starts must rise"):
        trine.check()
    assert all(one.isnan().all() for one in torch.autograd.grad(out, inputs, torch.ones_like(out)))
    with pytest.raises(ValueError, match="kv_starts must rise"):
        trine.check()
