"""Times `Model.generate` on random checkpoints: tokens per second, and a profile of a decode step.

The baseline of a decode step is its floor: the time to read its weights, keys and values.
"""

import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch.profiler import ProfilerActivity, profile

import random_models
import torch
import trine
from timing import Bench, Result

PROMPT_TOKENS = NEW_TOKENS = 128
SWEEP = (*range(1, 17), 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
TOP_P = {"temperature": 1.0, "top_p": 0.95}
# generate(count, length, tokens) prefills `count` prompts of `length`, and samples `tokens` each.
# Keywords go to `Model.generate`.
Generate = Callable[..., None]


@contextmanager
def checkpoint(bench: Bench, name: str) -> Iterator[Path]:
    """The folder of one of random_models, which is written unless an earlier run has kept it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = (bench.models or Path(temporary)) / name
        if not folder.exists():
            random_models.write(name, folder)
        yield folder


@contextmanager
def loaded(bench: Bench, name: str = "bitnet", **options: Any) -> Iterator[Generate]:
    """Loads one of random_models, with these options of `Model.load`."""
    with checkpoint(bench, name) as folder:
        model = trine.Model.load(folder, device=bench.device, **options)
        random = np.random.default_rng(0)

        def generate(count: int, length: int, tokens: int, **sampling: Any) -> None:
            # Each prompt is new, so it misses the prefix cache.
            prompts = random.integers(random_models.MODELS[name].vocab, size=(count, length))
            results = model.generate(
                prompts.tolist(), max_tokens=tokens, ignore_eos=True, **sampling
            )
            assert all(len(result.token_ids) == tokens for result in results)

        yield generate


def _seconds(generate: Generate, *arguments: int) -> float:
    start = time.perf_counter()
    generate(*arguments)
    return time.perf_counter() - start


def prefill_rate(generate: Generate, count: int, length: int) -> float:
    return count * length / _seconds(generate, count, length, 1)


def decode_rate(
    generate: Generate, count: int, tokens: int = NEW_TOKENS, length: int = PROMPT_TOKENS
) -> float:
    """Returns tokens per second. It excludes prefill by subtracting a run that only prefills."""
    longer = _seconds(generate, count, length, 1 + tokens)
    return count * tokens / (longer - _seconds(generate, count, length, 1))


def medians(*sides: Callable[[], float]) -> list[float]:
    """The sides take turns, and the first round is a warm-up."""
    rounds = [[side() for side in sides] for _ in range(4)]
    return [statistics.median(side) for side in zip(*rounds[1:], strict=True)]


def _floor(bench: Bench, name: str) -> Callable[..., float]:
    """Returns floor(count, length): the microseconds to read what an average step needs."""
    data = bench.random(2**28, dtype=torch.float32)
    bytes_a_microsecond = data.nbytes / bench.time([data.sum])[0] / 1e6

    def floor(count: int, length: int = PROMPT_TOKENS) -> float:
        spec = random_models.MODELS[name]
        return spec.step_bytes(count, length + NEW_TOKENS / 2) / bytes_a_microsecond

    return floor


def _record_decode(bench: Bench, label: str, count: int, rate: float, floor: float) -> None:
    bench.record(Result(label, count / rate * 1e6, f"{rate:,.0f} tokens/s", "floor", floor, None))


def throughput(bench: Bench, name: str, batches: Sequence[int], *, in_depth: bool = False) -> None:
    """Greedy decode at each batch size. In depth, also top-p, a full context and prefill."""
    floor = _floor(bench, name)
    with loaded(bench, name) as generate:

        def decode(what: str, count: int, length: int = PROMPT_TOKENS, **sampling: float) -> None:
            run = partial(generate, **sampling)
            (rate,) = medians(partial(decode_rate, run, count, length=length))
            _record_decode(bench, f"{name}, decode, {what}", count, rate, floor(count, length))

        for count in batches:
            decode(f"batch {count}", count)
        if in_depth:
            decode("batch 1, top-p 0.95", 1, **TOP_P)
            decode("batch 1, context up to 4096", 1, 4096 - 1 - NEW_TOKENS)
            (rate,) = medians(partial(prefill_rate, generate, 8, 2048))
            print(f"{name + ', prefill, 8 x 2048':<69}{rate:,.0f} tokens/s")


def sweep(bench: Bench, name: str = "bitnet", batches: Sequence[int] = SWEEP) -> None:
    """Times each batch size once. plot_batches.py draws the results."""
    floor = _floor(bench, name)
    with loaded(bench, name) as generate:
        generate(64, PROMPT_TOKENS, 4)
        for count in batches:
            generate(count, 2, 4)  # This records the step's graph.
            rate = decode_rate(generate, count)
            _record_decode(bench, f"{name}, sweep, batch {count}", count, rate, floor(count))


def invariance(bench: Bench, names: Sequence[str] = ("bitnet", "qwen3-8b", "llama-1b")) -> None:
    """Times `batch_invariant=True` against the default. A time is that of one token."""
    measures = {f"decode, batch {count}": partial(decode_rate, count=count) for count in (1, 8, 64)}
    measures["prefill, 8 x 2048"] = partial(prefill_rate, count=8, length=2048)
    for name in names:
        with loaded(bench, name, batch_invariant=True) as invariant, loaded(bench, name) as free:
            for what, measure in measures.items():
                mine, other = medians(partial(measure, invariant), partial(measure, free))
                label, rate = f"{name}, invariant, {what}", f"{mine:,.0f} tokens/s"
                bench.record(Result(label, 1e6 / mine, rate, "default", 1e6 / other, None))


def _fold_layers(names: Sequence[str]) -> list[list[int]]:
    """Groups the indices of a step's kernels, so that each place in a layer makes one group.

    The layers are the longest stretch in which the names repeat, and the shortest period wins.
    """
    start, period, repeats = 0, 1, 1
    for trial in range(1, len(names) // 3 + 1):
        first = 0
        for repeats_on, run in groupby(map(str.__eq__, names, names[trial:])):
            length = len(list(run))
            count = length // trial + 1
            if repeats_on and count > 2 and count * trial > repeats * period:
                start, period, repeats = first, trial, count
            first += length
    end = start + repeats * period
    layer = [list(range(place, end, period)) for place in range(start, start + period)]
    return [[at] for at in range(start)] + layer + [[at] for at in range(end, len(names))]


def _short(name: str) -> str:
    """A kernel's name without its namespaces and parameters."""
    name = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)
    return re.sub(r"(?<=[\w>])\(.*\)$", "", name)[:66]


