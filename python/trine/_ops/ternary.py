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

    It lives on the device of the array it is made from. A scale always multiplies: it is a number,
    `[N]`, or `[N, K / group]` with a group that is a multiple of 64.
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
            self._torch_tiles()  # Now, since torch.compile cannot follow the export.

    def _torch_tiles(self) -> tuple[Array, int, int, list[int]]:
        """The weight as PyTorch's ops take it: its own memory, N, K and the shape of its scale."""
        if self._tiles is None:
            import torch

            with torch.inference_mode(False):  # Or no backward pass could use them.
                tiles = torch.from_dlpack(self._weight.tiles())
                # Each kind of device has its own tiling, and the dtype tells which this is.
                tiles = tiles.view(torch.int8) if tiles.is_cuda else tiles
            self._tiles = (tiles, *self.shape, self._weight.scale_shape())
        return self._tiles

    @classmethod
    def from_trits(cls, trits: Array, scale: float | Array = 1.0) -> TernaryWeight:
        """From int8 `[N, K]` of -1, 0 and 1."""
        return cls(_core.from_trits(trits, _scale_argument(scale)))

    @classmethod
    def from_packed(cls, data: Array, format: Format, scale: float | Array = 1.0) -> TernaryWeight:
        """From uint8, four trits a byte: `[N, K / 4]` in "row2", or transformers' `[N / 4, K]`."""
        return cls(_core.from_packed(data, str(format), _scale_argument(scale)))

    @classmethod
    def from_dense(cls, matrix: Array) -> TernaryWeight:
        """From floats `[N, K]` that are already ternary: lossless, or a ValueError."""
        return cls(_core.from_dense(matrix))

    @classmethod
    def quantize(cls, matrix: Array) -> TernaryWeight:
        """From any floats `[N, K]`, by BitNet's rule: the scale is the mean magnitude."""
        return cls(_core.quantize(matrix))

    @property
    def shape(self) -> tuple[int, int]:
        """`(N, K)`: outputs, then inputs."""
        rows, columns = self._weight.shape()
        return rows, columns

    @property
    def nbytes(self) -> int:
        """The memory that it holds on its device, with scales and padding."""
        return self._weight.nbytes()

    @property
    def device(self) -> str:
        """As in "cpu" or "cuda:0"."""
        return device_name(self._weight.device())

    def trits(self) -> NDArray[np.int8]:
        """A NumPy copy, `[N, K]`."""
        out = np.empty(self.shape, np.int8)
        self._weight.trits(out)
        return out

    def scale(self) -> NDArray[np.float32]:
        """A NumPy copy: `[]`, `[N]` or `[N, K / group]`."""
        out = np.empty(self._weight.scale_shape(), np.float32)
        self._weight.scale(out)
        return out

    def to_packed(self, format: Format) -> NDArray[np.uint8]:
        """The trits in a portable packing, which `from_packed` reads."""
        out = np.empty(self._weight.packed_shape(str(format)), np.uint8)
        self._weight.to_packed(format, out)
        return out

    def to(self, device: object) -> TernaryWeight:
        """The same weight on "cpu" or "cuda:N". "cuda" is "cuda:0"."""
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
