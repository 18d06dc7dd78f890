"""Sums, means, maxima and minima, and the steps that they feed."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest

import torch
import trine
from test_fuse_harness import (
    NUMPY,
    REFERENCE,
    Placed,
    assert_matches,
    assert_near,
    fused,
    host,
    launches,
    normal,
    place,
    softmax,
)


def rms_norm(m, x, axis=-1):
    return x * m.rsqrt((x * x).mean(axis, keepdims=True) + 1e-5)


def layer_norm(m, x, axis=-1):
    centred = x - x.mean(axis, keepdims=True)
    return centred / m.sqrt((centred**2).mean(axis, keepdims=True) + 1e-5)


def logsumexp(m, x, axis=-1):
    return m.log(m.exp(x - x.max(axis, keepdims=True)).sum(axis)) + x.max(axis)


def all_four(m, x, **options):
    return x.sum(**options), x.mean(**options), x.max(**options), x.min(**options)


def peak_bytes(device, call):
    """The result of a second call, and the most that it took from its framework at once."""
    call()
    if device == "cpu":
        tracemalloc.start()
        try:
            return call(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before


NORMS = [softmax, rms_norm, layer_norm, logsumexp]
AXES = [None, -1, (-1, 0), *(c for n in range(4) for c in itertools.combinations(range(3), n))]


@pytest.mark.parametrize("axis", AXES, ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_every_set_of_axes(device, axis, keepdims):
    x = place(normal(6, 35, 20) + 1, device)
    assert_matches(partial(all_four, axis=axis, keepdims=keepdims), device, x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("length", [1, 3, 32, 257, 4096, 20_001, 2**18, 2**18 + 5])
@pytest.mark.parametrize("axis", [0, 1])
def test_norms_at_every_row_length(device, norm, length, axis):
    x = place(3 * (normal(3, length) if axis else normal(length, 3)), device)
    assert_matches(partial(norm, axis=axis), device, x)
    # A few very long rows are shared among workers, which takes a launch for each pass.
    passes = 3 if norm in (softmax, layer_norm) else 2
    expected = 1 if length <= (2**18 if axis else 4096) else passes
    assert launches(fused(partial(norm, axis=axis)), x) == expected


@pytest.mark.parametrize("norm", NORMS[:3])
@pytest.mark.parametrize(("dtype", "axis"), [("bf16", 2), ("f16", 1), ("f32", (0, 2))], ids=str)
def test_norms_with_weights(device, norm, dtype, axis):
    def formula(m, x, weight, bias):
        return norm(m, x, axis) * weight + bias

    x = place(normal(5, 33, 520), device, dtype)
    weight, bias = (place(row, device, dtype) for row in normal(2, 520) * [[1], [0.01]])
    assert_matches(formula, device, x, weight, bias)
    assert launches(fused(formula), x, weight, bias) == 1


def test_softmax_of_masked_and_huge_logits(device):
    rows = [[0, -np.inf, 1], [-np.inf] * 3, [1e30, 0, -1e30], [np.nan, 0, 0], [-500, -501, -502]]
    assert_matches(softmax, device, place(np.tile(rows, 23), device))


@pytest.mark.parametrize(("size", "count"), [(900, 1), (2**18, 1), (2**18 + 1, 2)])
def test_a_whole_sum_that_feeds_the_elements(device, size, count):
    def formula(m, x):
        return x / x.sum()

    x = place(normal(size) + 1, device)
    assert_matches(formula, device, x)
    assert launches(fused(formula), x) == count


@pytest.mark.parametrize("size", [1, 900, 2**20 + 3])
def test_elementwise_outputs_with_whole_sums_are_one_launch(device, size):
    def formula(m, x, target):
        diff = m.tanh(x) - target
        return m.tanh(x), diff, abs(diff).sum(), (diff * diff).mean(), diff.max()

    x, target = (place(row, device) for row in normal(2, size))
    assert_matches(formula, device, x, target)
    assert launches(fused(formula), x, target) == 1


GRAPHS = {
    "row sums along columns": lambda m, x: x - x.sum(axis=1),
    "column sums along columns": lambda m, x: x - x.sum(axis=0),
    "row and column sums added": lambda m, x: x.sum(0) + x.sum(1),
    "outer product of sums": lambda m, x: x.sum(1, keepdims=True) * x.max(1),
    "centred both ways": lambda m, x: x - x.mean(0) - x.mean(1, keepdims=True) + x.mean(),
    "nested": lambda m, x: (x.max(1).sum(), x.sum(0).min(), softmax(m, x).max(0)),
    "many shapes": lambda m, x: (x + 1, x.sum(0), x.max(1, keepdims=True), x.mean()),
    "input and repeats": lambda m, x: (x, x.sum(1), x.sum(1), x),
    "ties with the maximum": lambda m, x: m.where(x == x.max(1, keepdims=True), x, 0).sum(0),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("size", [4, 600])
def test_graphs_on_a_square(device, name, size):
    assert_matches(GRAPHS[name], device, place(normal(size, size) + 1, device))


@pytest.mark.parametrize(
    "formula",
    [softmax, lambda m, x: x / x.sum(), GRAPHS["row sums along columns"]],
    ids=["softmax", "whole sum", "row sums along columns"],
)
@pytest.mark.parametrize("size", [9, 600])
def test_in_place_after_a_reduction(device, formula, size):
    x = Placed(normal(size, size) + 1, device)
    expected = formula(REFERENCE, x.read())
    fused(formula)(x.array, out=x.array)
    assert_near(x.read(), expected, 1e-5)


def test_an_input_is_overwritten_only_after_its_last_use(device):
    x = place(normal(600, 600), device)
    old, (columns, rows) = host(x), place(np.zeros((2, 600)), device)
    trine.fuse(lambda x: (x * 2, x.sum(0), x.max(1)))(x, out=(x, columns, rows))
    for result, expected in zip((x, columns, rows), (old * 2, old.sum(0), old.max(1)), strict=True):
        assert_near(result, expected, 1e-5)


@pytest.mark.parametrize("shape", [(50_000, 64), (100_001, 3), (3, 100_001), (1000, 1000)], ids=str)
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_column_sums(device, shape, dtype):
    assert_matches(lambda m, x: x.sum(0), device, place(normal(*shape), device, dtype))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "values", "method", "expected"),
    [
        ("f16", [40000, 40000, -40000, -40000], "sum", 0),
        ("f16", np.ones(70000), "mean", 1),
        ("bf16", np.ones(1024), "sum", 1024),
    ],
)
def test_16_bit_terms_are_summed_in_f32(device, axis, dtype, values, method, expected):
    x = place(np.stack([values] * 3, axis=1 - axis), device, dtype)
    assert host(trine.fuse(lambda x: getattr(x, method)(axis))(x)).tolist() == [expected] * 3


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [3, 67, 5000])
def test_special_values_reach_the_result_from_any_position(device, axis, length):
    rows = [np.full(length, level) for level in (-2.0, 2.0, np.inf, -np.inf)]
    for special, at in itertools.product((np.nan, np.inf, -np.inf), (0, length // 2, length - 1)):
        rows.append(np.where(np.arange(length) == at, special, 1))
    rows.append(np.resize([np.inf, -np.inf], length))
    assert_matches(partial(all_four, axis=axis), device, place(np.stack(rows, 1 - axis), device))


def test_lanes_past_the_end_add_nothing(device):
    x = place(normal(5, 13) ** 2 + 1, device)
    assert_matches(lambda m, x: ((1 / x).sum(1), m.log(x).min(1), m.exp(-x).max()), device, x)


@pytest.mark.parametrize("dtype", NUMPY)
def test_axes_of_length_one_and_rank_zero(device, dtype):
    assert host(trine.fuse(lambda x: x.sum(1))(place([[3], [5]], device, dtype))).tolist() == [3, 5]
    assert_matches(all_four, device, place(3.0, device, dtype))


def test_empty_arrays(device):
    x = place(np.zeros((0, 4)), device)
    function = trine.fuse(lambda x: (x.sum(1), x.sum(0), x.sum(), x.mean(0), x.max(1), x + 1))
    expected = [], [0] * 4, 0, [np.nan] * 4, [], np.zeros((0, 4))
    for result, reference in zip(function(x), expected, strict=True):
        assert_near(result, reference, 0)
    assert_matches(softmax, device, x)
    assert_matches(lambda m, x, y: x.sum(0) + y, device, x, place(normal(2, 4), device))


def test_a_hundred_million_terms(device):
    terms = np.random.default_rng(0).random(10**8, np.float32)
    x = terms if device == "cpu" else torch.from_numpy(terms).to(device)
    assert_near(trine.fuse(lambda x: x.sum())(x), terms.sum(dtype=np.float64), 1e-6)
    columns = terms.reshape(-1, 64).sum(0, dtype=np.float64)
    assert_near(trine.fuse(lambda x: x.sum(0))(x.reshape(-1, 64)), columns, 1e-6)


def test_a_sum_over_two_billion_broadcast_elements(device):
    a, b = place(np.ones((65536, 1)), device), place(np.zeros((1, 32769)), device)
    result, peak = peak_bytes(device, partial(trine.fuse(lambda a, b: (a + b).sum(1)), a, b))
    assert_near(result, np.full(65536, 32769), 0)
    assert peak < 2**23


@pytest.mark.parametrize(
    "formula", [*NORMS, lambda m, x: abs(m.tanh(x) - x).sum(), lambda m, x: m.exp(x).sum(0)]
)
def test_no_intermediate_of_the_inputs_size(device, formula):
    x, function = place(normal(2048, 1024), device), fused(formula)
    _, peak = peak_bytes(device, partial(function, x, out=function(x)))
    assert peak < x.nbytes / 4
