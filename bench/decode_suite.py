"""Times paged decode attention against unpaged PyTorch, or against trine's default options."""

from collections.abc import Callable, Sequence
from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import torch
import trine
from paging import LAYOUTS, PAGE, in_layout, shuffled_pages
from timing import Bench, Call, relative_error

DIM = 128
FP8_SCALE = 2**-5  # A power of two, so that the bf16 baseline holds exactly the same values.

# A list of (sequence count, sequence length) groups, then the query heads and the KV heads.
Shape = tuple[list[tuple[int, int]], int, int]
LARGE: Shape = ([(64, 4096)], 32, 8)
SKEWED: Shape = ([(1, 65536), (127, 256)], 32, 8)
SHAPES: list[Shape] = [
    ([(1, 1024)], 20, 5),
    ([(1, 32768)], 32, 8),
    ([(16, 4096)], 32, 8),
    LARGE,
    ([(256, 1024)], 20, 5),
]
ON_CPU: Shape = ([(8, 2048)], 32, 8)
SKEWED_ON_CPU: Shape = ([(1, 8192), (31, 256)], 32, 8)


class Step:
    """The queries and page table of one decode step, and calls that run it on a KV cache."""

    def __init__(self, bench: Bench, shape: Shape, dtype: torch.dtype | None = None) -> None:
        groups, heads, self.kv_heads = shape
        self.bench = bench
        self.name = " + ".join(f"{seqs} x {length}" for seqs, length in groups)
        self.name += f", heads {heads}/{self.kv_heads}"
        lengths = [length for seqs, length in groups for _ in range(seqs)]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=bench.device)
        self.q = bench.random(len(lengths), heads, DIM, dtype=dtype)
        self.elements = 2 * sum(lengths) * self.kv_heads * DIM
        pages = shuffled_pages(sum(lengths), bench.device)
        parts = pages.split([seqs * length // PAGE for seqs, length in groups])
        self.tables = [part.view(seqs, -1) for part, (seqs, _) in zip(parts, groups, strict=True)]
        width = max(lengths) // PAGE
        self.table = torch.cat([pad(table, (0, width - table.shape[1])) for table in self.tables])

        self.has_cudnn = bench.on_gpu and self.q.dtype != torch.float32

    def caches(self, item_bytes: int | None = None) -> list[torch.Tensor]:
        """Returns random KV caches, enough to overflow L2 if an element takes `item_bytes`."""
        copies = self.bench.copies(self.elements * (item_bytes or self.q.itemsize))
        shape = 2, -1, PAGE, self.kv_heads, DIM
        return [self.bench.random(self.elements, dtype=self.q.dtype).view(shape) for _ in copies]

    def ours(self, cache: Sequence[torch.Tensor], **options: object) -> Call:
        arguments = self.q, *cache, self.table, self.lengths
        return partial(trine.paged_attention, *arguments, out=torch.empty_like(self.q), **options)

    def unpaged(self, cache: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
        """Returns the baseline, which makes one SDPA call for each group of equal lengths."""
        calls = []
        queries = self.q.split([len(table) for table in self.tables])
        for q, table in zip(queries, self.tables, strict=True):
            k, v = (part[table].flatten(1, 2).transpose(1, 2).contiguous() for part in cache)
            # Except for cuDNN, SDPA is fastest with a GQA group's heads passed as query rows.
            rows = q[:, :, None] if self.has_cudnn else q.unflatten(1, (self.kv_heads, -1))
            calls.append(
                partial(scaled_dot_product_attention, rows, k, v, enable_gqa=self.has_cudnn)
            )
        return lambda: [call() for call in calls]

    def compare(
        self, variant: str, ours: list[Call], peer: str, theirs: list[Call], item_bytes: int = 0
    ) -> None:
        expected = theirs[0]()
        if isinstance(expected, list):
            expected = torch.cat([group.flatten(1, 2) for group in expected])
        # A long sequence's outputs average out to small values. Each sequence is normalised on its
        # own, so that a short one's larger outputs cannot hide an error in a long one.
        size = expected.float().abs().amax((1, 2), keepdim=True)
        self.bench.compare(
            f"decode {self.name}{variant and ', '}{variant}",
            ours,
            peer,
            theirs,
            error=relative_error(ours[0]() / size, expected / size),
            tolerance=1e-4 if self.q.dtype == torch.float32 else 0.02,
            moved=self.elements * (item_bytes or self.q.itemsize),
        )


def _beside_pytorch(step: Step, layout: str | None = None) -> None:
    caches = step.caches()
    ours = [
        step.ours([in_layout(x, layout) for x in cache] if layout else cache) for cache in caches
    ]
    theirs = [step.unpaged(cache) for cache in caches]
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] if step.has_cudnn else others):
        variant = f"{layout}, f32" if layout else ""
        step.compare(variant, ours, "cuDNN" if step.has_cudnn else "PyTorch", theirs)


def decode(bench: Bench) -> None:
    for shape in SHAPES if bench.on_gpu else [ON_CPU]:
        _beside_pytorch(Step(bench, shape))


def skewed(bench: Bench) -> None:
    _beside_pytorch(Step(bench, SKEWED if bench.on_gpu else SKEWED_ON_CPU))


def f32_layouts(bench: Bench) -> None:
    for layout in LAYOUTS:
        _beside_pytorch(Step(bench, LARGE if bench.on_gpu else ON_CPU, torch.float32), layout)


def fp8(bench: Bench) -> None:
    step = Step(bench, LARGE if bench.on_gpu else ON_CPU)
    caches = [(cache / FP8_SCALE).to(torch.float8_e4m3fn) for cache in step.caches(item_bytes=1)]
    ours = [step.ours(cache, k_scale=FP8_SCALE, v_scale=FP8_SCALE) for cache in caches]
    theirs = [step.ours(cache.bfloat16() * FP8_SCALE) for cache in caches]
    step.compare("fp8", ours, "bf16 cache", theirs, item_bytes=1)


def batch_invariant(bench: Bench) -> None:
    for shape in [*SHAPES, SKEWED] if bench.on_gpu else [ON_CPU]:
        step = Step(bench, shape)
        caches = step.caches()
        ours = [step.ours(cache, batch_invariant=True) for cache in caches]
        step.compare("invariant", ours, "default", [step.ours(cache) for cache in caches])
