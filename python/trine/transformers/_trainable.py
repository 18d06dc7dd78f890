"""Makes a trainable BitLinear from each kind of linear layer that a model may hold."""

from typing import Any

from transformers.integrations import bitnet

import torch
from torch import Tensor
from trine._ops.weights import TernaryWeight
from trine.torch._bit_linear import BitLinear
from trine.torch._layer import TernaryLinear
from trine.transformers._bitnet import BitNetLayer, has_master_weights

BITNET_LAYERS = BitLinear, BitNetLayer, bitnet.BitLinear, bitnet.AutoBitLinear


class NormedBitLinear(BitLinear):
    """A BitLinear with an RMSNorm of its own, for a checkpoint that has `use_rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.rms_norm(x))

    def freeze(self) -> TernaryLinear:
        return BitNetLayer.replacing("BitLinear", self)


def trainable_layer(name: str, old: Any, dtype: torch.dtype) -> BitLinear:
    """Float weights stay the same parameters. Packed ones become new parameters of `dtype`."""
    if isinstance(old, BitLinear):
        return old
    if old.out_features % 4:
        raise ValueError(
            f"convert: {name}: a packed checkpoint needs a multiple of 4 output features, "
            f"got {old.out_features}"
        )
    norm = getattr(old, "rms_norm", None)
    kind = BitLinear if norm is None else NormedBitLinear
    layer = kind(old.in_features, old.out_features, device="meta")
    if type(old) is torch.nn.Linear or has_master_weights(old):
        layer.weight, layer.bias = old.weight, old.bias
    else:
        frozen = old if isinstance(old, BitNetLayer) else BitNetLayer.replacing(name, old)
        masters = _master_weights(frozen._borrowed())
        layer.weight = torch.nn.Parameter(masters.to(frozen.weight.device, dtype))
        if frozen.bias is not None:
            layer.bias = torch.nn.Parameter(frozen.bias.detach().to(dtype))
    if norm is not None:
        layer.rms_norm = norm
    layer.training = old.training
    return layer


def _master_weights(weight: TernaryWeight) -> Tensor:
    """Returns floats that round to this weight: their mean magnitude must be its scale."""
    trits = torch.from_numpy(weight.trits())
    return trits * (float(weight.scale()) * trits.numel() / max(int(trits.count_nonzero()), 1))
