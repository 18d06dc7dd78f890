"""Ternary and integer weights: two classes around one native type."""

from __future__ import annotations

import sys
import warnings
from numbers import Real
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from trine import _core
from trine._ops.device import CPU, device_index, device_name
from trine._ops.frameworks import Array

Format = Literal["row2", "hf"]
_Self = TypeVar("_Self", bound="PackedWeight")


def _scale_argument(scale: float | Array) -> float | Array:
    return float(scale) if isinstance(scale, Real) else scale


def _warn_of_gradients(op: str, **arrays: object) -> None:
    """A packed weight is a constant, so a gradient cannot reach what it was made from."""
    torch = sys.modules.get("torch")
    for name, array in arrays.items():
        if torch is None or not isinstance(array, torch.Tensor):
            continue
        has_tangent = torch.autograd.forward_ad.unpack_dual(array).tangent is not None
        if has_tangent or (array.requires_grad and torch.is_grad_enabled()):
            warnings.warn(
                f"{op}: {name} requires a gradient, but a packed weight passes none back. To train "
                f"ternary weights, use trine.torch.BitLinear; otherwise pass {name}.detach()",
                stacklevel=3,
            )


def _squeeze(codes: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    """Cuts the codes into `8 / bits` equal runs, and puts run i into field i of the bytes."""
    fields = 8 // bits
    runs = np.pad(codes.ravel().view(np.uint8), (0, -codes.size % fields)).reshape(fields, -1)
    data = np.zeros(runs.shape[1], np.uint8)
    for field, run in enumerate(runs):
        data |= (run & (1 << bits) - 1) << field * bits
    return data


def _expand(data: NDArray[np.uint8], bits: int, shape: tuple[int, int]) -> NDArray[np.int8]:
    """Undoes `_squeeze`. Shifting a field down from the top of its byte extends its sign."""
    runs = [(data << shift).view(np.int8) >> 8 - bits for shift in range(8 - bits, -1, -bits)]
    return np.concatenate(runs, dtype=np.int8)[: shape[0] * shape[1]].reshape(shape)


class PackedWeight:
    """What the two kinds of weight share."""

    _constructors: ClassVar[str]

    def __init__(self, weight: _core.Weight) -> None:
        if not isinstance(weight, _core.Weight):
            raise TypeError(f"make {self._constructors}")
        self._weight = weight
        self._tiles: tuple[Array, list[int]] | None = None
        torch = sys.modules.get("torch")
        if torch is not None and (weight.device() == CPU or torch.cuda.is_initialized()):
            self._torch_tiles()  # torch.compile cannot trace a DLPack export, so do it now.

    def _torch_tiles(self) -> tuple[Array, list[int]]:
        """Returns what PyTorch's ops take: a view of the tiles, and their layout."""
        if self._tiles is None:
            import torch

            with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
                tiles = torch.from_dlpack(self._weight.tiles())
                # The CPU and the GPU order the codes differently, so the dtype records which.
                tiles = tiles.view(torch.int8) if tiles.is_cuda else tiles
            self._tiles = (tiles, self._weight.layout())
        return self._tiles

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

    def scale(self) -> NDArray[np.float32]:
        """Returns a copy of the scale as a NumPy array: `[]`, `[N]` or `[N, K / group]`."""
        out = np.empty(self._weight.scale_shape(), np.float32)
        self._weight.scales(out)
        return out

    def to(self: _Self, device: object) -> _Self:
        """Returns the same weight on "cpu" or "cuda:N". "cuda" means "cuda:0"."""
        return type(self)(self._weight.to(device_index(device)))

    def _codes(self) -> NDArray[np.int8]:
        out = np.empty(self.shape, np.int8)
        self._weight.codes(out)
        return out

    def _offset(self) -> NDArray[np.float32] | None:
        if not self._weight.has_offsets():
            return None
        out = np.empty(self._weight.scale_shape(), np.float32)
        self._weight.offsets(out)
        return out

    # Users keep pickles, so what these two mean by each key must never change.

    def __getstate__(self) -> dict[str, Any]:
        bits, offset = self._weight.bits(), self._offset()
        dtype = np.float16 if self._weight.half_scales() else np.float32
        return {
            "shape": self.shape,
            "bits": bits,
            "codes": _squeeze(self._codes(), bits),
            "scale": self.scale().astype(dtype),
            "offset": None if offset is None else offset.astype(dtype),
            "device": self.device,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        bits, scale = state["bits"], state["scale"]
        codes = _expand(state["codes"], bits, state["shape"])
        if bits == 2:
            weight = _core.from_trits(codes, scale)
        else:
            weight = _core.from_codes(codes, scale, bits, state["offset"])
        PackedWeight.__init__(self, weight.to(device_index(state["device"])))


class TernaryWeight(PackedWeight):
    """An immutable `[N, K]` matrix of -1, 0 and 1 with its scales, at 2 bits a weight.

    It lives on the device of the array it is made from. Its values are `trits * scale`. The scale
    is a number, `[N]`, or `[N, K / group]` with a group that is a multiple of 64.
    """

    _constructors = "a TernaryWeight with from_trits, from_packed, from_dense or quantize"

    @classmethod
    def from_trits(cls, trits: Array, scale: float | Array = 1.0) -> TernaryWeight:
        """Makes a weight from an int8 `[N, K]` array of -1, 0 and 1."""
        _warn_of_gradients("TernaryWeight.from_trits", scale=scale)
        return cls(_core.from_trits(trits, _scale_argument(scale)))

    @classmethod
    def from_packed(cls, data: Array, format: Format, scale: float | Array = 1.0) -> TernaryWeight:
        """Makes a weight from a uint8 array with four trits in each byte.

        Its shape is `[N, K / 4]` for "row2", and `[N / 4, K]` for "hf", which transformers uses.
        """
        _warn_of_gradients("TernaryWeight.from_packed", scale=scale)
        return cls(_core.from_packed(data, str(format), _scale_argument(scale)))

    @classmethod
    def from_dense(cls, matrix: Array) -> TernaryWeight:
        """Packs floats `[N, K]` that are already ternary. Others raise ValueError."""
        _warn_of_gradients("TernaryWeight.from_dense", matrix=matrix)
        return cls(_core.from_dense(matrix))

    @classmethod
    def quantize(cls, matrix: Array) -> TernaryWeight:
        """Rounds floats `[N, K]` by BitNet's absmean rule: the scale is their mean magnitude."""
        _warn_of_gradients("TernaryWeight.quantize", matrix=matrix)
        return cls(_core.quantize(matrix))

    def trits(self) -> NDArray[np.int8]:
        """Returns a copy of the trits as a NumPy array, `[N, K]`."""
        return self._codes()

    def to_packed(self, format: Format) -> NDArray[np.uint8]:
        """Returns the trits in a device-independent packing, which `from_packed` reads."""
        out = np.empty(self._weight.packed_shape(str(format)), np.uint8)
        self._weight.to_packed(format, out)
        return out

    def __repr__(self) -> str:
        return f"TernaryWeight(shape={self.shape}, device={self.device!r})"


class IntWeight(PackedWeight):
    """An immutable `[N, K]` matrix of signed 4- or 8-bit codes, with scales and maybe offsets.

    It lives on the device of the array it is made from. Its values are `codes * scale + offset`.
    The columns that share a scale are a group: a whole row, or a power of two from 16 up that
    divides K.
    """

    _constructors = "an IntWeight with from_codes or quantize"

    @classmethod
    def from_codes(
        cls, codes: Array, scale: Array, *, bits: int, offset: Array | None = None
    ) -> IntWeight:
        """Makes a weight from int8 codes `[N, K]`, which lie in -8 to 7 if `bits` is 4.

        `scale` holds floats, `[N]` or `[N, K / group]`, and `offset` has the same shape.
        """
        _warn_of_gradients("IntWeight.from_codes", scale=scale, offset=offset)
        return cls(_core.from_codes(codes, scale, bits, offset))

    @classmethod
    def quantize(cls, matrix: Array, bits: int = 4, group: int | None = 128) -> IntWeight:
        """Rounds floats `[N, K]` to the nearest codes, at the least scales that clip nothing.

        With `group=None`, each row has one scale. The weight has no offsets.
        """
        _warn_of_gradients("IntWeight.quantize", matrix=matrix)
        return cls(_core.quantize_to_integers(matrix, bits, group))

    def codes(self) -> NDArray[np.int8]:
        """Returns a copy of the codes as a NumPy array, `[N, K]`."""
        return self._codes()

    def offset(self) -> NDArray[np.float32] | None:
        """Returns a copy of the offsets, shaped like the scale, or None if there are none."""
        return self._offset()

    def __repr__(self) -> str:
        return f"IntWeight(shape={self.shape}, bits={self._weight.bits()}, device={self.device!r})"
