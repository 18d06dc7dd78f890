"""The linear layer of a mixture of experts, and the stack of weights that it takes."""

import sys
from collections.abc import Iterable

from trine import _core
from trine._ops.device import CPU, device_name
from trine._ops.frameworks import Array
from trine._ops.linear import Activations, is_int8
from trine._ops.routing import needs_torch_op, torch_ops
from trine._ops.weights import IntWeight, PackedWeight, TernaryWeight, _warn_of_gradients


def _stack(weights: list[TernaryWeight | IntWeight | Array]) -> _core.Stack:
    if not weights:
        raise ValueError("WeightStack: it needs at least one weight")
    packed = [weight._weight for weight in weights if isinstance(weight, PackedWeight)]
    if len(packed) == len(weights):
        return _core.stack_packed(packed)
    if packed or not all(hasattr(weight, "__dlpack__") for weight in weights):
        kinds = ", ".join(sorted({type(weight).__name__ for weight in weights}))
        raise TypeError(
            "WeightStack: the weights must be of one kind, all TernaryWeight, all IntWeight "
            f"or all arrays, got {kinds}"
        )
    return _core.stack_dense(weights)


class WeightStack:
    """An immutable copy of the weights of `E` experts, on their device, for `grouped_linear`.

    The weights have one shape `[N, K]`, and are of one kind: TernaryWeight, IntWeight with the same
    bits, or float arrays of the same dtype. An array `[E, N, K]` stands for its `E` matrices.
    """

    def __init__(self, weights: Iterable[TernaryWeight | IntWeight | Array]) -> None:
        listed = list(weights)
        self._stack = _stack(listed)
        for weight in listed:
            _warn_of_gradients("WeightStack", weight=weight)
        self._shape = self._stack.shape()
        self._matrix: tuple[Array, list[int] | None] | None = None
        torch = sys.modules.get("torch")
        if torch is not None and (self._stack.device() == CPU or torch.cuda.is_initialized()):
            self._torch_matrix()  # torch.compile cannot trace a DLPack export, so do it now.

    def _torch_matrix(self) -> tuple[Array, list[int] | None]:
        """Returns the experts as one tall matrix, in the form that PyTorch's ops take a weight."""
        if self._matrix is None:
            import torch

            matrix = self._stack.matrix()
            if isinstance(matrix, _core.Weight):
                self._matrix = PackedWeight(matrix)._torch_tiles()
            else:
                with torch.inference_mode(False):
                    self._matrix = (torch.from_dlpack(matrix), None)
        return self._matrix

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E, N, K)`: the numbers of experts, output features and input features."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The bytes that it occupies on its device, including scales and padding."""
        return self._stack.nbytes()

    @property
    def device(self) -> str:
        """The name of its device, such as "cpu" or "cuda:0"."""
        return device_name(self._stack.device())

    def __repr__(self) -> str:
        return f"WeightStack(shape={self.shape}, device={self.device!r})"


def grouped_linear(
    x: Array,
    weights: WeightStack,
    starts: Array,
    *,
    activations: Activations = "float",
    out: Array | None = None,
) -> Array:
    """`linear` with a weight for each group of rows, from `[M, K]` to `[M, N]` in the dtype of `x`.

    Args:
        starts: int32 or int64 `[E + 1]`, on the device of `x`, rising from 0 to at most `M`. Rows
            `starts[e]` to `starts[e + 1]` go through expert `e`, and later rows give 0.
        activations: "float" takes `x` as it is. "int8" first quantises each row as BitNet does,
            and needs ternary or integer weights.
        out: May have another float type than `x`.
    """
    if not isinstance(weights, WeightStack):
        raise TypeError(
            f"grouped_linear: weights must be a WeightStack, got {type(weights).__name__}"
        )
    int8 = is_int8("grouped_linear", activations)
    if needs_torch_op(x, starts, out):
        matrix = weights._torch_matrix()
        return torch_ops().grouped_linear(x, matrix, weights.shape, starts, int8, out)
    return _core.multiply_grouped(x, weights._stack, starts, int8, out)
