"""Cache write, paged decode and causal attention, beside PyTorch on unpaged tensors."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import trine
from timing import Bench, relative_error

PAGE = 16
DIM = 128


def _peer(bench: Bench) -> tuple[str, list[SDPBackend]]:
    if bench.on_gpu:
        return "cuDNN", [SDPBackend.CUDNN_ATTENTION]
    return "PyTorch", [SDPBackend.FLASH_ATTENTION]


def cache_write(bench: Bench) -> None:
    tokens, kv_heads = 16384, 8
    pages = torch.randperm(tokens // PAGE, device=bench.device)
    slots = (pages[:, None] * PAGE + torch.arange(PAGE, device=bench.device)).flatten()
    moved = 4 * tokens * kv_heads * DIM * bench.dtype.itemsize
    sets = [bench.random(4, tokens, kv_heads, DIM).unbind() for _ in bench.copies(moved)]

    def ours(k: torch.Tensor, v: torch.Tensor, *caches: torch.Tensor) -> None:
        trine.cache_write(k, v, *(cache.unflatten(0, (-1, PAGE)) for cache in caches), slots)

    def theirs(k: torch.Tensor, v: torch.Tensor, *caches: torch.Tensor) -> None:
        caches[0].index_copy_(0, slots, k)
        caches[1].index_copy_(0, slots, v)

    ours(*sets[0])
    bench.compare(
        f"cache_write {tokens} x {kv_heads} x {DIM}",
        [partial(ours, *tensors) for tensors in sets],
        "PyTorch",
        [partial(theirs, *tensors) for tensors in sets],
        error=relative_error(torch.stack(sets[0][2:])[:, slots], torch.stack(sets[0][:2])),
        tolerance=0,
        moved=moved,
    )


def _decode(bench: Bench, batch: int, length: int, heads: int, kv_heads: int) -> None:
    moved = 2 * batch * length * kv_heads * DIM * bench.dtype.itemsize
    q = bench.random(batch, heads, DIM)
    table = torch.randperm(batch * length // PAGE, device=bench.device).int().view(batch, -1)
    lengths = torch.full((batch,), length, dtype=torch.int32, device=bench.device)
    out = torch.empty_like(q)
    # On the CPU, PyTorch is fastest with a group's heads passed as query rows.
    peer_q = q[:, :, None] if bench.on_gpu else q.view(batch, kv_heads, -1, DIM)
    ours, theirs = [], []
    for _ in bench.copies(moved):
        cache = bench.random(2, table.numel(), PAGE, kv_heads, DIM)
        k, v = (part[table].flatten(1, 2).transpose(1, 2).contiguous() for part in cache)
        ours.append(partial(trine.paged_attention, q, *cache, table, lengths, out=out))
        theirs.append(partial(scaled_dot_product_attention, peer_q, k, v, enable_gqa=True))
    peer, backends = _peer(bench)
    with sdpa_kernel(backends):
        error = relative_error(ours[0](), theirs[0]().reshape(q.shape))
        name = f"decode {batch} x {length}, heads {heads}/{kv_heads}"
        bench.compare(name, ours, peer, theirs, error=error, moved=moved)


def decode(bench: Bench) -> None:
    on_gpu = [(1, 1024, 20, 5), (1, 32768, 32, 8), (16, 4096, 32, 8), (64, 4096, 32, 8)]
    on_gpu.append((256, 1024, 20, 5))
    for shape in on_gpu if bench.on_gpu else [(8, 2048, 32, 8)]:
        _decode(bench, *shape)


def causal(bench: Bench) -> None:
    on_gpu = [(8, 1024, 32, 128), (4, 4096, 32, 128), (1, 16384, 32, 128), (4, 4096, 32, 64)]
    peer, backends = _peer(bench)
    for batch, length, heads, dim in on_gpu if bench.on_gpu else [(1, 2048, 16, 128)]:
        q, k, v, out = bench.random(4, batch, length, heads, dim)
        by_head = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        ours = partial(trine.attention, q, k, v, causal=True, out=out)
        theirs = partial(scaled_dot_product_attention, *by_head, is_causal=True)
        with sdpa_kernel(backends):
            bench.compare(
                f"causal {batch} x {length}, {heads} heads, dim {dim}",
                [ours],
                peer,
                [theirs],
                error=relative_error(ours(), theirs().transpose(1, 2)),
                operations=2 * batch * heads * length * length * dim,
            )
