"""Writes random_bitnet's model in the form of the official GGUF file, with I2_S projections."""

from pathlib import Path

import numpy as np

from random_bitnet import CONFIG, LINEARS, NORMS

I2_S = 36
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.attn_sub_norm": "attn_sub_norm",
    "mlp.ffn_sub_norm": "ffn_sub_norm",
}


def write(path: Path) -> None:
    """The file has no tokenizer, and its embedding is F16."""
    import gguf  # It is optional, and other suites need only the names above.

    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "bitnet-b1.58")
    for key, name in SIZES.items():
        writer.add_uint32(f"{writer.arch}.{key}", CONFIG[name])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)

    embedding = random.standard_normal((128256, 2560), np.float32) * 0.02
    writer.add_tensor("token_embd.weight", embedding.astype(np.float16))
    writer.add_tensor("output_norm.weight", np.ones(2560, np.float32))
    for layer in range(30):
        for name, (rows, columns) in LINEARS.items():
            codes = random.integers(256, size=rows * columns // 4, dtype=np.uint8)
            codes &= ~(codes & (codes >> 1) & 0x55)  # Turns the invalid code 3 into 2.
            data = codes.tobytes() + np.float32(0.02).tobytes() + bytes(28)
            # Given int8, the writer takes the shape and the id as they are.
            stored = np.frombuffer(data, np.int8)
            writer.add_tensor(f"blk.{layer}.{MODULES[name]}.weight", stored, (rows, columns), I2_S)
        for name, width in NORMS.items():
            norm = random.standard_normal(width, np.float32)
            writer.add_tensor(f"blk.{layer}.{MODULES[name]}.weight", norm)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
