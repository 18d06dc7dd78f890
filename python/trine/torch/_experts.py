"""The grouped linear layer as a PyTorch custom op.

A stack is passed as one tall matrix, in the way that `_linear.py` passes a weight, and its shape.
"""

from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

import torch
from torch import Tensor
from trine import _core
from trine.torch._calls import call_op
from trine.torch._linear import _dequantize, borrow


def _empty_product(x: Tensor, shape: Sequence[int], *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:1], shape[1]), dtype=others[-1])


@torch.library.custom_op("trine::grouped_linear", mutates_args=())
def _grouped_linear(
    x: Tensor,
    shape: Sequence[int],
    matrix: Tensor,
    layout: Sequence[int] | None,
    starts: Tensor,
    int8: bool,
    dtype: torch.dtype,
) -> Tensor:
    tall = matrix.contiguous() if layout is None else borrow(matrix, layout)
    stack = _core.borrow_stack(tall, shape[0], shape[1])
    return _core.multiply_grouped(x, stack, starts, int8, _empty_product(x, shape, dtype))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.shape, matrix, ctx.layout, starts, *_ = inputs
    ctx.save_for_backward(matrix, starts)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient of `x` is a grouped product with the transposed weights, which are not kept."""
    matrix, starts = ctx.saved_tensors
    experts, rows, columns = ctx.shape
    dtype = gradient.dtype
    dense = matrix.to(dtype) if ctx.layout is None else _dequantize(matrix, ctx.layout, dtype)
    turned = dense.view(experts, -1, columns)[:, :rows].mT.flatten(0, 1)
    of_x = _grouped_linear(gradient, (experts, columns, rows), turned, None, starts, False, dtype)
    return of_x, None, None, None, None, None, None


_grouped_linear.register_fake(_empty_product)
_grouped_linear.register_autograd(_backward, setup_context=_setup)


@register_flop_formula(torch.ops.trine.grouped_linear)
def _operations(x: torch.Size, shape: Sequence[int], *others: Any, **results: Any) -> int:
    """Rows that are in no group count too, since only the device knows them."""
    return 2 * int(x[0]) * shape[1] * shape[2]


def grouped_linear(
    x: Tensor,
    matrix: tuple[Tensor, Sequence[int] | None],
    shape: Sequence[int],
    starts: Tensor,
    int8: bool,
    out: Tensor | None,
) -> Tensor:
    return call_op("grouped_linear", _grouped_linear, x, shape, *matrix, starts, int8, out=out)
