"""Times the ternary layer, including activation quantisation, against a dense PyTorch matmul."""

import statistics
from collections import defaultdict
from functools import partial

import torch
import trine
from timing import Bench, Result, relative_error

# (N, K) of BitNet 2B-4T's output, QKV, gate-up and down projections, then one much larger layer.
SHAPES = [(2560, 2560), (3840, 2560), (13824, 2560), (2560, 6912), (55296, 5120)]
# The down and gate-up of Falcon-E 1B, the QKV of Ternary Bonsai 1.7B, the down of bitnet_b1_58-3B.
OTHER_SHAPES = [(2048, 9216), (18432, 2048), (4096, 2048), (3200, 8640)]
SWEEP = [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 257, 384, 512]
SCALE = 2**-6  # Exact in bf16, so both sides have the same weights.


class Layer:
    """One random layer, packed and dense, in enough copies to overflow the hardware's caches."""

    def __init__(self, bench: Bench, rows: int, columns: int, dtype: torch.dtype) -> None:
        self.bench = bench
        self.name = f"{rows} x {columns}"
        self.trits = torch.randint(-1, 2, (rows, columns), dtype=torch.int8, device=bench.device)
        copies = bench.copies(rows * columns // 4)
        self.weights = [trine.TernaryWeight.from_trits(self.trits, SCALE) for _ in copies]
        dense = self.trits.to(dtype) * SCALE
        self.matrices = [dense.clone() for _ in bench.copies(dense.nbytes)]

    def compare(self, tokens: int, activations: str) -> Result:
        rows, columns = self.trits.shape
        dtype = self.matrices[0].dtype
        x, out = (self.bench.random(tokens, width, dtype=dtype) for width in (columns, rows))
        # Compute-bound work on a CPU gains nothing from a warm cache, so one copy is enough.
        count = None if self.bench.on_gpu or tokens == 1 else 1
        layer = partial(trine.ternary_linear, x, activations=activations, out=out)
        ours = [partial(layer, weight) for weight in self.weights[:count]]
        kind = "f32" if dtype == torch.float32 else "bf16"
        peer = f"{'cuBLAS' if self.bench.on_gpu else 'PyTorch'} {kind}"
        theirs = [partial(torch.matmul, x, matrix.T, out=out) for matrix in self.matrices[:count]]
        expected = theirs[0]().clone()
        return self.bench.compare(
            f"ternary {self.name}, M={tokens}, {activations}",
            ours,
            peer,
            theirs,
            error=relative_error(ours[0](), expected),
            tolerance=0.03,
            moved=self.weights[0].nbytes,
            operations=2 * tokens * rows * columns if tokens > 16 else 0,
        )


def print_means(bench: Bench, results: list[Result]) -> None:
    """Prints each case's geometric mean over 2B-4T's own shapes, and over all the shapes."""
    by_case = defaultdict(list)
    for result in results if bench.on_gpu else []:
        by_case[result.name.partition(", ")[2]].append(result)
    for case, same in by_case.items():
        ratios = [result.peer_microseconds / result.microseconds for result in same]
        own, every = statistics.geometric_mean(ratios[:4]), statistics.geometric_mean(ratios)
        print(f"{case:<36}{own:6.2f}x {same[0].peer} on 2B-4T's shapes, {every:.2f}x on all")


def _run(
    bench: Bench,
    shapes: list[tuple[int, int]],
    batches: list[int],
    *,
    dtype: torch.dtype | None = None,
    kinds: tuple[str, ...] = ("int8", "float"),
) -> None:
    results = []
    for rows, columns in shapes if bench.on_gpu else [(13824, 2560)]:
        layer = Layer(bench, rows, columns, dtype or bench.dtype)
        results += [layer.compare(tokens, kind) for kind in kinds for tokens in batches]
    print_means(bench, results)


def ternary(bench: Bench) -> None:
    _run(bench, SHAPES, [1, 16, 64, 256, 4096] if bench.on_gpu else [1, 512])


def ternary_f32(bench: Bench) -> None:
    _run(bench, SHAPES, [1, 4096] if bench.on_gpu else [1], dtype=torch.float32, kinds=("float",))


def ternary_sweep(bench: Bench) -> None:
    _run(bench, SHAPES + OTHER_SHAPES, SWEEP)
