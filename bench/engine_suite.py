"""Times the engine at BitNet 2B-4T's size: tokens per second, and a profile of a decode step."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

import random_bitnet
import torch
import trine
from timing import Bench

PROMPT_TOKENS = 128
# generate(count, length, tokens) prefills `count` prompts of `length`, and samples `tokens` each.
Generate = Callable[[int, int, int], None]


@contextmanager
def loaded(bench: Bench) -> Iterator[Generate]:
    with tempfile.TemporaryDirectory() as folder:
        random_bitnet.write(Path(folder))
        model = trine.Model.load(folder, device=bench.device)

        def generate(count: int, length: int, tokens: int) -> None:
            # A random first token is enough to make each prompt miss the prefix cache.
            prompts = [[random.randrange(10**5), *range(1, length)] for _ in range(count)]
            results = model.generate(prompts, max_tokens=tokens, ignore_eos=True)
            assert all(len(result.token_ids) == tokens for result in results)

        yield generate


def _seconds(generate: Generate, *arguments: int) -> float:
    start = time.perf_counter()
    generate(*arguments)
    return time.perf_counter() - start


def prefill_rate(generate: Generate, count: int, length: int) -> float:
    return count * length / _seconds(generate, count, length, 1)


def decode_rate(generate: Generate, count: int, tokens: int) -> float:
    """Returns tokens per second. It excludes prefill by subtracting a run that only prefills."""
    longer = _seconds(generate, count, PROMPT_TOKENS, 1 + tokens)
    return count * tokens / (longer - _seconds(generate, count, PROMPT_TOKENS, 1))


def throughput(bench: Bench) -> None:
    with loaded(bench) as generate:
        for name, measure in {
            "decode, batch 1": lambda: decode_rate(generate, 1, 128),
            "decode, batch 8": lambda: decode_rate(generate, 8, 128),
            "decode, batch 64": lambda: decode_rate(generate, 64, 128),
            "prefill, 8 x 2048": lambda: prefill_rate(generate, 8, 2048),
        }.items():
            measure()
            print(f"{name:<24}{statistics.median(measure() for _ in range(3)):>12,.0f} tokens/s")


def _layer_bytes(count: int) -> dict[str, int]:
    """Returns the bytes that each of a layer's kernels reads at batch 1, after `count` tokens."""
    hidden, inner, kv_width = 2560, 6912, 640
    return {
        "norm, q, k and v": (hidden + 2 * kv_width) * hidden // 4,
        "RoPE and cache write": 0,
        "attention": count * 2 * kv_width * 2,
        "norm, output, residual": hidden * hidden // 4,
        "norm, gate and up": 2 * inner * hidden // 4,
        "gate, norm, down, residual": inner * hidden // 4,
    }


def step_profile(bench: Bench) -> None:
    """Prints each kernel's time in a decode step, and its floor from the memory roofline.

    Programmatic dependent launch overlaps consecutive kernels, so each is timed from the end of the
    previous one to its own end.
    """
    tokens, layers = 128, random_bitnet.CONFIG["num_hidden_layers"]
    data = bench.random(2**28, dtype=torch.float32)
    bytes_a_microsecond = data.nbytes / bench.time([data.sum])[0] / 1e6
    with loaded(bench) as generate:
        generate(1, PROMPT_TOKENS, 8)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            generate(1, PROMPT_TOKENS, tokens)
    on_device = (event for event in profiler.events() if event.device_type.name == "CUDA")
    ends = sorted((event.time_range.end, event.name) for event in on_device)
    draws = [index for index, (_, name) in enumerate(ends) if "sample_rows" in name]

    layer = _layer_bytes(PROMPT_TOKENS + tokens // 2)
    floors = {"between steps, embedding": 0} | {name: size * layers for name, size in layer.items()}
    floors |= {"norm and head": 128256 * 2560 * 2, "sampling": 0}
    times: dict[str, list[float]] = {name: [] for name in floors}
    for before, last in pairwise(draws):
        step = ends[before : last + 1]
        spans = [later - earlier for (earlier, _), (later, _) in pairwise(step)]
        first = next(index for index, (_, name) in enumerate(step) if "stream_product" in name) - 1
        body = spans[first : first + layers * len(layer)]
        parts = [spans[:first], *(body[index :: len(layer)] for index in range(len(layer)))]
        parts += [spans[first + len(body) : -1], spans[-1:]]
        for name, part in zip(floors, parts, strict=True):
            times[name].append(sum(part))
    for name, size in floors.items():
        median = statistics.median(times[name])
        print(f"{name:<30}{median:>8.0f} us, floor {size / bytes_a_microsecond:>4.0f}")
