"""Integer and boolean inputs, argmax, comparisons with numbers, and long chains of reductions."""

import re

import numpy as np
import pytest

import torch
import trine
from test_fuse_harness import (
    NUMPY,
    TORCH,
    assert_matches,
    assert_near,
    dtype_of,
    fused,
    host,
    layouts,
    normal,
    place,
)


def on(device, array):
    return array if device == "cpu" else torch.from_numpy(array).to(device)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int32, np.int64])
def test_integers_and_booleans_are_read_as_f32(device, dtype):
    function = trine.fuse(lambda n, x: (n * x, n + 0.5, n.sum(0)))
    values = np.random.default_rng(0).integers(-(2**17), 2**17, (40, 96))
    whole = on(device, (values % 2 if dtype is np.bool_ else values).astype(dtype))
    for n in whole, whole[:, :75], whole[:, 1::2], whole.T:
        x = place(normal(*n.shape), device, "bf16")
        product, shifted, total = results = function(n, x)
        assert [*map(dtype_of, results)] == ["bf16", "f32", "f32"]
        assert_near(product, host(n) * host(x), 2**-8)
        np.testing.assert_array_equal(host(shifted), host(n) + 0.5)
        np.testing.assert_array_equal(host(total), host(n).sum(0))


def test_logical_operators(device):
    def formula(mask, x):
        return mask & (x > 0), mask | (x > 0), ~mask, ~(x > 0) & True

    mask, x = np.array([True, True, False, False, True]), np.float32([1, -1, 1, -1, np.nan])
    results = trine.fuse(formula)(on(device, mask), on(device, x))
    np.testing.assert_array_equal([*map(host, results)], formula(mask, x))


@pytest.mark.parametrize("formula", [lambda n: n & 1, lambda n: ~n, lambda n: (n + 1) | (n > 0)])
def test_bitwise_use_is_refused(formula):
    with pytest.raises(TypeError, match="not bitwise"):
        trine.fuse(formula)(np.arange(4))


def test_other_ops_still_refuse_bool():
    with pytest.raises(TypeError, match="bool"):
        trine.linear(np.ones((2, 4), np.bool_), np.ones((3, 4), np.float32))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((7, 700), -1),
        ((7, 700), 0),
        ((700, 3), 1),
        ((3, 5, 24), None),
        ((4, 1), 1),
        ((300_001,), 0),
    ],
)
def test_argmax_takes_the_first_largest_or_nan(device, shape, axis):
    values = np.round(2 * normal(*shape))  # With many ties.
    with_nan = np.where(values == 3, np.nan, values)
    function = trine.fuse(lambda x: (x.argmax(axis), x.argmax(axis, keepdims=True)))
    for layout in layouts(device)[:: 1 if device == "cpu" else 2]:
        for x in values, with_nan, np.full(shape, -np.inf):
            results = function(place(x, device, "bf16", layout))
            for result, keepdims in zip(results, (False, True), strict=True):
                assert result.dtype in (np.int32, torch.int32)
                expected = x.argmax(axis, keepdims=keepdims).astype(np.float64)
                np.testing.assert_array_equal(host(result), expected, strict=True)


def test_argmax_counts_several_axes_in_row_major_order(device):
    x = normal(3, 4, 5)
    result = trine.fuse(lambda x: x.argmax((2, 0)))(place(x, device, layout="transposed"))
    np.testing.assert_array_equal(host(result), x.transpose(1, 0, 2).reshape(4, -1).argmax(1))


def test_argmax_in_arithmetic(device):
    labels = on(device, np.array([1, 0, 2]))
    accuracy = trine.fuse(lambda x, labels: (x.argmax(-1) == labels).mean())
    assert host(accuracy(place(np.eye(3), device), labels)) == np.float32(1 / 3)


def test_the_limits_of_argmax():
    argmax = trine.fuse(lambda x: x.argmax())
    x = np.zeros(2**24 + 1, np.int8)
    x[-1] = 1
    assert argmax(x[1:]) == 2**24 - 1
    with pytest.raises(ValueError, match="at most 16777216"):
        argmax(x)
    with pytest.raises(TypeError, match="int32"):
        argmax(x[:3], out=np.zeros((), np.float32))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_number_is_rounded_to_the_array_that_it_is_compared_with(device, dtype):
    def formula(x, wide, number):
        plain = x == 0.3, x != 0.3, x > 0.3, x >= 0.3, x < 0.3, x <= 0.3, 0.3 < x  # noqa: SIM300
        derived = x == number, x > number * 1, abs(x) == 0.3, x * 2 == 0.6, x.amin() == -0.3
        derived += x.clamp(min=0.3) >= 0.3, x.clamp(max=0.3) == 0.3
        derived += (torch.where(x < 0, number, x) == number,)
        return *plain, *derived, wide.to(TORCH[dtype]) == 0.3, x.float() == 0.3, wide == 0.3

    wide = torch.tensor([0.3, -0.3, 0.29, 0.31], device=device)
    arguments = wide.to(TORCH[dtype]), wide, 0.3
    for ours, theirs in zip(trine.fuse(formula)(*arguments), formula(*arguments), strict=True):
        assert ours.bool().tolist() == theirs.tolist()


