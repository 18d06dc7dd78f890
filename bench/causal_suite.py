"""Times causal attention against PyTorch's SDPA back ends, and paged prefill against unpaged."""

import os
from functools import partial
from typing import NamedTuple
from unittest import mock

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torch
import trine
from paging import PAGE, shuffled_pages
from timing import Bench, relative_error


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 32
    dim: int = 128

    def __str__(self) -> str:
        return f"{self.batch} x {self.length}, heads {self.heads}/{self.kv_heads}, dim {self.dim}"

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.heads * self.length**2 * self.dim

    def random(self, bench: Bench, dtype: torch.dtype | None = None) -> list[torch.Tensor]:
        """Returns random q, k and v."""
        return [
            bench.random(self.batch, self.length, heads, self.dim, dtype=dtype)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        ]


SHAPES = [Shape(8, 1024), Shape(4, 4096), Shape(1, 16384), Shape(4, 4096, dim=64)]
ON_CPU = Shape(1, 2048, 16, 16)
GPU_PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttn-2": SDPBackend.FLASH_ATTENTION,
    "PyTorch": SDPBackend.EFFICIENT_ATTENTION,
}


def _beside_pytorch(
    bench: Bench,
    shapes: list[Shape],
    peer: str = "cuDNN",
    variant: str = "",
    dtype: torch.dtype | None = None,
) -> None:
    for shape in shapes:
        q, k, v = shape.random(bench, dtype)
        by_head = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        grouped = shape.heads != shape.kv_heads
        ours = partial(trine.attention, q, k, v, causal=True, out=torch.empty_like(q))
        theirs = partial(scaled_dot_product_attention, *by_head, is_causal=True, enable_gqa=grouped)
        with sdpa_kernel(GPU_PEERS[peer] if bench.on_gpu else SDPBackend.FLASH_ATTENTION):
            bench.compare(
                f"causal {shape}{variant}",
                [ours],
                peer if bench.on_gpu else "PyTorch",
                [theirs],
                error=relative_error(ours(), theirs().transpose(1, 2)),
                tolerance=1e-4 if q.dtype == torch.float32 else 0.02,
                operations=shape.operations,
            )


def causal(bench: Bench) -> None:
    _beside_pytorch(bench, SHAPES if bench.on_gpu else [ON_CPU])
    if not bench.on_gpu:
        _beside_pytorch(bench, [ON_CPU], variant=", bf16", dtype=torch.bfloat16)


def grouped_heads(bench: Bench) -> None:
    shapes = SHAPES if bench.on_gpu else [ON_CPU]
    _beside_pytorch(bench, [shape._replace(kv_heads=shape.heads // 4) for shape in shapes])


def dim_256(bench: Bench) -> None:
    shapes = SHAPES[:3] if bench.on_gpu else [ON_CPU]
    _beside_pytorch(bench, [shape._replace(heads=16, kv_heads=16, dim=256) for shape in shapes])


def f32(bench: Bench) -> None:
    _beside_pytorch(bench, SHAPES if bench.on_gpu else [ON_CPU], "PyTorch", ", f32", torch.float32)


def sm80(bench: Bench) -> None:
    if not bench.on_gpu:
        raise SystemExit("causal-sm80 needs a GPU")
    # trine reads TRINE_CUDA_TARGET only when it creates a stream's context, so this needs an unused
    # stream. PyTorch reuses streams from a pool per priority, and no other suite uses this one.
    stream = torch.cuda.Stream(priority=-1)
    with mock.patch.dict(os.environ, TRINE_CUDA_TARGET="sm80"), torch.cuda.stream(stream):
        _beside_pytorch(bench, SHAPES, "FlashAttn-2", ", sm80")


def paged(bench: Bench) -> None:
    for shape in SHAPES if bench.on_gpu else [ON_CPU]:
        q, k, v = shape.random(bench)
        pages = shuffled_pages(shape.batch * shape.length, bench.device)
        caches = (x.view(-1, PAGE, shape.kv_heads, shape.dim)[pages.argsort()] for x in (k, v))
        starts = (
            torch.arange(shape.batch + 1, dtype=torch.int32, device=bench.device) * shape.length
        )
        rows = q.flatten(0, 1)
        arguments = rows, *caches, pages.view(shape.batch, -1), starts.diff()
        ours = partial(
            trine.paged_attention, *arguments, q_starts=starts, out=torch.empty_like(rows)
        )
        theirs = partial(trine.attention, q, k, v, causal=True, out=torch.empty_like(q))
        bench.compare(
            f"causal {shape}, paged",
            [ours],
            "unpaged",
            [theirs],
            error=relative_error(ours(), theirs().flatten(0, 1)),
            operations=shape.operations,
        )
