"""Gradients of fused functions, against PyTorch's autograd in float64 on the same formula."""

import functools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import torch
import trine
from test_fuse_harness import (
    TOLERANCE,
    TORCH,
    as_tuple,
    assert_near,
    dtype_of,
    fused,
    host,
    launches,
    run_python,
    softmax,
)
from test_fuse_random import ELEMENTWISE, arity
from trine import _core

NAN, INF = math.nan, math.inf


class Exact(torch.Tensor):
    """float64, with the methods of a traced value."""

    def max(self, axis=None, keepdims=False):
        return self.amax(() if axis is None else axis, keepdims)

    def min(self, axis=None, keepdims=False):
        return self.amin(() if axis is None else axis, keepdims)

    def sum(self, axis=None, keepdims=False):
        return torch.sum(self, axis, keepdims)

    def mean(self, axis=None, keepdims=False):
        return torch.mean(self, axis, keepdims)

    def astype(self, dtype):
        return self + (self.to(TORCH[dtype]).to(self.dtype) - self).detach()


def _tensor(x):
    return x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64)


ORACLE = SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "where")
    },
    maximum=lambda a, b: torch.maximum(_tensor(a), _tensor(b)),
    minimum=lambda a, b: torch.minimum(_tensor(a), _tensor(b)),
)


def leaf(values, device="cpu", dtype="f32", wanted=True):
    """A tuple is the shape of seeded random values."""
    if isinstance(values, tuple):
        values = np.random.default_rng([len(values), *values]).normal(0.3, 1, values)
    return torch.tensor(values, device=device).to(TORCH[dtype]).requires_grad_(wanted)


def exact_copies(arguments):
    return [
        x.detach().double().cpu().as_subclass(Exact).requires_grad_(x.requires_grad)
        if isinstance(x, torch.Tensor)
        else x
        for x in arguments
    ]


def gradients(results, arguments, used=None, **options):
    """Under weights that depend only on the results' places and shapes, and are exact in bf16."""
    results = as_tuple(results)
    wanted = [x for x in arguments if getattr(x, "requires_grad", False)]
    used = [i for i in used or range(len(results)) if results[i].requires_grad]
    weights = [
        torch.tensor(np.random.default_rng(i).integers(-8, 24, results[i].shape) / 8 + 1 / 16)
        for i in used
    ]
    weights = [weight.to(results[i]) for i, weight in zip(used, weights, strict=True)]
    if not used:
        return [None] * len(wanted)
    outputs = [results[i] for i in used]
    return torch.autograd.grad(outputs, wanted, weights, allow_unused=True, **options)


def assert_same_gradients(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours.detach(), host(theirs.detach()), TOLERANCE[dtype_of(ours)])


def assert_gradients(formula, *arguments, used=None, function=None):
    copies = exact_copies(arguments)
    results, expected = (function or fused(formula))(*arguments), formula(ORACLE, *copies)
    for ours, theirs in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert_near(ours.detach(), host(theirs.detach()), TOLERANCE[dtype_of(ours)])
    assert_same_gradients(gradients(results, arguments, used), gradients(expected, copies, used))


def rms_norm(m, x, weight, epsilon=1e-5):
    return x * m.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def tanh_l1(m, x, target):
    y = m.tanh(x)
    return y, y - target, abs(y - target).sum()


def lsgan(m, a, b, g):
    return (a - 1) ** 2, (b - 1) ** 2, g * (a - 1) / a.numel(), g * (b - 1) / b.numel()


UNARY = {
    **{
        name: lambda m, x, name=name: getattr(m, name)(x)
        for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf")
    },
    **{f"x**{n}": lambda m, x, n=n: x**n for n in (-2, -1, 0, 0.5, 1, 1.5, 2, 3, 4, 5)},
    "-x": lambda m, x: -x,
    "abs": lambda m, x: abs(x),
    "2**x": lambda m, x: 2**x,
    "0**x": lambda m, x: 0**x,
    "relu": lambda m, x: m.maximum(x, 0),
    "guarded sqrt": lambda m, x: m.where(x > 0, m.sqrt(x), 0),
    "guarded division": lambda m, x: m.where(x != 0, 1 / x, x),
}
BINARY = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a - b,
    "mul": lambda m, a, b: a * b,
    "div": lambda m, a, b: a / b,
    "pow": lambda m, a, b: a**b,
    "maximum": lambda m, a, b: m.maximum(a, b),
    "minimum": lambda m, a, b: m.minimum(a, b),
    "where": lambda m, a, b: m.where(a < b, a, 2 * b),
    "comparisons": lambda m, a, b: (a <= b) * a + (a == b) * b - (a >= b) * b,
}
KINKS = [0.0, -0.0, 1, -1, 2, -2, 0.5, INF, -INF, NAN]


