"""IntWeight, `linear` on each kind of weight, and pickles of weights."""

import copy
import pickle
import re

import numpy as np
import pytest

import torch
import trine
from references import TOLERANCES, error, random_int_weight


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("batch", "columns", "scale_shape", "offsets"),
    [
        ((), 101, (70,), False),
        ((5,), 131, (70, 1), True),
        ((2, 3), 48, (70, 3), True),
        ((40,), 512, (70, 2), False),
    ],
)
def test_products(device, dtype, activations, bits, batch, columns, scale_shape, offsets):
    w, dense = random_int_weight(device, bits, columns, scale_shape, offsets)
    x = torch.randn(*batch, columns, device=device).to(dtype)
    bias = torch.randn(70, device=device)
    exact = x.double()
    if activations == "int8":
        peak = x.float().abs().amax(-1, keepdim=True)
        factor = torch.full_like(peak, 127) / peak  # 127 / peak would round twice, and flip ties.
        exact = (x.float() * factor).round().double() / factor
    expected = exact @ dense.T + bias
    y = trine.linear(x, w, bias=bias, activations=activations)
    assert y.dtype == dtype
    assert error(y, expected) < TOLERANCES[dtype]

    # In f32 the result shows whether the weight was rounded, which only a GPU may do.
    out = torch.full_like(y, torch.nan, dtype=torch.float32)
    assert trine.linear(x, w, bias=bias, activations=activations, out=out) is out
    has_groups_or_offsets = offsets or w.scale().size > 70
    rounds = device == "cuda" and activations == "float" and has_groups_or_offsets
    assert error(out, expected) < TOLERANCES[dtype if rounds else torch.float32]


def test_ternary_and_dense_weights(device):
    trits = torch.randint(-1, 2, (9, 37), device=device, dtype=torch.int8)
    x, bias = torch.randn(2, 3, 37, device=device), torch.randn(9, device=device)
    expected = x.double() @ trits.double().T + bias
    for w in trine.TernaryWeight.from_trits(trits), trits.half(), trits.float().T.contiguous().T:
        assert error(trine.linear(x, w, bias=bias), expected) < 1e-5


def test_numpy_arrays():
    matrix = np.random.default_rng(0).standard_normal((5, 256), dtype=np.float32)
    x = np.eye(256, dtype=np.float32)
    np.testing.assert_array_equal(trine.linear(x, matrix), matrix.T, strict=True)
    w = trine.IntWeight.quantize(matrix)
    assert (w.shape, w.device, w.scale().shape, w.offset()) == ((5, 256), "cpu", (5, 2), None)
    assert repr(w) == "IntWeight(shape=(5, 256), bits=4, device='cpu')"
    step = w.scale().repeat(128, 1)
    assert (abs(w.codes() * step - matrix) <= step * 0.50001).all()
    np.testing.assert_allclose(trine.linear(x, w), (w.codes() * step).T, rtol=1e-6)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 0)])
