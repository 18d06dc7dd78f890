"""Times transformers' `generate` on a model of BitNet 2B-4T's size, before and after `convert`."""

import statistics
import tempfile
import time

import random_models
import torch
from timing import Bench

PROMPT_TOKENS, NEW_TOKENS = 128, 32


def _tokens_a_second(model: torch.nn.Module, batch: int) -> float:
    """Times the whole call, including prefill. Prompt i of a batch has i tokens of left padding."""
    ids = torch.randint(10**5, (batch, PROMPT_TOKENS), device=model.device)
    mask = torch.ones_like(ids).triu()
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(ids, attention_mask=mask, do_sample=False, **options).cpu()
    return batch * NEW_TOKENS / (time.perf_counter() - start)


def before_and_after(bench: Bench) -> None:
    from transformers import AutoModelForCausalLM
    from trine.transformers import convert

    with tempfile.TemporaryDirectory() as folder:
        random_models.write("bitnet", folder)
        before, after = (
            AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", device_map=bench.device)
            for _ in range(2)
        )
        start = time.perf_counter()
        convert(after)
        print(f"convert takes {time.perf_counter() - start:.1f} s")
        sizes = [model.get_memory_footprint() / 1e9 for model in (before, after)]
        print(f"{'weights':<24}{sizes[1]:>8.2f} GB, from {sizes[0]:.2f}")
        for batch in 1, 8:
            runs = [[_tokens_a_second(model, batch) for model in (before, after)] for _ in range(4)]
            old, new = map(statistics.median, zip(*runs[1:], strict=True))
            name = f"generate, batch {batch}"
            print(f"{name:<24}{new:>8.1f} tokens/s, from {old:.1f} {new / old:>6.2f}x")
