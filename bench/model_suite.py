"""Times a trained model against transformers: greedy decode at batch 1 after a 128-token prompt."""

import statistics
import time
from collections.abc import Callable

import torch
import trine
from timing import Bench, Result

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1128))

Generate = Callable[[int], object]


def _seconds_a_token(generate: Generate, tokens: int) -> float:
    """Returns the decode time per token. It excludes prefill by subtracting a prefill-only run."""
    start = time.perf_counter()
    generate(1)
    middle = time.perf_counter()
    generate(1 + tokens)
    return (time.perf_counter() - middle - (middle - start)) / tokens


def _decode(bench: Bench, name: str, source: str, peer_dtype: torch.dtype, tokens: int) -> None:
    from transformers import (
        AutoModelForCausalLM,  # It takes seconds, which other suites are spared.
    )

    start = time.perf_counter()
    model = trine.Model.load(source, device=bench.device)
    print(f"{name}: loaded in {time.perf_counter() - start:.1f} s")
    peer = AutoModelForCausalLM.from_pretrained(source, dtype=peer_dtype, device_map=bench.device)
    ids = torch.tensor([PROMPT], device=bench.device)

    def ours(count: int) -> None:
        (result,) = model.generate([PROMPT], max_tokens=count, ignore_eos=True)
        assert len(result.token_ids) == count

    def theirs(count: int) -> None:
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        peer.generate(ids, min_new_tokens=count, max_new_tokens=count, **options).cpu()

    ours(2)
    theirs(2)
    samples = [[_seconds_a_token(side, tokens) for side in (ours, theirs)] for _ in range(3)]
    mine, other = (statistics.median(side) for side in zip(*samples, strict=True))
    rate = f"{1 / mine:.1f} tokens/s"
    label = f"decode {name}, peer in {str(peer_dtype).removeprefix('torch.')}"
    bench.record(Result(label, mine * 1e6, rate, "transformers", other * 1e6, None))


def smollm2(bench: Bench) -> None:
    for dtype in (torch.bfloat16,) if bench.on_gpu else (torch.float32, torch.bfloat16):
        _decode(bench, "SmolLM2-135M", SMOLLM2, dtype, 64)
