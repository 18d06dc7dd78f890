"""The KV cache and attention as PyTorch custom ops.

The functions at the end call those ops, and take the same arguments as the native module's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from trine import _core
from trine.torch._calls import call_op, refuse_gradients, tensors_in, wants_gradient


def _split(*scales: float | Tensor) -> list[Any]:
    """An op's schema has no union types, so each scale becomes a number and an optional tensor."""
    pairs = [(1.0, scale) if isinstance(scale, Tensor) else (scale, None) for scale in scales]
    return [part for pair in pairs for part in pair]


def _joined(number: float, tensor: Tensor | None) -> float | Tensor:
    return number if tensor is None else tensor


def _empty_results(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Allocates the output and the LSE. The last two arguments are `return_lse` and `dtype`.

    An op always has the same number of results, so an LSE that is not wanted has no elements.
    """
    return_lse, dtype = arguments[-2:]
    lse = q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)
    return q.new_empty(q.shape, dtype=dtype), lse


@torch.library.custom_op("trine::cache_write", mutates_args=("k_cache", "v_cache"))
def _cache_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    k_scales: Tensor | None,
    v_scale: float,
    v_scales: Tensor | None,
) -> None:
    scales = _joined(k_scale, k_scales), _joined(v_scale, v_scales)
    _core.cache_write(k, v, k_cache, v_cache, slots, *scales)


@torch.library.custom_op("trine::paged_attention", mutates_args=())
def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    q_starts: Tensor | None,
    k_scale: float,
    k_scales: Tensor | None,
    v_scale: float,
    v_scales: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    results = _empty_results(q, return_lse, dtype)
    cache = k_cache, v_cache, page_table, seq_lens
    scales = _joined(k_scale, k_scales), _joined(v_scale, v_scales)
    softmax = causal, scale, window, softcap, sinks, batch_invariant
    out = results if return_lse else results[0]
    _core.paged_attention(q, *cache, q_starts, *scales, softmax, return_lse, out)
    return results


@torch.library.custom_op("trine::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    kv_starts: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    results = _empty_results(q, return_lse, dtype)
    softmax = causal, scale, window, softcap, sinks, batch_invariant
    out = results if return_lse else results[0]
    _core.attention(q, k, v, q_starts, kv_starts, softmax, return_lse, out)
    return results


@torch.library.custom_op("trine::merge_attention", mutates_args=())
def _merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _core.merge_attention(outs, lses, _empty_results(outs[0], True, dtype))


_paged_attention.register_fake(_empty_results)
_attention.register_fake(_empty_results)
_merge_attention.register_fake(lambda outs, lses, dtype: _empty_results(outs[0], True, dtype))
refuse_gradients(_paged_attention, "paged_attention")
refuse_gradients(_attention, "attention")
refuse_gradients(_merge_attention, "merge_attention")


def cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: float | Tensor
) -> None:
    # The other ops raise in the backward pass, but this one has no result to attach that to.
    if wants_gradient(tensors_in("cache_write", k, v, k_cache, v_cache, slots, *scales)):
        raise RuntimeError(
            "cache_write has no backward, and an argument requires a gradient; "
            "detach it, or call cache_write under torch.no_grad()"
        )
    _cache_write(k, v, k_cache, v_cache, slots, *_split(*scales))


def paged_attention(*arguments: Any) -> Any:
    *tensors, k_scale, v_scale, softmax, lse, out = arguments
    inputs = *tensors, *_split(k_scale, v_scale), *softmax, lse
    return call_op("paged_attention", _paged_attention, *inputs, out=out, pair=lse)


def attention(*arguments: Any) -> Any:
    *tensors, softmax, lse, out = arguments
    return call_op("attention", _attention, *tensors, *softmax, lse, out=out, pair=lse)


def merge_attention(outs: Any, lses: Any, out: Any) -> Any:
    if not (isinstance(outs, (list, tuple)) and isinstance(lses, (list, tuple)) and outs):
        return _core.merge_attention(outs, lses, out)  # It raises an error that names the cause.
    return call_op("merge_attention", _merge_attention, [*outs], [*lses], out=out, pair=True)
