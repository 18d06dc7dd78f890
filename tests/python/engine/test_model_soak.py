"""2,000 requests of mixed length, some cancelled, through a cache that holds few of them."""

import ctypes
import gc
import json
import sys

import numpy as np
import pytest

import checkpoints
import torch
import trine
from checkpoints import VOCAB

ROUNDS, REQUESTS = 5, 400
CACHE_TOKENS = 320
# In f32: layers, K and V, KV heads, dim, bytes.
CACHE_BYTES = CACHE_TOKENS * 2 * 2 * 1 * 64 * 4


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_in_use(device):
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counts = mallinfo2().counts
    mapped, in_arenas = counts[4], counts[7]
    # Of the whole GPU, so nothing else may be using it.
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return np.array([mapped + in_arenas, sys.getallocatedblocks(), total - free])


def run_round(model, number):
    """Lists (prompt, new tokens, whether it was cancelled).

    Rounds differ only in their tokens, so each needs the same buffers and graphs as the last.
    """
    plan, tokens = np.random.default_rng(0), np.random.default_rng(1 + number)
    shared_start = tokens.integers(VOCAB, size=40).tolist()
    live, ended, started = [], [], 0
    while started < REQUESTS or live:
        while started < REQUESTS and len(live) < 40:
            length = 1 + plan.integers(plan.choice([8, 40, 180]))
            prompt = shared_start[: plan.choice([0, 20, 40])]
            prompt += tokens.integers(VOCAB, size=length).tolist()
            wanted = 1 + plan.integers(plan.choice([4, 60]))
            job = model._start([prompt], {"max_tokens": wanted})
            live.append((job, prompt, wanted))
            started += 1
        # A cancelled request may be waiting, reading its prompt, decoding or preempted.
        cancels = plan.random() < 0.05
        job, prompt, wanted = live[place := plan.integers(min(len(live), plan.choice([4, 40])))]
        (request,) = job.requests
        job.poll()
        if cancels or request.completion:
            with job:
                assert request.completion is None or len(request.token_ids) == wanted
                ended.append((prompt, request.token_ids, request.completion is None))
            del live[place]
    return ended


def assert_greedy(oracle, results):
    """Each token is transformers' likeliest after those before it, but for rounding."""
    results = sorted(results, key=lambda result: len(result[0] + result[1]))
    for first in range(0, len(results), 50):
        group = results[first : first + 50]
        longest = len(group[-1][0] + group[-1][1])
        padded = [(prompt + new + [0] * longest)[:longest] for prompt, new, _ in group]
        for (prompt, new, _), logits in zip(
            group, checkpoints.oracle_logits(oracle, padded), strict=True
        ):
            rows = logits[len(prompt) - 1 :][: len(new)]
            checkpoints.assert_likeliest(rows, new)


@pytest.mark.parametrize("overlap", ["0", "1"], ids=["in-turn", "overlapped"])
def test_soak(overlap, tmp_path, device, monkeypatch, record_property):
    monkeypatch.setenv("TRINE_OVERLAP", overlap)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 64}
    checkpoints.write_dense(tmp_path, **sizes, num_attention_heads=2, num_key_value_heads=1)
    model = trine.Model.load(tmp_path, device=device, dtype="f32", cache_bytes=CACHE_BYTES)
    assert model._info["cache_tokens"] == CACHE_TOKENS

    # Results wait on disk, so that neither they nor the oracle show in the memory.
    memory = np.zeros((ROUNDS, 3), np.int64)
    for number in range(ROUNDS):
        (tmp_path / f"round-{number}").write_text(json.dumps(run_round(model, number)))
        # This prompt starts only if every page has come back.
        with model._start([[number] * (CACHE_TOKENS - 1)], {"max_tokens": 1}) as job:
            job.poll()
            job.poll()
            assert job.requests[0].completion
        memory[number] = memory_in_use(device)

    results = [one for path in tmp_path.glob("round-*") for one in json.loads(path.read_text())]
    cancelled = [new for _, new, was_cancelled in results if was_cancelled]
    assert len(results) == 2000
    assert min(sum(not new for new in cancelled), sum(bool(new) for new in cancelled)) >= 50
    assert len(cancelled) < 1000
    assert_greedy(checkpoints.load_oracle(tmp_path), results)

    # Over the last 1,200 requests. The GPU's driver has a heap of its own to keep.
    heap_bytes, python_objects, gpu_bytes = (memory[-1] - memory[1]).tolist()
    record_property("cancelled", len(cancelled))
    record_property("growth", [heap_bytes, python_objects, gpu_bytes])
    assert heap_bytes < (64 << 10 if device == "cpu" else 1 << 20)
    assert python_objects < 400
    assert gpu_bytes <= 2 << 20
