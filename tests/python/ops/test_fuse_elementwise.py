"""Each operator and function, types, layouts, and the named ops."""

import operator
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import trine
from test_fuse_harness import (
    LAYOUTS,
    NUMPY,
    REFERENCE,
    TORCH,
    Placed,
    assert_matches,
    assert_near,
    dtype_of,
    fused,
    host,
    launches,
    layouts,
    normal,
    place,
    rounded,
)

F32 = np.finfo(np.float32)
MAGNITUDES = [0, 1e-45, 1e-40, F32.tiny, 1e-20, 1e-4, 0.1, 0.5, 0.9999, 1, 1.0001, 2, 2.5, 3, 9]
MAGNITUDES += [45, 87, 88.5, 89, 100, 1000, 2**24 - 1, 2**24, 2**31, 1e20, F32.max, np.inf]
SPECIAL = np.array([*MAGNITUDES, *(-float(x) for x in MAGNITUDES), np.nan])
FUNCTIONS = ["exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"]
FUNCTIONS += ["expm1", "log1p", "sin", "cos", "round", "floor", "ceil", "sign"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "pow"]


def apply(name, m, *operands):
    return (getattr(m, name, None) or getattr(operator, name))(*operands)


def assert_each_element(name, formula, *arguments):
    with np.errstate(all="ignore"):
        exact = host(formula(REFERENCE, *map(host, arguments)))
    actual = host(fused(formula)(*arguments))
    # These may flush a result that is below the normal range.
    floor = F32.tiny if name in ("exp", "sigmoid", "pow") else F32.smallest_subnormal
    np.testing.assert_allclose(actual, rounded(exact, "f32"), rtol=1e-5, atol=floor)
    # Which of two zeros is the larger differs between NumPy's own builds.
    if name not in ("maximum", "minimum", "clamp"):
        np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.fixture
def golden(device):
    tensors = load_file(Path(__file__).parents[2] / "data" / "golden.safetensors")
    return lambda op, *names: [place(tensors[f"{op}.{name}"], device) for name in names]


def test_golden_add(golden):
    a, b, expected = golden("add", "a", "b", "out")
    assert trine.add(a, b, out=b) is b
    assert_near(b, host(expected), 1e-5)


def test_golden_tanh_l1(golden):
    y, diff, loss = golden("tanh_l1", "y", "diff", "loss")
    results = trine.tanh_l1(*golden("tanh_l1", "x", "target"))
    for result, expected in zip(results, (y, diff, loss[0]), strict=True):
        assert_near(result, host(expected), 1e-5)


def test_golden_lsgan(golden):
    results = trine.lsgan(*golden("lsgan", "a", "b", "g"))
    stored = golden("lsgan", "sq_a", "sq_b", "grad_a", "grad_b")
    for result, expected in zip(results, stored, strict=True):
        assert_near(result, host(expected), 1e-5)


def test_lsgan_takes_any_size_and_label(device):
    a, b = (place(x, device) for x in normal(2, 7, 11))
    results = trine.lsgan(a, b, place(3.0, device), label=0.25)
    errors = [host(a) - 0.25, host(b) - 0.25]
    expected = [error**2 for error in errors] + [3 * error / 77 for error in errors]
    for result, reference in zip(results, expected, strict=True):
        assert_near(result, reference, 1e-5)


@pytest.mark.parametrize("offset", [0, 5])
def test_outputs_too_large_for_the_caches(offset):
    """The CPU writes these with aligned non-temporal stores, and their ragged ends without."""
    size = 2**22 + 37
    x = np.arange(size, dtype=np.float32)
    memory = np.full((2, size + 32), -1, np.float32)
    out = tuple(memory[:, offset : offset + size])
    fused(lambda m, x: (x + 1, x * 2))(x, out=out)
    expected = np.pad([x + 1, x * 2], [(0, 0), (offset, 32 - offset)], constant_values=-1)
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize("name", [*FUNCTIONS, "neg", "abs"])
def test_unary(device, name):
    sweep = np.concatenate(
        [np.linspace(-12, 12, 4001), np.linspace(12, 106, 999), np.geomspace(1e-44, 1e38, 4001)]
    )
    x = place(np.concatenate([SPECIAL, sweep, -sweep]), device)
    assert_each_element(name, lambda m, x: apply(name, m, x), x)


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, "maximum", "minimum"])
def test_binary(device, name):
    values = np.concatenate([SPECIAL, 3 * normal(40)])
    a, b = (place(x, device) for x in np.meshgrid(values, values))
    assert_each_element(name, lambda m, a, b: apply(name, m, a, b), a, b)


