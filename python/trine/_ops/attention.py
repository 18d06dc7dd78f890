"""The paged KV cache and attention."""

from collections.abc import Sequence
from typing import Any

from trine import _core
from trine._ops.frameworks import Array
from trine._ops.routing import needs_torch_op, torch_ops


def _each(arrays: object) -> Sequence[object]:
    return arrays if isinstance(arrays, (list, tuple)) else (arrays,)


def _kernels(out: object, *floats: object) -> Any:
    """The module to call. For attention, the two have functions with the same signatures."""
    if needs_torch_op(*floats, *(() if out is None else _each(out))):
        return torch_ops()
    return _core


def cache_write(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: float | Array = 1.0,
    v_scale: float | Array = 1.0,
) -> None:
    """Stores keys and values in a paged cache, converting them to its dtype.

    Args:
        k, v: `[tokens, kv_heads, dim]`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        slots: `[tokens]`, int32 or int64: `page * page_size + offset`. A negative slot is skipped;
            the others must be distinct.
        k_scale, v_scale: Only for a float8_e4m3fn cache, which holds `saturate(x / scale)`. Each is
            a positive number, or an f32 array of shape `[]` or `[kv_heads]`.
    """
    kernels = _kernels(None, k, v, k_cache, v_cache, k_scale, v_scale)
    kernels.cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    seq_lens: Array,
    *,
    q_starts: Array | None = None,
    causal: bool = True,
    k_scale: float | Array = 1.0,
    v_scale: float | Array = 1.0,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Array:
    """Attention over a paged KV cache, for decode and chunked prefill.

    The result has the shape of `q`. The options that are not listed here are those of `attention`.

    Args:
        q: `[tokens, heads, dim]`. Head `h` reads KV head `h // (heads // kv_heads)`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        page_table: `[seqs, max_pages]`. Entries past a sequence's length, or wholly before its
            window, are never read.
        seq_lens: `[seqs]`: the length of each sequence, including its new tokens.
        q_starts: `[seqs + 1]` offsets into `q`; without it each sequence has one query. Rows past
            the last offset give 0.
        k_scale, v_scale: For an fp8 cache, the scales that were given to `cache_write`.
    """
    softmax = causal, scale, window, softcap, sinks, batch_invariant
    return _kernels(out, q, k_cache, v_cache, k_scale, v_scale, sinks).paged_attention(
        q,
        k_cache,
        v_cache,
        page_table,
        seq_lens,
        q_starts,
        k_scale,
        v_scale,
        softmax,
        return_lse,
        out,
    )


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    q_starts: Array | None = None,
    kv_starts: Array | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Array:
    """Attention over contiguous keys and values, using memory linear in the sequence length.

    The result has the shape of `q`. PyTorch can differentiate it in `q`, `k`, `v` and `sinks`.

    Args:
        q: `[batch, queries, heads, dim]`. Head `h` reads KV head `h // (heads // kv_heads)`.
        k, v: `[batch, keys, kv_heads, dim]`.
        causal: Applies a causal mask that is aligned bottom-right, so the last query sees every
            key. A query that sees no key gives 0.
        q_starts, kv_starts: For a packed batch, which has no batch axis: `[seqs + 1]` offsets into
            the rows of `q`, and into those of `k` and `v`.
        scale: Multiplies `q·k`; `1 / sqrt(dim)` by default.
        window: A sliding window: each query sees this many keys, including its own. It needs
            `causal`.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`.
        sinks: `[heads]`: attention sinks. Each adds a logit to its head's softmax, but no value.
        batch_invariant: Gives a sequence the same bits whatever else is in the batch, as the CPU
            always does.
        return_lse: Returns `(out, lse)`, and `out` is then such a pair too. The LSE is the natural
            log of each row's sum of `exp(score)`: f32, shaped like `q` without its last axis.
    """
    softmax = causal, scale, window, softcap, sinks, batch_invariant
    kernels = _kernels(out, q, k, v, sinks)
    return kernels.attention(q, k, v, q_starts, kv_starts, softmax, return_lse, out)


def merge_attention(
    outs: Sequence[Array], lses: Sequence[Array], *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Merges attention results over disjoint sets of keys into the `(out, lse)` over all keys.

    Args:
        outs: A list or tuple of 1 to 32 results `[..., dim]`. The first decides the dtype.
        lses: The LSE of each. An LSE includes the sink, so give `sinks` to one part only.
    """
    kernels = _kernels(out, *_each(outs), *_each(lses))
    merged: tuple[Array, Array] = kernels.merge_attention(outs, lses, out)
    return merged
