"""Generation with a trained ternary model, against transformers in f32.

Two correct programs do not generate the same text. A last-bit difference can flip the int8 rounding
of an activation, which moves the logits enough to turn a close choice, and from there the texts
part. So transformers reads what trine wrote (teacher forcing) and judges each token by its gap: how
far its logit lies below the best one for the same prefix.
"""

import json
import math
import shutil

import numpy as np
import pytest
import tokenizers

import torch
import trine
from checkpoints import edit_json, load_oracle
from model_kinds import STORY as FOLDER

PAGE_TOKENS = 16
NEW_TOKENS = 40
# Over 51,200 tokens on the CPU, half of them in bf16, the worst gap was 0.37 and the worst mean of
# 800 tokens was 0.0014. The mean is the sharper check, since a small fault moves every token.
MAX_GAP, MAX_MEAN_GAP = 0.5, 0.0025


@pytest.fixture(scope="module")
def oracle():
    return load_oracle(FOLDER)


@pytest.fixture(scope="module")
def stories():
    """The token ids of the held-out stories, cut to the model's context."""
    tokenizer = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    texts = json.loads((FOLDER / "held-out.json").read_text())
    return [story.ids[:512] for story in tokenizer.encode_batch(texts)]


@pytest.fixture
def model(device):
    return trine.Model.load(FOLDER, device=device)


def openings(stories, count, length):
    """Prompts of one length that differ in their first page, so that they share no cache."""
    distinct = {tuple(story[:PAGE_TOKENS]): story[:length] for story in stories}
    prompts = [prompt for prompt in distinct.values() if len(prompt) == length][:count]
    assert len(prompts) == count
    return prompts


def greedy(model, prompts, tokens=NEW_TOKENS):
    results = model.generate(prompts, max_tokens=tokens, ignore_eos=True)
    assert all(len(result.token_ids) == tokens for result in results)
    return [result.token_ids for result in results]


def gaps(oracle, prompts, replies, skipped_positions=0):
    """The gap of each token of the replies, whose positions start `skipped_positions` too late."""
    found = []
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([prompt + reply[:-1]])
        positions = torch.arange(ids.shape[1])[None]
        positions[:, len(prompt) :] += skipped_positions
        # Without a mask, transformers takes a jump in the positions for the start of a sequence.
        (logits,) = oracle(
            ids, torch.ones_like(ids), positions, use_cache=False, logits_to_keep=len(reply)
        ).logits
        found.append(logits.amax(-1) - logits[range(len(reply)), reply])
    return torch.cat(found).numpy()


@pytest.fixture
def check(oracle, record_property):
    def check(prompts, replies, **fault):
        found = gaps(oracle, prompts, replies, **fault)
        record_property("top_1_agreement", float((found == 0).mean()))
        record_property("worst_gap", float(found.max()))
        record_property("mean_gap", float(found.mean()))
        assert found.max() < MAX_GAP, "a token is not the best, nor nearly tied with it"
        assert found.mean() < MAX_MEAN_GAP, "too many tokens are only nearly tied with the best"

    return check


def test_every_projection_runs_on_the_ternary_kernels(model, oracle):
    weights = [module.weight for name, module in oracle.named_modules() if name.endswith("_proj")]
    assert len(weights) == 8 * 7
    assert model._info["ternary_parameters"] == sum(weight.numel() for weight in weights)


