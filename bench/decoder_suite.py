"""Times the engine's private ops at BitNet 2B-4T's sizes, against PyTorch eager."""

from collections.abc import Callable
from functools import partial

from torch.nn import functional

import torch
from timing import Bench, Call, relative_error
from trine import _core

HIDDEN, INNER, VOCAB = 2560, 6912, 128256


def _compare(
    bench: Bench,
    name: str,
    ours: Call,
    out: torch.Tensor,
    theirs: Callable[[], torch.Tensor],
    read: int,
) -> None:
    expected = theirs()
    ours()
    error = relative_error(out, expected)
    bench.compare(name, [ours], "PyTorch", [theirs], error=error, moved=read + out.nbytes)


def _rowwise(bench: Bench, table: torch.Tensor, tokens: int) -> None:
    ids = torch.randint(VOCAB, (tokens,), device=bench.device)
    x, out = bench.random(2, tokens, HIDDEN)
    ours = partial(_core.embedding, table, ids, out)
    _compare(bench, f"embedding, {tokens} tokens", ours, out, lambda: table[ids], out.nbytes)

    weight = bench.random(HIDDEN)
    ours = partial(_core.rms_norm, x, weight, 1e-5, out)
    theirs = partial(functional.rms_norm, x, (HIDDEN,), weight, 1e-5)
    _compare(bench, f"rms_norm, {tokens} tokens", ours, out, theirs, x.nbytes)

    gate, up, out = bench.random(3, tokens, INNER)
    ours = partial(_core.silu_gate, gate, up, out)
    name = f"gated silu, {tokens} tokens"
    _compare(bench, name, ours, out, lambda: functional.silu(gate) * up, 2 * gate.nbytes)


def decoder(bench: Bench) -> None:
    table = bench.random(VOCAB, HIDDEN)
    for tokens in (1, 8192 if bench.on_gpu else 512):
        _rowwise(bench, table, tokens)

    x, logits = bench.random(1, HIDDEN), bench.random(1, VOCAB)
    ours = partial(_core.dense_linear, x, table, logits)
    name = f"dense {VOCAB} x {HIDDEN}, M=1"
    _compare(bench, name, ours, logits, partial(functional.linear, x, table), table.nbytes)

    scores = logits.float()
    token = torch.zeros(1, dtype=torch.int32, device=bench.device)
    ours = partial(_core.sample_greedily, scores, torch.zeros(256, device=bench.device), token)
    _compare(bench, "greedy sampling", ours, token, partial(scores.argmax, -1), scores.nbytes)
