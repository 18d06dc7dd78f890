"""Ternary weights and the linear layer on them."""

from __future__ import annotations

import operator
import sys
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trine import _core
from trine._ops.device import CPU, device_index, device_name
from trine._ops.frameworks import Array
from trine._ops.routing import needs_torch_op, torch_ops

Format = Literal["row2", "hf"]
Activations = Literal["float", "int8"]


def is_int8(op: str, activations: object) -> bool:
    if activations not in ("float", "int8"):
        raise ValueError(f'{op}: activations must be "float" or "int8", got {activations!r}')
    return activations == "int8"


def _scale_argument(scale: float | Array) -> float | Array:
    return float(scale) if isinstance(scale, Real) else scale


class TernaryWeight:
    """An immutable `[N, K]` matrix of -1, 0 and 1 with its scales, at 2 bits a weight.

    It lives on the device of the array it is made from. Its values are `trits * scale`. The scale
    is a number, `[N]`, or `[N, K / group]` with a group that is a multiple of 64.
    """

    def __init__(self, weight: _core.Weight) -> None:
        if not isinstance(weight, _core.Weight):
            raise TypeError(
                "make a TernaryWeight with from_trits, from_packed, from_dense or quantize"
            )
        self._weight = weight
        self._tiles: tuple[Array, int, int, list[int]] | None = None
        torch = sys.modules.get("torch")
        if torch is not None and (weight.device() == CPU or torch.cuda.is_initialized()):
            self._torch_tiles()  # torch.compile cannot trace a DLPack export, so do it now.

    def _torch_tiles(self) -> tuple[Array, int, int, list[int]]:
        """Returns what PyTorch's ops take: a view of the tiles, N, K and the scale's shape."""
        if self._tiles is None:
            import torch

            with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
                tiles = torch.from_dlpack(self._weight.tiles())
                # The CPU and the GPU lay out tiles differently, so the dtype records the layout.
                tiles = tiles.view(torch.int8) if tiles.is_cuda else tiles
            self._tiles = (tiles, *self.shape, self._weight.scale_shape())
        return self._tiles

    @classmethod
    def from_trits(cls, trits: Array, scale: float | Array = 1.0) -> TernaryWeight:
        """Makes a weight from an int8 `[N, K]` array of -1, 0 and 1."""
        return cls(_core.from_trits(trits, _scale_argument(scale)))

    @classmethod
    def from_packed(cls, data: Array, format: Format, scale: float | Array = 1.0) -> TernaryWeight:
        """Makes a weight from a uint8 array with four trits in each byte.

        Its shape is `[N, K / 4]` for "row2", and `[N / 4, K]` for "hf", which transformers uses.
        """
        return cls(_core.from_packed(data, str(format), _scale_argument(scale)))

    @classmethod
    def from_dense(cls, matrix: Array) -> TernaryWeight:
        """Packs floats `[N, K]` that are already ternary. Others raise ValueError."""
        return cls(_core.from_dense(matrix))

    @classmethod
    def quantize(cls, matrix: Array) -> TernaryWeight:
        """Rounds floats `[N, K]` by BitNet's absmean rule: the scale is their mean magnitude."""
        return cls(_core.quantize(matrix))

    @property
    def shape(self) -> tuple[int, int]:
        """`(N, K)`: the numbers of output and input features."""
        rows, columns = self._weight.shape()
        return rows, columns

    @property
    def nbytes(self) -> int:
        """The bytes that it occupies on its device, including scales and padding."""
        return self._weight.nbytes()

    @property
    def device(self) -> str:
        """The name of its device, such as "cpu" or "cuda:0"."""
        return device_name(self._weight.device())

    def trits(self) -> NDArray[np.int8]:
        """Returns a copy of the trits as a NumPy array, `[N, K]`."""
        out = np.empty(self.shape, np.int8)
        self._weight.trits(out)
        return out

    def scale(self) -> NDArray[np.float32]:
        """Returns a copy of the scale as a NumPy array: `[]`, `[N]` or `[N, K / group]`."""
        out = np.empty(self._weight.scale_shape(), np.float32)
        self._weight.scale(out)
        return out

    def to_packed(self, format: Format) -> NDArray[np.uint8]:
        """Returns the trits in a device-independent packing, which `from_packed` reads."""
        out = np.empty(self._weight.packed_shape(str(format)), np.uint8)
        self._weight.to_packed(format, out)
        return out

    def to(self, device: object) -> TernaryWeight:
        """Returns the same weight on "cpu" or "cuda:N". "cuda" means "cuda:0"."""
        return TernaryWeight(self._weight.to(device_index(device)))

    def __reduce__(self) -> tuple[object, ...]:
        if self.device == "cpu":
            return TernaryWeight.from_trits, (self.trits(), self.scale())
        # Pickling the function TernaryWeight.to would store the name of this private module.
        return operator.methodcaller("to", self.device), (self.to("cpu"),)

    def __repr__(self) -> str:
        return f"TernaryWeight(shape={self.shape}, device={self.device!r})"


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
    if needs_torch_op(x, bias, out):
        return torch_ops().ternary_linear(x, w._torch_tiles(), bias, int8, out)
    return _core.ternary_linear(x, w._weight, bias, int8, out)
