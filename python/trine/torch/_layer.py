"""The ternary layer as a module."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import torch
from torch import Tensor
from trine import _core
from trine._ops.linear import Activations, is_int8
from trine._ops.routing import needs_torch_op
from trine._ops.weights import TernaryWeight
from trine.torch._linear import borrow, linear

State = dict[str, Tensor]
_SCALE_SHAPE = slice(6, None)  # Where it stands in a weight's layout.


def _zero_weight(rows: int, columns: int) -> TernaryWeight:
    return TernaryWeight.from_trits(np.broadcast_to(np.int8(0), (rows, columns)))


def autocast_input(x: Tensor) -> Tensor:
    """Casts a layer's input as autocast does that of `nn.Linear`."""
    if not isinstance(x, Tensor) or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    is_cast = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


class TernaryLinear(torch.nn.Linear):
    """`x @ (trits * scale).T + bias`, from `[..., K]` to `[..., N]`, at 2 bits a weight.

    It is differentiable in `x` and `bias`; the weight is fixed. `state_dict` holds `weight`, uint8
    `[N, ceil(K / 4)]` in the "row2" packing, `weight_scale`, f32 `[]`, `[N]` or `[N, K / group]`,
    and `bias`, `[N]`. A new layer has zero weights, until a state is loaded into it.
    """

    __module__ = "trine.torch"  # Pickles then name the public module.
    _tiles: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activations: Activations = "float",
    ) -> None:
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self._build((out_features, in_features), zeros if bias else None, activations, zeros.device)
        self._hold(None, zeros.device)

    @classmethod
    def from_weight(
        cls,
        weight: TernaryWeight,
        bias: Tensor | None = None,
        *,
        activations: Activations = "float",
    ) -> "TernaryLinear":
        """Makes a layer on the weight's device, with copies of `weight` and of `bias`, `[N]`."""
        if not isinstance(weight, TernaryWeight):
            raise TypeError(
                f"TernaryLinear: weight must be a TernaryWeight, got {type(weight).__name__}"
            )
        if not isinstance(bias, Tensor | None):
            raise TypeError(f"TernaryLinear: bias must be a tensor, got {type(bias).__name__}")
        layer = cls.__new__(cls)
        layer._build(weight.shape, bias, activations, weight.device)
        layer._hold(weight, torch.device(weight.device))
        return layer

    def _build(
        self, shape: Sequence[int], bias: Tensor | None, activations: Activations, device: object
    ) -> None:
        """Sets up all but the weight, which `_hold` must then be given."""
        # The layer is an nn.Linear so that adapter libraries such as PEFT find it. We skip that
        # class's constructor, which would allocate a float weight.
        torch.nn.Module.__init__(self)
        is_int8("TernaryLinear", activations)
        self.out_features, self.in_features = shape
        self.activations = activations
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(
                f"TernaryLinear: bias must be [N] = [{self.out_features}], got {list(bias.shape)}"
            )
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach().to(device, copy=True))
        self.register_parameter("bias", bias)

    def _hold(self, weight: TernaryWeight | None, device: torch.device) -> None:
        """Copies the weight's tiles into a buffer. It holds bytes, so `.half()` leaves it alone.

        None stands for zeros, which are never made on the meta device or among fake tensors.
        """
        shape = self.out_features, self.in_features
        if weight is None and (device.type == "meta" or torch._guards.detect_fake_mode()):
            tiles = torch.empty(shape[0] * shape[1] // 4, dtype=torch.uint8, device=device)
            self._layout = list(shape)
        else:
            weight = weight or _zero_weight(*shape)
            weight = weight if device.type == "meta" else weight.to(device)
            tiles, self._layout = weight._torch_tiles()
        old = self._buffers.get("_tiles")
        with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
            if old is not None and (old.device, old.shape) == (tiles.device, tiles.shape):
                old.copy_(tiles)  # A CUDA graph or an exported program may point to them.
            else:
                self.register_buffer("_tiles", tiles.to(device, copy=True), persistent=False)
        # With programmatic dependent launch, a kernel reads its weights before the previous kernel
        # has finished. So the copy must be complete before the layer is used.
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def _borrowed(self) -> TernaryWeight:
        if self._tiles.is_meta:
            raise ValueError("TernaryLinear: the weight is on meta, and holds no data")
        return TernaryWeight(borrow(self._tiles, self._layout))

    @property
    def weight(self) -> Tensor:
        """Opaque bytes, for code that reads `weight.device`. The trits are in `state_dict`."""
        return self._tiles

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., K]` to `[..., N]`, in the dtype of `x` or else that of autocast."""
        x = autocast_input(x)
        tiled, bias, int8 = (self._tiles, self._layout), self.bias, self.activations == "int8"
        if needs_torch_op(x, bias) or tiled[0].is_meta:
            return linear("ternary_linear", x, tiled, bias, int8)
        return _core.multiply_packed("ternary_linear", x, borrow(*tiled), bias, int8, None)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activations={self.activations}"

    def reset_parameters(self) -> None:
        """Does nothing, because there is no float weight to initialise."""

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Implements `.to()` and `.cuda()`. A move repacks the tiles in the new device's layout."""
        device = convert(self._tiles[:0]).device
        if device != self._tiles.device:
            self._hold(None if self._tiles.is_meta else self._borrowed(), device)
        tiles, self._tiles = self._tiles, None  # This hides them from `convert`.
        try:
            return super()._apply(convert, recurse)
        finally:
            self._tiles = tiles

    # A layer is saved and pickled in a device-independent packing, and not as its tiles.

    def _export(self) -> State:
        if self._tiles.is_meta:
            packed = self.out_features, (self.in_features + 3) // 4
            return self._empty_state(packed, self._layout[_SCALE_SHAPE])
        weight = self._borrowed()
        padded = weight
        if spare := -self.in_features % 4:
            padded = TernaryWeight.from_trits(np.pad(weight.trits(), [(0, 0), (0, spare)]))
        return {
            "weight": torch.from_numpy(padded.to_packed("row2")),
            "weight_scale": torch.from_numpy(weight.scale()),
        }

    @staticmethod
    def _empty_state(packed: Sequence[int], scale: Sequence[int]) -> State:
        return {
            "weight": torch.empty(packed, dtype=torch.uint8, device="meta"),
            "weight_scale": torch.empty(scale, dtype=torch.float32, device="meta"),
        }

    def _import(self, packed: Tensor, scale: Tensor) -> TernaryWeight:
        self._check_packed(packed, self.out_features, (self.in_features + 3) // 4)
        if self.in_features % 4 == 0:
            return TernaryWeight.from_packed(packed, "row2", scale)
        trits = TernaryWeight.from_packed(packed, "row2").trits()
        return TernaryWeight.from_trits(trits[:, : self.in_features], scale)

    @staticmethod
    def _check_packed(packed: Tensor, *shape: int) -> None:
        if packed.dtype != torch.uint8 or packed.shape != shape:
            raise ValueError(
                f"it must be uint8 {list(shape)}, got {packed.dtype} {list(packed.shape)}"
            )

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._export().items()})

    def _load_from_state_dict(self, state: State, prefix: str, *arguments: Any) -> None:
        *_, missing, _, errors = arguments
        names = [prefix + "weight", prefix + "weight_scale"]
        found = [state[name].detach() for name in names if name in state]
        missing.extend(name for name in names if name not in state)
        try:
            if len(found) == 1:
                raise ValueError("weight and weight_scale must come together")
            if found:
                # A layer on meta goes to the state's device. A packed weight is saved on the CPU,
                # so the bias decides if there is one.
                like = state.get(prefix + "bias", found[0]) if self._tiles.is_meta else self._tiles
                self._load(found, like.device, self._import)
        except (TypeError, ValueError) as error:
            errors.append(f"cannot load {names[0]}: {error}")
        rest = {name: value for name, value in state.items() if name not in names}
        super()._load_from_state_dict(rest, prefix, *arguments)

    def _load(
        self, stored: Sequence[Tensor], device: torch.device, read: Callable[..., TernaryWeight]
    ) -> None:
        if not stored[0].is_meta:
            self._hold(read(*(value.cpu() for value in stored)), device)
        elif device.type == "meta":
            self._hold(None, device)
        else:
            raise ValueError("it is on meta, and holds no data")

    def __getstate__(self) -> dict[str, Any]:
        # torch.load moves the empty tensor to its map_location, which tells us the device to use.
        buffers = self._buffers | {"_tiles": self._tiles.new_empty(0)}
        portable = TernaryLinear._export(self)
        return {**super().__getstate__(), "_buffers": buffers, "_portable": portable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        portable = list(state.pop("_portable").values())
        super().__setstate__(state)
        self._load(portable, self._tiles.device, partial(TernaryLinear._import, self))
