"""/v1/completions and the smaller routes, with the story model and OpenAI's client."""

import asyncio
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import checkpoints
import torch
from servers import STORY_MODEL, openai, serving

OPENING = "Once upon a time"
TOKENIZER = tokenizers.Tokenizer.from_file(str(STORY_MODEL / "tokenizer.json"))
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def story():
    with serving(STORY_MODEL, name="tales/story") as server:
        yield server


@pytest.fixture(scope="module")
def dense_folder(tmp_path_factory):
    return checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path_factory.mktemp("dense")))


@pytest.fixture(scope="module")
def dense(dense_folder):
    with serving(dense_folder, dtype="f32") as server:
        yield server


def joined(chunks):
    """A stream's choices as whole ones. Each must finish once, in its last chunk."""
    choices = {}
    for choice in (choice.model_dump() for chunk in chunks for choice in chunk.choices):
        if (whole := choices.setdefault(choice["index"], choice)) is not choice:
            assert whole["finish_reason"] is None
            whole["text"] += choice["text"]
            whole["finish_reason"] = choice["finish_reason"]
            for name, values in (choice["logprobs"] or {}).items():
                whole["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def both_ways(server, prompt, **fields):
    answer = server.complete(prompt, **fields)
    streamed = joined(server.complete(prompt, stream=True, **fields))
    assert streamed == [choice.model_dump() for choice in answer.choices]
    return answer


def test_a_completion_is_the_librarys(story):
    answer = both_ways(story, OPENING, temperature=0)
    (expected,) = story.model.generate([OPENING], max_tokens=16)
    assert (answer.object, answer.model) == ("text_completion", "tales/story")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected.text, "length")
    prompt = len(TOKENIZER.encode(OPENING).ids)
    usage = answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens
    assert usage == (prompt, 16, prompt + 16)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"temperature": None, "stop": None, "n": None, "suffix": None}, {}),
        ({"temperature": 2, "top_p": 0.5}, {"temperature": 2.0, "top_p": 0.5}),
        ({"top_k": 2}, {"top_k": 2}),
        ({"top_k": -1, "stop": "", "user": "a", "best_of": 1}, {}),
        ({"top_p": 0}, {"top_k": 1}),
        ({"min_p": 0.5}, {"min_p": 0.5}),
        ({"presence_penalty": -2}, {"presence_penalty": -2.0}),
        ({"frequency_penalty": -2}, {"frequency_penalty": -2.0}),
        ({"repetition_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"logit_bias": {"300": 100}}, {"logit_bias": {300: 100.0}}),
        ({"stop_token_ids": list(range(2, 300))}, {"stop_token_ids": list(range(2, 300))}),
        ({"stop": " a"}, {"stop": " a"}),
        ({"regex": "[a-z ]{30}"}, {"regex": "[a-z ]{30}"}),
        ({"grammar": 'start: " yes" | " no"'}, {"grammar": 'start: " yes" | " no"'}),
    ],
    ids=lambda value: "-".join(value),
)
def test_fields_reach_the_engine_and_the_temperature_is_1(fields, options, story):
    answer = story.complete(OPENING, max_tokens=40, seed=5, extra_body=fields)
    usual = {"max_tokens": 40, "seed": 5, "temperature": 1.0}
    expected, plain = (story.model.generate([OPENING], **usual | own)[0] for own in (options, {}))
    assert answer.choices[0].text == expected.text
    assert (expected.text == plain.text) == (not options)


def test_the_models_own_sampling_settings_are_the_defaults(tmp_path):
    folder = checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path))
    checkpoints.edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    with serving(folder) as server:
        (greedy,) = server.model.generate([OPENING], max_tokens=16)
        assert server.complete(OPENING).choices[0].text == greedy.text
        assert server.complete(OPENING, extra_body={"top_k": 0}).choices[0].text != greedy.text


