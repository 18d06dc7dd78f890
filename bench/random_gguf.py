"""Writes the tensors of random_models as a GGUF file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TYPES = {"F32": 0, "F16": 1, "I2_S": 36, "PQ2_0": 142}
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}
EXPERT_SIZES = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "intermediate_size",
}
MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.attn_sub_norm": "attn_sub_norm",
    "mlp.ffn_sub_norm": "ffn_sub_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}


class Stored(NamedTuple):
    name: str  # As in transformers.
    shape: tuple[int, ...]
    kind: str  # The file format's name for its type.
    data: NDArray[Any]


def _gguf_name(name: str) -> str:
    module = name.removesuffix(".weight")
    if module in MODULES:
        return f"{MODULES[module]}.weight"
    _, _, layer, module = module.split(".", 3)
    return f"blk.{layer}.{MODULES[module]}.weight"


def write(path: Path, architecture: str, config: dict[str, Any], tensors: Iterable[Stored]) -> None:
    import gguf  # It is optional, and only some of the models need it.

    writer = gguf.GGUFWriter(path, architecture)
    for key, name in (SIZES | EXPERT_SIZES if "num_experts" in config else SIZES).items():
        writer.add_uint32(f"{architecture}.{key}", config[name])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    for name, shape, kind, data in tensors:
        # Given int8, the writer takes the shape and the id as they are.
        writer.add_tensor(_gguf_name(name), data.reshape(-1).view(np.int8), shape, TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
