"""What the options of a request cost, and how requests share the engine."""

import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

import random_models
import trine
from engine_suite import checkpoint, decode_rate, loaded, medians
from timing import Bench, Result

PERSON = {
    "type": "object",
    "properties": {
        "born": {"type": "string", "format": "date"},
        "visits": {"type": "integer", "minimum": 0, "maximum": 999},
        "role": {"enum": ["engineer", "teacher", "nurse"]},
        "is_member": {"type": "boolean"},
    },
    "required": ["born", "visits", "role", "is_member"],
    "additionalProperties": False,
}
# A random model must not be able to end its answer while it is being timed.
OPTIONS = {
    "penalties, 5 logprobs": {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "logprobs": 5,
    },
    "JSON schema, records": {"json_schema": {"type": "array", "items": PERSON, "minItems": 40}},
    "JSON schema, free strings": {
        "json_schema": {"type": "array", "items": {"type": "string"}, "minItems": 200}
    },
    # This is the slowest kind of mask, since a random model runs every string up to its limit.
    "JSON schema, strings with maxLength": {
        "json_schema": {
            "type": "array",
            "items": {"type": "string", "maxLength": 30},
            "minItems": 200,
        }
    },
}


def options(bench: Bench) -> None:
    """Decode with each set of options, against plain greedy decode. A time is that of one step."""
    count, tokens = (64, 128) if bench.device == "cuda" else (4, 32)
    with loaded(bench, "bitnet-text") as generate:
        sides = [partial(generate, **given) for given in ({}, *OPTIONS.values())]
        free, *rates = medians(*(partial(decode_rate, side, count, tokens) for side in sides))
    for what, rate in zip(OPTIONS, rates, strict=True):
        label, speed = f"batch {count}, {what}", f"{rate:,.0f} tokens/s"
        bench.record(Result(label, count / rate * 1e6, speed, "free", count / free * 1e6, None))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _gaps_beside(model: trine.Model, other: Callable[[], object]) -> list[float]:
    """The times between a stream's tokens, while another thread makes its call."""
    thread = threading.Thread(target=other)
    with model._start([[1]], {"max_tokens": 4000, "ignore_eos": True}) as job:
        times = []
        for step, _ in enumerate(job.pieces()):
            times.append(time.perf_counter())
            if step == 4:
                thread.start()
            if step > 20 and not thread.is_alive():
                break
    thread.join()
    return [after - before for before, after in pairwise(times[3:])]


def sharing(bench: Bench) -> None:
    name = "bitnet" if bench.device == "cuda" else "smollm2"
    random = np.random.default_rng(0)

    def ids(*shape: int) -> list:
        return random.integers(random_models.MODELS[name].vocab, size=shape).tolist()

    def record(label: str, seconds: float, baseline: str, other: float) -> None:
        bench.record(Result(f"{name}, {label}", seconds * 1e6, "", baseline, other * 1e6, None))

    with checkpoint(bench, name) as folder:
        model = trine.Model.load(folder, device=bench.device)

        def choices(count: int) -> float:
            context = ids(2000)
            return _seconds(partial(model.score, [context + ids(8) for _ in range(count)]))

        four, one = medians(partial(choices, 4), partial(choices, 1))
        record("score 4 choices after 2000 tokens", four, "one choice", one)

        def long_prompt() -> None:
            model.generate([ids(4000)], max_tokens=1)

        _gaps_beside(model, long_prompt)
        usual = statistics.median(_gaps_beside(model, lambda: None))
        longest = max(_gaps_beside(model, long_prompt))
        record("longest gap beside a prompt of 4000", longest, "usual gap", usual)

        def short_request() -> float:
            return _seconds(partial(model.generate, [ids(8)], max_tokens=1))

        (alone,) = medians(short_request)
        with model._start(ids(3000, 8), {"max_tokens": 100, "ignore_eos": True}) as many:
            for _ in range(8):
                many.poll()
            record("first token behind 3000 prompts", *medians(short_request), "alone", alone)
