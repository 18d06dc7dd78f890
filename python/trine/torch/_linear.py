"""The linear layer as a PyTorch custom op.

An op can take only tensors and numbers. So a ternary or integer weight is passed as its tiles, a
tensor of bytes in the order that its device's kernels read, and its layout, a list of numbers that
starts with N and K. Tiles are uint8 on the CPU and int8 on a GPU. A dense weight has no layout.
"""

from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

import torch
from torch import Tensor
from trine import _core
from trine.torch._calls import call_op, refuse_type


def borrow(tiles: Tensor, layout: Sequence[int]) -> _core.Weight:
    """Views the tiles as a native weight, without a copy. The caller must keep them alive."""
    if tiles.is_cuda != (tiles.dtype == torch.int8):
        raise ValueError(
            f"a weight that was tiled for another kind of device is now on {tiles.device}; "
            "move a TernaryLinear with .to(), not buffer by buffer"
        )
    return _core.borrow_tiles(tiles, layout)


def _empty_product(x: Tensor, weight: Tensor, layout: Sequence[int] | None, *others: Any) -> Tensor:
    rows = weight.shape[:1] if layout is None else layout[:1]
    return x.new_empty((*x.shape[:-1], *rows), dtype=others[-1])


@torch.library.custom_op("trine::linear", mutates_args=())
def _linear(
    x: Tensor,
    weight: Tensor,
    layout: Sequence[int] | None,
    bias: Tensor | None,
    int8: bool,
    op: str,
    dtype: torch.dtype,
) -> Tensor:
    out = _empty_product(x, weight, layout, dtype)
    if layout is None:
        return _core.multiply_dense(x, weight, bias, int8, out)
    return _core.multiply_packed(op, x, borrow(weight, layout), bias, int8, out)


def _empty_matrix(tiles: Tensor, layout: Sequence[int], dtype: torch.dtype) -> Tensor:
    return tiles.new_empty(layout[:2], dtype=dtype)


@torch.library.custom_op("trine::dequantize", mutates_args=())
def _dequantize(tiles: Tensor, layout: Sequence[int], dtype: torch.dtype) -> Tensor:
    matrix = _empty_matrix(tiles, layout, dtype)
    borrow(tiles, layout).dequantize_rows(torch.arange(layout[0], device=tiles.device), matrix)
    return matrix


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.layout, *_ = inputs
    ctx.save_for_backward(weight, x if weight.requires_grad else None)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding to int8 has a straight-through gradient. The dequantised weight is not kept."""
    weight, x = ctx.saved_tensors
    of_x = of_weight = of_bias = None
    if ctx.needs_input_grad[0]:
        is_dense = ctx.layout is None
        dtype = gradient.dtype
        of_x = gradient @ (weight.to(dtype) if is_dense else _dequantize(weight, ctx.layout, dtype))
    if ctx.needs_input_grad[1]:
        of_weight = _as_rows(gradient).T @ _as_rows(x)
    if ctx.needs_input_grad[3]:
        of_bias = _as_rows(gradient).sum(0, dtype=torch.float32)
    return of_x, of_weight, None, of_bias, None, None, None


_linear.register_fake(_empty_product)
_linear.register_autograd(_backward, setup_context=_setup)
_dequantize.register_fake(_empty_matrix)


@register_flop_formula(torch.ops.trine.linear)
def _operations(x: torch.Size, *others: Any, out_shape: torch.Size, **results: Any) -> int:
    count: int = 2 * x[-1] * out_shape.numel()
    return count


def linear(
    op: str,
    x: Tensor,
    weight: tuple[Tensor, Sequence[int] | None],
    bias: Tensor | None,
    int8: bool,
    out: Tensor | None = None,
) -> Tensor:
    """`weight` is a tensor and its layout, and `op` is the name that errors give."""
    if not isinstance(weight[0], Tensor):
        refuse_type(op, weight[0])
    # On the meta device no kernel runs, and so none would check this.
    columns = weight[0].shape[-1:] if weight[1] is None else weight[1][1:2]
    if isinstance(x, Tensor) and x.is_meta and list(x.shape[-1:]) != list(columns):
        raise ValueError(f"{op}: x must be [..., K] with K = {columns[0]}, got {list(x.shape)}")
    return call_op(op, _linear, x, *weight, bias, int8, op, out=out)
