"""Writes a packed checkpoint with BitNet 2B-4T's architecture and size, and random weights."""

import json
from pathlib import Path

from safetensors.torch import save_file

import torch

CONFIG = {
    "architectures": ["BitNetForCausalLM"],
    "model_type": "bitnet",
    "vocab_size": 128256,
    "hidden_size": 2560,
    "intermediate_size": 6912,
    "num_hidden_layers": 30,
    "num_attention_heads": 20,
    "num_key_value_heads": 5,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear"},
}

LINEARS = {
    "self_attn.q_proj": (2560, 2560),
    "self_attn.k_proj": (640, 2560),
    "self_attn.v_proj": (640, 2560),
    "self_attn.o_proj": (2560, 2560),
    "mlp.gate_proj": (6912, 2560),
    "mlp.up_proj": (6912, 2560),
    "mlp.down_proj": (2560, 6912),
}
NORMS = {
    "input_layernorm": 2560,
    "post_attention_layernorm": 2560,
    "self_attn.attn_sub_norm": 2560,
    "mlp.ffn_sub_norm": 6912,
}


def _packed(rows: int, columns: int) -> torch.Tensor:
    codes = torch.randint(256, (rows // 4, columns), dtype=torch.uint8)
    return codes & ~(codes & (codes >> 1) & 0x55)  # Turns the invalid code 3 into 2.


def write(folder: Path) -> None:
    tensors = {
        "model.embed_tokens.weight": torch.randn(128256, 2560).bfloat16() * 0.02,
        "model.norm.weight": torch.ones(2560).bfloat16(),
    }
    for layer in range(30):
        for name, shape in LINEARS.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = _packed(*shape)
            tensors[f"model.layers.{layer}.{name}.weight_scale"] = torch.tensor([0.02]).bfloat16()
        for name, width in NORMS.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.randn(width).bfloat16()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
