"""Writes checkpoints with the architecture, size and storage of published models.

The weights are random, and most have no tokenizer. `python bench/random_models.py NAME FOLDER`.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import random_gguf
import random_tokenizer
from random_gguf import Stored

Shape = tuple[int, ...]
BITS = {"BF16": 16, "F16": 16, "packed": 2, "I2_S": 2, "PQ2_0": 2.125}
DEVIATION = 0.02  # Of float weights.


@dataclass(frozen=True)
class Spec:
    family: str
    vocab: int
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    dim: int
    context: int
    # The types of the projections, and of the embedding and the head. See BITS.
    linear_type: str = "BF16"
    head_type: str = "BF16"
    tied: bool = True
    gguf_architecture: str | None = None
    has_tokenizer: bool = False
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def experts(self) -> int:
        """In a mixture of experts, each has an MLP of the size `inner`."""
        return int(self.settings.get("num_experts", 0))

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": self.family.lower(),
            "architectures": [f"{self.family}ForCausalLM"],
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.dim,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": self.tied,
        } | self.settings

    @property
    def linears(self) -> dict[str, Shape]:
        """The projections of a layer. Those of experts are stacked, as in GGUF."""
        mlp, stack = ("mlp.experts", [self.experts]) if self.experts else ("mlp", [])
        return {
            "self_attn.q_proj": (self.heads * self.dim, self.hidden),
            "self_attn.k_proj": (self.kv_heads * self.dim, self.hidden),
            "self_attn.v_proj": (self.kv_heads * self.dim, self.hidden),
            "self_attn.o_proj": (self.hidden, self.heads * self.dim),
            f"{mlp}.gate_proj": (*stack, self.inner, self.hidden),
            f"{mlp}.up_proj": (*stack, self.inner, self.hidden),
            f"{mlp}.down_proj": (*stack, self.hidden, self.inner),
        }

    @property
    def norms(self) -> dict[str, int]:
        """The norms of a layer."""
        further = {
            "BitNet": {"self_attn.attn_sub_norm": self.hidden, "mlp.ffn_sub_norm": self.inner},
            "Qwen3": {"self_attn.q_norm": self.dim, "self_attn.k_norm": self.dim},
        }
        usual = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], self.hidden)
        return usual | further.get(self.family.removesuffix("Moe"), {})

    def step_bytes(self, sequences: int, length: float) -> float:
        """The projections, the head, and the 16-bit keys and values that a greedy step reads."""
        # Sequences may choose the same experts, so only one token's are sure to be read.
        idle = self.experts - self.settings.get("num_experts_per_tok", 0)
        weights = sum(map(math.prod, self.linears.values())) - idle * 3 * self.inner * self.hidden
        layer: float = weights * BITS[self.linear_type] / 8 + self.experts * self.hidden * 2
        layer += sequences * length * 2 * self.kv_heads * self.dim * 2
        head = self.vocab * self.hidden * BITS[self.head_type] / 8
        # See docs/head.md.
        is_screened = BITS[self.head_type] == 16 and head >= 96 << 20 and sequences <= 64
        return self.layers * layer + (head / 4 if is_screened else head)


BITNET = Spec(
    "BitNet", 128256, 2560, 6912, layers=30, heads=20, kv_heads=5, dim=128, context=4096,
    linear_type="packed",
    settings={"quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear"}},
)  # fmt: skip
MODELS = {
    "bitnet": BITNET,
    "bitnet-text": replace(BITNET, has_tokenizer=True),
    # As in the official GGUF file of BitNet 2B-4T.
    "bitnet-gguf": replace(
        BITNET, linear_type="I2_S", head_type="F16", gguf_architecture="bitnet-b1.58"
    ),
    # As in Ternary Bonsai 8B: every matrix has a scale for each 128 trits, and takes floats.
    "qwen3-8b": Spec(
        "Qwen3", 151669, 4096, 12288, layers=36, heads=32, kv_heads=8, dim=128, context=16384,
        linear_type="PQ2_0", head_type="PQ2_0", tied=False, gguf_architecture="qwen3",
    ),
    # Qwen3-30B-A3B's size, stored in the same way.
    "qwen3-moe": Spec(
        "Qwen3Moe", 151936, 2048, 768, layers=48, heads=32, kv_heads=4, dim=128, context=4096,
        linear_type="PQ2_0", head_type="PQ2_0", tied=False, gguf_architecture="qwen3moe",
        settings={"num_experts": 128, "num_experts_per_tok": 8},
    ),
    "llama-1b": Spec(
        "Llama", 128256, 2048, 8192, layers=16, heads=32, kv_heads=8, dim=64, context=8192
    ),
    "smollm2": Spec(
        "Llama", 49152, 576, 1536, layers=30, heads=9, kv_heads=3, dim=64, context=8192
    ),
}  # fmt: skip


class _Matrices:
    """Drawing billions of numbers is slow, so matrices are windows onto a sequence that repeats.

    Its period is a prime above any vocabulary's size, so no two rows of a matrix are the same.
    """

    PERIOD = 2**19 - 1

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._sequences: dict[Callable[[], NDArray[Any]], NDArray[Any]] = {}

    def _window(self, draw: Callable[[], NDArray[Any]], count: int) -> NDArray[Any]:
        if len(self._sequences.get(draw, ())) < count + self.PERIOD:
            self._sequences[draw] = np.concatenate([draw()] * (count // self.PERIOD + 2))
        return self._sequences[draw][self._random.integers(self.PERIOD) :][:count]

    def _f16(self) -> NDArray[Any]:
        return self._random.normal(0, DEVIATION, self.PERIOD).astype(np.float16)

    def _bf16(self) -> NDArray[Any]:
        return self._f16().astype(ml_dtypes.bfloat16)

    def _codes(self, width: int = 1) -> NDArray[np.uint8]:
        codes = self._random.integers(256, size=(self.PERIOD, width), dtype=np.uint8)
        return codes & ~(codes & (codes >> 1) & 0x55)  # Turns the invalid code 3 into 2.

    def _blocks(self) -> NDArray[np.uint8]:
        scales = self._random.uniform(0.015, 0.03, (self.PERIOD, 1)).astype(np.float16)
        return np.hstack([scales.view(np.uint8), self._codes(32)])

    def tensors(self, module: str, shape: Shape, kind: str) -> Iterator[Stored]:
        name, count = f"{module}.weight", math.prod(shape)
        if kind == "packed":
            yield Stored(
                name, (shape[0] // 4, shape[1]), "U8", self._window(self._codes, count // 4)
            )
            yield Stored(f"{name}_scale", (1,), "BF16", np.array([0.02], ml_dtypes.bfloat16))
        elif kind == "I2_S":
            scale = np.array([0.02, *[0] * 7], np.float32).view(np.uint8)
            yield Stored(name, shape, kind, np.append(self._window(self._codes, count // 4), scale))
        elif kind == "PQ2_0":
            yield Stored(name, shape, kind, self._window(self._blocks, count // 128))
        else:
            draw = self._f16 if kind == "F16" else self._bf16
            yield Stored(name, shape, kind, self._window(draw, count))


def final_norm(hidden: int) -> NDArray[np.float64]:
    """Makes a random head's logits as peaked as a trained one's.

    A screened head then rescores about as many rows as in a trained model, as head_suite.py shows.
    """
    return np.full(hidden, 6 / (DEVIATION * math.sqrt(hidden)))


def _tensors(spec: Spec) -> Iterator[Stored]:
    matrices, random = _Matrices(), np.random.default_rng(1)

    def norm(module: str, values: NDArray[Any]) -> Stored:
        kind, dtype = (
            ("F32", np.float32) if spec.gguf_architecture else ("BF16", ml_dtypes.bfloat16)
        )
        return Stored(f"{module}.weight", values.shape, kind, values.astype(dtype))

    for module in ["model.embed_tokens"] + ([] if spec.tied else ["lm_head"]):
        yield from matrices.tensors(module, (spec.vocab, spec.hidden), spec.head_type)
    yield norm("model.norm", final_norm(spec.hidden))
    for layer in range(spec.layers):
        for module, shape in spec.linears.items():
            yield from matrices.tensors(f"model.layers.{layer}.{module}", shape, spec.linear_type)
        if spec.experts:
            router = f"model.layers.{layer}.mlp.gate"
            yield from matrices.tensors(router, (spec.experts, spec.hidden), "F16")
        for module, width in spec.norms.items():
            yield norm(f"model.layers.{layer}.{module}", random.standard_normal(width))


def _write_safetensors(path: Path, tensors: list[Stored]) -> None:
    """The safetensors package would first copy each window, which takes most of the time."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape, kind, data in tensors:
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + data.nbytes]}
        end += data.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(tensor.data.view(np.uint8).data for tensor in tensors)


def write(name: str, folder: Path | str) -> Path:
    """Makes the folder, which `Model.load` then takes. Returns the file of the weights."""
    spec, folder = MODELS[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if spec.gguf_architecture:
        path = folder / "model.gguf"
        random_gguf.write(path, spec.gguf_architecture, spec.config, _tensors(spec))
    else:
        path = folder / "model.safetensors"
        _write_safetensors(path, list(_tensors(spec)))
        (folder / "config.json").write_text(json.dumps(spec.config))
    if spec.has_tokenizer:
        random_tokenizer.write(folder, spec.vocab)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder")
    write(**vars(parser.parse_args()))
