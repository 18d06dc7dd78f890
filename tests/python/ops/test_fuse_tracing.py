"""How a fused function is traced and called, its limits and its errors."""

import functools

import numpy as np
import pytest

import trine
from test_fuse_harness import assert_matches, fused, host, launches, normal, place, softmax


@trine.fuse
def axpy(x, y, alpha=2.0):
    return alpha * x + y


def test_arguments_by_position_keyword_and_default(device):
    x, y = place([1, 2], device), place([10, 20], device)
    assert host(axpy(x, y)).tolist() == [12, 24]
    assert host(axpy(x, y, 3)).tolist() == [13, 26]
    assert host(axpy(alpha=-0.5, y=x, x=y)).tolist() == [-4, -8]
    assert host(axpy(4, x, alpha=y)).tolist() == [41, 82]


def test_one_function_serves_new_shapes_and_types(device):
    function = trine.fuse(lambda x: x.mean(-1) + x.max(-1))
    for shape, dtype in [((3,), "f32"), ((5,), "f32"), ((2, 5), "f16"), ((2, 1), "f16")] * 2:
        result = function(place(np.ones(shape), device, dtype))
        np.testing.assert_array_equal(host(result), np.full(shape[:-1], 2.0), strict=True)


def test_a_fused_function_inside_another(device):
    outer = trine.fuse(lambda x: axpy(axpy(x, 1), x, alpha=trine.sqrt(9.0)).sum())
    x = place([1, 2], device)
    assert host(outer(x)) == 27
    assert launches(outer, x) == 1


def test_explain_shows_the_source_with_shared_steps_once(device):
    x = place(normal(64), device)
    once = trine.fuse(lambda x: (lambda y: y * y)(trine.tanh(x))).explain(x)
    assert trine.fuse(lambda x: trine.tanh(x) * trine.tanh(x)).explain(x) == once
    assert once.startswith("1 kernel")
    assert ("tanh" if device == "cpu" else "__global__") in once


def test_a_thousand_nodes(device):
    def formula(m, x, y):
        # A contraction, so that errors do not build up.
        return functools.reduce(lambda z, i: m.maximum(z * 0.75 + y, x - i / 64), range(250), x)

    assert_matches(formula, device, *(place(row, device) for row in normal(2, 1001)))


def test_many_values_alive_at_once(device):
    def formula(m, x):
        terms = [abs(x - i / 64) for i in range(200)]
        total = sum(terms)
        return sum(term / total * term for term in terms)

    assert_matches(formula, device, place(normal(3001), device))


def test_64_arguments_and_32_results(device):
    def formula(m, *xs):
        return tuple(a * b for a, b in zip(xs[:32], xs[32:], strict=True))

    assert_matches(formula, device, *(place(row, device) for row in normal(64, 3, 5)))


def test_an_endless_graph_is_refused_at_once():
    steps = iter(range(10**6))
    with pytest.raises(ValueError, match=r"4,?096"):
        trine.fuse(lambda x: functools.reduce(lambda y, _: trine.tanh(y), steps, x))(X)
    assert next(steps) < 5000


X = np.ones((3, 4), np.float32)


@pytest.mark.parametrize(
    ("function", "arguments", "kind", "text"),
    [
        (lambda x: x if x > 0 else -x, [X], TypeError, "where"),
        (lambda x: max(x, 0), [X], TypeError, "where"),
        (lambda x: x * float(x.sum()), [X], TypeError, None),
        (lambda x: x + X, [X], TypeError, None),
        (lambda x: X + x, [X], TypeError, None),
        (lambda x: None, [X], TypeError, None),
        (lambda x: x.astype("i32"), [X], TypeError, "i32"),
        (lambda x: x.astype(np.float64), [X], TypeError, "float64"),
        (lambda x: x + 1, [X.astype(np.int16)], TypeError, "int16"),
        (lambda x: x + 1, [X.astype(np.float64)], TypeError, "float64"),
        (lambda x: x + 1, [[1.0]], TypeError, "list"),
        (lambda x, y: x + y, [X], TypeError, None),
        (lambda x, y: x + y, [X, X[:, :3]], ValueError, r"\[3, 4\].*\[3, 3\]"),
        (lambda x: x - x.sum(1), [X], ValueError, r"\[3, 4\].*\[3\]"),
        (lambda x: x.sum(2), [X], ValueError, "ax[ie]s"),
        (lambda x: x.sum(-3), [X], ValueError, "ax[ie]s"),
        (lambda x: x.sum((1, -1)), [X], ValueError, "ax[ie]s"),
        (lambda x: x.max(0), [X[:0]], ValueError, "max"),
        (lambda x: x.min(), [X[:0]], ValueError, "min"),
        (lambda *xs: sum(xs), [X] * 65, ValueError, "64"),
        (lambda x: tuple(x + i for i in range(33)), [X], ValueError, "32"),
    ],
)
def test_errors_name_the_cause(function, arguments, kind, text):
    with pytest.raises(kind, match=text):
        trine.fuse(function)(*arguments)


def test_functions_refuse_arrays():
    with pytest.raises(TypeError, match="fuse"):
        trine.exp(X)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x, y: trine.add(x[1:], x[:-1], out=x[1:]), "overlap"),
        (lambda x, y: trine.add(x[:1], y, out=x), "overlap"),
        (lambda x, y: trine.add(x.reshape(2, 2).T, 1, out=x.reshape(2, 2)), "overlap"),
        (lambda x, y: trine.fuse(lambda x: x.sum(keepdims=True))(x, out=x[:1]), "overlap"),
        (lambda x, y: trine.fuse(lambda x: (x + 1, x + 2))(x, out=(y, y)), "overlap"),
        (lambda x, y: trine.add(x, x, out=y[:3]), r"\[4\].*\[3\]"),
        (lambda x, y: trine.add(x, x, out=y[None]), r"\[4\].*\[1, 4\]"),
        (lambda x, y: trine.fuse(lambda x: (x + 1, x.sum()))(x, out=(x, y)), r"\[\].*\[4\]"),
        (lambda x, y: trine.tanh_l1(x, x, out=(x, y)), "3"),
    ],
)
def test_a_bad_output_is_refused_before_any_write(device, call, text):
    x, y = place([1, 2, 3, 4], device), place([1, 2, 3, 4], device)
    with pytest.raises(ValueError, match=text):
        call(x, y)
    assert host(x).tolist() == host(y).tolist() == [1, 2, 3, 4]


def test_a_call_that_was_good_is_checked_again(device):
    x, y = place(normal(8), device), place(normal(8), device)
    function = fused(softmax)
    function(x[1:], out=y[:-1])
    with pytest.raises(ValueError, match="overlap"):
        function(x[1:], out=x[:-1])


def test_a_read_only_output_is_refused():
    out = X.copy()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        trine.add(X, X, out=out)


def test_arrays_on_two_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="cuda:0"):
        trine.add(place(X, gpu), X)
