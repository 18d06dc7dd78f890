"""Times tree masks and ALiBi against plain attention, and latent attention against PyTorch."""

from functools import partial

from torch.nn.functional import scaled_dot_product_attention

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


def variants(bench: Bench) -> None:
    shape = LARGE if bench.on_gpu else ON_CPU
    step = Step(bench, shape)
    seqs, heads, _ = step.q.shape
    count = partial(torch.arange, device=bench.device)
    _beside_plain(step, "ALiBi", {}, alibi_slopes=2 ** (-8 * count(1, heads + 1) / heads))

    step.q = bench.random(seqs * TREE_QUERIES, heads, DIM)
    binary_tree = ((count(TREE_QUERIES) - 1) // 2).repeat(seqs)
    chunks: dict[str, object] = {"q_starts": count(seqs + 1) * TREE_QUERIES}
    _beside_plain(step, f"a tree of {TREE_QUERIES}", chunks, tree=binary_tree)
    _latent(bench, *shape[0][0], heads=16)
