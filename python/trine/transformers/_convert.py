"""Moves a loaded model onto trine."""

from typing import Any

from transformers.integrations.bitnet import BitNetDeserialize

import torch
import transformers
from trine.torch._bit_linear import BitLinear
from trine.transformers._attention import attend
from trine.transformers._batching import allow_continuous_batching
from trine.transformers._bitnet import BitNetLayer
from trine.transformers._masks import visible_keys
from trine.transformers._trainable import BITNET_LAYERS, trainable_layer

transformers.AttentionInterface.register("trine", attend)
transformers.AttentionMaskInterface.register("trine", visible_keys)
allow_continuous_batching()

Modules = dict[str, torch.nn.Module]


def convert(
    model: transformers.PreTrainedModel, *, trainable: bool = False
) -> transformers.PreTrainedModel:
    """Moves a model onto trine in place, and returns it. If it raises, the model is unchanged.

    Attention runs on trine's kernels, and each BitNet layer is frozen into a `TernaryLinear`.
    `save_pretrained` then writes a packed checkpoint, which transformers and trine both load.

    Args:
        trainable: Makes the BitNet layers `BitLinear` instead, with float weights to train. In a
            model that has none, every linear layer but the head becomes one. Call `convert` again
            after training, to freeze them.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"convert: model must be a PreTrainedModel, got {type(model).__name__}")
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"convert: {type(model).__name__} does not use transformers' attention interface"
        )
    old = {name: one for name, one in model.named_modules() if isinstance(one, BITNET_LAYERS)}
    layers: Modules
    if trainable:
        old = old or _float_layers(model)
        layers = {name: trainable_layer(name, one, model.dtype) for name, one in old.items()}
    else:
        old = {name: one for name, one in old.items() if not isinstance(one, BitNetLayer)}
        layers = {name: BitNetLayer.replacing(name, one) for name, one in old.items()}
    model.set_attn_implementation("trine")
    replacements = {old[name]: layer for name, layer in layers.items()}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])
    if trainable or any(isinstance(one, BitLinear) for one in old.values()):
        _describe_layers(model)
    if layers:
        _save_as(model, "online" if trainable else "offline")
    return model


def _float_layers(model: transformers.PreTrainedModel) -> Modules:
    """The plain linear layers of the model's body. A subclass may compute anything, so it stays."""
    if (method := _settings_of(model).get("quant_method", "bitnet")) != "bitnet":
        raise ValueError(f"convert: trainable=True needs float weights, and these are {method}")
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and module in body
    }
    if not layers:
        raise ValueError(f"convert: {type(model).__name__} has no nn.Linear to train but its head")
    return layers


def _settings_of(model: transformers.PreTrainedModel) -> dict[str, Any]:
    # The settings are an object if the model came from from_pretrained, and otherwise a dict.
    settings = getattr(model.config, "quantization_config", None) or {}
    return settings if isinstance(settings, dict) else vars(settings)


def _describe_layers(model: transformers.PreTrainedModel) -> None:
    """Records in the config which layers are BitNet's, so that a checkpoint loads them as such."""
    if not _settings_of(model):
        model.config.quantization_config = {"quant_method": "bitnet"}
    floats = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not isinstance(module, BITNET_LAYERS)
    ]
    _settings_of(model).update(linear_class="autobitlinear", modules_to_not_convert=floats)


def _save_as(model: transformers.PreTrainedModel, mode: str) -> None:
    """`mode` is "online" for a checkpoint of master weights, and "offline" if it is packed."""
    _settings_of(model)["quantization_mode"] = mode
    # save_pretrained reverses each conversion that loading applied. Unpacking has no reverse, and
    # our layers save their own weights, so that step is dropped.
    model._weight_conversions = [
        step
        for step in getattr(model, "_weight_conversions", None) or []
        if not any(isinstance(op, BitNetDeserialize) for op in getattr(step, "operations", []))
    ]
