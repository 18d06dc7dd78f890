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


def _windows(op: str, window: Any) -> tuple[Any, list[Any] | None]:
    """Returns the window as a number of keys and as a pair, of which at least one is None."""
    if not isinstance(window, (list, tuple)):
        return window, None
    if len(window) != 2:
        raise ValueError(f"{op}: window must be a number or (back, ahead), got {len(window)} items")
    return None, [-1 if side is None else side for side in window]


def cache_write(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: float | Array = 1.0,
    v_scale: float | Array = 1.0,
    padded: bool = False,
) -> None:
    """Stores keys and values in a paged cache, converting them to its dtype.

    Args:
        k, v: `[tokens, kv_heads, dim]`. The two may differ in `dim`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        slots: `[tokens]`, int32 or int64: `page * page_size + offset`. A negative slot is skipped;
            the others must be distinct.
        k_scale, v_scale: Only for a float8_e4m3fn cache, which holds `saturate(x / scale)`. Each is
            a positive number, or an f32 array of shape `[]` or `[kv_heads]`. For any other cache
            they must be 1.
        padded: Lets `k` and `v` have more rows than `slots`. The extra rows are not read.
    """
    kernels = _kernels(None, k, v, k_cache, v_cache, k_scale, v_scale)
    kernels.cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale, padded)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    seq_lens: Array,
    *,
    q_starts: Array | None = None,
    causal: bool = True,
    tree: Array | None = None,
    k_scale: float | Array = 1.0,
    v_scale: float | Array = 1.0,
    scale: float | None = None,
    window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Array:
    """Attention over a paged KV cache, for decode and chunked prefill.

    The result, and the options that are not listed here, are those of `attention`.

    Args:
        q: `[tokens, heads, dim]`. Head `h` reads KV head `h // (heads // kv_heads)`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        page_table: `[seqs, max_pages]`. Entries past a sequence's length, or wholly before its
            window, are never read.
        seq_lens: `[seqs]`: the length of each sequence, including its new tokens.
        q_starts: `[seqs + 1]` offsets into `q`; without it each sequence has one query. Rows past
            the last offset give 0.
        tree: `[tokens]`: each query's parent among the earlier queries of its sequence, or -1. A
            query then sees the older keys, its ancestors and itself. A sequence has at most 64.
        k_scale, v_scale: For an fp8 cache, the scales that were given to `cache_write`.
    """
    windows = _windows("paged_attention", window)
    softmax = causal, scale, *windows, softcap, alibi_slopes, sinks, batch_invariant
    return _kernels(
        out, q, k_cache, v_cache, k_scale, v_scale, alibi_slopes, sinks
    ).paged_attention(
        q,
        k_cache,
        v_cache,
        page_table,
        seq_lens,
        q_starts,
        tree,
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
    window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Array:
    """Attention over contiguous keys and values, using memory linear in the sequence length.

    The result has the shape of `q`, with the head size of `v`. PyTorch can differentiate it in `q`,
    `k`, `v` and `sinks`.

    Args:
        q: `[batch, queries, heads, dim]`. Head `h` reads KV head `h // (heads // kv_heads)`.
        k, v: `[batch, keys, kv_heads, dim]`. `v` may have another `dim`.
        causal: Applies a causal mask that is aligned bottom-right, so the last query sees every
            key. A query that sees no key gives 0.
        q_starts, kv_starts: For a packed batch, which has no batch axis: `[seqs + 1]` offsets into
            the rows of `q`, and into those of `k` and `v`.
        scale: Multiplies `q·k`; `1 / sqrt(dim)` by default.
        window: A sliding window: each query sees this many keys, including its own. It needs
            `causal`. Or a pair `(back, ahead)`, as FlashAttention's `window_size`: the keys that a
            query sees before and after its own, with -1 for no limit.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: f32 `[heads]`. After any softcap, a score loses its head's slope times the
            distance from its key to the query's own.
        sinks: `[heads]`: attention sinks. Each adds a logit to its head's softmax, but no value.
        batch_invariant: Gives a sequence the same bits whatever else is in the batch, as the CPU
            always does.
        return_lse: Returns `(out, lse)`, and `out` is then such a pair too. The LSE is the natural
            log of each row's sum of `exp(score)`: f32, shaped like `q` without its last axis.
    """
    windows = _windows("attention", window)
    softmax = causal, scale, *windows, softcap, alibi_slopes, sinks, batch_invariant
    kernels = _kernels(out, q, k, v, alibi_slopes, sinks)
    return kernels.attention(q, k, v, q_starts, kv_starts, softmax, return_lse, out)


def merge_attention(
    outs: Sequence[Array], lses: Sequence[Array], *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Merges attention results over disjoint sets of keys into the `(out, lse)` over all keys.

    Args:
        outs: A list or tuple of 1 to 32 results `[..., dim]`. The first decides the dtype.
        lses: The LSE of each. An LSE includes the sink, so give `sinks` to one part only. A
            row whose LSE is -inf or +inf is empty.
    """
    kernels = _kernels(out, *_each(outs), *_each(lses))
    merged: tuple[Array, Array] = kernels.merge_attention(outs, lses, out)
    return merged
