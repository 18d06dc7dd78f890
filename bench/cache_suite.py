"""Times writing consecutive tokens to shuffled KV cache pages, against PyTorch's indexed copies."""

from functools import partial

import torch
import trine
from paging import LAYOUTS, PAGE, in_layout, shuffled_pages
from timing import Bench, relative_error

TOKENS, KV_HEADS, DIM = 16384, 8, 128


def _write(bench: Bench, layout: str, kind: str, dtype: torch.dtype) -> None:
    pages = shuffled_pages(TOKENS, bench.device).long().repeat_interleave(PAGE)
    offsets = torch.arange(TOKENS, device=bench.device) % PAGE
    slots = pages * PAGE + offsets
    moved = 4 * TOKENS * KV_HEADS * DIM * dtype.itemsize
    sets = []
    for _ in bench.copies(moved):
        k, v, *stale = bench.random(4, TOKENS, KV_HEADS, DIM, dtype=dtype)
        sets.append([k, v, *(in_layout(x.unflatten(0, (-1, PAGE)), layout) for x in stale)])

    def theirs(*tensors: torch.Tensor) -> None:
        for rows, cache in zip(tensors[:2], tensors[2:], strict=True):
            if cache.is_contiguous():
                cache.flatten(0, 1).index_copy_(0, slots, rows)
            else:
                cache[pages, offsets] = rows

    trine.cache_write(*sets[0], slots)
    written = torch.stack([cache[pages, offsets] for cache in sets[0][2:]])
    bench.compare(
        f"cache_write {TOKENS} x {KV_HEADS} x {DIM}, {layout}, {kind}",
        [partial(trine.cache_write, *tensors, slots) for tensors in sets],
        "PyTorch",
        [partial(theirs, *tensors) for tensors in sets],
        error=relative_error(written, torch.stack(sets[0][:2])),
        tolerance=0,
        moved=moved,
    )


def cache_write(bench: Bench) -> None:
    for layout in LAYOUTS:
        for kind, dtype in {"bf16": torch.bfloat16, "f32": torch.float32}.items():
            _write(bench, layout, kind, dtype)
