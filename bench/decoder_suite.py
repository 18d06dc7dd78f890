"""Times the decoder's ops at BitNet 2B-4T's sizes, against PyTorch eager."""

from collections.abc import Callable
from functools import partial

from torch.nn import functional

import torch
import trine
from timing import Bench, relative_error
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
    ours: Callable[[], torch.Tensor],
    theirs: Callable[[], torch.Tensor],
    read: int,
) -> None:
    expected, out = theirs(), ours()
    error = relative_error(out, expected)
    bench.compare(name, [ours], "PyTorch", [theirs], error=error, moved=read + out.nbytes)


def _into(out: torch.Tensor, op: Callable[..., None], *inputs: torch.Tensor) -> torch.Tensor:
    op(*inputs, out)
    return out


def _rope(bench: Bench, tokens: int) -> None:
    qkv, positions = bench.random(tokens, 30, 128), torch.arange(tokens, device=bench.device)
    frequencies = 5e5 ** -(torch.arange(64, device=bench.device) / 64)

    def theirs() -> torch.Tensor:
        angles = (positions[:, None, None] * frequencies).repeat(1, 1, 2)
        x = qkv[:, :25]
        turned = torch.cat([-x[..., 64:], x[..., :64]], -1)
        return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)

    def ours() -> torch.Tensor:
        trine.rope(qkv[:, :20], qkv[:, 20:25], positions, frequencies)
        return qkv[:, :25]

    _compare(bench, f"rope, {tokens} tokens", ours, theirs, qkv[:, :25].nbytes)


def _rowwise(bench: Bench, table: torch.Tensor, tokens: int) -> None:
    ids = torch.randint(VOCAB, (tokens,), device=bench.device)
    x, residual = bench.random(2, tokens, HIDDEN)
    ours = partial(trine.embedding, table, ids, dtype="f32" if x.itemsize == 4 else "bf16")
    _compare(bench, f"embedding, {tokens} tokens", ours, lambda: table[ids], x.nbytes)

    weight = bench.random(HIDDEN)
    theirs = partial(functional.rms_norm, normalized_shape=(HIDDEN,), weight=weight, eps=1e-6)
    name = f"rms_norm, {tokens} tokens"
    _compare(bench, name, partial(trine.rms_norm, x, weight), partial(theirs, x), x.nbytes)
    _compare(
        bench,
        f"{name}, with a residual",
        lambda: trine.rms_norm(x, weight, residual=residual)[0],
        lambda: theirs(x + residual),
        3 * x.nbytes,
    )
    _rope(bench, tokens)

    gate, up, out = bench.random(3, tokens, INNER)
    ours = partial(_into, out, _core.silu_gate, gate, up)
    name = f"gated silu, {tokens} tokens"
    _compare(bench, name, ours, lambda: functional.silu(gate) * up, 2 * gate.nbytes)


def decoder(bench: Bench) -> None:
    table = bench.random(VOCAB, HIDDEN)
    for tokens in (1, 8192 if bench.on_gpu else 512):
        _rowwise(bench, table, tokens)

    x, logits = bench.random(1, HIDDEN), bench.random(1, VOCAB)
    ours = partial(_into, logits, _core.dense_linear, x, table)
    name = f"dense {VOCAB} x {HIDDEN}, M=1"
    _compare(bench, name, ours, partial(functional.linear, x, table), table.nbytes)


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
    for name, (temperature, top_k, top_p) in SAMPLING.items():
        ours = partial(
            trine.sample, logits, temperature=temperature, top_k=top_k, top_p=top_p, seed=0
        )
        name = f"{name}, {rows} x {VOCAB} {shape} logits"
        if temperature == 0:
            _compare(bench, name, ours, partial(logits.argmax, -1), logits.nbytes)
        else:
            theirs = partial(_draw_in_pytorch, logits, top_k, top_p)
            bench.compare(name, [ours], "PyTorch", [theirs], error=None, moved=logits.nbytes)


def sampling(bench: Bench) -> None:
    for rows in (1, 64, 512) if bench.on_gpu else (1,):
        for shape, spread in ("peaked", 5), ("flat", 1):
            _sampling(bench, shape, spread * bench.random(rows, VOCAB, dtype=torch.float32))
