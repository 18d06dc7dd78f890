"""`grouped_linear` from Python, against PyTorch in float64."""

from itertools import pairwise

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import torch
import trine
from references import error

KINDS = ["ternary", "int4", "dense"]
STARTS = [0, 3, 3, 21, 22]


def make_stack(kind, device):
    """Also returns its values."""
    torch.manual_seed(0)
    codes = torch.randint(-1, 2, (4, 37, 128), dtype=torch.int8, device=device)
    scales = 2.0 ** torch.randint(-3, 3, (4, 37), device=device)
    dense = codes * scales[..., None]
    pairs = zip(codes, scales, strict=True)
    weights = {
        "ternary": (trine.TernaryWeight.from_trits(*pair) for pair in pairs),
        "int4": (trine.IntWeight.from_codes(*pair, bits=4) for pair in pairs),
        "dense": dense.bfloat16(),
    }
    return trine.WeightStack(weights[kind]), dense.double()


def reference(x, dense, starts):
    out = x.new_zeros((len(x), dense.shape[1]), dtype=torch.float64)
    for weight, (begin, end) in zip(dense, pairwise(starts.tolist()), strict=True):
        out[begin:end] = x[begin:end].double() @ weight.T
    return out


@pytest.mark.parametrize("kind", KINDS)
def test_the_product_and_its_gradient(kind, device):
    stack, dense = make_stack(kind, device)
    assert (stack.shape, stack.device) == ((4, 37, 128), str(dense.device))
    assert 4 * 37 * 128 // 4 < stack.nbytes <= 4 * 37 * 128 * 2
    x, starts = torch.randn(25, 128, device=device), torch.tensor(STARTS, device=device)
    assert error(trine.grouped_linear(x, stack, starts), reference(x, dense, starts)) < 1e-5
    assert trine.grouped_linear(x[:0], stack, starts * 0).shape == (0, 37)

    x.requires_grad_()
    gradient = torch.randn(25, 37, device=device)
    (ours,) = torch.autograd.grad(trine.grouped_linear(x, stack, starts), x, gradient)
    (expected,) = torch.autograd.grad(reference(x, dense, starts), x, gradient)
    assert error(ours, expected) < 1e-5

    with FlopCounterMode(display=False) as counter:
        trine.grouped_linear(x, stack, starts)
    assert counter.get_total_flops() == 2 * 25 * 37 * 128


def test_int8_activations_give_the_bits_of_linear(device):
    weights = [trine.TernaryWeight.quantize(one) for one in torch.randn(2, 70, 256, device=device)]
    x, out = torch.randn(9, 256, device=device).bfloat16(), torch.empty(9, 70, device=device)
    starts = torch.tensor([0, 2, 9], dtype=torch.int32, device=device)
    stack = trine.WeightStack(weights)
    assert trine.grouped_linear(x, stack, starts, activations="int8", out=out) is out
    for weight, rows in zip(weights, (slice(2), slice(2, 9)), strict=True):
        assert torch.equal(out[rows], trine.linear(x[rows].float(), weight, activations="int8"))


def test_a_stack_of_numpy_arrays_is_a_copy():
    matrices = np.random.default_rng(0).standard_normal((2, 3, 5), dtype=np.float32)
    stack, expected = trine.WeightStack(matrices), matrices[:, :, 0].copy()
    matrices[...] = np.nan
    out = trine.grouped_linear(np.eye(5, dtype=np.float32)[[0, 0]], stack, np.arange(3))
    np.testing.assert_array_equal(out, expected, strict=True)


@pytest.mark.parametrize("kind", ["ternary", "dense"])
def test_compiles_to_one_graph(kind, device, compiling):
    stack, dense = make_stack(kind, device)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def experts(x, starts):
        return trine.grouped_linear(x + 1, stack, starts).relu()

    for rows, starts in (22, STARTS), (40, [0, 0, 9, 9, 40]):
        x = torch.randn(rows, 128, device=device, requires_grad=True)
        starts = torch.tensor(starts, device=device)
        ours, expected = experts(x, starts), reference(x + 1, dense, starts).relu()
        assert error(ours.detach(), expected.detach()) < 1e-5
        assert error(*(torch.autograd.grad(out.sum(), x)[0] for out in (ours, expected))) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_replays_with_other_groups(kind, gpu):
    stack, dense = make_stack(kind, gpu)
    x, starts = torch.randn(70, 128, device=gpu).bfloat16(), torch.tensor(STARTS, device=gpu)
    trine.grouped_linear(x, stack, starts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = trine.grouped_linear(x, stack, starts)
    for groups in [0, 70, 70, 70, 70], [0, 17, 34, 51, 68], STARTS:
        starts.copy_(torch.tensor(groups))
        x.normal_()
        graph.replay()
        assert error(out, reference(x, dense, starts)) < 2**-7


def test_bad_arguments_are_named(device):
    matrix = torch.randn(4, 128, device=device)
    ternary, int4 = trine.TernaryWeight.quantize(matrix), trine.IntWeight.quantize(matrix)
    for weights in (
        [ternary, int4],
        [int4, trine.IntWeight.quantize(matrix, 8)],
        [int4, matrix],
        [1],
    ):
        with pytest.raises(TypeError, match="WeightStack: the weights must be of one kind"):
            trine.WeightStack(weights)
    with pytest.raises(ValueError, match="at least one weight"):
        trine.WeightStack([])
    with pytest.raises(ValueError, match=r"must be \[N, K\]"):
        trine.WeightStack(matrix)
    with pytest.warns(UserWarning, match="WeightStack: weight requires a gradient"):
        trine.WeightStack([torch.nn.Parameter(matrix)])
    starts = torch.tensor([0, 5], device=device)
    with pytest.raises(TypeError, match="weights must be a WeightStack, got list"):
        trine.grouped_linear(matrix, [ternary], starts)
    with pytest.raises(ValueError, match="grouped_linear: starts"):  # noqa: PT012
        trine.grouped_linear(matrix, trine.WeightStack([ternary]), starts)
        trine.check()
