"""With `batch_invariant`, nothing but a request itself decides its tokens on the GPU.

Sampling is the sharper check: a change in the last bits of the logits soon moves a draw.
"""

import numpy as np
import pytest

from model_kinds import GREEDY, SAMPLED, prompts, tokens, tokens_alone

SAMPLING = {
    "greedy": GREEDY,
    "sampled": SAMPLED,
    "top-k": SAMPLED | {"top_k": 40},
    "top-p": SAMPLED | {"top_p": 0.9},
}


@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
def test_48_texts_are_the_same_alone_and_in_batches(sampling, model_kind, gpu):
    model = model_kind.load(gpu)
    longest = min(model._info["max_context"], 3000) - 24
    given = prompts(1, 2, longest, *(1 + index * 37 % 300 for index in range(45)))
    assert sum(map(len, given)) > model._info["step_tokens"]  # So some prompt is split.
    expected = tokens_alone(model, given, **sampling)
    for max_batch in 3, 8, 11, 48:
        assert tokens(model_kind.load(gpu, max_batch=max_batch), given, **sampling) == expected


def test_a_batch_of_hundreds(model_kind, gpu):
    given = prompts(*(1 + index % 20 for index in range(300)))
    together = tokens(model_kind.load(gpu), given, **SAMPLED)
    assert together[:20] == tokens_alone(model_kind.load(gpu), given[:20], **SAMPLED)


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_preemption(sampling, model_kind, gpu):
    # All of them start at once, and then grow to twice what the cache holds.
    given, options = prompts(*range(10, 22)), sampling | {"max_tokens": 80}
    expected = tokens_alone(model_kind.load(gpu), given, **options)
    assert tokens(model_kind.load(gpu, cache_tokens=560), given, **options) == expected


def test_prefix_reuse(model_kind, gpu):
    model = model_kind.load(gpu)
    (prompt,) = prompts(70)
    (answer,) = tokens(model, [prompt], 60, **SAMPLED)
    # These leave 6 tokens and 1 to prefill, or go on through what was an answer.
    for again in prompt, prompt[:65], prompt + answer:
        expected = tokens(model_kind.load(gpu), [again], **SAMPLED)
        assert tokens(model, [again], **SAMPLED) == expected


def test_logits_and_scores_keep_their_bits(model_kind, gpu):
    model = model_kind.load(gpu)
    ids, *others = prompts(500, *[450] * 9, 3)
    whole = model.logits(ids)
    for length in 1, 2, 9, 17, 130:
        np.testing.assert_array_equal(model.logits(ids[:length]), whole[:length])
    (alone,) = model.score([ids])
    # Here the sequence is split between two batches.
    np.testing.assert_array_equal(model.score([*others, ids])[-1], alone)
    np.testing.assert_array_equal(model.score([ids[:2]])[0], alone[:1])


@pytest.mark.parametrize("model_kind", ["dense", "ternary-groups"], indirect=True)
def test_against_transformers(model_kind, gpu):
    import checkpoints

    model, oracle = model_kind.load(gpu), checkpoints.load_oracle(model_kind.folder)
    given = prompts(*[40] * 10)
    answers = tokens(model, given)
    read = [prompt + answer[:-1] for prompt, answer in zip(given, answers, strict=True)]
    expected = checkpoints.oracle_logits(oracle, read)
    # The activations are bf16.
    assert checkpoints.relative_error(model.logits(read[0]), expected[0]) < 0.03
    checkpoints.assert_likeliest(expected[:, 39:], answers, tolerance=0.03)