def step_profile(
    bench: Bench, name: str = "bitnet", count: int = 1, length: int = PROMPT_TOKENS, **sampling: Any
) -> None:
    """Prints the time of each kernel of a decode step, summed over the layers.

    Programmatic dependent launch overlaps consecutive kernels, so each is timed from the end of the
    previous one to its own end.
    """
    floor = _floor(bench, name)(count, length)
    with loaded(bench, name) as generate:
        generate(count, length, 8, **sampling)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            generate(count, length, NEW_TOKENS, **sampling)
    on_device = (event for event in profiler.events() if event.device_type.name == "CUDA")
    events = sorted((event.time_range.end, event.name) for event in on_device)
    # A step starts with the upload of its inputs. The first and last steps may have other batches.
    lasts = [index for index, (_, kernel) in enumerate(events[1:]) if "HtoD" in kernel]
    steps = [events[before : last + 1] for before, last in pairwise(lasts)]
    names = [kernel for _, kernel in steps[len(steps) // 2][1:]]
    spans = np.array(
        [np.diff([end for end, _ in step]) for step in steps if len(step) == len(names) + 1]
    )
    print(f"{name}, a decode step at batch {count}")
    for group in _fold_layers(names):
        total = np.median(spans[:, group].sum(1))
        each = f"{len(group)} x {total / len(group):.2f}"
        print(f"{_short(names[group[0]]):<70}{each:>12}{total:>8.1f} us")
    print(f"{'the step':<82}{np.median(spans.sum(1)):>8.1f} us, floor {floor:.0f}")