def test_an_array_is_not_rounded_in_a_comparison():
    equal = trine.fuse(lambda a, b: a == b)
    assert not equal(np.array([256], NUMPY["bf16"]), np.array([257])).any()
    assert not equal(np.float16([0.3]), np.float32([0.3])).any()


def balance(rounds):
    def formula(m, x):
        for _ in range(rounds):
            x = x / x.sum(1, keepdims=True)
            x = x / x.sum(0, keepdims=True)
        return x

    return formula


def test_a_chain_of_reductions_takes_linear_work_and_constant_memory():
    x = np.ones((200, 200), np.float32)
    short, long = (fused(balance(rounds)).explain(x) for rounds in (20, 100))
    assert long.count("div") < 6 * short.count("div")
    scratch = [int(re.search(r"(\d+) bytes", text)[1]) for text in (short, long)]
    assert scratch[1] < 1.2 * scratch[0]


def test_a_chain_of_reductions(device):
    assert_matches(balance(9), device, place(np.exp(normal(40, 72)), device))


def test_a_chain_that_carries_two_values_along_one_axis():
    def formula(m, x, y):
        kept = []
        for _ in range(40):
            x, y = y - (x * y).mean(-1, keepdims=True), m.tanh(x / abs(y).max(-1, keepdims=True))
            kept.append(x)
        return kept[7], kept[8], x, y.sum()

    assert_matches(formula, "cpu", *(place(one, "cpu") for one in normal(2, 5, 600)))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4301, 4096), "bf16"), ((3, 6001, 1001), "f32"), ((35_000, 200), "f16")]
)
def test_column_sums_beside_row_reductions(gpu, shape, dtype):
    """With so many rows, the kernel that reduces them also sums the columns."""

    def formula(x, weight):
        scaled = x * (x * x).mean(-1, keepdim=True).rsqrt()
        others = tuple(range(len(shape) - 1))
        return (scaled * scaled).sum(others) * weight, scaled * weight, abs(scaled).sum(others)

    torch.manual_seed(0)
    x, weight = (torch.randn(size, device=gpu).to(TORCH[dtype]) for size in (shape, shape[-1]))
    function = trine.fuse(formula)
    assert "partial_rows" in function.explain(x, weight)
    for ours, exact in zip(function(x, weight), formula(x.double(), weight.double()), strict=True):
        assert (ours - exact).abs().max() < 1e-5 * exact.abs().max()


def test_numpy_functions_on_traced_values():
    def formula(x, y):
        chosen = np.where(np.float32(0) < x, np.tanh(x), np.float32(2) * np.clip(y, -1, 0.5))
        mixed = np.maximum(np.round(x), np.abs(y)) + np.logical_and(x > 0, y > 0) + np.square(y)
        return chosen, mixed, np.sum(np.exp(x), axis=1, keepdims=True), np.argmax(x, 0), np.max(y)

    x, y = normal(2, 5, 9).astype(np.float32)
    for ours, theirs in zip(trine.fuse(formula)(x, y), formula(x, y), strict=True):
        assert_near(ours, theirs, 1e-5)


def test_pytorch_spellings(device):
    def formula(x, y):
        x = x.float()
        values, indices = torch.min(x, 1)
        return (
            torch.where(x > 0, torch.tanh(x), y.clamp(min=-0.5).exp()),
            torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True)) * torch.max(x, y).floor(),
            x.abs().max(dim=-1, keepdim=True).values + x.max(dim=0)[0] + torch.amin(y, dim=(0, 1)),
            torch.sum(torch.sigmoid(y), 0, keepdim=True),
            values + indices + torch.argmax(y, dim=1),
        )

    x, y = torch.from_numpy(normal(2, 5, 9)).float().to(device)
    results = trine.fuse(formula)(x.half(), y)
    for ours, theirs in zip(results, formula(x.half(), y), strict=True):
        assert_near(ours, host(theirs), 1e-5)


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (lambda x: torch.cumsum(x, 0), r"torch\.cumsum"),
        (lambda x: np.add.reduce(x), r"numpy\.add\.reduce"),
        (lambda x: np.tanh(x, out=x), "out"),
        (lambda x: x.sum(0, dim=1), "axis or dim"),
        (lambda x: x.max(0)[0], "indexed"),
        (lambda x: torch.ones(2) + x, "Tensor"),
    ],
)
def test_what_cannot_be_traced_is_named(formula, text):
    with pytest.raises(TypeError, match=text):
        trine.fuse(formula)(np.ones((2, 2), np.float32))