@pytest.mark.parametrize("group", [None, 16])
def test_empty_weights(device, shape, group):
    rows, columns = shape
    w = trine.IntWeight.quantize(torch.ones(shape, device=device), group=group)
    w = pickle.loads(pickle.dumps(w))
    assert w.codes().shape == shape
    assert w.scale().shape == ((rows,) if group is None else (rows, columns // group))
    bias = torch.arange(float(rows), device=device)
    y = trine.linear(torch.ones(2, columns, device=device), w, bias=bias)
    assert torch.equal(y, bias.expand(2, rows))


@pytest.mark.parametrize(("bits", "group", "size"), [(4, 128, 4.125), (8, 32, 8.5), (4, 16, 5)])
def test_a_weight_and_its_pickle_take_the_packed_size(device, bits, group, size):
    w = trine.IntWeight.quantize(torch.randn(256, 1024, device=device), bits, group)
    assert w.nbytes == 256 * 1024 * size / 8
    assert len(pickle.dumps(w)) < w.nbytes + 500


def test_pickled_trits_take_two_bits_in_any_shape():
    trits = np.random.default_rng(0).integers(-1, 2, (201, 403), np.int8)
    w = trine.TernaryWeight.from_trits(trits, 0.1)
    stored = pickle.dumps(w)
    assert len(stored) < trits.size / 4 + 500
    np.testing.assert_array_equal(pickle.loads(stored).trits(), trits)
    np.testing.assert_array_equal(pickle.loads(stored).scale(), np.float32(0.1), strict=True)


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize(
    ("bits", "columns", "scale_shape", "offsets"),
    [(4, 5, (3,), False), (4, 48, (3, 3), True), (8, 7, (3, 1), True)],
)
def test_a_pickle_keeps_everything(device, protocol, bits, columns, scale_shape, offsets):
    w, _ = random_int_weight(device, bits, columns, scale_shape, offsets)
    stored = pickle.dumps(w, protocol)
    assert not re.search(rb"trine[.\w]*\._", stored)
    for opened in pickle.loads(stored), copy.deepcopy(w):
        assert repr(opened) == repr(w)
        for part in "codes", "scale", "offset":
            np.testing.assert_array_equal(getattr(opened, part)(), getattr(w, part)(), strict=True)


def test_the_pickled_form_is_fixed():
    """The codes are cut into equal runs, and each run fills one field of the bytes."""
    trits = trine.TernaryWeight.from_trits(np.array([[1, -1, 0, 1, -1]], np.int8))
    assert trits.__getstate__()["codes"].tolist() == [0b00_11_00_01, 0b00_00_01_11]
    w = trine.IntWeight.__new__(trine.IntWeight)
    floats = {"scale": np.float16([0.5]), "offset": np.float16([3])}
    codes = np.uint8([0xF8, 0x07])
    w.__setstate__({"shape": (1, 3), "bits": 4, "codes": codes, "device": "cpu", **floats})
    assert (w.codes() * w.scale() + w.offset()).tolist() == [[-1, 6.5, 2.5]]


CODES, ONES, X = np.zeros((2, 96), np.int8), np.ones(2, np.float32), np.ones(96, np.float32)
MATRIX = CODES.astype(np.float32)


def from_codes(codes=CODES, scale=ONES, bits=4, **options):
    return trine.IntWeight.from_codes(codes, scale, bits=bits, **options)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: from_codes(bits=2), ValueError, "bits must be 4 or 8, got 2"),
        (lambda: from_codes(bits="4"), TypeError, "bits must be 4 or 8, got str"),
        (lambda: from_codes(CODES + 8), ValueError, r"from -8 to 7 for 4 bits, got 8 at \[0, 0\]"),
        (lambda: from_codes(CODES.view(np.uint8)), TypeError, "codes must be int8, got uint8"),
        (lambda: from_codes(CODES[0]), ValueError, r"codes must be \[N, K\]"),
        (lambda: from_codes(scale=1.0), TypeError, "scale must be an array"),
        (lambda: from_codes(scale=ONES[:1]), ValueError, r"scale must be \[N\] or"),
        (lambda: from_codes(scale=MATRIX[:, :2]), ValueError, "a power of two from 16 up"),
        (lambda: from_codes(scale=MATRIX[:, :12]), ValueError, "a power of two from 16 up"),
        (lambda: from_codes(scale=MATRIX[:, :0]), ValueError, r"got shape \[2, 0\]"),
        (lambda: from_codes(scale=ONES * np.inf), ValueError, "scale must be finite, got inf"),
        (lambda: from_codes(offset=ONES * np.nan), ValueError, "offset must be finite"),
        (lambda: from_codes(offset=MATRIX[:, :3]), ValueError, "offset must be the shape of scale"),
        (lambda: trine.IntWeight.quantize(MATRIX), ValueError, "group must divide K = 96, got 128"),
        (lambda: trine.IntWeight.quantize(MATRIX, group=48), ValueError, "power of two.*got 48"),
        (lambda: trine.IntWeight.quantize(MATRIX, group=0), ValueError, "power of two.*got 0"),
        (lambda: trine.IntWeight.quantize(MATRIX, group=32.0), TypeError, "an integer or None"),
        (lambda: trine.IntWeight.quantize(CODES), TypeError, "matrix must be f32, f16 or bf16"),
        (lambda: trine.IntWeight(CODES), TypeError, "make an IntWeight with from_codes"),
        (lambda: trine.linear(X, [[1.0]]), TypeError, "an IntWeight or an array, got list"),
        (lambda: trine.linear(X[1:], from_codes()), ValueError, "^linear: x must be .* K = 96"),
        (lambda: trine.linear(X, MATRIX, activations="int8"), ValueError, "got a dense weight"),
        (lambda: trine.linear(X, MATRIX, activations="fp8"), ValueError, "activations must be"),
        (lambda: trine.ternary_linear(X, from_codes()), TypeError, "TernaryWeight, got IntWeight"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
