"""Penalties, bias, samples and log-probabilities, against transformers' logits."""

import asyncio

import numpy as np
import pytest

import checkpoints
import torch
import transformers
import trine
from checkpoints import VOCAB, random_ids
from trine import Each


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path_factory.mktemp("dense")))


@pytest.fixture(scope="module")
def oracle(folder):
    return checkpoints.load_oracle(folder)


@pytest.fixture
def model(folder, device, _overlap):
    return trine.Model.load(folder, device=device, dtype="f32")


def log_softmax(oracle, ids):
    logits = torch.from_numpy(checkpoints.oracle_logits(oracle, [ids])[0])
    return logits.double().log_softmax(-1).numpy()


def assert_alternatives(entries, row, count):
    np.testing.assert_allclose(list(entries.values()), row[list(entries)], atol=2e-4)
    np.testing.assert_allclose(list(entries.values())[:count], -np.sort(-row)[:count], atol=2e-4)


def test_greedy_tokens_follow_the_bias_and_then_the_penalties(model, oracle):
    prompts = [random_ids(30), random_ids(5), random_ids(17), random_ids(2), random_ids(9)]
    options = {
        "repetition_penalty": [1.0, 3.0, 1.0, 0.5, 1.0],
        "presence_penalty": [0.0, 0.0, 0.7, -0.3, 0.0],
        "frequency_penalty": [0.0, 0.0, 0.4, 1.1, 0.0],
        "logit_bias": [None, {7: 9.0}, {7: 4.0, 8: 4.0}, {}, {"9": 3.0, 106: -np.inf}],
    }
    each = {name: Each(values) for name, values in options.items()}
    results = model.generate(prompts, max_tokens=24, ignore_eos=True, **each)
    for prompt, result, *own in zip(prompts, results, *options.values(), strict=True):
        repetition, presence, frequency, bias = own
        ids = prompt + result.token_ids
        rows = torch.from_numpy(checkpoints.oracle_logits(oracle, [ids])[0])
        for place in range(len(prompt), len(ids)):
            row = rows[place - 1]
            for token, amount in (bias or {}).items():
                row[int(token)] += amount
            penalise = transformers.RepetitionPenaltyLogitsProcessor(repetition)
            row = penalise(torch.tensor([ids[:place]]), row[None])[0].numpy()
            counts = np.bincount(np.array(ids[len(prompt) : place], int), minlength=VOCAB)
            row = row - frequency * counts - presence * (counts > 0)
            assert row.max() - row[ids[place]] < 1e-3


def test_min_p_keeps_what_transformers_keeps(model, oracle):
    prompt = random_ids(6)
    logits = torch.from_numpy(checkpoints.oracle_logits(oracle, [prompt])[:, -1]) / 0.8
    kept = transformers.MinPLogitsWarper(0.3)(None, logits)[0].isfinite().nonzero().flatten()
    results = model.generate([prompt], n=400, max_tokens=1, temperature=0.8, min_p=0.3, seed=0)
    assert {result.token_ids[0] for result in results} == set(kept.tolist())
    assert len(kept) > 2


def test_log_probabilities_are_the_models_own(model, oracle):
    prompts = [random_ids(700), random_ids(1), random_ids(33), random_ids(4)]
    counts = [5, 0, 20, None]
    options = {"max_tokens": 6, "temperature": 2.0, "seed": 0, "ignore_eos": True}
    options |= {"repetition_penalty": 1.5, "logit_bias": {3: 4.0}}
    results = model.generate(
        prompts, logprobs=Each(counts), prompt_logprobs=Each(counts), **options
    )
    assert results == model.generate(prompts, **options)
    assert (results[3].logprobs, results[3].top_logprobs, results[3].prompt_logprobs) == (None,) * 3
    for prompt, result, count in zip(prompts[:3], results, counts, strict=False):
        rows = log_softmax(oracle, prompt + result.token_ids)
        assert result.prompt_logprobs[0] is None
        for token, entries, row in zip(prompt[1:], result.prompt_logprobs[1:], rows, strict=False):
            assert len(entries) == count + (token not in list(entries)[:count])
            assert token in entries
            assert_alternatives(entries, row, count)
        assert len(result.prompt_logprobs) == len(prompt)
        new = rows[len(prompt) - 1 : -1]
        np.testing.assert_allclose(result.logprobs, new[range(6), result.token_ids], atol=2e-4)
        for entries, row in zip(result.top_logprobs, new, strict=True):
            assert len(entries) == count
            assert_alternatives(entries, row, count)


def test_choices_share_their_context(model, oracle):
    choices = [random_ids(200) + random_ids(length) for length in (3, 4, 5, 6)]
    results = model.generate(choices, max_tokens=0, prompt_logprobs=1)
    assert [result.cached_tokens for result in results] == [0, 192, 192, 192]
    for ids, result, scores in zip(choices, results, model.score(choices), strict=True):
        expected = log_softmax(oracle, ids)[range(len(ids) - 1), ids[1:]]
        given = [
            entries[token]
            for entries, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)
        ]
        np.testing.assert_allclose([given, scores], [expected] * 2, atol=2e-4)


