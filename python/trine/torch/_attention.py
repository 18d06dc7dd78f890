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


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Allocates the output and the LSE. The last two arguments are `return_lse` and `dtype`.

    An op always has the same number of results, so an LSE that is not wanted has no elements.
    """
    return_lse, dtype = arguments[-2:]
    lse = q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)
    return q.new_empty(q.shape[:-1] + v.shape[-1:], dtype=dtype), lse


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
    padded: bool,
) -> None:
    scales = _joined(k_scale, k_scales), _joined(v_scale, v_scales)
    _core.cache_write(k, v, k_cache, v_cache, slots, *scales, padded)


@torch.library.custom_op("trine::paged_attention", mutates_args=())
def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    q_starts: Tensor | None,
    tree: Tensor | None,
    k_scale: float,
    k_scales: Tensor | None,
    v_scale: float,
    v_scales: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    window_size: Sequence[int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    results = _empty_results(q, k_cache, v_cache, return_lse, dtype)
    cache = k_cache, v_cache, page_table, seq_lens
    scales = _joined(k_scale, k_scales), _joined(v_scale, v_scales)
    softmax = causal, scale, window, window_size, softcap, alibi_slopes, sinks, batch_invariant
    out = results if return_lse else results[0]
    _core.paged_attention(q, *cache, q_starts, tree, *scales, softmax, return_lse, out)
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
    window_size: Sequence[int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    results = _empty_results(q, k, v, return_lse, dtype)
    softmax = causal, scale, window, window_size, softcap, alibi_slopes, sinks, batch_invariant
    out = results if return_lse else results[0]
    _core.attention(q, k, v, q_starts, kv_starts, softmax, return_lse, out)
    return results


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    """The last argument is the sinks, if there are any."""
    return [one.new_empty(one.shape) for one in (q, k, v, arguments[-1]) if one is not None]


@torch.library.custom_op("trine::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    kv_starts: Tensor | None,
    out: Tensor,
    lse: Tensor,
    of_out: Tensor,
    of_lse: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    window_size: Sequence[int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    softmax = causal, scale, window, window_size, softcap, alibi_slopes, sinks, False
    if lse.shape != q.shape[:-1]:  # The forward pass was traced at a time when it needed no LSE.
        lse, of_lse = _core.attention(q, k, v, q_starts, kv_starts, softmax, True, None)[1], None
    # The gradient of a sum is one broadcast number, which only the GPU's slowest kernel takes.
    if 0 in of_out.stride() or of_out.stride(-1) != 1:
        of_out = of_out.contiguous()
    results = _empty_gradients(q, k, v, sinks)
    gradients = of_out, *results[:3], of_lse, None if sinks is None else results[3]
    _core.attention_backward(q, (k, v, out, lse, q_starts, kv_starts), softmax, gradients)
    return results


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.softmax = inputs[5:10]
    ctx.save_for_backward(*inputs[:5], *output, *inputs[10:12])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, slopes, sinks = ctx.saved_tensors
    of_out = torch.zeros_like(tensors[5]) if of_out is None else of_out
    results = _attention_backward(*tensors, of_out, of_lse, *ctx.softmax, slopes, sinks)
    return *results[:3], *[None] * 8, None if sinks is None else results[3], *[None] * 3


def _empty_merged(
    outs: Sequence[Tensor], lses: object, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _empty_results(outs[0], outs[0], outs[0], True, dtype)


@torch.library.custom_op("trine::merge_attention", mutates_args=())
def _merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _core.merge_attention(outs, lses, _empty_merged(outs, lses, dtype))


_paged_attention.register_fake(_empty_results)
_attention.register_fake(_empty_results)
_merge_attention.register_fake(_empty_merged)
_attention_backward.register_fake(_empty_gradients)
_attention.register_autograd(_backward, setup_context=_setup)
refuse_gradients(_attention_backward, "the gradient of attention")
refuse_gradients(_paged_attention, "paged_attention")
refuse_gradients(_merge_attention, "merge_attention")


def cache_write(*arguments: Any) -> None:
    *tensors, k_scale, v_scale, padded = arguments
    # The other ops raise in the backward pass, but this one has no result to attach that to.
    if wants_gradient(tensors_in("cache_write", *arguments)):
        raise RuntimeError(
            "cache_write has no backward, and an argument requires a gradient; "
            "detach it, or call cache_write under torch.no_grad()"
        )
    _cache_write(*tensors, *_split(k_scale, v_scale), padded)


def _check_numbers(op: str, softmax: tuple[Any, ...]) -> None:
    """An op would take a tensor for a number, and so drop its gradient."""
    for name, value in ("scale", softmax[1]), ("softcap", softmax[4]):
        if isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a number or None, got Tensor")


def paged_attention(*arguments: Any) -> Any:
    *tensors, k_scale, v_scale, softmax, lse, out = arguments
    _check_numbers("paged_attention", softmax)
    inputs = *tensors, *_split(k_scale, v_scale), *softmax, lse
    return call_op("paged_attention", _paged_attention, *inputs, out=out, pair=lse)


def attention(*arguments: Any) -> Any:
    *tensors, softmax, lse, out = arguments
    _check_numbers("attention", softmax)
    if wants_gradient(tensors_in("attention", softmax[5])):
        raise RuntimeError("attention has no gradient for alibi_slopes; detach them")
    needs_lse = lse or wants_gradient(tensors_in("attention", *tensors, *softmax))
    return call_op("attention", _attention, *tensors, *softmax, needs_lse, out=out, pair=lse)


def merge_attention(outs: Any, lses: Any, out: Any) -> Any:
    if not (isinstance(outs, (list, tuple)) and isinstance(lses, (list, tuple)) and outs):
        return _core.merge_attention(outs, lses, out)  # It raises an error that names the cause.
    return call_op("merge_attention", _merge_attention, [*outs], [*lses], out=out, pair=True)
