"""The paged KV cache and attention."""

from trine import _core
from trine._frameworks import Array


def cache_write(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array) -> None:
    """Stores keys and values in a paged cache, converting them to its dtype.

    Args:
        k, v: `[tokens, kv_heads, dim]`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        slots: `[tokens]`, int32 or int64: `page * page_size + offset`. A negative slot is skipped;
            the others must be distinct.
    """
    _core.cache_write(k, v, k_cache, v_cache, slots)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    seq_lens: Array,
    *,
    q_starts: Array | None = None,
    causal: bool = True,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """Attention over a paged cache, for decode and chunks of prefill. Returns the shape of `q`.

    Args:
        q: `[tokens, heads, dim]`. Head `h` reads KV head `h // (heads // kv_heads)`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        page_table: `[seqs, max_pages]`. Entries past a sequence's length are never read.
        seq_lens: `[seqs]`, with the new tokens counted.
        q_starts: `[seqs + 1]` offsets into `q`; without it each sequence has one query. Rows past
            the last offset give 0.
        causal: Aligned bottom-right, so the last query sees every key.
        scale: `1 / sqrt(dim)` by default.
    """
    return _core.paged_attention(
        q, k_cache, v_cache, page_table, seq_lens, q_starts, bool(causal), scale, out
    )


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """Attention over an unpaged batch, in memory linear in its length. Returns the shape of `q`.

    Args:
        q: `[batch, queries, heads, dim]`. Head `h` reads KV head `h // (heads // kv_heads)`.
        k, v: `[batch, keys, kv_heads, dim]`.
        causal: Aligned bottom-right, so the last query sees every key. A query that sees no key
            gives 0.
        scale: `1 / sqrt(dim)` by default.
    """
    return _core.attention(q, k, v, bool(causal), scale, out)
