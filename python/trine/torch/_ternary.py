"""The ternary layer as a PyTorch custom op.

An op can take only tensors, so the weight is passed as its tiles: a tensor of bytes that holds the
packed weight in the layout that its device's kernels read.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from trine import _core
from trine.torch._calls import call_op

Tiled: TypeAlias = tuple[Tensor, int, int, Sequence[int]]
"""The tiles, N, K and the shape of the scale. Tiles are uint8 on the CPU and int8 on a GPU."""


def borrow(tiles: Tensor, rows: int, columns: int, scale_shape: Sequence[int]) -> _core.Weight:
    """Views the tiles as a native weight, without a copy. The caller must keep them alive."""
    if tiles.is_cuda != (tiles.dtype == torch.int8):
        raise ValueError(
            f"a ternary weight that was tiled for another kind of device is now on {tiles.device}; "
            "move a TernaryLinear with .to(), not buffer by buffer"
        )
    return _core.borrow_tiles(tiles, rows, columns, scale_shape)


def _empty_product(x: Tensor, tiles: Tensor, rows: int, *arguments: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows, dtype=arguments[-1])


@torch.library.custom_op("trine::ternary_linear", mutates_args=())
def _ternary_linear(
    x: Tensor,
    tiles: Tensor,
    rows: int,
    columns: int,
    scale_shape: Sequence[int],
    bias: Tensor | None,
    int8: bool,
    dtype: torch.dtype,
) -> Tensor:
    weight = borrow(tiles, rows, columns, scale_shape)
    return _core.ternary_linear(x, weight, bias, int8, _empty_product(x, tiles, rows, dtype))


@torch.library.custom_op("trine::ternary_dequantize", mutates_args=())
def _dequantize(
    tiles: Tensor, rows: int, columns: int, scale_shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    matrix = tiles.new_empty(rows, columns, dtype=dtype)
    every_row = torch.arange(rows, device=tiles.device)
    borrow(tiles, rows, columns, scale_shape).dequantize_rows(every_row, matrix)
    return matrix


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tiles, *ctx.form, _, _, _ = inputs
    ctx.save_for_backward(tiles)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding to int8 has a straight-through gradient. The dequantised weight is not kept."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ _dequantize(*ctx.saved_tensors, *ctx.form, gradient.dtype)
    if ctx.needs_input_grad[5]:
        of_bias = gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return of_x, None, None, None, None, of_bias, None, None


_ternary_linear.register_fake(_empty_product)
_ternary_linear.register_autograd(_backward, setup_context=_setup)
_dequantize.register_fake(
    lambda tiles, rows, columns, scale_shape, dtype: tiles.new_empty(rows, columns, dtype=dtype)
)


def ternary_linear(
    x: Tensor, weight: Tiled, bias: Tensor | None, int8: bool, out: Tensor | None = None
) -> Tensor:
    return call_op("ternary_linear", _ternary_linear, x, *weight, bias, int8, out=out)
