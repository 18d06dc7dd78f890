"""Clients that leave, lag or crowd in. Steps run only when a test allows them, so none is timed."""

import json

import pytest

import checkpoints
from servers import Steps, openai, serving, wait_until
from trine._serve import limits

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model says "ab" for ever."""
    folder = checkpoints.write_scripted(tmp_path_factory.mktemp("model"), checkpoints.encode("aba"))
    return checkpoints.add_tokenizer(folder)


@pytest.fixture
def server(folder):
    with serving(folder, max_batch=2) as server:
        yield server


def load(server):
    """The choices that run and that wait, and the pages that they hold."""
    metrics = server.metrics()
    pages = metrics["trine_cache_pages"] - metrics["trine_cache_pages_free"]
    return metrics["trine_choices_running"], metrics["trine_choices_waiting"], pages


def queue(server, body):
    before = sum(load(server)[:2])
    connection = server.begin(TEXT, body)
    wait_until(lambda: sum(load(server)[:2]) > before)
    return connection


def hang_up(server, connection):
    connection.close()
    wait_until(lambda: server.metrics().get("trine_choices_total:cancelled"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decoding"])
def test_a_client_that_leaves_frees_its_pages_within_two_steps(stage, stream, server):
    others = 2 if stage == "queued" else 1
    prompt = "a" * (3000 if stage == "prefill" else 20)
    with Steps() as steps:
        staying = [queue(server, ENDLESS) for _ in range(others)]
        steps.run(2)
        leaving = queue(server, ENDLESS | {"prompt": prompt, "stream": stream})
        steps.run(1 if stage == "prefill" else 6)
        running, waiting, pages = load(server)
        assert (running, waiting, pages > others) == (2, stage == "queued", stage != "queued")
        hang_up(server, leaving)
        steps.run(2)
        assert load(server) == (others, 0, others)
        assert (server.metrics()["trine_completion_tokens_total"] > 0) == (stage == "decoding")
        for connection in staying:
            connection.close()


def test_the_last_client_to_leave_frees_its_pages_too(server):
    with Steps() as steps:
        leaving = queue(server, ENDLESS | {"n": 3})
        steps.run(3)
        assert load(server)[2] > 0
        hang_up(server, leaving)
    wait_until(lambda: load(server) == (0, 0, 0))


def test_a_client_that_leaves_during_its_upload_is_no_failure(server, caplog):
    server.begin(TEXT, b"{", {"content-length": "100"}).close()
    wait_until(lambda: server.metrics().get("trine_responses_total:400"))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_slow_reader_holds_up_nobody_and_gets_what_has_gathered_in_one_event(server):
    slow = queue(server, ENDLESS | {"stream": True, "max_tokens": 2000, "logprobs": 20})
    wait_until(lambda: load(server) == (0, 0, 0))
    assert server.complete("a", max_tokens=3, temperature=0).choices[0].text == "bab"
    assert server.metrics()["trine_completion_tokens_total"] == 3  # The other is still being sent.
    events = slow.getresponse().read().split(b"\n\n")[:-2]
    texts = [json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events]
    assert "".join(texts) == "ba" * 1000
    assert len(texts) < 1000


def test_a_full_queue_is_a_429_and_health_still_answers(server):
    crowd = ENDLESS | {"n": limits.SAMPLES, "prompt": ["a"] * (limits.CHOICES // limits.SAMPLES)}
    with Steps() as steps:
        # More connections than a pool of threads would have.
        connections = [queue(server, crowd | {"prompt": "a", "n": 32}) for _ in range(64)]
        connections.append(queue(server, crowd))
        steps.run()
        assert sum(load(server)[:2]) == limits.QUEUE
        with pytest.raises(openai.RateLimitError, match=str(limits.QUEUE)) as error:
            server.complete("a")
        assert error.value.response.headers["retry-after"] == "1"
        assert server.call("/health").status == 200
        for connection in connections:
            connection.close()
    wait_until(lambda: load(server) == (0, 0, 0))
    assert server.complete("a", max_tokens=1, temperature=0).choices[0].text == "b"


def test_a_request_that_fails_in_the_engine_fails_alone(tmp_path):
    folder = checkpoints.write_scripted(tmp_path, checkpoints.encode("aba"))
    embedding = checkpoints.read_tensors(folder)["model.embed_tokens.weight"]
    embedding[checkpoints.encode("!")] = float("nan")
    checkpoints.edit_tensors(folder, {"model.embed_tokens.weight": embedding})
    with serving(checkpoints.add_tokenizer(folder)) as server:
        with Steps():
            good = queue(server, ENDLESS | {"max_tokens": 4})
            bad = queue(server, ENDLESS | {"prompt": ["a", "!"], "max_tokens": 4})
            streamed = server.complete("!", stream=True)
        assert json.load(good.getresponse())["choices"][0]["text"] == "baba"
        response = bad.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (500, "server_error")
        with pytest.raises(openai.APIError, match="NaN"):
            list(streamed)