def test_functions_of_one_value(device):
    for name, formula in UNARY.items():
        print(name)
        assert_gradients(formula, leaf(np.linspace(0.1, 3, 37), device))
        assert_gradients(formula, leaf(KINKS, device))


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_values_at_the_kinks(device, name):
    a, b = np.meshgrid(KINKS, KINKS)
    assert_gradients(BINARY[name], leaf(a, device), leaf(b, device))


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 7), (7,)),
        ((5, 1), (1, 7)),
        ((), (3, 300)),
        ((2, 1, 4, 1), (3, 1, 5)),
        ((1, 1), ()),
        ((0, 3), (3,)),
        ((1,), (0,)),
    ],
    ids=str,
)
def test_broadcasts_are_summed_back(device, shapes):
    a, b = (leaf(shape, device) for shape in shapes)
    positive = leaf(abs(host(a.detach())) + 0.5, device)
    # On the GPU each costs a compile.
    for name in BINARY if device == "cpu" else ["div"]:
        assert_gradients(BINARY[name], positive, b)


def test_a_condition_can_be_what_broadcasts(device):
    condition, x = leaf((4, 3), device), leaf((3,), device)
    assert_gradients(lambda m, c, x: m.where(c > 0, x, 1), condition, x)
    assert_gradients(lambda m, c, x: m.where(c > 0, x, x), condition, x)


