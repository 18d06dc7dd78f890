"""The linear layer, on ternary, integer and dense weights."""

from typing import Literal

from trine import _core
from trine._ops.frameworks import Array
from trine._ops.routing import needs_torch_op, torch_ops
from trine._ops.weights import IntWeight, PackedWeight, TernaryWeight

Activations = Literal["float", "int8"]


def is_int8(op: str, activations: object) -> bool:
    if activations not in ("float", "int8"):
        raise ValueError(f'{op}: activations must be "float" or "int8", got {activations!r}')
    return activations == "int8"


def _multiply_packed(
    op: str, x: Array, w: PackedWeight, bias: Array | None, int8: bool, out: Array | None
) -> Array:
    if needs_torch_op(x, bias, out):
        return torch_ops().linear(op, x, w._torch_tiles(), bias, int8, out)
    return _core.multiply_packed(op, x, w._weight, bias, int8, out)


def linear(
    x: Array,
    w: TernaryWeight | IntWeight | Array,
    *,
    bias: Array | None = None,
    activations: Activations = "float",
    out: Array | None = None,
) -> Array:
    """`x @ w.T + bias`, from `[..., K]` to `[..., N]` in the dtype of `x`.

    Args:
        w: A TernaryWeight, an IntWeight, or a float array `[N, K]`.
        bias: `[N]`.
        activations: "float" takes `x` as it is. "int8" first quantises each row as BitNet does,
            and needs a ternary or integer weight.
        out: May have another float type than `x`.
    """
    int8 = is_int8("linear", activations)
    if isinstance(w, PackedWeight):
        return _multiply_packed("linear", x, w, bias, int8, out)
    if needs_torch_op(x, w, bias, out):
        return torch_ops().linear("linear", x, (w, None), bias, int8, out)
    if not hasattr(w, "__dlpack__"):
        raise TypeError(
            f"linear: w must be a TernaryWeight, an IntWeight or an array, got {type(w).__name__}"
        )
    return _core.multiply_dense(x, w, bias, int8, out)


def ternary_linear(
    x: Array,
    w: TernaryWeight,
    *,
    bias: Array | None = None,
    activations: Activations = "float",
    out: Array | None = None,
) -> Array:
    """`x @ (trits * scale).T + bias`, from `[..., K]` to `[..., N]` in the dtype of `x`.

    Args:
        bias: `[N]`.
        activations: "float" takes `x` as it is. "int8" first quantises each row as BitNet does.
        out: May have another float type than `x`.
    """
    if not isinstance(w, TernaryWeight):
        raise TypeError(f"ternary_linear: w must be a TernaryWeight, got {type(w).__name__}")
    int8 = is_int8("ternary_linear", activations)
    return _multiply_packed("ternary_linear", x, w, bias, int8, out)
