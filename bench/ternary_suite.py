"""The ternary layer, quantisation counted, beside PyTorch's dense product of the same weights."""

from functools import partial

import torch

import trine
from timing import Bench, relative_error

SHAPES = [(2560, 2560), (3840, 2560), (13824, 2560), (2560, 6912), (55296, 5120)]
SCALE = 2**-6  # Exact in bf16, so both sides have the same weights.


def _layer(bench: Bench, rows: int, columns: int, batches: list[int]) -> None:
    trits = torch.randint(-1, 2, (rows, columns), dtype=torch.int8)
    first = trine.TernaryWeight.from_trits(trits, SCALE)
    packed = torch.from_numpy(first.to_packed("row2")).to(bench.device)
    weights = [
        trine.TernaryWeight.from_packed(packed, "row2", SCALE) for _ in bench.copies(first.nbytes)
    ]
    dense = trits.to(bench.device).to(bench.dtype) * SCALE
    matrices = [dense.clone() for _ in bench.copies(dense.nbytes)]
    for tokens in batches:
        x = bench.random(tokens, columns)
        out = bench.random(tokens, rows)
        # Work that is bound by arithmetic gains nothing from a warm cache, and is slow to rotate.
        count = None if bench.on_gpu or tokens == 1 else 1
        theirs = [partial(torch.matmul, x, matrix.T, out=out) for matrix in matrices[:count]]
        expected = theirs[0]().clone()
        for activations in ("int8", "float"):
            ours = [
                partial(trine.ternary_linear, x, weight, activations=activations, out=out)
                for weight in weights[:count]
            ]
            bench.compare(
                f"ternary {rows} x {columns}, M={tokens}, {activations}",
                ours,
                "cuBLAS bf16" if bench.on_gpu else "PyTorch f32",
                theirs,
                error=relative_error(ours[0](), expected),
                tolerance=0.03,
                moved=first.nbytes,
                operations=2 * tokens * rows * columns if tokens > 16 else 0,
            )


def ternary(bench: Bench) -> None:
    for rows, columns in SHAPES if bench.on_gpu else [(13824, 2560)]:
        _layer(bench, rows, columns, [1, 16, 64, 256, 4096] if bench.on_gpu else [1, 512])