def test_chunked_prefill(model, stories, check):
    step_tokens, length = model._info["step_tokens"], 90
    # The prompts overflow two steps, and the first step ends inside a prompt and inside a page.
    prompts = openings(stories, 2 * step_tokens // length + 10, length)
    assert step_tokens % length % PAGE_TOKENS != 0
    check(prompts, greedy(model, prompts))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_every_batch_size_up_to_20(batch_invariant, stories, gpu, check):
    """The GPU's kernels change with the size, and past 8 it is padded."""
    model = trine.Model.load(FOLDER, device=gpu, batch_invariant=batch_invariant)
    prompts = openings(stories, 20, 24)
    batches = [prompts[:size] for size in range(1, 21)]
    replies = [reply for batch in batches for reply in greedy(model, batch, 8)]
    check([prompt for batch in batches for prompt in batch], replies)


def test_preemption(model, stories, device, check):
    count, length, tokens, pages = 12, 24, 80, 40
    # The cache admits every prompt at once, with a page to spare for each. The requests then grow
    # in step, and only the youngest may wait. The others outgrow the cache, so some must be
    # preempted, and must later compute their keys and values again.
    assert count * (math.ceil(length / PAGE_TOKENS) + 1) <= pages
    assert (count - 1) * (length + tokens - 1) > pages * PAGE_TOKENS
    token_bytes = model._info["cache_bytes"] // model._info["cache_tokens"]
    small = trine.Model.load(FOLDER, device=device, cache_bytes=pages * PAGE_TOKENS * token_bytes)
    assert small._info["cache_tokens"] == pages * PAGE_TOKENS
    prompts = openings(stories, count, length)
    check(prompts, greedy(small, prompts, tokens))


def test_prefix_reuse(model, stories, check):
    longer = openings(stories, 10, 56)
    first = [prompt[:40] for prompt in longer]
    # Each of these starts with four cached pages, written by prefill and then by decode steps.
    continued = [prompt + reply for prompt, reply in zip(first, greedy(model, first), strict=True)]
    # Each of `longer` shares two of those pages at the same time, and differs inside the third.
    for one, other in zip(continued, longer, strict=True):
        assert one[: 2 * PAGE_TOKENS] == other[: 2 * PAGE_TOKENS]
        assert one[: 3 * PAGE_TOKENS] != other[: 3 * PAGE_TOKENS]
    prompts = continued + longer
    # The cache holds everything, so no page is overwritten before it is reused.
    assert sum(len(ids) + NEW_TOKENS + PAGE_TOKENS for ids in prompts) < model._info["cache_tokens"]
    check(prompts, greedy(model, prompts))


class TestTheCheckRejects:
    """Small faults must fail the check. They show most in the first tokens of a reply."""

    TOKENS = 16

    @pytest.fixture
    def prompts(self, stories):
        return openings(stories, 32, 24)

    def test_another_rope_theta(self, prompts, device, check, tmp_path):
        shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
        rope = {"rope_type": "default", "rope_theta": 15000.0}  # In place of 10,000.
        edit_json(tmp_path / "config.json", rope_parameters=rope)
        replies = greedy(trine.Model.load(tmp_path, device=device), prompts, self.TOKENS)
        with pytest.raises(AssertionError, match="tied"):
            check(prompts, replies)

    def test_a_token_lost_from_the_prompt(self, prompts, model, check):
        replies = greedy(model, [prompt[:8] + prompt[9:] for prompt in prompts], self.TOKENS)
        with pytest.raises(AssertionError, match="tied"):
            check(prompts, replies)

    def test_decode_positions_that_are_off_by_one(self, prompts, model, check):
        replies = greedy(model, prompts, self.TOKENS)
        with pytest.raises(AssertionError, match="tied"):
            check(prompts, replies, skipped_positions=1)


@pytest.fixture(scope="module")
def sample(stories):
    # Flipped roundings move the perplexity of 40 stories by up to 0.13%, in either direction. Twice
    # as many keep that noise well inside the bound.
    return stories[:80]


@pytest.fixture(scope="module")
def oracle_perplexity(oracle, sample):
    total = 0.0
    for story in sample:
        ids = torch.tensor([story])
        total += oracle(ids, labels=ids, use_cache=False).loss.item() * (len(story) - 1)
    return math.exp(total / sum(len(story) - 1 for story in sample))


def test_held_out_perplexity(model, sample, oracle_perplexity, record_property):
    perplexity = math.exp(-np.concatenate(model.score(sample)).mean(dtype=np.float64))
    record_property("perplexity", perplexity)
    record_property("perplexity_of_transformers", oracle_perplexity)
    assert perplexity == pytest.approx(oracle_perplexity, rel=0.002)
