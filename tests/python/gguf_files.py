"""Writes a transformers checkpoint as GGUF, through the gguf package.

The package cannot make every type, so the others are packed here from their definitions.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import safetensors.torch

import torch

Type = gguf.GGMLQuantizationType

MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate": "ffn_gate_inp",
    "o_proj": "attn_output",
    "attn_sub_norm": "attn_sub_norm",
    "ffn_sub_norm": "ffn_sub_norm",
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
ARCHITECTURES = {"mistral": "llama", "bitnet": "bitnet-b1.58", "qwen3_moe": "qwen3moe"}
# The id and the weights of a block, for the types that share Q2_0's packing.
TWO_BIT = {"Q2_0": (42, 64), "Q2_0_128": (42, 128), "PQ2_0": (142, 128)}
# Where each f16 of a block lies, and a size for it that keeps the weights near 1.
K_SCALES = {
    "Q4_K": {0: 4e-3, 2: 3e-2},
    "Q5_K": {0: 2e-3, 2: 3e-2},
    "Q6_K": {208: 7e-4},
}


class Encoded(NamedTuple):
    type_id: int
    data: np.ndarray  # uint8
    values: np.ndarray  # What the data stands for, in f32.


def gguf_name(name):
    *_, module, kind = name.split(".")
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    stacked = "_exps" if ".experts." in name else ""
    return (f"blk.{layer[1]}." if layer else "") + f"{MODULES[module]}{stacked}.{kind}"


def _with_scales(scales, codes):
    return np.hstack([scales.astype(np.float16).view(np.uint8), codes.astype(np.uint8)])


def _i2_s(weight):
    scale = np.abs(weight).max()
    trits = np.rint(weight / scale)
    quarters = (trits + 1).astype(np.uint8).reshape(-1, 4, 32)
    codes = quarters[:, 0] << 6 | quarters[:, 1] << 4 | quarters[:, 2] << 2 | quarters[:, 3]
    data = codes.tobytes() + np.float32(scale).tobytes() + bytes(28)
    return Encoded(36, np.frombuffer(data, np.uint8), trits * scale)


def _two_bit(weight, type_id, block):
    """The scale is the median nonzero magnitude, so a weight of twice that gets the code for +2."""
    blocks = weight.reshape(-1, block)
    magnitudes = np.ma.median(np.ma.masked_equal(np.abs(blocks), 0), axis=1, keepdims=True)
    scales = magnitudes.filled(0).astype(np.float16).astype(np.float32)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-1, 2)
    packed = (codes + 1).reshape(len(blocks), -1, 4) @ [1, 4, 16, 64]
    return Encoded(type_id, _with_scales(scales, packed), (codes * scales).reshape(weight.shape))


def _q1_0(weight):
    blocks = weight.reshape(-1, 128)
    scales = np.abs(blocks).mean(1, keepdims=True).astype(np.float16).astype(np.float32)
    data = _with_scales(scales, np.packbits(blocks > 0, axis=1, bitorder="little"))
    return Encoded(41, data, np.where(blocks > 0, scales, -scales).reshape(weight.shape))


def _random_k_blocks(weight, kind):
    """The package only dequantises the K types, so they get random bytes of the weight's size."""
    random = np.random.default_rng(weight.view(np.uint32).flat[:4])
    count = weight.size // 256
    blocks = random.integers(256, size=(count, gguf.GGML_QUANT_SIZES[Type[kind]][1]), dtype="u1")
    for at, size in K_SCALES[kind].items():
        scales = random.uniform(0.5, 1.5, (count, 1)) * size * weight.std()
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def encode(weight, kind):
    """An f32 array in the type of this name. Q2_0_128 is the older layout of id 42."""
    if kind == "I2_S":
        return _i2_s(weight)
    if kind == "Q1_0":
        return _q1_0(weight)
    if kind in TWO_BIT:
        return _two_bit(weight, *TWO_BIT[kind])
    data = _random_k_blocks(weight, kind) if kind in K_SCALES else gguf.quantize(weight, Type[kind])
    return Encoded(Type[kind], data.view(np.uint8), gguf.dequantize(data, Type[kind]))