@pytest.mark.parametrize("method", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(device, method, keepdims):
    cases = [((), None), ((0, 3), 1), ((3, 1, 4), 1), ((300, 40), 0), ((2, 20_000), -1)]
    cases += [((4, 4, 4), axis) for axis in (None, 0, 1, -1, (0, 2), (-1, -2), (2, -3, 1))]
    if method in ("sum", "mean"):
        cases += [((0, 3), 0), ((0,), None)]
    for shape, axis in cases if device == "cpu" else cases[3::3]:
        print(shape, axis)
        assert_gradients(
            lambda m, x, axis=axis: getattr(x, method)(axis, keepdims), leaf(shape, device)
        )


@pytest.mark.parametrize("method", ["max", "min"])
def test_ties_share_the_gradient(device, method):
    x = leaf([[1, 3, 3, 1], [2, 2, 2, 2], [0, NAN, 1, 2], [INF, INF, -INF, 0]], device)
    assert_gradients(lambda m, x: getattr(x, method)(1), x)


@pytest.mark.parametrize("shape", [(64, 1000), (2, 300_000)], ids=str)
def test_the_largest_of_computed_values_is_found_again(device, shape):
    """A product that one pass rounds and another does not would lose the element."""
    a, b = leaf(shape, device), leaf(shape[1:], device)
    assert_gradients(lambda m, a, b: ((a * b + a * a).max(-1), (a * b).sum(-1)), a, b)


@pytest.mark.parametrize("dtypes", [("f16", "f16"), ("bf16", "f32"), ("f16", "bf16")], ids=str)
def test_gradients_have_the_types_of_their_arguments(device, dtypes):
    x, weight = leaf((33, 64), device, dtypes[0]), leaf((64,), device, dtypes[1])
    assert_gradients(rms_norm, x, weight)
    assert_gradients(lambda m, x, w: (x * w).astype("bf16") ** 2, x, weight)
    with Calls() as calls:  # Autograd would convert a wrong type unseen, at a cost.
        gradients(fused(rms_norm)(x, weight), [x, weight])
    assert sorted(map(dtype_of, calls.results[-1])) == sorted(dtypes)


def test_named_functions(device):
    for used in ([0], [1], [2], None):
        x, target = leaf((9, 50), device), leaf((50,), device)
        assert_gradients(tanh_l1, x, target, used=used, function=trine.tanh_l1)
    for g, used in [((), None), ((30,), [0, 3]), ((), [1])]:
        a, b = leaf((4, 30), device), leaf((30,), device)
        assert_gradients(lsgan, a, b, leaf(g, device), used=used, function=trine.lsgan)
    assert_gradients(BINARY["add"], leaf((2, 3), device), 2.5, function=trine.add)


def test_lsgan_counts_elements_inside_another_function():
    outer = trine.fuse(lambda a, b, g: trine.lsgan(a, b, g))
    assert_gradients(lsgan, leaf((4, 3)), leaf((3,)), leaf(()), function=outer)


def test_arguments_and_results_that_have_no_gradient(device):
    def formula(m, a, b, unused, scale, c):
        return a * b * scale, (c > 0) * 1.0, b + 1, a, a

    a, b, c = leaf((6,), device), leaf((1, 6), device, wanted=False), leaf((3,), device)
    for used in (None, [0], [1], [2], [3, 4]):
        assert_gradients(formula, a, b, leaf((2,), device), 3, c, used=used)


def test_an_argument_passed_twice_and_strided(device):
    x = leaf((6, 8), device)
    trine.fuse(lambda a, b: a * b * b)(x.T[::2], x.T[::2]).sum().backward()
    expected = 3 * host(x.detach()) ** 2 * (np.arange(8) % 2 == 0)
    assert_near(x.grad, expected, TOLERANCE["f32"])


def test_keywords_and_defaults():
    @trine.fuse
    def scaled(x, shift=1.0, *, scale):
        return (x + shift) * scale

    x, scale = leaf((5,)), leaf(())
    assert_gradients(
        lambda m, x, scale: (x + 1) * scale, x, scale, function=lambda x, s: scaled(scale=s, x=x)
    )


def test_a_thousand_nodes():
    def formula(m, x, y):
        return functools.reduce(lambda z, i: m.maximum(z * 0.75 + y, x - i / 64), range(250), x)

    assert_gradients(formula, leaf((3, 11)), leaf((11,)))


@pytest.mark.parametrize(
    "formula",
    [
        rms_norm,
        lambda m, x, w: softmax(m, x * w),
        lambda m, x, w: m.tanh(x.mean(1) * (x / w).max(-1)).sum() * m.sigmoid(w),
    ],
)
def test_second_derivatives(device, formula):
    def second(function, arguments):
        first = gradients(function(*arguments), arguments, create_graph=True)
        return gradients(tuple(first), arguments)

    arguments = [leaf((5, 7), device), leaf((7,), device)]
    expected = second(functools.partial(formula, ORACLE), exact_copies(arguments))
    assert_same_gradients(second(fused(formula), arguments), expected)


class RandomFormula:
    """Steps are kept if PyTorch's own f32 gradients stay near its f64 ones, so that each formula
    is well conditioned and a mismatch is a bug."""

    def __init__(self, seed, device):
        chance = random.Random(seed)
        shape = chance.choices([1, 2, 3, 3, 4, 7, 33], k=chance.randint(1, 4))
        self.arguments, self.steps = [], []
        for index in range(chance.randint(1, 4)):
            sizes = [size if chance.random() < 0.7 else 1 for size in shape]
            sizes = sizes[chance.randint(0, len(shape)) :] if index else shape
            values = np.random.default_rng([seed, index]).normal(0.5, 1, sizes)
            dtype = chance.choice(["f32", *TORCH])
            self.arguments.append(leaf(values, device, dtype, not index or chance.random() < 0.7))
        for _ in range(chance.randint(4, 14)):
            values = self.values(ORACLE, exact_copies(self.arguments))
            source = chance.choice([len(values) - 1, chance.randrange(len(values))])
            if (rank := values[source].ndim) and chance.random() < 0.3:
                axes = tuple(chance.sample(range(-rank, 0), chance.randint(1, rank)))
                options = chance.choice([axes, axes[0] + rank, None]), chance.random() < 0.5
                name = chance.choice(["sum", "mean", "max", "min"])
                self.try_step(lambda m, x, n=name, o=options: getattr(x, n)(*o), [source])
            else:
                step = chance.choice(ELEMENTWISE)
                others = chance.choices(range(len(values)), k=arity(step) - 1)
                self.try_step(step, [source, *others])

    def try_step(self, step, operands):
        self.steps.append((step, operands))
        exact = exact_copies(self.arguments)
        single = [x.detach().float().requires_grad_(x.requires_grad) for x in exact]
        values = self.values(ORACLE, exact, stop=-1)
        sizes = [values[index].shape for index in operands]
        try:
            np.broadcast_shapes(*sizes)
        except ValueError:
            self.steps.pop()
            return
        sides = [[y := self(ORACLE, *xs), *gradients(y, xs)] for xs in (exact, single)]
        for a, b in zip(*sides, strict=True):
            scale = 1 if a is None else float(a.detach().abs().max())
            if a is not None and not (0.01 < scale < 1e4 and (a - b).abs().max() < 3e-7 * scale):
                self.steps.pop()
                return

    def values(self, m, arguments, stop=None):
        values = list(arguments)
        for step, operands in self.steps[:stop]:
            values.append(step(m, *(values[index] for index in operands)))
        return values

    def __call__(self, m, *arguments):
        return self.values(m, arguments)[-1]


@pytest.mark.parametrize("batch", range(10))
def test_random_graphs(device, batch):
    for seed in range(batch, 200 if device == "cpu" else 30, 10):
        print("seed", seed)
        formula = RandomFormula(seed, device)
        assert_gradients(formula, *formula.arguments)


class Calls(TorchDispatchMode):
    """Records the kernels and the results of each call of the op."""

    def __init__(self):
        super().__init__()
        self.kernels, self.results = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **(keywords or {}))
        if op.name() == "trine::fused":
            formula, kinds, tensors, numbers = arguments
            sources = {"t": iter(tensors), "n": iter(numbers)}
            values = tuple(next(sources[kind]) for kind in kinds)
            self.kernels.append(launches(_core.Fused.parse(formula, 0), values))
            self.results.append(results)
        return results


