"""Times each op at a typical size, and with one dimension ten times as large.

The result is the growth in time divided by the growth in work. At 1, time is proportional to work.
Below 1, the typical size leaves part of the device idle.
"""

import time
from collections.abc import Callable
from functools import partial

import engine_suite
import torch
import trine
from fused_suite import softmax_f32
from paging import PAGE, shuffled_pages
from random_models import BITNET
from timing import Bench, Call, Result

KV_HEADS, DIM = 8, 128
# A call on fresh data, and the bytes that it moves if it is memory-bound, or 0 if compute-bound.
Job = tuple[Call, int]


def _write(bench: Bench, tokens: int) -> Job:
    k, v, *caches = tensors = bench.random(4, tokens, KV_HEADS, DIM)
    pages = (cache.unflatten(0, (-1, PAGE)) for cache in caches)
    slots = torch.arange(tokens, device=bench.device)
    return partial(trine.cache_write, k, v, *pages, slots), tensors.nbytes


def _decode(bench: Bench, batch: int, context: int) -> Job:
    q, out = bench.random(2, batch, 4 * KV_HEADS, DIM)
    caches = bench.random(2, batch * context // PAGE, PAGE, KV_HEADS, DIM)
    table = shuffled_pages(batch * context, bench.device).view(batch, -1)
    lengths = torch.full((batch,), context, device=bench.device)
    return partial(trine.paged_attention, q, *caches, table, lengths, out=out), caches.nbytes


def _causal(bench: Bench, batch: int, context: int) -> Job:
    q, k, v, out = bench.random(4, batch, context, 16 if bench.on_gpu else 2, DIM)
    return partial(trine.attention, q, k, v, causal=True, out=out), 0


def _merge(bench: Bench, tokens: int) -> Job:
    *outs, out = tensors = bench.random(3, tokens, KV_HEADS, DIM)
    *lses, lse = bench.random(3, tokens, KV_HEADS, dtype=torch.float32)
    return partial(trine.merge_attention, outs, lses, out=(out, lse)), tensors.nbytes


def _linear(bench: Bench, tokens: int, rows: int, columns: int) -> Job:
    trits = torch.randint(-1, 2, (rows, columns), dtype=torch.int8, device=bench.device)
    weight = trine.TernaryWeight.from_trits(trits)
    x, out = bench.random(tokens, columns), bench.random(tokens, rows)
    call = partial(trine.ternary_linear, x, weight, activations="int8", out=out)
    return call, weight.nbytes if tokens == 1 else 0


def _fused(bench: Bench, rows: int, columns: int) -> Job:
    x, out = tensors = bench.random(2, rows, columns)
    return partial(softmax_f32, x, out=out), tensors.nbytes


def _report(bench: Bench, name: str, usual: float, larger: float, work: float) -> None:
    ratio = f"time/work {larger / usual / work:.2f}"
    bench.record(Result(name, larger * 1e6, ratio, f"{work:.0f} x usual", usual * work * 1e6, None))


def _scale(bench: Bench, name: str, job: Callable[[int], Job], size: int, work: int = 10) -> None:
    """Both sizes cycle through copies of their data, or only the smaller would run from cache."""
    sides = []
    for count in (size, 10 * size):
        call, moved = job(count)
        sides.append([call, *(job(count)[0] for _ in (bench.copies(moved)[1:] if moved else ()))])
    usual, larger = bench.time(*sides)
    _report(bench, f"{name} {size} to {10 * size}", usual, larger, work)


def _prefill_work(tokens: int) -> int:
    """Returns the multiply-adds that one layer does to prefill this many tokens."""
    linears = sum(rows * columns for rows, columns in BITNET.linears.values())
    return tokens * (linears + tokens * BITNET.heads * BITNET.dim)


def _engine(bench: Bench) -> None:
    context, batch, tokens = (400, 8, 64) if bench.on_gpu else (64, 2, 8)
    with engine_suite.loaded(bench) as generate:

        def seconds(*arguments: int) -> float:
            samples = []
            for _ in range(4 if bench.on_gpu else 1):
                start = time.perf_counter()
                generate(*arguments)
                samples.append(time.perf_counter() - start)
            return min(samples)

        generate(1, context, 2)
        name = f"engine, prefill, context {context} to {10 * context}"
        work = _prefill_work(10 * context) / _prefill_work(context)
        _report(bench, name, seconds(1, context, 1), seconds(1, 10 * context, 1), work)
        name = f"engine, {tokens} tokens in and out, batch {batch} to {10 * batch}"
        usual, larger = (seconds(count, tokens, tokens) for count in (batch, 10 * batch))
        _report(bench, name, usual, larger, 10)


def scaling(bench: Bench) -> None:
    batch, tokens = (16, 512) if bench.on_gpu else (2, 64)
    scale = partial(_scale, bench)
    scale("cache_write, tokens", partial(_write, bench), 4096)
    scale("decode, context", partial(_decode, bench, batch), 4096)
    scale("decode, batch", lambda count: _decode(bench, count, 4096), batch)
    scale("causal, context", partial(_causal, bench, 1), 4096 if bench.on_gpu else 1024, 100)
    scale("causal, batch", lambda count: _causal(bench, count, 1024), batch)
    scale("merge_attention, tokens", partial(_merge, bench), 4096)
    scale("ternary_linear, tokens", lambda count: _linear(bench, count, 2560, 2560), tokens)
    scale("ternary_linear, one token, N", lambda count: _linear(bench, 1, count, 2560), 13824)
    scale("ternary_linear, one token, K", partial(_linear, bench, 1, 2560), 6912)
    scale("softmax, rows", lambda count: _fused(bench, count, 4096), 1024)
    scale("softmax, columns", partial(_fused, bench, 1024), 4096)
    _engine(bench)
