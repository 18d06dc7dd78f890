"""Times fused expressions against torch.compile on the GPU, and PyTorch eager on the CPU.

Compile times need a fresh process, so the suite also runs this file as a script, which prints the
seconds that each first call takes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from torch.nn import functional

import torch
import trine
from timing import Bench, Result, relative_error

Formula = Callable[..., Any]
Shape = tuple[int, ...]

ROWS, HIDDEN, EPSILON = 16384, 4096, 1e-5
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sin", "sqrt", "rsqrt", "tanh", "sigmoid", "erf")


@trine.fuse
def softmax_f32(x: Any) -> Any:
    weights = trine.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@trine.fuse
def rms_norm_f32(x: Any, weight: Any) -> Any:
    return x * trine.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight


@trine.fuse
def softmax(x: Any) -> Any:
    return softmax_f32(x).astype("bf16")


@trine.fuse
def rms_norm(x: Any, weight: Any) -> Any:
    return rms_norm_f32(x, weight).astype("bf16")


@trine.fuse
def column_sums(x: Any) -> Any:
    return x.sum(0)


@trine.fuse
def bias_gelu(x: Any, bias: Any) -> Any:
    y = x + bias
    return 0.5 * y * (1 + trine.erf(y * 0.5**0.5))


def _sinkhorn(x: Any) -> Any:
    for _ in range(100):
        x = x / x.sum(1, keepdims=True)
        x = x / x.sum(0, keepdims=True)
    return x


def _tanh_l1(x: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = x.tanh()
    diff = y - target
    return y, diff, diff.abs().sum()


def _lsgan(a: torch.Tensor, b: torch.Tensor, g: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (a - 1) ** 2, (b - 1) ** 2, g * (a - 1) / a.numel(), g * (b - 1) / b.numel()


def _softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, (HIDDEN,), weight, EPSILON)


def _eager_tanh_l1(library: ModuleType, spare: Any, x: Any, target: Any, out: Any) -> Any:
    y, diff, loss = out
    library.subtract(library.tanh(x, out=y), target, out=diff)
    library.sum(library.abs(diff, out=spare), 0, out=loss)
    return out


def _tensors(results: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(x) for x in (results if isinstance(results, tuple) else [results])]


def _error(ours: Formula, theirs: Formula) -> float:
    results = _tensors(theirs())
    expected = [x.clone() for x in results]
    for x in results:
        x.fill_(torch.nan)  # Both sides may write to the same tensors, so erase these results.
    errors = [relative_error(*pair) for pair in zip(_tensors(ours()), expected, strict=True)]
    return float(np.max(errors))


def _beside_compile(
    bench: Bench,
    name: str,
    ours: Formula,
    theirs: Formula,
    shapes: Sequence[Shape],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Both sides allocate outputs from PyTorch, which costs nothing when a CUDA graph replays."""
    sets = [[bench.random(*shape, dtype=dtype) for shape in shapes]]
    read = sum(x.nbytes for x in sets[0])
    # A small case measures launch latency, so it keeps one copy of its data, which stays in L2.
    if read > 10**7:
        sets += [[x.clone() for x in sets[0]] for _ in bench.copies(read)[1:]]
    compiled = torch.compile(theirs, dynamic=False)
    mine, other = ([partial(side, *inputs) for inputs in sets] for side in (ours, compiled))
    bench.compare(
        name,
        mine,
        "torch.compile",
        other,
        error=_error(mine[0], other[0]),
        tolerance=1e-5 if dtype == torch.float32 else 0.01,
        moved=read + sum(x.nbytes for x in _tensors(mine[0]())),
    )


def _gpu_kernels(bench: Bench) -> None:
    case = partial(_beside_compile, bench)
    for size in (100_663_296, 196_608):
        case(f"tanh_l1, {size:,} f32", trine.tanh_l1, _tanh_l1, [(size,)] * 2)
    case("lsgan, 900 f32", trine.lsgan, _lsgan, [(900,)] * 3)
    case("column sums, 1,048,576 x 64 f32", column_sums, lambda x: x.sum(0), [(2**20, 64)])
    matrix, row, label = (ROWS, HIDDEN), (HIDDEN,), f"{ROWS} x {HIDDEN} bf16"
    for name, ours, theirs, shapes in [
        ("softmax", softmax, _softmax, [matrix]),
        ("RMSNorm", rms_norm, _rms_norm, [matrix, row]),
        ("GELU with a bias", bias_gelu, lambda x, bias: functional.gelu(x + bias), [matrix, row]),
    ]:
        case(f"{name}, {label}", ours, theirs, shapes, torch.bfloat16)


