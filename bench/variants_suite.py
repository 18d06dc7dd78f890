"""Times tree masks and ALiBi against plain attention, and latent attention against PyTorch."""

from functools import partial

from torch.nn.functional import scaled_dot_product_attention

import causal_suite
import torch
import trine
from decode_suite import DIM, LARGE, ON_CPU, Step
from paging import PAGE, shuffled_pages
from timing import Bench, relative_error

TREE_QUERIES = 16
LATENT_DIM, LATENT_VALUE_DIM = 576, 512


def _beside_plain(step: Step, variant: str, shared: dict[str, object], **options: object) -> None:
    caches = step.caches()
    step.bench.compare(
        f"decode {step.name}, {variant}",
        [step.ours(cache, **shared, **options) for cache in caches],
        "causal",
        [step.ours(cache, **shared) for cache in caches],
        error=None,  # The two sides compute different things.
        moved=step.elements * step.q.itemsize,
    )


def _latent(bench: Bench, seqs: int, length: int, heads: int) -> None:
    q = bench.random(seqs, heads, LATENT_DIM)
    table = shuffled_pages(seqs * length, bench.device).view(seqs, -1)
    lengths = torch.full((seqs,), length, device=bench.device)
    moved = seqs * length * LATENT_DIM * q.itemsize
    ours, theirs = [], []
    for _ in bench.copies(moved):
        k = bench.random(table.numel(), PAGE, 1, LATENT_DIM)
        ours.append(partial(trine.paged_attention, q, k, k[..., :LATENT_VALUE_DIM], table, lengths))
        unpaged = k[table].view(seqs, 1, length, LATENT_DIM)
        values = unpaged[..., :LATENT_VALUE_DIM]
        theirs.append(partial(scaled_dot_product_attention, q[:, None], unpaged, values))
    error = relative_error(ours[0](), theirs[0]()[:, 0])
    name = f"latent decode {seqs} x {length}, {heads} heads"
    bench.compare(name, ours, "PyTorch", theirs, error=error, moved=moved)


def _with_value_dim(bench: Bench, shape: causal_suite.Shape, value_dim: int) -> None:
    q, k, v = shape.random(bench)
    v = v[..., :value_dim].contiguous()
    by_head = (x.transpose(1, 2).expand(-1, shape.heads, -1, -1).contiguous() for x in (q, k, v))
    ours = partial(trine.attention, q, k, v, causal=True)
    theirs = partial(scaled_dot_product_attention, *by_head, is_causal=True)
    bench.compare(
        f"causal {shape}, V of {value_dim}",
        [ours],
        "PyTorch",
        [theirs],
        error=relative_error(ours(), theirs().transpose(1, 2)),
        operations=shape.operations * (shape.dim + value_dim) // (2 * shape.dim),
    )


def _slopes(bench: Bench, heads: int) -> torch.Tensor:
    return 2 ** (-8 * torch.arange(1, heads + 1, device=bench.device) / heads)


def decode(bench: Bench) -> None:
    shape = LARGE if bench.on_gpu else ON_CPU
    step = Step(bench, shape)
    seqs, heads, _ = step.q.shape
    count = partial(torch.arange, device=bench.device)
    _beside_plain(step, "ALiBi", {}, alibi_slopes=_slopes(bench, heads))

    step.q = bench.random(seqs * TREE_QUERIES, heads, DIM)
    binary_tree = ((count(TREE_QUERIES) - 1) // 2).repeat(seqs)
    chunks: dict[str, object] = {"q_starts": count(seqs + 1) * TREE_QUERIES}
    _beside_plain(step, f"a tree of {TREE_QUERIES}", chunks, tree=binary_tree)
    _latent(bench, *shape[0][0], heads=16)
    if bench.on_gpu:
        _latent(bench, 1, 32768, heads=16)
        _latent(bench, *shape[0][0], heads=128)


def prefill(bench: Bench) -> None:
    shape = causal_suite.SHAPES[1] if bench.on_gpu else causal_suite.ON_CPU
    q, k, v = shape.random(bench)
    plain = partial(trine.attention, q, k, v, causal=True, out=torch.empty_like(q))
    biased = partial(plain, alibi_slopes=_slopes(bench, shape.heads))
    name = f"causal {shape}, ALiBi"
    bench.compare(name, [biased], "causal", [plain], error=None, operations=shape.operations)

    _with_value_dim(bench, shape._replace(dim=192), 128)
    latent = shape._replace(batch=1, heads=16, kv_heads=1, dim=LATENT_DIM)
    _with_value_dim(bench, latent, LATENT_VALUE_DIM)