@pytest.mark.parametrize("name", [*ARITHMETIC, "lt", "maximum"])
def test_a_number_on_the_left(device, name):
    assert_each_element(name, lambda m, x: apply(name, m, 2.5, x), place(SPECIAL, device))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 2.5])
def test_constant_exponents(device, exponent):
    assert_each_element("pow", lambda m, x: x**exponent, place(SPECIAL, device))


def test_constants_do_not_hide_special_values(device):
    x = place(SPECIAL, device)
    assert_each_element("sub", lambda m, x: x - x, x)
    assert_each_element("mul", lambda m, x: x * 0.0, x)
    assert_each_element("add", lambda m, x: (x * -0.0) + 0.0, x)
    assert_each_element("where", lambda m, x: m.where(x > 1, -np.inf, m.where(x, np.nan, -0.0)), x)


def test_clamp(device):
    arguments = (place(x, device) for x in np.meshgrid(SPECIAL, SPECIAL, SPECIAL))
    assert_each_element("clamp", lambda m, *operands: m.clamp(*operands), *arguments)


def test_division_by_a_value_that_a_row_shares(device):
    """The GPU multiplies by a long reciprocal instead."""
    x = place(np.concatenate([SPECIAL, 3 * normal(40)]), device)
    for divisor in SPECIAL:
        assert_each_element("truediv", lambda m, x, b: x / b, x, place(divisor, device))
    divide, whole = fused(lambda m, x, b: x / b), np.arange(4096)
    for divisor in range(1, 200):
        assert np.array_equal(host(divide(place(whole * divisor, device), divisor)), whole)


def test_powers_are_within_one_ulp():
    random = np.random.default_rng(0)
    x = np.float32(np.exp(random.uniform(-80, 80, 10**5) * random.random(10**5) ** 8))
    x = x[x != 1]
    y = np.float32(random.uniform(-85, 85, len(x)) / np.log(host(x)))
    np.testing.assert_allclose(fused(lambda m, x, y: x**y)(x, y), host(x) ** host(y), rtol=2**-23)


def test_where_takes_only_the_chosen_side(device):
    arguments = (place(x, device) for x in np.meshgrid(SPECIAL, SPECIAL, SPECIAL))
    assert_each_element("where", lambda m, *operands: m.where(*operands), *arguments)


@pytest.mark.parametrize("dtype", NUMPY)
@pytest.mark.parametrize("length", [3, 8, 17, 67])
def test_saturation_at_every_position(device, dtype, length):
    saturate = trine.fuse(lambda x, y: (trine.tanh(x), trine.sigmoid(y)))
    x, y = np.resize([45, -45, 100, -100], length), np.resize([1000, -1000], length)
    for sign in (1, -1):
        tanh, sigmoid = saturate(place(sign * x, device, dtype), place(sign * y, device, dtype))
        np.testing.assert_array_equal(host(tanh), np.sign(sign * x))
        np.testing.assert_array_equal(host(sigmoid), sign * y > 0)


