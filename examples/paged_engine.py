"""A small engine with continuous batching and a paged KV cache, on trine's public ops alone.

It runs a packed BitNet checkpoint, such as the story model, and keeps its arrays in PyTorch.

    python examples/paged_engine.py "Once upon a time" "The old boat" --device cuda
"""

import argparse
import json
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from safetensors.torch import load_file
from tokenizers import Tokenizer

import torch
import trine

STORY_MODEL = Path(__file__).parent / "story_model/model"
PAGE = 16


@trine.fuse
def gated(gate, up):
    positive = trine.maximum(gate, 0.0)
    return positive * positive * up


@dataclass
class Request:
    tokens: list[int]
    max_length: int
    seed: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # The tokens whose keys and values are in its pages.


class Engine:
    def __init__(self, folder: Path, device: str, pages: int = 256) -> None:
        self.config = config = json.loads((folder / "config.json").read_bytes())
        self.device = device
        self.tensors = load_file(folder / "model.safetensors", device)
        self.weights = {
            name.removesuffix(".weight"): trine.TernaryWeight.from_packed(
                tensor, format="hf", scale=self.tensors[f"{name}_scale"].item()
            )
            for name, tensor in self.tensors.items()
            if tensor.dtype == torch.uint8
        }
        self.dim = config["hidden_size"] // config["num_attention_heads"]
        exponents = torch.arange(0, self.dim, 2) / self.dim
        self.frequencies = (1 / config["rope_parameters"]["rope_theta"] ** exponents).to(device)
        layers, kv_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        self.cache = torch.empty(layers, 2, pages, PAGE, kv_heads, self.dim, device=device)
        self.free_pages = list(range(pages))

    def norm(self, name: str, x: torch.Tensor, residual: torch.Tensor | None = None):
        weight = self.tensors[f"{name}.weight"]
        return trine.rms_norm(x, weight, eps=self.config["rms_norm_eps"], residual=residual)

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return trine.linear(x, self.weights[name], activations="int8")

    def indices(self, values: list) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def forward(self, batch: list[Request]) -> torch.Tensor:
        """Runs every token that is not cached, and returns the logits after each request's last."""
        new = [(one, at) for one in batch for at in range(one.cached, len(one.tokens))]
        ids = self.indices([one.tokens[at] for one, at in new])
        positions = self.indices([at for _, at in new])
        slots = self.indices([one.pages[at // PAGE] * PAGE + at % PAGE for one, at in new])
        starts = self.indices([0, *accumulate(len(one.tokens) - one.cached for one in batch)])
        lengths = self.indices([len(one.tokens) for one in batch])
        width = max(len(one.pages) for one in batch)
        table = self.indices([one.pages + [0] * (width - len(one.pages)) for one in batch])

        embedding = self.tensors["model.embed_tokens.weight"]
        x = trine.embedding(embedding, ids)
        residual = torch.zeros_like(x)
        for index, (k_cache, v_cache) in enumerate(self.cache):
            layer = f"model.layers.{index}"
            x, residual = self.norm(f"{layer}.input_layernorm", x, residual)
            q, k, v = (
                self.linear(f"{layer}.self_attn.{name}_proj", x).unflatten(1, (-1, self.dim))
                for name in "qkv"
            )
            trine.rope(q, k, positions, self.frequencies)
            trine.cache_write(k, v, k_cache, v_cache, slots)
            x = trine.paged_attention(q, k_cache, v_cache, table, lengths, q_starts=starts)
            x = self.norm(f"{layer}.self_attn.attn_sub_norm", x.flatten(1))
            x = self.linear(f"{layer}.self_attn.o_proj", x)

            x, residual = self.norm(f"{layer}.post_attention_layernorm", x, residual)
            x = gated(*(self.linear(f"{layer}.mlp.{name}_proj", x) for name in ("gate", "up")))
            x = self.linear(f"{layer}.mlp.down_proj", self.norm(f"{layer}.mlp.ffn_sub_norm", x))
        last = starts[1:] - 1
        x, _ = self.norm("model.norm", x[last], residual[last])
        return trine.linear(x, embedding)

    def admit(self, waiting: deque[Request], running: list[Request]) -> None:
        """A request takes all the pages that it may need, so none is ever preempted."""
        while waiting and (needed := -(-waiting[0].max_length // PAGE)) <= len(self.free_pages):
            running.append(waiting.popleft())
            running[-1].pages = [self.free_pages.pop() for _ in range(needed)]
        if not running:
            raise ValueError(f"{waiting[0].max_length} tokens do not fit the cache")

    def generate(
        self, prompts: list[list[int]], max_tokens: int, temperature: float = 0.0, seed: int = 0
    ) -> list[list[int]]:
        requests = [
            Request(list(prompt), len(prompt) + max_tokens, seed + index)
            for index, prompt in enumerate(prompts)
        ]
        waiting, running = deque(requests), []
        while waiting or running:
            self.admit(waiting, running)
            # A draw depends only on its own request and position, whatever else is in the batch.
            seeds = torch.tensor([one.seed << 32 | len(one.tokens) for one in running])
            tokens = trine.sample(
                self.forward(running), temperature=temperature, seed=seeds.to(self.device)
            )
            for one, token in zip(running, tokens.tolist(), strict=True):
                one.cached = len(one.tokens)
                if token != self.config["eos_token_id"]:
                    one.tokens.append(token)
                if len(one.tokens) in (one.cached, one.max_length):
                    self.free_pages += one.pages
                    one.pages = []
            running = [one for one in running if one.pages]
        return [one.tokens[len(prompt) :] for one, prompt in zip(requests, prompts, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(STORY_MODEL / "tokenizer.json"))
    prompts = [encoding.ids for encoding in tokenizer.encode_batch(arguments.prompts)]
    answers = Engine(STORY_MODEL, arguments.device).generate(prompts, 80, temperature=0.7)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(tokenizer.decode(prompt + answer), end="\n\n")