def test_a_score_after_a_shared_page_is_that_of_its_own_token(model, oracle):
    for token in (1, 2, 1):
        ids = [*random_ids(32), token, *random_ids(20)]
        expected = log_softmax(oracle, ids)[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose(model.score([ids])[0], expected, atol=2e-4)


def test_sample_j_draws_with_seed_plus_j_and_shares_its_prompt(model):
    prompts, hot = [random_ids(40), random_ids(3)], {"max_tokens": 5, "temperature": 1.0}
    results = model.generate(prompts, n=3, seed=10, **hot)
    assert results == [model.generate([prompts[j // 3]], seed=10 + j, **hot)[0] for j in range(6)]
    assert [result.cached_tokens for result in results] == [0, 32, 32, 0, 0, 0]
    assert model.generate(prompts, n=Each([3, 2]), seed=10, **hot) == results[:5]


def test_a_stop_token_ends_the_answer_even_with_ignore_eos(model):
    (free,) = model.generate([[1]], max_tokens=9, temperature=1.0, seed=0, ignore_eos=True)
    (cut,) = model.generate(
        [[1]],
        temperature=1.0,
        seed=0,
        ignore_eos=True,
        stop_token_ids={free.token_ids[4]},
        logprobs=0,
    )
    assert (cut.token_ids, cut.finish_reason, len(cut.logprobs)) == (free.token_ids[:4], "stop", 4)


def test_tied_logits_leave_one_candidate(tmp_path, device):
    model = trine.Model.load(checkpoints.write_transparent(tmp_path, 4), device=device)
    for cut in ({"top_k": 1}, {"top_p": 0.1}):
        assert model.generate([[1]], max_tokens=30, temperature=1.0, **cut)[0].token_ids == [0] * 30


@pytest.mark.usefixtures("_overlap")
def test_an_overflow_fails_only_its_own_request(tmp_path, device):
    folder = checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path))
    tensors = checkpoints.read_tensors(folder)
    # Only this token has the channel whose values overflow f16.
    (bad,) = checkpoints.encode("!")
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][bad, 0] = 1
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 6e4
    checkpoints.edit_tensors(folder, tensors)
    model = trine.Model.load(folder, device=device, dtype="f16")
    options = {"max_tokens": 5, "logit_bias": {bad: -np.inf}}
    start = checkpoints.encode("a" * 20)
    (alone,) = trine.Model.load(folder, device=device, dtype="f16").generate([start], **options)

    failed, other = model.generate([[*start, bad], [1, 2]], **options)
    assert (failed.finish_reason, failed.token_ids, failed.text) == ("error", [], "")
    assert "overflow in f16" in failed.error
    assert (other.finish_reason, other.error) == ("length", None)
    assert model.generate([start], **options) == [alone]
    assert model.generate(["!a"], max_tokens=0, prompt_logprobs=0)[0].error == failed.error
    assert np.isnan(model.score([[1, bad, 2]])[0][-1])

    stream = model.stream("!")
    with pytest.raises(RuntimeError, match="overflow in f16"):
        list(stream)
    assert stream.completion.finish_reason == "error"
    with pytest.raises(RuntimeError, match="overflow in f16"):
        asyncio.run(anext_of(model.astream("!")))


async def anext_of(stream):
    return await anext(stream)


@pytest.mark.usefixtures("_overlap")
def test_a_short_request_passes_another_callers_thousands(folder, device):
    model = trine.Model.load(folder, device=device, max_batch=16)
    with model._start(random_ids(3000, 3), {"max_tokens": 50, "ignore_eos": True}) as many:
        many.poll()
        with model._start([[1]], {"max_tokens": 3, "ignore_eos": True}) as short:
            assert len(list(short.pieces())) <= 5
    counts = model._native.load()
    assert (counts["running"], counts["waiting"], counts["free_pages"]) == (0, 0, counts["pages"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be finite and above 0"),
        ({"presence_penalty": float("nan")}, "presence_penalty must be from -2 to 2"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be a number"),
        ({"logit_bias": {VOCAB: 1}}, "a token of logit_bias must be from 0 to 259"),
        ({"logit_bias": {"a": 1}}, "a token of logit_bias must be an integer"),
        ({"logit_bias": {1: np.inf}}, "a value of logit_bias must be finite or minus infinity"),
        ({"logit_bias": [1]}, "logit_bias must be a dict"),
        ({"stop_token_ids": range(10**12)}, "stop_token_ids must have at most 260 tokens"),
        ({"stop_token_ids": 3}, "stop_token_ids must be a list"),
        ({"n": 0}, "n must be from 1 to 4096"),
        ({"n": 10**9}, "n must be from 1 to 4096"),
        ({"logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"logprobs": False}, "logprobs must be a count or None"),
        ({"prompt_logprobs": -1}, "prompt_logprobs must be from 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_by_name(options, cause, folder):
    with pytest.raises((TypeError, ValueError), match=cause):
        trine.Model.load(folder, device="cpu").generate([[1]], **options)
