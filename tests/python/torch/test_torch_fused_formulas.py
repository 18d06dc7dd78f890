"""Formulas in PyTorch's own spelling, fused and in float64: values, gradients and torch.compile."""

import itertools

import pytest

import torch
import trine
from test_fuse_harness import as_tuple, assert_near, host
from test_torch_fused import assert_same_gradients, gradients, leaf


def assert_same_as_float64(formula, *arguments, function=None):
    copies = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in arguments
    ]
    results, expected = (function or trine.fuse(formula))(*arguments), formula(*copies)
    for ours, theirs in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert_near(ours.detach(), host(theirs.detach()), 1e-5)
    assert_same_gradients(gradients(results, arguments), gradients(expected, copies))


@pytest.mark.parametrize("name", ["round", "floor", "ceil", "sign", "sin", "cos", "log1p", "expm1"])
def test_each_function(device, name):
    assert_same_as_float64(
        lambda x: getattr(torch, name)(x), leaf([-0.5, 0, 0.25, 1.5, 2.5, 7], device)
    )


def test_clamp_with_bounds_in_each_order(device):
    orders = zip(*itertools.permutations([0.0, 1.5, 2.0]), strict=True)
    assert_same_as_float64(
        lambda x, low, high: (x.clamp(low, high), x.clamp(min=1), x.clamp(max=high)),
        *(leaf(list(values), device) for values in orders),
    )


def test_clamp_has_slope_1_at_its_bounds():
    """PyTorch's releases differ here."""
    x = leaf([-1.0, 0, 2, 3])
    trine.fuse(lambda x: trine.clamp(x, 0, 2).sum())(x).backward()
    assert x.grad.tolist() == [0, 1, 1, 0]


def quantise(x):
    scale = 127 / x.abs().max(dim=-1, keepdim=True).values.clamp(min=1e-5)
    return x + ((x * scale).round().clamp(-128, 127) / scale - x).detach()


def rope(a, b, positions, frequencies):
    angles = positions * frequencies
    return a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()


def cross_entropy(logits, labels, classes, mask):
    shifted = logits - logits.amax(-1, keepdim=True).detach()
    chosen = torch.where(classes == labels, shifted, 0).sum(-1, keepdim=True)
    losses = shifted.exp().sum(-1, keepdim=True).log() - chosen
    counts = mask & (labels != -100)
    return torch.where(counts, losses, 0).sum() / counts.sum(), logits.argmax(-1)


def arguments_of(formula, device, rows=6):
    x, numbers = leaf((rows, 40), device), torch.arange(rows, device=device)[:, None]
    if formula is rope:
        return x, leaf((1, 40), device), numbers, leaf((40,), device)
    if formula is cross_entropy:
        labels = torch.where(numbers == 2, -100, numbers * 3)
        return x, labels, torch.arange(40, device=device), numbers != 4
    return (x,)


@pytest.mark.parametrize("formula", [quantise, rope, cross_entropy])
def test_formulas(device, formula):
    assert_same_as_float64(formula, *arguments_of(formula, device))


@pytest.mark.parametrize("formula", [quantise, rope, cross_entropy])
def test_formulas_compile_whole(compiling, device, formula):
    fused = trine.fuse(formula)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (6, 9):
        assert_same_as_float64(formula, *arguments_of(formula, device, rows), function=compiled)


def test_a_changing_number_is_rounded_when_compiled(compiling):
    equal = trine.fuse(lambda x, number: x == number)
    compiled = torch.compile(
        lambda x, number: equal(x, number), backend="aot_eager", fullgraph=True
    )
    x = torch.tensor([0.1, 0.3, 0.7], dtype=torch.bfloat16)
    assert [compiled(x, one).tolist() for one in (0.1, 0.3, 0.7)] == torch.eye(3).tolist()


def test_the_gradient_of_maximum_follows_the_side_that_was_taken():
    x = leaf([0.3], dtype="bf16")  # It holds a little more.
    trine.fuse(lambda x: trine.maximum(x, 0.3) + 4 * trine.minimum(x, 0.3))(x).backward()
    assert x.grad.item() == 1


def test_a_chain_of_reductions():
    def balance(x):
        x = x.exp()
        for _ in range(12):
            x = x / x.sum(1, keepdim=True)
            x = x / x.sum(0, keepdim=True)
        return x

    assert_same_as_float64(balance, leaf((20, 30)))


def test_a_norm_of_many_rows(gpu):
    """The weight's gradient comes from the kernel that gives the input's."""

    def norm(x, weight, bias):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias

    assert_same_as_float64(norm, leaf((9001, 1024), gpu), leaf((1024,), gpu), leaf((1024,), gpu))
