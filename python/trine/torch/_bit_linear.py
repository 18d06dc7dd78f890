"""The ternary layer for training, which rounds its float weight again in each call."""

from typing import Any

import numpy as np
from torch.utils.flop_counter import register_flop_formula

import torch
from torch import Tensor
from trine import _core
from trine._ops.weights import TernaryWeight
from trine.torch._calls import tensors_in
from trine.torch._layer import TernaryLinear, autocast_input

_COLUMN_MULTIPLE = 128  # The GPU's kernels read rows of codes that are padded to this.
_FLOATS = torch.float32, torch.float16, torch.bfloat16


def _empty_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    codes = x.new_empty((rows, columns + -columns % _COLUMN_MULTIPLE), dtype=torch.int8)
    return codes, x.new_empty((rows,), dtype=torch.float32)


@torch.library.custom_op("trine::quantize_rows", mutates_args=())
def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, units = _empty_codes(x)
    _core.quantize_rows(x, codes, units)
    return codes, units


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the int8 codes of `x`, `[M, K]`, and the value of a code of 1 in each row."""
    if x.is_cuda and not torch.compiler.is_compiling():
        quantized: tuple[Tensor, Tensor] = _quantize_rows(x)
        return quantized
    # The compiler fuses these steps into the kernel that makes x, and shares them among the layers
    # that read it.
    x = x.float()
    peak = x.abs().amax(-1).clamp(min=1e-5)
    factor = torch.full_like(peak, 127) / peak  # `127 / peak` would round twice.
    codes = (x * factor[:, None]).round().to(torch.int8)
    if spare := -x.shape[1] % _COLUMN_MULTIPLE:
        codes = torch.nn.functional.pad(codes, (0, spare))
    return codes.contiguous(), factor.reciprocal()


def _empty_results(x: Tensor, units: Any, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    out = x.new_empty((x.shape[0], weight.shape[0]), dtype=others[-1])
    return out, x.new_empty((), dtype=torch.float32)


@torch.library.custom_op("trine::rounded_linear", mutates_args=())
def _rounded_linear(
    x: Tensor, units: Tensor | None, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the product and the weight's scale. With `units`, as on a GPU, `x` holds codes."""
    out, scale = _empty_results(x, units, weight, dtype)
    if units is not None:
        _core.rounded_linear(x, units, weight, bias, out, scale)
        return out, scale
    rounded = _core.quantize(weight)
    _core.multiply_packed("BitLinear", x, rounded, bias, True, out)
    rounded.scales(found := np.empty((), np.float32))
    return out, scale.fill_(float(found))


_quantize_rows.register_fake(_empty_codes)
_rounded_linear.register_fake(_empty_results)


@register_flop_formula(torch.ops.trine.rounded_linear)
def _operations(x: torch.Size, units: Any, weight: torch.Size, *others: Any, **results: Any) -> int:
    count: int = 2 * x[0] * weight.numel()
    return count


class _StraightThrough(torch.autograd.Function):
    """The gradients are those of a linear layer at the rounded weight and activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, trains: bool) -> Tensor:
        codes, units = _quantize(x) if trains or x.is_cuda else (None, None)
        inputs = (codes, units) if x.is_cuda else (x, None)
        out, scale = _rounded_linear(*inputs, weight, bias, x.dtype)
        # The float weight is in memory anyway, so rounding it again costs none.
        ctx.save_for_backward(weight, scale, *((codes, units) if trains else ()))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # The saved codes have no history, so terms would be missing.
            raise RuntimeError("BitLinear has no second derivative; leave out create_graph=True")
        weight, scale, *quantized = ctx.saved_tensors
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            kept = weight.float().abs() > scale / 2
            of_x = gradient @ (kept * scale.to(gradient.dtype)).copysign(weight).to(gradient.dtype)
        if ctx.needs_input_grad[1]:
            codes, units = quantized
            rounded = codes[:, : weight.shape[1]] * units[:, None]
            of_weight = gradient.T @ rounded.to(gradient.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0, dtype=torch.float32)
        return of_x, of_weight, of_bias, None


def round_masters(weight: Tensor) -> TernaryWeight:
    """Rounds a layer's float weight for good."""
    if type(weight.detach()) is not Tensor:
        raise TypeError(
            f"cannot freeze a weight that is a {type(weight).__name__}; load the full state_dict "
            "into a model that is not sharded, and freeze that"
        )
    return TernaryWeight.quantize(weight.detach())


class BitLinear(torch.nn.Linear):
    """BitNet's layer for training: float weights, but ternary and int8 arithmetic.

    Each call rounds `weight` by the absmean rule, and each row of `x` to int8. Both roundings have
    straight-through gradients. The parameters and the `state_dict` are those of `nn.Linear`.
    """

    __module__ = "trine.torch"  # Pickles then name the public module.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., K]` to `[..., N]`, in the dtype of `x` or else that of autocast."""
        if not isinstance(x, Tensor):
            raise TypeError(f"BitLinear: x must be a tensor, got {type(x).__name__}")
        x, weight, bias = autocast_input(x), self.weight, self.bias
        tensors_in("BitLinear", x, weight, bias)
        rows, columns = weight.shape
        if x.dtype not in _FLOATS:
            raise TypeError(f"BitLinear: x must be f32, f16 or bf16, got {x.dtype}")
        if x.ndim == 0 or x.shape[-1] != columns:
            raise ValueError(
                f"BitLinear: x must be [..., K] with K = {columns}, got shape {list(x.shape)}"
            )
        if rows == 0 or columns == 0:  # There is nothing to round.
            return super().forward(x)
        trains = torch.is_grad_enabled() and weight.requires_grad
        out = _StraightThrough.apply(x.reshape(-1, columns), weight, bias, trains)
        return out.view(*x.shape[:-1], rows)

    def freeze(self) -> TernaryLinear:
        """Returns a new layer with the same outputs, which holds only the rounded weight."""
        weight = self.weight
        frozen = TernaryLinear.__new__(TernaryLinear)
        frozen._build(weight.shape, self.bias, "int8", weight.device)
        frozen._hold(None if weight.is_meta else round_masters(weight), weight.device)
        if self.bias is not None:
            frozen.bias.requires_grad_(self.bias.requires_grad)
        frozen.train(self.training)
        return frozen
