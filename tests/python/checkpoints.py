"""Small checkpoints that transformers builds and saves, and transformers in f32 as their oracle."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
from transformers.integrations.bitnet import pack_weights

import torch
import transformers

transformers.logging.disable_progress_bar()

# The tokenizer has a token for each byte, and then these.
BOS, EOS, USER, ASSISTANT = range(256, 260)
VOCAB = 260
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 344,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
CHAT_TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{ raise_exception("no such role: " + message.role) }}
    {% endif %}
<|{{ message.role }}|>{{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}
"""


def edit_json(path, **changes):
    """Sets keys of a JSON file. None removes a key."""
    merged = json.loads(path.read_text()) | changes
    removed = {key for key, value in changes.items() if value is None}
    path.write_text(json.dumps({key: merged[key] for key in merged if key not in removed}))


def read_tensors(folder):
    """By name. safetensors' order changes with each call, and so would what is drawn for each."""
    return dict(sorted(safetensors.torch.load((folder / "model.safetensors").read_bytes()).items()))


def edit_tensors(folder, changes):
    """Sets tensors of an unsharded checkpoint. None removes a tensor."""
    merged = read_tensors(folder) | changes
    kept = {name: tensor.contiguous() for name, tensor in merged.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


def write_dense(folder, family="llama", *, storage=torch.float32, shard_size="1GB", **settings):
    """Random weights that keep activations near 1, so that every part moves the logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if name.endswith("norm.weight"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            tensor.normal_(std=0.3)
        else:
            tensor.normal_(std=tensor.shape[1] ** -0.5)
    model.to(storage).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def ternarise(folder, layout, *, floats=("lm_head",), **settings):
    """Rewrites a dense checkpoint as "bitlinear", "packed", "unpacked" or "online".

    The last three are autobitlinear. Modules with one of `floats` in their name stay as they are.
    """
    changes = {}
    for name, weight in read_tensors(folder).items():
        module = name.removesuffix(".weight")
        if not module.endswith(("_proj", "lm_head")) or any(part in module for part in floats):
            continue
        if settings.get("use_rms_norm"):
            changes[f"{module}.rms_norm.weight"] = (torch.rand(weight.shape[1]) + 0.5).to(weight)
        gain = 1 + torch.rand(1)
        if layout == "online":
            changes[name] = (weight * gain).to(weight)
            continue
        mean = weight.float().abs().mean()
        trits = (weight / mean).round().clamp(-1, 1)
        changes[name] = trits if layout == "unpacked" else pack_weights(trits)
        scale = (mean * gain) ** (-1 if layout == "bitlinear" else 1)
        changes[f"{module}.weight_scale"] = scale.to(weight)
    edit_tensors(folder, changes)
    # Like published checkpoints, these leave out what is the default.
    if layout != "bitlinear":
        settings["linear_class"] = "autobitlinear"
    if layout == "online":
        settings["quantization_mode"] = "online"
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitnet"} | settings)
    return folder


def round_to_ternary(
    folder: Path, parts: tuple[str, ...], *, rows: int = 1, columns: int = 1, group: int = 0
) -> list[str]:
    """Makes float weights exactly ternary, where their name has one of `parts`, and lists them.

    A scale covers one of `rows` by `columns` blocks, or else `group` inputs of one row.
    """
    changes = {}
    for name, weight in read_tensors(folder).items():
        if weight.ndim != 2 or not any(part in name for part in parts):
            continue
        height, width = weight.shape
        row_block = torch.arange(height) * (height if group else rows) // height
        column_block = torch.arange(width) // (group or -(-width // columns))
        mean = weight.float().abs().mean()
        scales = mean * (1 + torch.rand(height, width))[row_block][:, column_block]
        changes[name] = ((weight / mean).round().clamp(-1, 1) * scales).to(weight)
    edit_tensors(folder, changes)
    return list(changes)


def write_transparent(folder, width, family="llama", **settings):
    """One layer that adds nothing, between an embedding of ones and an identity head."""
    sizes = dict.fromkeys(["vocab_size", "hidden_size"], width) | {"intermediate_size": 4}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    write_dense(folder, family, **sizes | settings)
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        tensor.fill_(0 if "_proj" in name else 1)
    edit_tensors(folder, tensors | {"lm_head.weight": torch.eye(width)})
    return folder


def write_scripted(folder, script, **settings):
    """A model that follows each token of `script` with the next one, whatever came before."""
    assert len(set(script[:-1])) == len(script) - 1, "a token can have only one successor"
    head = torch.zeros(VOCAB, VOCAB)
    head[script[1:], script[:-1]] = 1
    write_transparent(folder, VOCAB, head_dim=64, **settings)
    edit_tensors(folder, {"model.embed_tokens.weight": torch.eye(VOCAB), "lm_head.weight": head})
    return folder


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|user|>", "<|assistant|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def encode(text):
    return byte_tokenizer().encode(text, add_special_tokens=False).ids


def add_tokenizer(folder, tokenizer=None, **settings):
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def random_ids(*shape):
    return np.random.default_rng(shape).integers(VOCAB, size=shape).tolist()


def load_oracle(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    # transformers would fill a missing tensor at random and drop a spare one.
    assert not any(report.values()), report
    # A quantised checkpoint keeps its stored types despite `dtype`, and refuses model.float().
    return torch.nn.Module.float(model).requires_grad_(False)


def oracle_logits(oracle, sequences):
    return oracle(torch.tensor(sequences), use_cache=False).logits.numpy()


def assert_likeliest(logits, tokens, tolerance=1e-4):
    """Each token has the largest logit of its row, but for rounding."""
    chosen = np.take_along_axis(logits, np.array(tokens, int)[..., None], -1)[..., 0]
    assert (logits.max(-1) - chosen <= tolerance * abs(logits).max(initial=0)).all()


def relative_error(actual, expected, axis=None):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max(axis) / np.abs(expected).max(axis)
