"""The decoder's ops as PyTorch custom ops.

The functions at the end call those ops, and take the same arguments as the native module's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from trine import _core
from trine.torch._calls import call_op, refuse_type, tensors_in, wants_gradient
from trine.torch._linear import borrow

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@torch.library.custom_op("trine::embedding", mutates_args=())
def _embedding(
    weight: Tensor, layout: Sequence[int] | None, ids: Tensor, name: str, _: torch.dtype
) -> Tensor:
    if layout is None:
        return _core.dense_embedding(weight, ids, name)
    return _core.packed_embedding(borrow(weight, layout), ids, name)


@_embedding.register_fake
def _empty_rows(
    weight: Tensor, layout: Sequence[int] | None, ids: Tensor, name: str, _: Any
) -> Tensor:
    width = weight.shape[-1] if layout is None else layout[1]
    return ids.new_empty((*ids.shape, width), dtype=_DTYPES[name])


def _keep_ids(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, _, ids, *_ = inputs
    ctx.shape = weight.shape
    ctx.save_for_backward(ids)


def _embedding_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_weight = gradient.new_zeros(ctx.shape, dtype=torch.float32)
    return of_weight.index_add(0, *ctx.saved_tensors, gradient.float()), None, None, None, None


_embedding.register_autograd(_embedding_backward, setup_context=_keep_ids)


@torch.library.custom_op("trine::rms_norm", mutates_args=())
def _rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, _: torch.dtype
) -> tuple[Tensor, Tensor]:
    """An op always has the same number of results, so a sum that is not wanted has no elements."""
    results = _core.rms_norm(x, weight, eps, residual)
    return (results, x.new_empty(0)) if residual is None else tuple(results)


@_rms_norm.register_fake
def _empty_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, _: Any) -> Any:
    return x.new_empty(x.shape), x.new_empty(0) if residual is None else residual.new_empty(x.shape)


def _keep_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, ctx.eps, residual, _ = inputs
    ctx.has_residual = residual is not None
    ctx.save_for_backward(output[1] if ctx.has_residual else x, weight)


def _rms_norm_backward(ctx: Any, gradient: Tensor, of_sum: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = (tensor.float() for tensor in ctx.saved_tensors)
    factor = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    normed, weighted = x * factor, gradient * weight
    of_x = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * factor
    of_weight = (gradient * normed).sum_to_size(weight.shape)
    if not ctx.has_residual:
        return of_x, of_weight, None, None, None
    of_x = of_x + of_sum
    return of_x, of_weight, None, of_x, None


_rms_norm.register_autograd(_rms_norm_backward, setup_context=_keep_sum)


@torch.library.custom_op("trine::rope", mutates_args=("q", "k"))
def _rope(q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor, interleaved: bool) -> None:
    _core.rope(q, k, positions, frequencies, interleaved)


@torch.library.custom_op("trine::sample", mutates_args=())
def _sample(
    logits: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    arrays: Sequence[Tensor | None],
) -> Tensor:
    """An op's schema has no union types, so each option is a number and an optional tensor."""
    pairs = zip((temperature, top_k, top_p, min_p, seed), arrays, strict=True)
    return _core.sample(logits, *(number if array is None else array for number, array in pairs))


_sample.register_fake(lambda logits, *_: logits.new_empty(logits.shape[:1], dtype=torch.int32))


def embedding(weight: tuple[Tensor, Sequence[int] | None], ids: Tensor, dtype: str) -> Tensor:
    return call_op("embedding", _embedding, *weight, ids, dtype, out=None)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Any:
    pair = residual is not None
    return call_op("rms_norm", _rms_norm, x, weight, eps, residual, out=None, pair=pair)


def rope(q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor, interleaved: bool) -> None:
    if wants_gradient(tensors_in("rope", q, k, positions, frequencies)):
        raise RuntimeError(
            "rope works in place and has no backward; call it under torch.no_grad(), "
            "or write the rotation with trine.fuse"
        )
    _rope(q, k, positions, frequencies, interleaved)


def sample(logits: Tensor, *options: Any) -> Tensor:
    """Tokens are integers, so there is no gradient to lose."""
    tensors_in("sample", logits, *options)
    if not isinstance(logits, Tensor):
        refuse_type("sample", logits)
    numbers = [0 if isinstance(option, Tensor) else option for option in options]
    arrays = [option.detach() if isinstance(option, Tensor) else None for option in options]
    return _sample(logits.detach(), *numbers, arrays)
