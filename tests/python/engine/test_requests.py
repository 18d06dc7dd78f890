"""Options for each prompt, streams, and the calls for asyncio."""

import asyncio
import inspect
import json
import threading

import pytest

import checkpoints
import gguf_files
import trine
from checkpoints import ASSISTANT, BOS, EOS, USER, encode
from trine import Each
from trine._engine.request import Request

HOT = {"temperature": 1.0, "max_tokens": 8, "ignore_eos": True}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"))
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def model(folder):
    return trine.Model.load(folder, device="cpu", threads=1)


@pytest.fixture
def lengths(monkeypatch):
    """The number of tokens that a request had, each time that it got one."""
    seen, advance = [], Request.advance

    def counted(request, *event):
        seen.append(len(request.token_ids))
        advance(request, *event)

    monkeypatch.setattr(Request, "advance", counted)
    return seen


def test_the_four_calls_have_the_same_options_but_for_n():
    def options(name):
        parameters = list(inspect.signature(getattr(trine.Model, name)).parameters.values())
        return [(parameter.name, parameter.default) for parameter in parameters[2:]]

    assert options("generate") == options("agenerate")
    for name in ("stream", "astream"):
        assert options(name) == [option for option in options("generate") if option != ("n", 1)]


def test_tokenize_and_detokenize(model):
    ids = [BOS, *encode("\n"), USER, *encode("é"), EOS, *encode("\n"), ASSISTANT]
    assert model.tokenize([{"role": "user", "content": "é"}]) == ids
    assert model.detokenize(ids) == "<s>\n<|user|>é</s>\n<|assistant|>"
    assert model.tokenize("é" * 40_000) == [BOS, *encode("é") * 40_000]
    with pytest.raises(ValueError, match="from 0 to 259, got 260"):
        model.detokenize([260])


def test_each_prompt_gets_its_own_options(model):
    own = {"max_tokens": [3, 0, 9], "temperature": [0.0, 1.0, 2.0], "stop": ["a", (), ["b", "c"]]}
    for seed, seeds in [(7, [7, 8, 9]), (Each([4, 4, 2]), [4, 4, 2])]:
        alone = [
            model.generate(["x"], seed=seeds[i], **{name: own[name][i] for name in own})[0]
            for i in range(3)
        ]
        assert model.generate(["x"] * 3, seed=seed, **{n: Each(own[n]) for n in own}) == alone
    assert model.generate([], max_tokens=Each([])) == []


def test_prompts_with_their_own_options_advance_together(model, lengths):
    model.generate(["x"] * 3, max_tokens=Each([3, 2, 3]), ignore_eos=True)
    assert lengths == [0, 0, 0, 1, 1, 1, 2, 2]


def test_a_bad_each_is_refused(model):
    with pytest.raises(ValueError, match="top_k has 1 values for 2 prompts"):
        model.generate(["a", "b"], top_k=Each([1]))
    with pytest.raises(ValueError, match="top_p"):
        model.generate(["a", "b"], top_p=Each([1.0, 2.0]))
    with pytest.raises(TypeError, match="one value a prompt"):
        Each("ab")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "top_k": 20}, {"temperature": 1.0, "top_k": 20}),
        ({"temperature": 0.6, "top_p": 0.9, "num_beams": 2}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.0}),
        ({"temperature": "hot", "top_k": -1, "top_p": 0}, {}),
    ],
    ids=str,
)
def test_sampling_defaults(saved, expected, folder):
    (folder / "generation_config.json").write_text(json.dumps(saved))
    assert trine.Model.load(folder, device="cpu").sampling_defaults == expected


def test_sampling_defaults_of_a_gguf_file(folder, tmp_path):
    keys = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    path = gguf_files.convert(folder, tmp_path / "model.gguf", keys=keys).path
    assert trine.Model.load(path).sampling_defaults == {"temperature": 0.5, "top_k": 20}


def test_a_stream_has_its_completion_once_it_ends(model):
    stream, closed = (model.stream("xy", seed=1, **HOT) for _ in range(2))
    closed.close()
    assert stream.completion is None
    assert "".join(stream) == stream.completion.text
    assert [stream.completion] == model.generate(["xy"], seed=1, **HOT)
    assert stream.completion.prompt_tokens == 3
    assert (list(closed), closed.completion) == ([], None)


def test_many_tasks_get_the_results_of_generate_from_a_few_threads(model):
    threads = []

    async def ask(seed):
        if seed % 2:
            return (await model.agenerate(["x"], seed=seed, **HOT))[0]
        stream = model.astream("x", seed=seed, **HOT)
        assert "".join([text async for text in stream]) == stream.completion.text
        threads.append(threading.active_count())
        return stream.completion

    async def main():
        assert await model.agenerate([]) == []
        return await asyncio.gather(*map(ask, range(200)))

    before = threading.active_count()
    assert asyncio.run(main()) == model.generate(["x"] * 200, seed=0, **HOT)
    assert max(threads) <= before + 34  # asyncio's executor has at most 32.


@pytest.mark.parametrize("how", ["agenerate", "reading", "elsewhere", "aclose", "dropped"])
def test_a_cancelled_request_leaves_the_batch(how, folder, lengths):
    model, kept = trine.Model.load(folder, device="cpu", threads=1, max_batch=1), []

    async def ask():
        if how == "agenerate":
            await model.agenerate(["x", "y"], **ENDLESS)
        stream = model.astream("x", temperature=1.0, **ENDLESS)
        if how != "dropped":
            kept.append(stream)
        async for _ in stream:
            if how == "elsewhere":
                await asyncio.Event().wait()
            elif how == "aclose":
                await stream.aclose()
            elif how == "dropped":
                return

    async def main():
        task = asyncio.create_task(ask())
        while len(lengths) < 20 and not task.done():
            await asyncio.sleep(0.001)
        if how not in ("aclose", "dropped"):
            task.cancel()
        await asyncio.wait([task])
        # The batch has one place, so this would wait for all of the other request's tokens.
        await model.agenerate(["z"], max_tokens=1)

    asyncio.run(main())
    assert max(lengths) < 3000
    assert all(stream.completion is None for stream in kept)


def test_errors_reach_the_task_and_the_model_goes_on(model, monkeypatch):
    async def main():
        with pytest.raises(ValueError, match="top_p"):
            await anext(model.astream("x", top_p=2.0))
        with monkeypatch.context() as patch:
            patch.setattr(Request, "advance", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await model.agenerate(["x"])
            with pytest.raises(ZeroDivisionError):
                await anext(model.astream("x"))
        return await model.agenerate(["x"], max_tokens=2)

    assert asyncio.run(main()) == model.generate(["x"], max_tokens=2)


def test_closing_a_stream_from_another_thread_ends_its_reader(model):
    stream = model.stream("a", logit_bias={BOS: 100}, **ENDLESS)  # It has no text to yield.
    reader = threading.Thread(target=list, args=[stream], daemon=True)
    reader.start()
    reader.join(0.05)
    stream.close()
    reader.join(10)
    assert (reader.is_alive(), stream.completion) == (False, None)


def test_a_stream_whose_first_reader_is_cancelled_does_not_end_as_if_complete(model):
    async def main():
        stream, has_read = model.astream("a", regex="a{4000}", **ENDLESS), asyncio.Event()

        async def read_once():
            await anext(stream)
            has_read.set()
            await asyncio.sleep(60)

        first = asyncio.create_task(read_once())
        await has_read.wait()
        first.cancel()
        return [text async for text in stream]

    with pytest.raises(RuntimeError, match="cancelled"):
        asyncio.run(main())
