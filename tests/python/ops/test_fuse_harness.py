"""What the tests of fused expressions share, and proof that its checks can fail.

A formula takes its functions from its first argument, so one text serves trine and the reference.
"""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import torch
import trine

NUMPY = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
TORCH = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# f32 arithmetic, then one rounding to the result's type.
TOLERANCE = {"f32": 1e-5, "f16": 1e-5 + 2**-11, "bf16": 1e-5 + 2**-8}
LAYOUTS = ["dense", "transposed", "sliced", "padded", "misaligned", "reversed"]
GUARD = 64

REFERENCE = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("round", "floor", "ceil", "sign", "sin", "cos")},
    log1p=np.log1p,
    expm1=np.expm1,
    clamp=np.clip,
    where=np.where,
    rsqrt=lambda x: 1 / np.sqrt(x),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    erf=lambda x: torch.tensor(x, dtype=torch.float64).erf().numpy(),
)


def fused(formula):
    return trine.fuse(lambda *arguments: formula(trine, *arguments))


def launches(function, *arguments):
    return int(re.match(r"(\d+) kernels?", function.explain(*arguments))[1])


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def rounded(values, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(NUMPY[dtype]).astype(np.float64)


def host(array):
    if isinstance(array, torch.Tensor):
        return array.double().cpu().numpy()
    return np.array(array, np.float64)


def dtype_of(array):
    names = TORCH if isinstance(array, torch.Tensor) else NUMPY
    return next(name for name, dtype in names.items() if array.dtype == dtype)


def layouts(device):
    """PyTorch has no negative strides."""
    return LAYOUTS if device == "cpu" else LAYOUTS[:-1]


def _arrange(shape, layout):
    """Strides and the offset of element 0, and the length of a buffer with guards at both ends."""
    strides, span = [0] * len(shape), 2 if layout == "sliced" else 1
    for axis in sorted(range(len(shape)), reverse=layout != "transposed"):
        strides[axis] = span
        span = span * max(shape[axis], 1) + {"sliced": 1, "padded": 8}.get(layout, 0)
    if layout == "reversed":
        return [-stride for stride in strides], GUARD + span - 1, span + 2 * GUARD
    return strides, GUARD + (layout == "misaligned"), span + 2 * GUARD


class Placed:
    """An array in a buffer of NaN: NumPy's on the CPU and PyTorch's on the GPU."""

    def __init__(self, values, device, dtype="f32", layout="dense"):
        self.shape = np.shape(values)
        self.strides, self.offset, length = _arrange(self.shape, layout)
        self.buffer = np.full(length, np.nan)
        self._view(self.buffer)[...] = rounded(values, dtype)
        if device == "cpu":
            self.buffer = self.buffer.astype(NUMPY[dtype])
            self.array = self._view(self.buffer)
        else:
            self.buffer = torch.from_numpy(self.buffer).to(device, TORCH[dtype])
            self.array = self.buffer.as_strided(self.shape, self.strides, self.offset)

    def _view(self, buffer):
        size = buffer.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * size, strides)

    def read(self):
        around = host(self.buffer)
        self._view(around)[...] = np.nan
        assert np.isnan(around).all(), "a write outside the array"
        return host(self.array)


def place(values, device, dtype="f32", layout="dense"):
    return Placed(values, device, dtype, layout).array


def assert_near(actual, expected, bound):
    """max|error| <= bound * max|expected|, with NaN and infinities in the same places."""
    expected = np.asarray(expected, np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(host(actual), expected, rtol=0, atol=bound * scale)


def assert_matches(formula, device, *arguments, out_layout="dense"):
    """Compares new results, then guarded outputs, with float64. Returns the new results."""
    function = fused(formula)
    with np.errstate(all="ignore"):
        expected = as_tuple(formula(REFERENCE, *map(host, arguments)))
    results = as_tuple(function(*arguments))
    outs = [Placed(np.full(r.shape, np.nan), device, dtype_of(r), out_layout) for r in results]
    arrays = tuple(out.array for out in outs)
    function(*arguments, out=arrays if len(arrays) > 1 else arrays[0])
    for result, out, reference in zip(results, outs, expected, strict=True):
        assert_near(result, reference, TOLERANCE[dtype_of(result)])
        assert_near(out.read(), reference, TOLERANCE[dtype_of(result)])
    return results


def run_python(script, **environment):
    """What a fresh interpreter prints."""
    command, variables = [sys.executable, "-c", script], os.environ | environment
    process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout


def softmax(m, x, axis=-1):
    weights = m.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def test_a_stray_write_shows(device):
    for layout in layouts(device):
        placed = Placed(normal(3, 4), device, "bf16", layout)
        np.testing.assert_array_equal(placed.read(), rounded(normal(3, 4), "bf16"))
        placed.buffer[GUARD - 1] = 0
        with pytest.raises(AssertionError, match="outside"):
            placed.read()


@pytest.mark.parametrize("wrong", [[1.01, np.inf], [np.nan, np.inf], [1, -np.inf], [[1, np.inf]]])
def test_a_wrong_result_shows(wrong):
    with pytest.raises(AssertionError):
        assert_near(wrong, [1, np.inf], 1e-3)