def read_floats(folder):
    """The checkpoint's tensors in f32, with packed BitNet layers unpacked and scaled."""
    stored = {}
    for path in sorted(folder.glob("*.safetensors")):
        stored |= safetensors.torch.load_file(path)
    quantization = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    power = 1 if quantization.get("linear_class") == "autobitlinear" else -1
    floats = {}
    for name, tensor in sorted(stored.items()):
        if name.endswith("_scale"):
            continue
        if tensor.dtype == torch.uint8:
            tensor = torch.cat([(tensor >> shift & 3).float() - 1 for shift in (0, 2, 4, 6)])
        scale = stored.get(f"{name}_scale", torch.ones(1))
        floats[name] = (tensor.float() * scale.float() ** power).numpy()
    return floats


def model_keys(config, architecture):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rope.get("rope_type") if rope.get("rope_type") in ("linear", "yarn") else None
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "expert_count": config.get("num_local_experts", config.get("num_experts")),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config.get("num_key_value_heads"),
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": float(rope.get("rope_theta", config.get("rope_theta", 10000))),
        "rope.scaling.type": scaling,
        "rope.scaling.factor": scaling and float(rope["factor"]),
        "rope.scaling.original_context_length": scaling
        and rope.get("original_max_position_embeddings"),
    }
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def tokenizer_keys(folder, vocab):
    """A byte-level BPE tokenizer.json and its settings, as llama.cpp's converter stores them."""
    if not (folder / "tokenizer.json").exists():
        return {}
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text()) if path.exists() else {}
    tokens = [f"[PAD{index}]" for index in range(vocab)]
    kinds = [gguf.TokenType.UNUSED] * vocab
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        tokens[token["id"]], kinds[token["id"]] = token["content"], kind
    merges = tokenizer["model"]["merges"]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [int(kind) for kind in kinds],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges] or None,
        "add_bos_token": "SpecialToken" in json.dumps(tokenizer["post_processor"]),
    }
    for role in ("bos", "eos"):
        if settings.get(f"{role}_token") in tokens:
            keys[f"{role}_token_id"] = tokens.index(settings[f"{role}_token"])
    template = {"tokenizer.chat_template": settings.get("chat_template")}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def write_file(path, architecture, keys, tensors, *, split=0, alignment=None):
    """Returns the file, or its first part. `tensors` maps a name to a shape, a type's id and bytes.

    A key whose value is None is left out. `split` is the most tensors in one part.
    """
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (shape, type_id, data) in tensors.items():
        # Given int8, the writer takes the shape and the id as they are.
        writer.add_tensor(name, data.reshape(-1).view(np.int8), raw_shape=shape, raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


class Converted(NamedTuple):
    path: Path  # The file, or its first part.
    weights: dict  # What it holds, dequantised, in transformers' names and order of rows.


def convert(folder, path, types="F32", *, architecture=None, keys=(), tensors=(), **layout):
    """Writes the checkpoint in `folder` to `path`.

    Args:
        types: The type of every matrix, or a dict from a part of a GGUF name to a type, in which
            the first match counts. Vectors, routers and unmatched matrices are F32.
        keys: Further keys, by their full names. None removes a key.
        tensors: Further F32 tensors, by their GGUF names. None removes a tensor.
        layout: `split` and `alignment`, as in `write_file`.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = architecture or ARCHITECTURES.get(config["model_type"], config["model_type"])
    types = {"": types} if isinstance(types, str) else types
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    stored, weights, stacks = {}, {}, {}
    for name, weight in read_floats(folder).items():
        order = np.arange(len(weight))
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            order = order.reshape(count, 2, -1).swapaxes(1, 2).reshape(-1)
        kinds = (kind for part, kind in types.items() if part in gguf_name(name))
        is_plain = weight.ndim != 2 or name.endswith("mlp.gate.weight")
        encoded = encode(weight[order], "F32" if is_plain else next(kinds, "F32"))
        shape, data = weight.shape, encoded.data
        if expert := re.search(r"\.experts\.(\d+)", name):
            stack = stacks.setdefault(gguf_name(name), {})
            stack[int(expert[1])] = data
            shape, data = (len(stack), *shape), np.stack([stack[at] for at in sorted(stack)])
        stored[gguf_name(name)] = (shape, encoded.type_id, data)
        weights[name] = encoded.values[order.argsort()].astype(np.float32)
    for name, values in dict(tensors).items():
        stored.pop(name, None)
        if values is not None:
            stored[name] = (np.shape(values), Type.F32, np.asarray(values, np.float32))
    keys = (
        model_keys(config, architecture) | tokenizer_keys(folder, config["vocab_size"]) | dict(keys)
    )
    return Converted(write_file(path, architecture, keys, stored, **layout), weights)
