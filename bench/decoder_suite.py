"""Times the engine's private ops at BitNet 2B-4T's sizes, against PyTorch eager."""

from collections.abc import Callable
from functools import partial

from torch.nn import functional

import torch
from timing import Bench, Call, relative_error
from trine import _core

HIDDEN, INNER, VOCAB = 2560, 6912, 128256
# Temperature, top-k and top-p.
SAMPLING = {
    "greedy": (0, 0, 1),
    "top-k 50": (1, 50, 1),
    "top-p 0.95": (1, 0, 0.95),
    "top-k 50, top-p 0.95": (1, 50, 0.95),
}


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


def sample_options(
    rows: int, device: str, temperature: float, top_k: int, top_p: float = 1
) -> torch.Tensor:
    row = list(_core.sample_row(temperature, top_k, top_p, 0.5))
    return torch.tensor(row, dtype=torch.uint8, device=device).repeat(rows, 1)


def _draw_in_pytorch(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    values, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    weights = values.softmax(-1)
    weights = weights * (weights.cumsum(-1) - weights < top_p)
    return tokens.gather(-1, (weights / torch.empty_like(weights).exponential_()).argmax(-1, True))


def _sampling(bench: Bench, shape: str, logits: torch.Tensor) -> None:
    rows = len(logits)
    tokens = torch.zeros(rows, dtype=torch.int32, device=bench.device)
    for name, (temperature, top_k, top_p) in SAMPLING.items():
        options = sample_options(rows, bench.device, temperature, top_k, top_p)
        ours = partial(_core.sample, logits, options, tokens)
        name = f"{name}, {rows} x {VOCAB} {shape} logits"
        if temperature == 0:
            _compare(bench, name, ours, tokens, partial(logits.argmax, -1), logits.nbytes)
        else:
            theirs = partial(_draw_in_pytorch, logits, top_k, top_p)
            bench.compare(name, [ours], "PyTorch", [theirs], error=None, moved=logits.nbytes)


def sampling(bench: Bench) -> None:
    for rows in (1, 64, 512) if bench.on_gpu else (1,):
        for shape, spread in ("peaked", 5), ("flat", 1):
            _sampling(bench, shape, spread * bench.random(rows, VOCAB, dtype=torch.float32))
