"""On Hopper one kernel runs all the layers of a small decode step. Whatever else the GPU is doing,
it must give the tokens of the ordinary kernels, which under `batch_invariant` are the same bits.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.profiler import ProfilerActivity, profile

import torch
from model_kinds import GREEDY, SAMPLED, STORY, Kind, prompts, tokens

PROMPTS = prompts(1, 15, 16, 40, 3, 250, 100, 460)
story = Kind(STORY)


@pytest.fixture
def load(gpu, monkeypatch):
    def load(kind, persistent=None, **options):
        with monkeypatch.context() as patch:
            patch.delenv("TRINE_PERSISTENT", raising=False)
            if persistent is not None:
                patch.setenv("TRINE_PERSISTENT", persistent)
            return kind.load(gpu, **options)

    return load


def each_batch_size(model):
    return [tokens(model, PROMPTS[:size], **SAMPLED) for size in range(1, 9)]


def test_it_gives_the_tokens_of_the_ordinary_kernels(model_kind, load):
    assert each_batch_size(load(model_kind)) == each_batch_size(load(model_kind, "0"))


@pytest.mark.parametrize(("size", "overlap"), [(1, "1"), (5, "1"), (2, "0")])
def test_a_stalled_block_changes_no_token(size, overlap, load, monkeypatch):
    monkeypatch.setenv("TRINE_OVERLAP", overlap)
    expected = tokens(load(story, "0"), PROMPTS[-size:], **SAMPLED)
    model = load(story, "stall")
    for _ in range(2):  # The second call starts from the pages that the first left.
        assert tokens(model, PROMPTS[-size:], **SAMPLED) == expected


def test_it_runs_until_a_block_stalls(load):
    if torch.cuda.get_device_capability()[0] != 9 or "TRINE_CUDA_TARGET" in os.environ:
        pytest.skip("the persistent kernel needs Hopper")

    def launches(model):
        tokens(model, PROMPTS[:1])
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            tokens(model, PROMPTS[:1])
        return sum(event.device_type.name == "CUDA" for event in profiler.events())

    usual, off, after_a_stall = (launches(load(story, value)) for value in (None, "0", "stall"))
    assert 2 * usual < min(off, after_a_stall)


def test_beside_a_busy_stream(load, gpu):
    expected, model = each_batch_size(load(story, "0")), load(story)
    started, done = threading.Event(), threading.Event()

    def multiply():
        with torch.cuda.stream(torch.cuda.Stream()):
            matrix = torch.randn(4096, 4096, device=gpu, dtype=torch.bfloat16)
            while not done.is_set():
                for _ in range(8):
                    matrix @ matrix
                torch.cuda.current_stream().synchronize()
                started.set()

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(multiply)
        try:
            assert started.wait(60)
            assert each_batch_size(model) == expected
        finally:
            done.set()
        busy.result()


def test_beside_a_second_model(load):
    expected = each_batch_size(load(story, "0"))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(each_batch_size, [load(story), load(story)])) == [expected] * 2


def draw_requests(random, count):
    """Prompts with their options. A third of them start with the same two pages."""
    samplings = [GREEDY, SAMPLED, SAMPLED | {"top_k": 20}, SAMPLED | {"top_p": 0.9}]
    (shared,) = prompts(32)
    for index in range(count):
        length = 1 + random.integers(random.choice([8, 8, 30, 300]))
        prompt = shared * (index % 3 == 0) + random.integers(4096, size=length).tolist()
        options = {"max_tokens": 1 + int(random.integers(80)), "seed": index}
        yield prompt, samplings[index % 4] | options


def test_soak(load, record_property):
    """Requests come and go, at a rate that takes the batch from 1 to past what the cache holds."""
    steps = 100_000 if os.environ.get("TRINE_SLOW_TESTS") == "1" else 4_000
    random = np.random.default_rng(0)
    requests = list(draw_requests(random, 120))
    ordinary = load(story, "0")
    expected = [ordinary.generate([prompt], **options)[0] for prompt, options in requests]

    model = load(story, cache_tokens=1024)
    live, counts = [], {"finished": 0, "cancelled": 0}

    def end(place):
        job, index = live.pop(place)
        with job:
            job.poll()
            (request,) = job.requests
        assert request.token_ids == expected[index].token_ids[: len(request.token_ids)]
        assert request.completion in (None, expected[index])
        counts["finished" if request.completion else "cancelled"] += 1
        if live and place == 0:
            live[0][0].poll()

    for step in range(steps):
        rate = (0.02, 0.1, 0.25, 0.6)[step // 250 % 4]
        while not live or (random.random() < rate and len(live) < 60):
            index = random.integers(len(requests))
            prompt, options = requests[index]
            live.append((model._start([prompt], options), index))
        # The oldest job has no unread events, so this runs a step, for all of them.
        live[0][0].poll()
        if random.random() < rate / 8:
            end(random.integers(len(live)))
        while live and live[0][0].requests[0].completion:
            end(0)
    while live:
        end(0)

    record_property("requests", counts)
    assert counts["finished"] > steps / 10
    assert counts["cancelled"] > steps / 200
    # These two need every page, so they end in the same step only if none has leaked.
    with model._start(prompts(511, 496), {"max_tokens": 1, "ignore_eos": True}) as job:
        while not any(request.completion for request in job.requests):
            job.poll()
        assert all(request.completion for request in job.requests)
