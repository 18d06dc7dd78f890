"""A model for each kind of weight, in sizes that the GPU's fused decode kernels take."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import trine

STORY = Path(__file__).parents[2] / "examples/story_model/model"
NAMES = ["story", "dense", "int4", "ternary-groups"]
GREEDY = {}
SAMPLED = {"temperature": 1.0, "seed": 7}


@dataclass
class Kind:
    folder: Path
    quantize: str | None = None

    def load(self, device, cache_tokens=None, batch_invariant=True, **options):
        options |= {"device": device, "quantize": self.quantize, "batch_invariant": batch_invariant}
        model = trine.Model.load(self.folder, **options)
        if cache_tokens is None:
            return model
        token_bytes = model._info["cache_bytes"] // model._info["cache_tokens"]
        return trine.Model.load(self.folder, cache_bytes=cache_tokens * token_bytes, **options)


def write(name, folder):
    if name == "story":
        return Kind(STORY)
    # It imports transformers, which takes seconds that the story model does not need.
    import checkpoints
    import torch

    sizes = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1536}
    sizes |= {"num_attention_heads": 8, "head_dim": 64 if name == "dense" else 128}
    family = "qwen3" if name == "ternary-groups" else "llama"
    checkpoints.write_dense(folder, family, storage=torch.bfloat16, **sizes)
    if name == "ternary-groups":
        checkpoints.round_to_ternary(folder, ("_proj",), group=128)
    return Kind(folder, "int4" if name == "int4" else None)


def prompts(*lengths):
    random = np.random.default_rng(lengths)
    return [random.integers(4096, size=length).tolist() for length in lengths]


def tokens(model, prompts, max_tokens=24, **options):
    results = model.generate(prompts, max_tokens=max_tokens, ignore_eos=True, **options)
    return [result.token_ids for result in results]


def tokens_alone(model, prompts, seed=0, **options):
    return [tokens(model, [one], seed=seed + i, **options)[0] for i, one in enumerate(prompts)]
