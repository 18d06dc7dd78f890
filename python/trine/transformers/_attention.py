"""trine's attention as an implementation of transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor
from trine._ops.attention import attention, paged_attention
from trine.torch._calls import wants_gradient
from trine.transformers._masks import USE_SDPA, Visible

# These options would change the result, so they are refused. Models also pass on many options that
# do not concern attention, and those are ignored.
_UNSUPPORTED = "position_bias", "indices", "block_indices", "sinks"


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes tensors `[batch, heads, seq, dim]`, and returns `[batch, seq, heads, dim]`."""
    if dropout:
        raise ValueError(f"trine's attention has no dropout, got {dropout}; call model.eval()")
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(f"trine's attention takes no {name}; {USE_SDPA}")
    visible = attention_mask
    if visible is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", None) if causal is None else causal
        if causal is None:  # transformers' own implementations disagree on the default.
            raise ValueError(
                f"{type(module).__name__} gives trine's attention neither a mask nor is_causal"
            )
        visible = Visible(causal, options.get("sliding_window"))
    elif not isinstance(visible, Visible):
        raise TypeError(
            "trine's attention takes a padding mask [batch, tokens], and no mask of 4 axes; "
            + USE_SDPA
        )
    if not query.dtype == key.dtype == value.dtype:  # Under autocast, RoPE returns f32.
        query, key = query.to(value.dtype), key.to(value.dtype)
    softmax: dict[str, Any] = {
        "causal": visible.causal,
        "window": visible.window,
        "scale": scaling,
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux"),
    }
    q = query.transpose(1, 2)
    if attention_mask is None and options.get("cu_seq_lens_q") is not None:  # Continuous batching.
        starts = {"q_starts": options["cu_seq_lens_q"], "kv_starts": options["cu_seq_lens_k"]}
        k, v = (states.transpose(1, 2).flatten(0, 1) for states in (key, value))
        return attention(q.flatten(0, 1), k, v, **starts, **softmax).unflatten(0, q.shape[:2]), None
    if visible.keys is not None:
        return _attend_to_listed(q, key, value, visible, softmax), None
    if visible.count is not None and visible.count != key.shape[2]:
        key, value = key[:, :, : visible.count], value[:, :, : visible.count]
    return attention(q, key.transpose(1, 2), value.transpose(1, 2), **softmax), None


def _as_pages(states: Tensor) -> Tensor:
    """Views keys or values as a paged cache with one token in each page, without copying a cache.

    Token `t` of batch row `b` is page `b * heads * tokens + t`.
    """
    batch, heads, tokens, dim = states.shape
    pages = ((batch - 1) * heads + 1) * tokens
    return states.contiguous().view(-1, dim).unfold(0, pages, tokens).permute(2, 0, 1).unsqueeze(1)


def _packed(key: Tensor, value: Tensor, listed: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    """Returns k, v and kv_starts of a packed batch. The unused keys are its padding."""
    tokens = listed.shape[1]
    unused = torch.arange(tokens, device=key.device) >= lengths[:, None]
    order = unused.flatten().byte().argsort(stable=True)
    rows, positions = order // tokens, listed.flatten()[order]
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return key[rows, :, positions], value[rows, :, positions], starts


def _attend_to_listed(
    q: Tensor, key: Tensor, value: Tensor, visible: Visible, softmax: dict[str, Any]
) -> Tensor:
    batch, queries = q.shape[:2]
    rows = torch.arange(batch, device=q.device)[:, None]
    trains = wants_gradient([one for one in (q, key, value, softmax["sinks"]) if one is not None])
    if queries > 1 or trains:
        softmax = softmax | {"q_starts": torch.arange(batch + 1, device=q.device) * queries}
    if visible.query_order is not None:
        q = q[rows, visible.query_order]
    if trains:  # Paged attention has no backward pass, so the keys in use are copied together.
        *packed, kv_starts = _packed(key, value, visible.keys, visible.lengths)
        out = attention(q.flatten(0, 1), *packed, kv_starts=kv_starts, **softmax)
    else:
        table = torch.add(visible.keys, rows, alpha=key.shape[1] * key.shape[2])
        cache = _as_pages(key), _as_pages(value), table, visible.lengths
        out = paged_attention(q.flatten(0, 1), *cache, **softmax)
    out = out.unflatten(0, (batch, queries))
    if visible.query_order is None:
        return out
    return torch.empty_like(out).index_put((rows, visible.query_order), out)
