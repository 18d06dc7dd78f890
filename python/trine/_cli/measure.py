"""A model's perplexity and speed, as records for the command line."""

import statistics
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trine._engine.model import Model
from trine._progress import tracked


def perplexity(model: Model, text: str, window: int | None, stride: int | None) -> dict[str, Any]:
    """Measures with a sliding window. Each token counts in the first window that predicts it."""
    context = model._info["max_context"]
    window = min(2048, context) if window is None else window
    if not 2 <= window <= context:
        raise ValueError(f"--window must be from 2 to the context of {context}, got {window}")
    stride = window // 2 if stride is None else stride
    if not 1 <= stride <= window:
        raise ValueError(f"--stride must be from 1 to the window of {window}, got {stride}")
    tokenizer = model._preparer.needed_tokenizer("trine perplexity")
    ids = tokenizer.encode_compactly(text)
    if len(ids) < 2:
        raise ValueError(f"perplexity needs a text of at least 2 tokens, got {len(ids)}")

    bos, _ = tokenizer.frame

    def score(group: range) -> list[NDArray[np.float32]]:
        """For each window, the scores of its tokens after the first."""
        windows = [ids[start : start + window].tolist() for start in group]
        # A model that was trained with a BOS predicts badly without one. If the context has no room
        # for it, it takes the place of the window's first token.
        led = [
            bos + tokens[max(len(bos) + len(tokens) - context, 0) :] if start else tokens
            for start, tokens in zip(group, windows, strict=True)
        ]
        rows = zip(model.score(led), windows, strict=True)
        return [row[len(row) + 1 - len(tokens) :] for row, tokens in rows]

    starts = range(0, max(len(ids) - window, 0) + stride, stride)
    seen = max(window - stride - 1, 0)  # The previous window gave this many of the scores too.
    together = max(4 * model._info["step_tokens"] // window, 1)
    total, count = 0.0, 0
    for first in tracked(range(0, len(starts), together), "Scoring"):
        group = starts[first : first + together]
        for start, row in zip(group, score(group), strict=True):
            new = row[seen if start else 0 :]
            total += new.sum(dtype=np.float64)
            count += len(new)
    if np.isnan(total):
        raise RuntimeError("the model's logits are NaN or infinite; with f16, try --dtype bf16")
    return {
        "perplexity": float(np.exp(-total / count)),
        "tokens": len(ids),
        "scored_tokens": count,
        "window": window,
        "stride": stride,
    }


def _time_once(model: Model, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """Returns the tokens per second of prefill and of decode."""
    started = time.perf_counter()
    firsts = model.generate(prompts, max_tokens=1, ignore_eos=True)
    prefill = sum(map(len, prompts)) / (time.perf_counter() - started)

    # The prefix cache now holds the prompts, so all the sequences start to decode together. The
    # clock starts after their first step.
    longer = [prompt + first.token_ids for prompt, first in zip(prompts, firsts, strict=True)]
    with model._start(longer, {"max_tokens": 1 + new_tokens, "ignore_eos": True}) as job:
        while not (untimed := sum(len(request.token_ids) for request in job.requests)):
            job.poll()
        started = time.perf_counter()
        tokens = sum(len(completion.token_ids) for completion in job.completions())
        return prefill, (tokens - untimed) / (time.perf_counter() - started)


def speed(
    model: Model, batch: int, prompt_tokens: int, new_tokens: int, repeats: int
) -> dict[str, Any]:
    """Reports the median run. Each has new random prompts, so that none hits the prefix cache."""
    info = model._info
    length = prompt_tokens + new_tokens + 2
    if length > info["max_context"]:
        raise ValueError(
            f"--prompt-tokens and --new-tokens need a context of {length}, "
            f"and the model has {info['max_context']}"
        )
    if batch > model._native.sequences_held(length):
        raise ValueError(
            f"{batch} sequences of {length} tokens do not fit the cache of "
            f"{info['cache_tokens']} tokens in {info['cache_bytes']} bytes; raise --cache-bytes"
        )
    random = np.random.default_rng(0)
    runs = []
    for _ in tracked(range(1 + repeats), "Timing"):
        prompts = random.integers(info["vocab"], size=(batch, prompt_tokens)).tolist()
        runs.append(_time_once(model, prompts, new_tokens))
    prefill, decode = map(statistics.median, zip(*runs[1:], strict=True))
    return {
        "device": info["device"],
        "dtype": info["dtype"],
        "batch": batch,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
    }