def _print_first_calls() -> None:
    x = torch.randn(64, HIDDEN, device="cuda", dtype=torch.bfloat16)
    q = x.view(1, 64, -1, 128)
    trine.attention(q, q, q)  # Keeps the start-up of CUDA and trine out of the compile times.
    peers = [torch.compile(peer, dynamic=False) for peer in (_softmax, _rms_norm)]
    for first, second in ([softmax, rms_norm], peers):
        for call in (partial(first, x), partial(second, x, x[0])):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            print(time.perf_counter() - start)


def _first_calls(bench: Bench) -> None:
    # The CUDA driver's cache is redirected too, or it would hide NVRTC's work on a second run.
    caches = ["XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | dict.fromkeys(caches, folder)
        for state in ("compiled", "from the disk cache"):
            printed = subprocess.check_output([sys.executable, __file__], env=variables, text=True)
            times = [float(word) * 1e6 for word in printed.split()[-4:]]
            for which, mine, other in zip(("first", "second"), times[:2], times[2:], strict=True):
                name = f"first call, {which} formula, {state}"
                bench.record(Result(name, mine, "", "torch.compile", other, None))


def _tanh_l1_calls(bench: Bench, size: int, library: ModuleType) -> tuple[partial, partial]:
    """Returns trine's call and the baseline's, on the same inputs and preallocated outputs."""
    tensors = [bench.random(*shape, dtype=torch.float32) for shape in [(size,)] * 5 + [()]]
    spare, x, target, *out = tensors if library is torch else [x.numpy() for x in tensors]
    ours = partial(trine.tanh_l1, x, target, out=tuple(out))
    return ours, partial(_eager_tanh_l1, library, spare, x, target, tuple(out))


def _small_calls(bench: Bench, library: ModuleType, peer: str) -> None:
    """Measures Python's wall time per call. The GPU keeps up, so this is the host's overhead."""
    tanh_l1 = _tanh_l1_calls(bench, 900, library)
    inputs, out = tanh_l1[0].args, tanh_l1[0].keywords["out"][0]
    add = [partial(side.add, *inputs, out=out) for side in (trine, library)]
    clock = Bench("cpu", results=bench.results)
    for op, (ours, theirs), arrays in [("add", add, 3), ("tanh_l1", tanh_l1, 4)]:
        name, error = f"call from Python with out=, {op}, 900 f32", _error(ours, theirs)
        moved = arrays * out.nbytes
        clock.compare(name, [ours], peer, [theirs], error=error, tolerance=1e-5, moved=moved)


def _cpu_kernels(bench: Bench) -> None:
    for size in (98_304, 2**24):
        moved = 4 * 4 * size
        copies = bench.copies(moved) if moved > 10**7 else range(1)
        ours, theirs = zip(*(_tanh_l1_calls(bench, size, torch) for _ in copies), strict=True)
        name, error = f"tanh_l1, {size:,} f32", _error(ours[0], theirs[0])
        bench.compare(name, ours, "PyTorch", theirs, error=error, tolerance=1e-5, moved=moved)
    x = bench.random(512, 512, dtype=torch.float32).exp().numpy()
    mine, other = partial(trine.fuse(_sinkhorn), x), partial(_sinkhorn, x)
    name, error = "Sinkhorn, 100 rounds on 512 x 512 f32", _error(mine, other)
    bench.compare(name, [mine], "NumPy", [other], error=error, tolerance=1e-5, moved=2 * x.nbytes)


def functions(bench: Bench) -> None:
    """Times each elementary function alone, on data that stays in the caches."""
    x, out, expected = bench.random(3, 98_304, dtype=torch.float32)
    x.abs_().add_(0.01)
    formulas: dict[str, tuple[Formula, Formula]] = {
        name: (getattr(trine, name), getattr(torch, name)) for name in FUNCTIONS
    }
    formulas["pow"] = (lambda x: x**2.5, partial(torch.pow, exponent=2.5))
    for name, (formula, peer) in formulas.items():
        ours = partial(trine.fuse(formula), x, out=out)
        theirs = partial(peer, x, out=expected)
        error = _error(ours, theirs)
        label, moved = f"{name}, {len(x):,} f32", 2 * x.nbytes
        bench.compare(label, [ours], "PyTorch", [theirs], error=error, tolerance=1e-5, moved=moved)


def _step(
    formula: Formula, used: slice, inputs: list[torch.Tensor], weights: list[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    results = formula(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return torch.autograd.grad(results[used], [x for x in inputs if x.requires_grad], weights)


def _beside_autograd(
    bench: Bench,
    name: str,
    ours: Formula,
    theirs: Formula,
    inputs: list[torch.Tensor],
    used: slice = slice(None),
) -> None:
    """Times a forward pass together with a backward pass from the `used` results."""
    weights = [torch.randn_like(x) for x in _tensors(ours(*inputs))[used]]
    read = sum(x.nbytes for x in inputs)
    sets = [
        [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        for _ in (bench.copies(4 * read) if read > 10**7 else range(1))
    ]
    # At the least, both passes read the inputs, and every other tensor is read or written once.
    rest = [*_tensors(ours(*inputs)), *weights, *(x for x in inputs if x.requires_grad)]
    moved = 2 * read + sum(x.nbytes for x in rest)
    del rest

    def trimmed(*arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # A compiled backward pass would otherwise read zeros for the results that are not used.
        results = _tensors(theirs(*arguments))
        kept = range(len(results))[used]
        return tuple(x if index in kept else x.detach() for index, x in enumerate(results))

    torch.compiler.reset()
    for peer, side in [
        ("PyTorch", theirs),
        ("torch.compile", torch.compile(trimmed, dynamic=False)),
    ]:
        mine, other = (
            [partial(_step, f, used, one, weights) for one in sets] for f in (ours, side)
        )
        bench.compare(
            f"{name}, with backward",
            mine,
            peer,
            other,
            error=_error(mine[0], other[0]),
            tolerance=1e-5 if inputs[0].dtype == torch.float32 else 0.02,
            moved=moved,
        )


def fused_backward(bench: Bench) -> None:
    def leaf(*shape: int, dtype: torch.dtype | None = torch.float32) -> torch.Tensor:
        return bench.random(*shape, dtype=dtype).requires_grad_()

    case = partial(_beside_autograd, bench)
    for size in (100_663_296, 196_608) if bench.on_gpu else (2**24, 98_304):
        # Targets lie outside tanh's range, so that rounding cannot flip the sign of a gradient.
        target = 2 * bench.random(size, dtype=torch.float32).sign()
        case(f"tanh_l1, {size:,} f32", trine.tanh_l1, _tanh_l1, [leaf(size), target], slice(2, 3))
    case(
        "lsgan, 900 f32", trine.lsgan, _lsgan, [leaf(900), leaf(900), leaf(900).detach()], slice(2)
    )
    rows, dtype = (ROWS, "bf16") if bench.on_gpu else (ROWS // 8, "f32")
    x, weight = leaf(rows, HIDDEN, dtype=None), leaf(HIDDEN, dtype=None)
    label = f"{rows} x {HIDDEN} {dtype}"
    case(f"softmax, {label}", softmax if bench.on_gpu else softmax_f32, _softmax, [x])
    case(f"RMSNorm, {label}", rms_norm if bench.on_gpu else rms_norm_f32, _rms_norm, [x, weight])


def fused(bench: Bench) -> None:
    (_gpu_kernels if bench.on_gpu else _cpu_kernels)(bench)


def fused_calls(bench: Bench) -> None:
    _small_calls(bench, torch, "PyTorch")
    if bench.on_gpu:
        _first_calls(bench)
    else:
        _small_calls(bench, np, "NumPy")


if __name__ == "__main__":
    _print_first_calls()
