"""Generation from token ids: decoding, batching, sampling and the reasons to finish."""

import shutil

import numpy as np
import pytest

import checkpoints
import torch
import trine
from checkpoints import load_oracle, oracle_logits, random_ids

# Of the dense checkpoint in f32: layers, K and V, KV heads, dim, bytes.
CACHE_BYTES_PER_TOKEN = 2 * 2 * 2 * 64 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_dense(tmp_path_factory.mktemp("dense"))


@pytest.fixture
def model(folder, device):
    return trine.Model.load(folder, device=device, dtype="f32")


def new_tokens(model, prompts, **options):
    return [result.token_ids for result in model.generate(prompts, **options)]


def test_greedy_follows_the_argmax_of_transformers(folder, model):
    prompts = [random_ids(length) for length in (1, 16, 600, 33)]
    oracle = load_oracle(folder)
    for prompt, result in zip(prompts, model.generate(prompts, max_tokens=40), strict=True):
        assert (result.text, len(result.token_ids), result.finish_reason) == (None, 40, "length")
        (logits,) = oracle_logits(oracle, [prompt + result.token_ids[:-1]])
        assert result.token_ids == logits[-40:].argmax(-1).tolist()


def test_prompt_i_uses_seed_plus_i(model):
    options = {"max_tokens": 16, "temperature": 1.0}
    batch = new_tokens(model, [[1, 2]] * 3, seed=7, **options)
    assert batch == [new_tokens(model, [[1, 2]], seed=seed, **options)[0] for seed in (7, 8, 9)]
    assert len(set(map(tuple, batch))) == 3


def test_without_a_seed_runs_differ(model):
    first, second = (new_tokens(model, [[1]], max_tokens=32, temperature=1.0) for _ in range(2))
    assert first != second


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}], ids=str)
def test_sampling_from_one_candidate_is_greedy(narrowing, model):
    sampled = new_tokens(model, [[1, 2]], max_tokens=16, temperature=2.0, seed=0, **narrowing)
    assert sampled == new_tokens(model, [[1, 2]], max_tokens=16)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"temperature": 1.0, "top_k": 3}, [2, 4, 0, 3]),
        ({"temperature": 1.0, "top_p": 0.6}, [0, 4, 0, 3]),
        # top_p counts within the top k: 4 of 7 is enough, where 4 of 10 would not be.
        ({"temperature": 1.0, "top_k": 2, "top_p": 0.5}, [0, 4, 0, 0]),
    ],
    ids=str,
)
def test_sampled_frequencies(options, weights, tmp_path, device):
    checkpoints.write_transparent(tmp_path, 4)
    checkpoints.edit_tensors(tmp_path, {"lm_head.weight": torch.tensor([2, 4, 1, 3]).log().diag()})
    model = trine.Model.load(tmp_path, device=device, dtype="f32")
    drawn = np.ravel(new_tokens(model, [[0]] * 64, max_tokens=64, seed=0, **options))
    expected = np.array(weights) / sum(weights)
    deviation = np.sqrt(expected * (1 - expected) / drawn.size)
    assert (abs(np.bincount(drawn, minlength=4) / drawn.size - expected) <= 4 * deviation).all()


@pytest.mark.parametrize(
    ("config", "generation_config"), [([2, 5], None), (5, None), (None, [2, 5]), (2, 5), (5, 2)]
)
def test_stop_tokens(config, generation_config, tmp_path, device):
    checkpoints.write_scripted(tmp_path, [1, 7, 8, 5, 9, 1])
    checkpoints.edit_json(tmp_path / "config.json", eos_token_id=config)
    checkpoints.edit_json(tmp_path / "generation_config.json", eos_token_id=generation_config)
    model = trine.Model.load(tmp_path, device=device)
    # A stop token in the prompt ends nothing.
    results = model.generate([[1], [8], [5]], max_tokens=4)
    assert [(result.token_ids, result.finish_reason) for result in results] == [
        ([7, 8], "stop"),
        ([], "stop"),
        ([9, 1, 7, 8], "length"),
    ]
    (result,) = model.generate([[1]], max_tokens=4, ignore_eos=True)
    assert (result.token_ids, result.finish_reason) == ([7, 8, 5, 9], "length")


def test_generation_config_is_optional(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("generation_*"))
    bare, whole = (trine.Model.load(path, device="cpu") for path in (tmp_path / "bare", folder))
    assert new_tokens(bare, [[1]], max_tokens=4) == new_tokens(whole, [[1]], max_tokens=4)


def test_nothing_to_do(model):
    (result,) = model.generate([[1, 2]], max_tokens=0)
    assert (result.token_ids, result.finish_reason) == ([], "length")
    assert model.generate([]) == []
    assert model.logits([]).shape == (0, checkpoints.VOCAB)


@pytest.mark.parametrize(
    "limit", [{"max_context": 64}, {"cache_bytes": 64 * CACHE_BYTES_PER_TOKEN}], ids=str
)
def test_the_context_limits_the_length(limit, folder, model, device):
    prompts = [random_ids(length) for length in (5, 64, 63)]
    results = trine.Model.load(folder, device=device, dtype="f32", **limit).generate(prompts)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.finish_reason == "length"
        assert [result.token_ids] == new_tokens(model, [prompt], max_tokens=64 - len(prompt))


def test_ids_may_be_any_sequence_of_integers(model):
    ids = [3, 1, 2]
    for form in (tuple(ids), np.array(ids), np.array(ids[::-1], np.int32)[::-1]):
        np.testing.assert_array_equal(model.logits(form), model.logits(ids))
        assert new_tokens(model, [form], max_tokens=4) == new_tokens(model, [ids], max_tokens=4)