@pytest.mark.parametrize("as_ids", [False, True])
def test_samples_are_numbered_by_prompt_and_a_prompt_counts_once(as_ids, story):
    texts = [OPENING, "The little dog ran to"]
    ids = [TOKENIZER.encode(text).ids for text in texts]
    answer = both_ways(story, ids if as_ids else texts, n=3, seed=7, max_tokens=12)
    assert [choice.index for choice in answer.choices] == list(range(6))
    for index, choice in enumerate(answer.choices):
        options = {"seed": 7 + index, "temperature": 1.0, "max_tokens": 12}
        assert choice.text == story.model.generate([texts[index // 3]], **options)[0].text
    assert len({choice.text for choice in answer.choices}) == 6
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 72)


def test_a_flat_list_of_ids_is_one_prompt(story):
    by_ids, by_text = (
        story.complete(prompt, temperature=0) for prompt in (TOKENIZER.encode(OPENING).ids, OPENING)
    )
    assert by_ids.choices == by_text.choices


@pytest.mark.parametrize("include_usage", [False, True])
def test_usage_is_one_last_chunk_and_only_on_request(include_usage, story):
    body = {"prompt": OPENING, "stream": True, "stream_options": {"include_usage": include_usage}}
    response = story.call("/v1/completions", body | {"temperature": 0})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 16)
    assert all(len(chunk["choices"]) == 1 for chunk in chunks)
    assert {chunk.get("usage", "absent") for chunk in chunks} == {
        None if include_usage else "absent"
    }


def test_cached_tokens_are_reported(story):
    prompt = list(range(100, 140))
    first, second = (story.complete(prompt, max_tokens=1).usage for _ in range(2))
    *_, streamed = story.complete(prompt, max_tokens=1, n=2, **USAGE)
    cached = [
        usage.prompt_tokens_details.cached_tokens for usage in (first, second, streamed.usage)
    ]
    assert cached == [0, 32, 32]


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echoed_log_probabilities_are_transformers(max_tokens, dense, dense_folder):
    prompts = [checkpoints.encode(text) for text in ("A short text", "Grüße")]
    fields = {"echo": True, "logprobs": 3, "max_tokens": max_tokens, "temperature": 0}
    answer = both_ways(dense, prompts, **fields)
    oracle = checkpoints.load_oracle(dense_folder)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        (new,) = dense.model.generate([prompt], max_tokens=max_tokens)
        ids, scores = prompt + new.token_ids, choice.logprobs
        assert choice.text == checkpoints.byte_tokenizer().decode(prompt) + new.text
        assert len(scores.tokens) == len(scores.text_offset) == len(prompt) + max_tokens
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        expected = torch.tensor(checkpoints.oracle_logits(oracle, [ids])[0, :-1]).log_softmax(-1)
        own = expected[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose(scores.token_logprobs[1:], own, atol=1e-3)
        best = [list(top.values())[:3] for top in scores.top_logprobs[1:]]
        np.testing.assert_allclose(best, expected.topk(3).values, atol=1e-3)
        rows = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        assert all(top[token] == logprob for token, logprob, top in list(rows)[1:])
    assert answer.choices[1].logprobs.tokens[:4] == ["G", "r", r"bytes:\xc3", r"bytes:\xbc"]


def test_offsets_point_at_each_token_in_the_text(story):
    (choice,) = both_ways(story, OPENING, echo=True, logprobs=0, temperature=0).choices
    start, *rest = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert start == ("<s>", 0)
    assert "".join(token for token, _ in rest) == choice.text
    assert all(choice.text.startswith(token, offset) for token, offset in rest)


def test_a_scoring_client_always_gets_the_one_new_token_that_it_drops(story):
    prompt, end = TOKENIZER.encode(OPENING).ids, TOKENIZER.token_to_id("</s>")
    answer = story.complete(prompt, echo=True, logprobs=1, max_tokens=1, logit_bias={end: 100})
    assert answer.choices[0].logprobs.tokens[len(prompt) :] == ["</s>"]


def test_log_probabilities_end_where_a_stop_string_begins(story):
    fields = {"temperature": 0, "logprobs": 1, "max_tokens": 12}
    tokens = story.complete(OPENING, **fields).choices[0].logprobs.tokens
    cut = next(place for place in range(3, 9) if len(tokens[place]) > 2)
    for stop, count in [
        ("".join(tokens[cut : cut + 3]), cut),
        ("".join(tokens[cut : cut + 3])[1:], cut + 1),  # A part of that token is in the text.
        ("".join(tokens[cut:]) + "?", len(tokens)),  # It is held back, and never matches.
    ]:
        (choice,) = both_ways(story, OPENING, stop=[stop], **fields).choices
        assert choice.text == "".join(tokens).partition(stop)[0]
        assert choice.logprobs.tokens == tokens[:count]
        assert choice.finish_reason == ("length" if count == len(tokens) else "stop")


def test_asynchronous_clients_share_the_batch(story):
    prompts = [f"{OPENING}, {count} cats" for count in range(24)]

    async def read(client, prompt):
        chunks = await client.completions.create(
            model="", prompt=prompt, temperature=0, stream=True
        )
        return "".join([chunk.choices[0].text async for chunk in chunks])

    async def read_all():
        async with openai.AsyncOpenAI(base_url=story.client.base_url, api_key="none") as client:
            return await asyncio.gather(*(read(client, prompt) for prompt in prompts))

    expected = story.model.generate(prompts, max_tokens=16)
    assert asyncio.run(read_all()) == [completion.text for completion in expected]


def test_the_model_is_listed(story):
    (card,) = story.client.models.list()
    assert (card.id, card.object, card.max_model_len) == ("tales/story", "model", 512)
    assert story.client.models.retrieve("tales/story") == card
    with pytest.raises(openai.NotFoundError, match="tales/story"):
        story.client.models.retrieve("another")


@pytest.mark.parametrize("special", [True, False])
def test_text_goes_to_tokens_and_back(special, story):
    text = "Grüße, " * 200  # It need not fit the context.
    found = json.loads(
        story.call("/tokenize", {"prompt": text, "add_special_tokens": special}).text
    )
    assert found["tokens"] == TOKENIZER.encode(text, add_special_tokens=special).ids
    assert found["count"] == len(found["tokens"]) > found["max_model_len"]
    back = json.loads(story.call("/detokenize", {"tokens": found["tokens"]}).text)
    assert back == {"prompt": "<s>" * special + text}


def test_metrics_count_what_was_served(story):
    before = story.metrics()
    story.complete(list(range(200, 220)), temperature=0, max_tokens=3, n=2)
    list(story.complete(list(range(200, 220)), temperature=0, max_tokens=3, stream=True))
    story.call("/v1/completions", {})
    after = story.metrics()
    expected = {
        "trine_prompt_tokens_total": 40,
        "trine_cached_tokens_total": 16,
        "trine_completion_tokens_total": 9,
        "trine_choices_total:length": 3,
        "trine_responses_total:400": 1,
        "trine_time_to_first_token_seconds_count": 2,
        "trine_request_duration_seconds_count": 2,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["trine_cache_pages"] == after["trine_cache_pages_free"] > 0
    manual = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    assert {*re.findall(r"# TYPE (trine_\w+) ", story.call("/metrics").text)} >= {
        *re.findall(r"`(trine_\w+)`", manual)
    }
