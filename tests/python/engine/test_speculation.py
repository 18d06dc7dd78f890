"""Prompt lookup changes the number of steps, and nothing else."""

from collections import Counter

import numpy as np
import pytest

import checkpoints
import model_kinds
import torch
import trine

PAGE = "The little dog ran to the big red barn. He saw a cat, a cow and a hen. " * 3


def steps_and_tokens(model, prompts, **options):
    with model._start(prompts, {"max_tokens": 90, "ignore_eos": True, **options}) as job:
        steps = 0
        while not job.has_ended:
            job.poll()
            steps += 1
        return steps, [result.token_ids for result in job.completions()]


def accepted(model):
    return model._native.load()["accepted"]


@pytest.fixture(scope="module")
def cycle(tmp_path_factory):
    """Its model counts from 1 to 9 for ever."""
    return checkpoints.write_scripted(tmp_path_factory.mktemp("cycle"), [*range(1, 10), 1])


@pytest.mark.usefixtures("_overlap")
def test_right_guesses_save_steps_and_every_ending_still_holds(cycle, device):
    model = trine.Model.load(cycle, device=device, draft="lookup", max_context=120)
    prompt = [*range(1, 10)] * 3
    steps, (tokens,) = steps_and_tokens(model, [prompt])
    assert (tokens, steps < 25) == ([*range(1, 10)] * 10, True)
    for options, length, reason in [
        ({"max_tokens": 7}, 7, "length"),
        ({"max_tokens": 500}, 93, "length"),
        ({"stop_token_ids": [5]}, 4, "stop"),
    ]:
        (result,) = model.generate([prompt], logprobs=1, **options)
        assert (result.token_ids, result.finish_reason) == ((tokens * 2)[:length], reason)
        assert [[*top] for top in result.top_logprobs] == [[token] for token in result.token_ids]


def test_it_does_not_guess_in_a_large_batch_or_for_long_when_guesses_fail(cycle, device):
    model = trine.Model.load(cycle, device=device, draft="lookup")
    steps_and_tokens(model, [[*range(1, 10)] * 3] * 20)
    assert model._native.load()["guessed"] == 0
    # Of three equally likely tokens, every pair has come before, and predicts nothing.
    noise = {"temperature": 100.0, "seed": 0, "logit_bias": dict.fromkeys([20, 21, 22], 1e5)}
    steps_and_tokens(model, [[20, 21, 22] * 9], max_tokens=600, **noise)
    assert 0 < model._native.load()["guessed"] < (60 if device == "cuda" else 600)


@pytest.mark.usefixtures("_overlap")
@pytest.mark.parametrize("cache_tokens", [None, 192])
@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.7, "seed": 1, "logit_bias": {300: 13.5}}],
    ids=["greedy", "sampled"],
)
def test_the_story_models_tokens_are_unchanged(sampling, cache_tokens, device):
    kind = model_kinds.Kind(model_kinds.STORY)
    plain, guessing = (kind.load(device, cache_tokens, draft=draft) for draft in (None, "lookup"))
    for prompts in ([PAGE], [PAGE, "Once upon a time", PAGE[:90]]):
        expected = steps_and_tokens(plain, prompts, max_tokens=50, **sampling)[1]
        assert steps_and_tokens(guessing, prompts, max_tokens=50, **sampling)[1] == expected
    assert guessing._native.load()["guessed"] > 0


def test_tokens_are_unchanged_for_every_kind_of_weight(model_kind):
    """A bias towards two tokens makes a random model repeat itself, but not always."""
    plain, guessing = (model_kind.load("cuda", draft=draft) for draft in (None, "lookup"))
    options = {"logit_bias": {5: 32.0, 6: 29.0}, "temperature": 1.0, "seed": 0, "logprobs": 2}
    for lengths in ([300], [5, 250, 17]):
        prompts = [prompt + [5] * 40 for prompt in model_kinds.prompts(*lengths)]
        mine, other = (
            model.generate(prompts, ignore_eos=True, **options) for model in (guessing, plain)
        )
        assert [one.top_logprobs for one in mine] == [one.top_logprobs for one in other]
        assert mine == other
    assert 0 < accepted(guessing) < guessing._native.load()["guessed"]


def test_sampled_tokens_keep_their_distribution(tmp_path, device):
    """The model is a Markov chain that mostly follows a cycle, so guesses often fail."""
    chances = 0.88 * np.roll(np.eye(4), 1, 1) + [0.01, 0.02, 0.04, 0.05]
    checkpoints.write_transparent(tmp_path, 4, head_dim=64, rms_norm_eps=1e-12)
    head = torch.tensor(np.log(chances).T / 2, dtype=torch.float32)
    checkpoints.edit_tensors(
        tmp_path, {"model.embed_tokens.weight": torch.eye(4), "lm_head.weight": head}
    )
    model = trine.Model.load(tmp_path, device=device, dtype="f32", draft="lookup")
    (result,) = model.generate([[0]], max_tokens=4000, temperature=1.0, seed=0)
    pairs = Counter(zip([0, *result.token_ids], result.token_ids, strict=False))
    seen = np.array([[pairs[before, after] for after in range(4)] for before in range(4)])
    expected = seen.sum(1, keepdims=True) * chances
    # With 12 degrees of freedom, chi-squared passes 32.9 once in a thousand times.
    assert ((seen - expected) ** 2 / expected).sum() < 32.9
    assert accepted(model) > 1000


def test_another_draft_is_refused(cycle):
    with pytest.raises(ValueError, match='draft must be "lookup" or None'):
        trine.Model.load(cycle, draft="small-model")
