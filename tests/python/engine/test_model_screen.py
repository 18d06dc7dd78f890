"""A screened head draws the tokens of the exact one."""

import numpy as np
import pytest

import torch
import trine
from checkpoints import (
    assert_likeliest,
    edit_json,
    edit_tensors,
    load_oracle,
    oracle_logits,
    random_ids,
    read_tensors,
    write_dense,
)

# The least that each device screens, at the checkpoints' width.
VOCABS = {"cpu": 2**14, "cuda": 3 * 2**16}
GREEDY = {}
TOP_K = {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "seed": 5}
TOP_P = {"temperature": 1.0, "top_p": 0.9, "seed": 5}


@pytest.fixture(scope="module")
def folder(device, tmp_path_factory):
    """Its logits are as peaked as a trained model's."""
    folder = tmp_path_factory.mktemp("screened")
    write_dense(folder, storage=torch.bfloat16, num_hidden_layers=1)
    # Drawing two large matrices would take most of these tests' time, so they share their rows.
    table = torch.randn(VOCABS[device], 256).div_(16).bfloat16()
    norm = 5 * read_tensors(folder)["model.norm.weight"]
    changes = {"model.embed_tokens.weight": table, "lm_head.weight": table.flip(0, 1)}
    edit_tensors(folder, changes | {"model.norm.weight": norm})
    edit_json(folder / "config.json", vocab_size=VOCABS[device])
    return folder


@pytest.fixture(scope="module")
def screened(folder, device):
    return trine.Model.load(folder, device=device)


@pytest.fixture(scope="module")
def exact(folder, device):
    return trine.Model.load(folder, device=device, screen_head=False)


def tokens(model, prompts, **options):
    return [result.token_ids for result in model.generate(prompts, max_tokens=8, **options)]


def screen_bytes(source, **options):
    on, off = (trine.Model.load(source, screen_head=on, **options) for on in (True, False))
    return on._info["weight_bytes"] - off._info["weight_bytes"]


def test_the_copy_counts_among_the_weights(folder, device):
    codes = VOCABS[device] * 256 / 2
    assert codes < screen_bytes(folder, device=device) < 1.2 * codes


def test_small_and_quantised_heads_get_no_copy(folder, device, tmp_path):
    assert screen_bytes(write_dense(tmp_path), device=device) == 0
    assert screen_bytes(folder, device=device, quantize="int4") == 0


def test_greedy_tokens_are_those_of_transformers(folder, device):
    prompts = random_ids(2, 5)
    new = tokens(trine.Model.load(folder, device=device, dtype="f32"), prompts)
    sequences = [prompt + more[:-1] for prompt, more in zip(prompts, new, strict=True)]
    assert_likeliest(oracle_logits(load_oracle(folder), sequences)[:, 4:], new)


@pytest.mark.parametrize("options", [GREEDY, TOP_K], ids=["greedy", "top-k"])
@pytest.mark.parametrize("count", [1, 3])
def test_tokens_are_those_of_the_exact_head(screened, exact, options, count):
    prompts = random_ids(count, 5)
    assert tokens(screened, prompts, **options) == tokens(exact, prompts, **options)


def test_other_sampling(screened, exact, device):
    """The CPU does not screen it. The GPU does, and must still draw from the nucleus."""
    (prompt,) = random_ids(1, 6)
    (new,) = tokens(screened, [prompt], **TOP_P)
    if device == "cpu":
        assert [new] == tokens(exact, [prompt], **TOP_P)
    shares = torch.from_numpy(exact.logits(prompt + new[:-1])[5:]).double().softmax(-1)
    drawn = shares[range(len(new)), new][:, None]
    assert ((shares * (shares > drawn)).sum(-1) < 0.91).all()


def test_logits_and_scores_come_from_the_exact_head(screened, exact):
    (ids,) = random_ids(1, 3)
    np.testing.assert_array_equal(screened.logits(ids), exact.logits(ids))
    np.testing.assert_array_equal(screened.score([ids]), exact.score([ids]))


@pytest.mark.parametrize("options", [GREEDY, TOP_K, TOP_P], ids=["greedy", "top-k", "top-p"])
def test_a_batch_mate_that_stops_the_screening_changes_nothing(folder, device, options):
    model = trine.Model.load(folder, device=device, batch_invariant=True)
    prompt, other = random_ids(2, 7)
    (alone,) = tokens(model, [prompt], **options)
    with model._start([other], {"max_tokens": 100, "temperature": 1.0}):
        assert tokens(model, [prompt], **options) == [alone]