@pytest.mark.parametrize("first", NUMPY)
@pytest.mark.parametrize("second", NUMPY)
def test_type_promotion(device, first, second):
    def formula(m, a, b, number):
        return a * b, a < b, m.exp(a) * 0.5 + number, b.max(), a.sum(), b.mean(), a - a.mean()

    a, b = place(normal(37) + 1, device, first), place(normal(2, 37) + 1, device, second)
    promoted = first if first == second else "f32"
    results = assert_matches(formula, device, a, b, 1.5)
    assert [*map(dtype_of, results)] == [promoted, promoted, first, second, "f32", "f32", "f32"]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_astype_rounds_to_nearest_even(device, dtype):
    ties = 1 + np.arange(16) * 2.0 ** (-11 if dtype == "f16" else -8)
    x = place(np.concatenate([SPECIAL, ties, [65519, 65520, 2**-25, 1e-7], normal(99)]), device)
    names = dtype, NUMPY[dtype], np.dtype(NUMPY[dtype]), TORCH[dtype]
    results = trine.fuse(lambda x: (x.astype(dtype).astype("f32"), *map(x.astype, names)))(x)
    assert [*map(dtype_of, results)] == ["f32", dtype, dtype, dtype, dtype]
    for result in results:
        np.testing.assert_array_equal(host(result), rounded(host(x), dtype))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_16_bit_value_survives_f32_in_between(device, dtype):
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(NUMPY[dtype]).astype(np.float64)
    factor = 1024 if dtype == "f16" else 1
    result = trine.fuse(lambda x: x * factor / factor)(place(values, device, dtype))
    np.testing.assert_array_equal(host(result), values)


def test_values_are_not_rounded_between_steps(device):
    result = trine.fuse(lambda x: x + 1024 - 1024)(place([1, 3], device, "bf16"))
    assert host(result).tolist() == [1, 3]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, dtype, layout):
    def formula(m, x, y):
        return x * y + 1, (x - y).sum(1), x.max(-1)

    if layout not in layouts(device):
        pytest.skip("PyTorch has no negative strides")
    for shape in [(3, 5, 7), (2, 40, 136)]:
        x, y = normal(2, *shape)
        x = place(x, device, dtype, layout)
        assert_matches(formula, device, x, place(y, device, dtype))
        assert_matches(formula, device, x, place(y, device, dtype, layout), out_layout=layout)


@pytest.mark.parametrize(
    ("first", "second"),
    [((5, 1), (1, 72)), ((5, 72), (72,)), ((), (3, 9)), ((), ()), ((2, 1) * 4, (1, 3) * 4)],
)
def test_broadcasting(device, first, second):
    a, b = place(normal(*first), device), place(normal(*second) + 2, device)
    assert_matches(lambda m, a, b: (a * b, a + 1, (a - b).sum()), device, a, b)


def test_an_input_with_zero_strides(device):
    column = place(normal(6, 1), device)
    x = np.broadcast_to(column, (6, 40)) if device == "cpu" else column.expand(6, 40)
    assert_matches(lambda m, x: (x * 2, x.sum(0), x.sum(1), x.mean()), device, x)


@pytest.mark.parametrize("length", [1, 5, 1023, 1024, 4099, 2**17 + 3])
def test_tails_and_in_place(device, length):
    a, b = (Placed(x, device) for x in normal(2, length))
    old_a, old_b = a.read(), b.read()
    swap = trine.fuse(lambda a, b: (b * 2, a - b))
    assert launches(swap, a.array, b.array) == 1
    swap(a.array, b.array, out=(a.array, b.array))
    assert_near(a.read(), old_b * 2, 1e-5)
    assert_near(b.read(), old_a - old_b, 1e-5)


def test_an_input_read_twice_into_itself(device):
    x = place([1, 2, 3, 4], device)
    assert trine.fuse(lambda x: 2 * x + x)(x, out=x) is x
    assert host(x).tolist() == [3, 6, 9, 12]


def test_a_reversed_numpy_view():
    x = np.float32([1, 2, 3, 4])
    assert trine.fuse(lambda x: x - 1)(x[::-1]).tolist() == [3, 2, 1, 0]


def test_interleaved_views_do_not_overlap(device):
    x = place([1, 2, 3, 4, 5, 6], device)
    trine.add(x[::2], x[::2], out=x[1::2])
    assert host(x).tolist() == [1, 2, 3, 6, 5, 10]
