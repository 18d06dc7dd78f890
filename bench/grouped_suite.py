"""Times linear layers whose weights have a scale for each group: integer ones, and ternary ones."""

from collections.abc import Callable
from functools import partial

import humming_peer
import torch
import trine
from ternary_suite import SHAPES, print_means
from timing import Bench, Call, Result, relative_error

GROUP = 128
BATCHES = [1, 16, 64, 256, 4096]

Weight = trine.IntWeight | trine.TernaryWeight
# Given x and out, returns the calls of a baseline.
Baseline = Callable[[torch.Tensor, torch.Tensor], list[Call]]


def _calls(weights: list[Weight], x: torch.Tensor, out: torch.Tensor) -> list[Call]:
    return [partial(trine.linear, x, weight, out=out) for weight in weights]


def _dense_baseline(bench: Bench, dense: torch.Tensor) -> tuple[str, Baseline]:
    matrices = [dense.clone() for _ in bench.copies(dense.nbytes)]
    name = "cuBLAS bf16" if bench.on_gpu else "PyTorch f32"
    return name, lambda x, out: [partial(torch.matmul, x, w.T, out=out) for w in matrices]


def _best_baseline(bench: Bench, dense: torch.Tensor, bits: int) -> tuple[str, Baseline]:
    if not (bench.on_gpu and humming_peer.is_installed()):
        return _dense_baseline(bench, dense)
    return "Humming", humming_peer.HummingLayers(bench, dense, bits, GROUP).calls


def _compare(
    bench: Bench,
    kind: str,
    make: Callable[[], Weight],
    dense: torch.Tensor,
    baseline: tuple[str, Baseline],
    batches: list[int],
) -> list[Result]:
    """Times the weight that `make` returns, and checks it against `dense`, which has its values."""
    rows, columns = dense.shape
    weights = [make()]
    weights += [make() for _ in bench.copies(weights[0].nbytes)[1:]]
    results = []
    for tokens in batches if bench.on_gpu else [1, 512]:
        x, out = bench.random(tokens, columns), bench.random(tokens, rows)
        # Compute-bound work on a CPU gains nothing from a warm cache, so one copy is enough.
        count = None if bench.on_gpu or tokens == 1 else 1
        ours = _calls(weights, x, out)[:count]
        result = bench.compare(
            f"{rows} x {columns}, M={tokens}, {kind}",
            ours,
            baseline[0],
            baseline[1](x, out)[:count],
            error=relative_error(ours[0](), x @ dense.T),
            moved=weights[0].nbytes,
            operations=2 * tokens * rows * columns if tokens > 16 else 0,
        )
        results.append(result)
    return results


def _shapes(bench: Bench) -> list[tuple[int, int]]:
    return SHAPES if bench.on_gpu else [(13824, 2560)]


def _random_codes(bench: Bench, shape: tuple[int, int], low: int, high: int) -> torch.Tensor:
    return torch.randint(low, high + 1, shape, dtype=torch.int8, device=bench.device)


def _random_scales(
    bench: Bench, codes: torch.Tensor, group: int, dtype: torch.dtype
) -> torch.Tensor:
    shape = (codes.shape[0], codes.shape[1] // group)
    return ((torch.rand(shape, device=bench.device) + 1) / 128).to(dtype).float()


def _dequantised(bench: Bench, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    grouped = codes.unflatten(1, (scales.shape[1], -1))
    return (grouped * scales[..., None]).flatten(1).to(bench.dtype)


def _integers(
    bench: Bench, bits: int, group: int, batches: list[int], beside_humming: bool
) -> None:
    results = []
    for shape in _shapes(bench):
        codes = _random_codes(bench, shape, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        scales = _random_scales(bench, codes, group, torch.bfloat16)
        dense = _dequantised(bench, codes, scales)
        make = partial(trine.IntWeight.from_codes, codes, scales, bits=bits)
        baseline = (
            _best_baseline(bench, dense, bits) if beside_humming else _dense_baseline(bench, dense)
        )
        results += _compare(bench, f"int{bits}, groups of {group}", make, dense, baseline, batches)
    print_means(bench, results)


def int4(bench: Bench) -> None:
    _integers(bench, 4, GROUP, BATCHES, beside_humming=True)


def int8(bench: Bench) -> None:
    _integers(bench, 8, GROUP, [1, 16, 4096], beside_humming=False)


def small_groups(bench: Bench) -> None:
    """The groups of a GGUF file's Q4_0 and Q8_0."""
    for bits in (4, 8):
        _integers(bench, bits, 32, [1, 4096], beside_humming=False)


def ternary_groups(bench: Bench) -> None:
    """Scales in bf16, as Humming has them, and in f16, as Ternary Bonsai does."""
    results = []
    for shape in _shapes(bench):
        trits = _random_codes(bench, shape, -1, 1)
        single = [trine.TernaryWeight.from_trits(trits) for _ in bench.copies(trits.numel() // 4)]
        best = _best_baseline(bench, trits.to(bench.dtype), 2)
        for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "f16")):
            scales = _random_scales(bench, trits, GROUP, dtype)
            make = partial(trine.TernaryWeight.from_trits, trits, scales)
            dense = _dequantised(bench, trits, scales)
            results += _compare(bench, f"ternary, {name} scales", make, dense, best, BATCHES)
        results += _compare(
            bench, "ternary groups", make, dense, ("one scale", partial(_calls, single)), [1, 16]
        )
    print_means(bench, results)
