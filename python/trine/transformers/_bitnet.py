"""The layer that replaces a BitNet layer of transformers, or a trained BitLinear."""

from typing import Any

from transformers.integrations import bitnet

import torch
from torch import Tensor
from trine._ops.weights import TernaryWeight
from trine.torch._bit_linear import BitLinear, round_masters
from trine.torch._layer import State, TernaryLinear


class BitNetLayer(TernaryLinear):
    """A TernaryLinear that saves and loads its state in the format of the layer that it replaces.

    Both of transformers' kinds use the "hf" packing. Its BitLinear divides by the scale.
    Its AutoBitLinear multiplies by the scale, after it has added the bias, and trine's BitLinear is
    saved as one of those.
    """

    _is_hf_initialized = True  # Otherwise init_weights would try to initialise a float weight.

    @classmethod
    def replacing(cls, name: str, old: Any) -> "BitNetLayer":
        layer: BitNetLayer = cls.__new__(cls)
        divides = isinstance(old, bitnet.BitLinear)
        try:
            if old.weight.is_meta:
                raise ValueError("its weight is on meta, and holds no data")
            weight, bias = _read_packed(old) if divides else _read_floats(old)
        except ValueError as error:
            raise ValueError(f"convert: {name}: {error}") from None
        layer._build(weight.shape, bias, "int8", weight.device)
        layer._hold(weight, torch.device(weight.device))
        layer._divides = divides
        if bias is not None:
            layer.bias.requires_grad_(old.bias.requires_grad)
        layer.rms_norm = getattr(old, "rms_norm", None)
        layer.training = old.training
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if self.rms_norm is None else self.rms_norm(x))

    def _export(self) -> State:
        if self._tiles.is_meta:
            return self._empty_state((self.out_features // 4, self.in_features), (1,))
        weight = self._borrowed()
        scale = torch.from_numpy(weight.scale()).reshape(1)
        state = {"weight": torch.from_numpy(weight.to_packed("hf"))}
        state["weight_scale"] = 1 / scale if self._divides else scale
        if self.bias is not None and not self._divides:
            state["bias"] = self.bias.detach() / scale.to(self.bias.device)
        return state

    def _import(self, packed: Tensor, scale: Tensor) -> TernaryWeight:
        self._check_packed(packed, self.out_features // 4, self.in_features)
        return TernaryWeight.from_packed(
            packed, "hf", 1 / scale.float() if self._divides else scale
        )

    def _load_from_state_dict(self, state: State, prefix: str, *arguments: Any) -> None:
        if (bias := state.get(prefix + "bias")) is not None and not self._divides:
            scale = state.get(prefix + "weight_scale")
            scale = self._export()["weight_scale"] if scale is None else scale
            state = state | {prefix + "bias": bias.float() * scale.to(bias.device)}
        super()._load_from_state_dict(state, prefix, *arguments)


def has_master_weights(layer: Any) -> bool:
    return isinstance(layer, BitLinear) or getattr(layer, "online_quant", False)


def _read_packed(old: Any) -> tuple[TernaryWeight, Tensor | None]:
    return TernaryWeight.from_packed(old.weight, "hf", 1 / old.weight_scale.float()), old.bias


def _read_floats(old: Any) -> tuple[TernaryWeight, Tensor | None]:
    if has_master_weights(old):
        return round_masters(old.weight), old.bias
    trits = old.weight.to(torch.int8)
    if not torch.equal(trits.to(old.weight.dtype), old.weight):
        raise ValueError("its weight must hold only -1, 0 and 1")
    bias = None if old.bias is None else old.bias.float() * old.weight_scale
    return TernaryWeight.from_trits(trits, old.weight_scale), bias