@pytest.mark.parametrize(
    ("function", "shapes", "kernels"),
    [
        (trine.tanh_l1, [(40, 50)] * 2, 1),
        (trine.lsgan, [(900,)] * 3, 1),
        (trine.lsgan, [(900,), (900,), ()], 1),
        (fused(softmax), [(8, 16, 256)], 1),
        (fused(lambda m, x: rms_norm(m, x, 1)), [(8, 16, 256)], 1),
        (fused(rms_norm), [(8, 16, 256), (256,)], 2),  # Sums along rows, then along columns.
    ],
)
def test_a_backward_pass_is_few_kernels(device, function, shapes, kernels):
    arguments = [leaf(shape, device) for shape in shapes]
    with Calls() as calls:
        gradients(function(*arguments), arguments)
    assert calls.kernels == [1, kernels]


def test_out_refuses_a_gradient():
    x, plain = leaf((3,)), torch.zeros(3)
    for a, out in [(x, plain), (plain, x)]:
        with pytest.raises(RuntimeError, match=r"add\(\): functions with out="):
            trine.add(a, 1, out=out)
    with pytest.raises(RuntimeError, match="out="):
        trine.tanh_l1(plain, plain, out=(plain, x, torch.zeros(())))
    assert not plain.any()
    with torch.no_grad():
        assert torch.equal(trine.add(x, 1, out=plain), x + 1)


def test_forward_mode_is_refused():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        with pytest.raises(NotImplementedError, match="forward mode"):
            trine.add(x, 1)
        with pytest.raises(RuntimeError, match="out="):
            trine.add(x, 1, out=torch.ones(3))


def test_an_argument_changed_before_backward_is_refused():
    x = leaf((3,)) * 1
    loss = trine.tanh_l1(x, 0)[2]
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_errors_name_the_cause():
    with pytest.raises(TypeError, match=r"add: .*argument 1 .*ndarray"):
        trine.add(leaf((3,)), np.ones(3, np.float32))
    with pytest.raises(TypeError, match=r"add: .*argument 0 .*ndarray"):
        trine.add(np.ones(3, np.float32), leaf((3,)))
    with pytest.raises(ValueError, match=r"add: .*\[3\] and \[4\]"):
        trine.add(leaf((3,)), leaf((4,)))
    with pytest.raises(TypeError, match="float64"):
        trine.add(leaf((3,)).double(), 1)
    many = trine.fuse(lambda *xs: sum(xs))(*[leaf(())] * 64)
    with pytest.raises(ValueError, match=r"backward: .*64.* got 65"):
        many.backward()
    deep = trine.fuse(lambda x: functools.reduce(lambda y, _: trine.tanh(y), range(3000), x))
    with pytest.raises(ValueError, match=r"backward: .*4096"):
        deep(leaf(())).backward()


@pytest.mark.parametrize(
    "formula",
    [
        "",
        "takes 1; argument 0",
        "takes 1; argument 0; exp 1; return 1; f",
        "takes 1; argument 0; exp; return 1; f",
        "takes 1; argument 0; sinh 0; return 1; f",
        "takes 1; argument 1; return 0; f",
        "takes 1; argument 0; constant 0; sum_to 1 0; return 2; f",
        "takes 1; argument 0; unsqueeze 0 0 1 2 3 4 5 6 7; return 1; f",
    ],
)
def test_a_damaged_formula_is_refused(formula):
    with pytest.raises(ValueError, match=r"damaged|sinh|argument 1|sum to|8 axes"):
        _core.Fused.parse(formula, 0).run((torch.ones(3),), None, True)


def test_trine_does_not_import_torch():
    script = "import sys, numpy, trine; trine.add(numpy.ones(2, 'f'), 1); print(*sys.modules)"
    assert "torch" not in run_python(script).split()
