"""Moves a loaded model onto trine."""

from transformers.integrations.bitnet import AutoBitLinear, BitLinear, BitNetDeserialize

import transformers
from trine.transformers._attention import attend
from trine.transformers._bitnet import BitNetLayer
from trine.transformers._masks import visible_keys

transformers.AttentionInterface.register("trine", attend)
transformers.AttentionMaskInterface.register("trine", visible_keys)


def convert(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """Moves a model onto trine in place, and returns it. If it raises, the model is unchanged.

    Attention runs on trine's kernels, and each BitNet layer becomes a `TernaryLinear`.
    `save_pretrained` then writes a packed checkpoint, which transformers and trine both load.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"convert: model must be a PreTrainedModel, got {type(model).__name__}")
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"convert: {type(model).__name__} does not use transformers' attention interface"
        )
    layers = {
        name: BitNetLayer.replacing(name, module)
        for name, module in model.named_modules()
        if isinstance(module, BitLinear | AutoBitLinear)
    }
    model.set_attn_implementation("trine")
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    if layers:
        _save_as_packed(model)
    return model


def _save_as_packed(model: transformers.PreTrainedModel) -> None:
    # The float master weights are gone, so the checkpoint must say that it is quantised offline.
    # The settings are an object if the model came from from_pretrained, and otherwise a dict.
    if settings := getattr(model.config, "quantization_config", None):
        fields = settings if isinstance(settings, dict) else vars(settings)
        fields["quantization_mode"] = "offline"
    # save_pretrained reverses each conversion that loading applied. Unpacking has no reverse, and
    # our layers save packed weights themselves, so that step is dropped.
    model._weight_conversions = [
        step
        for step in getattr(model, "_weight_conversions", None) or []
        if not any(isinstance(op, BitNetDeserialize) for op in getattr(step, "operations", []))
    ]
