"""Requests side by side: few pages, reused pages, steps in flight, threads and Ctrl-C."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest

import checkpoints
import trine
from checkpoints import random_ids

# In f32: layers, K and V, KV heads, dim, bytes.
CACHE_BYTES_PER_TOKEN = 2 * 2 * 2 * 64 * 4
LONG = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"), eos_token_id=[3, 4, 5])
    return checkpoints.add_tokenizer(folder)


def load(folder, device, cache_tokens=8192, **options):
    cache_bytes = cache_tokens * CACHE_BYTES_PER_TOKEN
    return trine.Model.load(folder, device=device, dtype="f32", cache_bytes=cache_bytes, **options)


def alone(folder, device, prompt, **options):
    return load(folder, device).generate([prompt], **options)[0]


@pytest.mark.usefixtures("_overlap")
@pytest.mark.parametrize("cache_tokens", [128, 16384], ids=["few-pages", "few-batch-slots"])
@pytest.mark.parametrize("ternary", [False, True], ids=["dense", "ternary"])
def test_a_batch_equals_its_prompts_alone(ternary, cache_tokens, folder, tmp_path):
    if ternary:
        folder = checkpoints.ternarise(checkpoints.write_dense(tmp_path, "bitnet"), "packed")
    prompts = [random_ids(1 + index * 29 % 37) for index in range(131)]
    options = {"max_tokens": 20, "temperature": 1.0}
    batch = load(folder, "cpu", cache_tokens).generate(prompts, seed=0, **options)
    for index in range(0, len(prompts), 5):
        assert batch[index] == alone(folder, "cpu", prompts[index], seed=index, **options)


@pytest.mark.parametrize("max_batch", [None, 1, 5, 600])
def test_a_step_serves_max_batch_requests_and_the_default_cache_holds_them(
    max_batch, folder, device
):
    model = trine.Model.load(folder, device=device, dtype="f32", max_batch=max_batch)
    expected = max_batch or {"cpu": 128, "cuda": 512}[device]
    assert model._info["cache_tokens"] == max(256 * expected, 32768)
    prompts = random_ids(expected + 3, 1)
    with model._start(prompts, {"max_tokens": 2, "ignore_eos": True}) as job:
        job.poll()
        assert sum(len(request.token_ids) for request in job.requests) == expected
        results = list(job.completions())
    oracle = checkpoints.load_oracle(folder)
    sequences = [prompt + one.token_ids[:1] for prompt, one in zip(prompts, results, strict=True)]
    checkpoints.assert_likeliest(
        checkpoints.oracle_logits(oracle, sequences), [one.token_ids for one in results]
    )


@pytest.mark.usefixtures("_overlap")
def test_preempted_requests_go_on_as_before(folder, device):
    prompts = [random_ids(length) for length in (3, 16, 20, 9)]
    expected = [alone(folder, device, prompt, max_tokens=70) for prompt in prompts]
    assert load(folder, device, 96).generate(prompts, max_tokens=70) == expected


@pytest.mark.usefixtures("_overlap")
def test_a_next_turn_equals_a_fresh_one(folder, device):
    model = load(folder, device)
    prompt = random_ids(30)
    for turn in range(1, 4):
        (result,) = model.generate([prompt], max_tokens=20)
        assert result == alone(folder, device, prompt, max_tokens=20)
        prompt = prompt + result.token_ids + random_ids(turn)


def test_a_cached_prompt_is_not_read_again(folder, device):
    model = load(folder, device)
    steps = []
    for _ in range(2):
        with model._start([random_ids(1500)], {"max_tokens": 1}) as job:
            steps.append(len(list(job.pieces())))
    assert steps == [-(-1500 // model._info["step_tokens"]), 1]


@pytest.mark.usefixtures("_overlap")
def test_logits_and_score_take_the_pages_of_a_running_request(folder, device):
    model, ids = load(folder, device, 64, batch_invariant=True), random_ids(64)
    logits, (scores,) = model.logits(ids), model.score([ids])
    text = ""
    for index, piece in enumerate(model.stream("Hello", ignore_eos=True)):
        text += piece
        if index % 6 == 2:
            np.testing.assert_array_equal(model.logits(ids), logits)
        elif index % 6 == 5:
            np.testing.assert_array_equal(model.score([ids])[0], scores)
    assert text == alone(folder, device, "Hello", max_tokens=58, ignore_eos=True).text


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_an_abandoned_stream_keeps_nobody_waiting(closed, folder, device):
    model = load(folder, device, 64)
    stream = model.stream([1], **LONG)
    next(stream)
    if closed:
        stream.close()
    else:
        del stream
    with model._start([[2] * 63], {"max_tokens": 1}) as job:
        assert len(list(job.pieces())) <= 2


@contextlib.contextmanager
def interrupted():
    """Sends Ctrl-C soon, from a thread, which can run only if the GIL is free."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("_overlap")
def test_ctrl_c_ends_only_its_own_call(folder, device):
    model = load(folder, device)
    options = {"max_tokens": 300, "ignore_eos": True}
    stream = model.stream("Hello", **options)
    text = next(stream)
    with interrupted():
        model.generate(random_ids(500, 2), **LONG)
    assert text + "".join(stream) == alone(folder, device, "Hello", **options).text
    assert model.generate([[1]], max_tokens=8) == [alone(folder, device, [1], max_tokens=8)]


def test_ctrl_c_stops_logits_part_of_the_way(tmp_path, device):
    length = 2**18
    checkpoints.write_dense(tmp_path, vocab_size=8, max_position_embeddings=length)
    model = load(tmp_path, device, length)
    expected = model.logits([1, 2, 3])
    ids, out = [1] * length, np.full((length, 8), np.nan, np.float32)
    with interrupted():
        model._native.logits(ids, out)
    assert np.isnan(out[-1]).all()
    with interrupted():
        model._native.score([ids])
    np.testing.assert_array_equal(model.logits([1, 2, 3]), expected)


def test_a_short_request_joins_the_long_one_of_another_thread(folder, device):
    model = load(folder, device)
    thread = threading.Thread(target=model.generate, args=([[1]],), kwargs=LONG)
    thread.start()
    time.sleep(0.01)
    model.generate([[2]], max_tokens=4)
    assert thread.is_alive()
    thread.join()
