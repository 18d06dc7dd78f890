"""Bad requests, limits, and who may use the server."""

import json
import re
from pathlib import Path

import pytest

import checkpoints
import trine
from servers import HELLO, STORY_MODEL, TEMPLATE, create_app, in_thread, openai, serving
from trine._serve import limits

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
USUAL = {CHAT: {"messages": HELLO, "max_tokens": 1}, TEXT: {"prompt": "Hi", "max_tokens": 1}}
CONTEXT = 2048
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("model"), hidden_size=64)
    return checkpoints.add_tokenizer(folder, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, max_context=CONTEXT) as server:
        yield server


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}
    }


def message(**fields):
    return {"messages": [HELLO[0] | fields]}


REFUSED = [
    # These would change the answer, and are not supported.
    (TEXT, {"suffix": "end"}, "suffix is not supported"),
    (TEXT, {"best_of": 3}, "best_of is not supported, except as 1"),
    (TEXT, {"mirostat": 2}, "mirostat is not supported"),
    (TEXT, {"tools": [TOOL]}, "tools is not supported"),
    (TEXT, {"min_tokens": 5}, "min_tokens is not supported"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities is not supported"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort is not supported"),
    (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (CHAT, {"sanitize_control_tokens": False}, "sanitize_control_tokens is not supported"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt is not supported"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "function"),
    (CHAT, schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (CHAT, message(function_call={"name": "f"}), "function_call"),
    # These are wrong.
    (TEXT, {"prompt": None}, "required"),
    (TEXT, {"prompt": []}, "string or a list of token ids"),
    (TEXT, {"prompt": [1, "a"]}, "string or a list of token ids"),
    (TEXT, {"prompt": [[True]]}, "string or a list of token ids"),
    (TEXT, {"prompt": HELLO}, "string or a list of token ids"),
    (TEXT, {"prompt": [10**30]}, "from 0 to 259"),
    (TEXT, {"prompt": "\ud83d"}, "surrogate"),
    (TEXT, {"temperature": "hot"}, "valid number"),
    (TEXT, {"temperature": -1}, "greater than or equal to 0"),
    (TEXT, {"temperature": float("nan")}, "finite"),
    (TEXT, {"top_p": 1.5}, "less than or equal to 1"),
    (TEXT, {"max_tokens": -1}, "greater than or equal to 0"),
    (TEXT, {"max_tokens": 10**30}, "less than"),
    (TEXT, {"n": 0}, "greater than or equal to 1"),
    (TEXT, {"stop": [1]}, "valid string"),
    (TEXT, {"stream_options": []}, "JSON object"),
    (TEXT, {"logit_bias": {"the": 1}}, "valid integer"),
    (TEXT, {"logit_bias": {"260": 1}}, "260"),
    (TEXT, {"stop_token_ids": [10**30]}, "stop_token_ids"),
    (TEXT, {"repetition_penalty": 1e-40}, "0.001"),
    (TEXT, {"regex": "("}, "regex"),
    (TEXT, {"grammar": "start: nothing"}, "grammar"),
    (CHAT, {"messages": []}, "at least 1"),
    (CHAT, {"messages": "Hello"}, "valid list"),
    (CHAT, message(role="user|>"), "role"),
    (CHAT, message(content=5), "not text"),
    (CHAT, message(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "not JSON"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"tool_choice": "required"}, "tools"),
    (CHAT, {"tool_choice": 5, "tools": [TOOL]}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    (CHAT, {"response_format": {"type": "yaml"}}, "json_object"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    # These are past a limit.
    (TEXT, {"n": limits.SAMPLES + 1}, str(limits.SAMPLES)),
    (TEXT, {"n": 2, "prompt": ["a"] * limits.CHOICES}, str(limits.CHOICES)),
    (TEXT, {"prompt": ["a"] * (limits.CHOICES + 1)}, str(limits.CHOICES)),
    (TEXT, {"stop": ["a"] * (limits.STOPS + 1)}, str(limits.STOPS)),
    (TEXT, {"stop": "a" * (limits.STOP_CHARACTERS + 1)}, str(limits.STOP_CHARACTERS)),
    (TEXT, {"logprobs": limits.ALTERNATIVES + 1}, str(limits.ALTERNATIVES)),
    (TEXT, {"logprobs": 20, "n": 128, "max_tokens": 2000}, str(limits.ENTRIES)),
    (TEXT, {"regex": "a" * (limits.SCHEMA_CHARACTERS + 1)}, str(limits.SCHEMA_CHARACTERS)),
    (CHAT, schema({"title": "a" * limits.SCHEMA_CHARACTERS}), str(limits.SCHEMA_CHARACTERS)),
    (CHAT, {"tools": [TOOL] * 10_000}, str(limits.SCHEMA_CHARACTERS)),
]


@pytest.mark.parametrize(
    ("path", "fields", "cause"), REFUSED, ids=[next(iter(case[1])) for case in REFUSED]
)
def test_a_bad_field_is_a_400_that_names_it(path, fields, cause, server):
    status, error = server.refusal(path, USUAL[path] | fields | {"stream": True})
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == next(iter(fields))
    assert cause in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"n": limits.SAMPLES, "prompt": ["a"] * (limits.CHOICES // limits.SAMPLES)},
        {"stop": ["a" * limits.STOP_CHARACTERS] * limits.STOPS, "logprobs": limits.ALTERNATIVES},
        {"prompt": [5] * (CONTEXT - 1), "max_tokens": 10**6},
        {"prompt": [5] * CONTEXT, "max_tokens": 0, "echo": True, "logprobs": 0},
        {"metadata": {"a": "b" * (limits.BODY_BYTES - 200)}, "store": True, "seed": -(2**63)},
    ],
    ids=["choices", "stops", "context", "scored-context", "body"],
)
def test_a_request_at_the_limits_is_served(fields, server):
    assert server.call(TEXT, USUAL[TEXT] | fields).status == 200


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    stated = re.findall(r"\d[\d,]*\d", manual.partition("## Limits")[2])
    assert {f"{value:,}" for name, value in vars(limits).items() if name.isupper()} <= {*stated}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": [5] * CONTEXT}),
        (TEXT, {"prompt": ["a", "a" * CONTEXT]}),
        (TEXT, {"prompt": "a b " * 3_000_000}),
        (CHAT, message(content="a" * CONTEXT)),
    ],
    ids=["full", "second", "huge", "chat"],
)
def test_a_long_prompt_is_refused_before_the_stream_starts(path, fields, server):
    status, error = server.refusal(path, USUAL[path] | fields | {"stream": True})
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert error["param"] in fields


@pytest.mark.parametrize("path", [CHAT, TEXT, "/tokenize", "/detokenize"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"\xff\xfe{",
        b"[]",
        b"null",
        b"[" * 10**5,
        b'{"n": 1%s}' % (b"0" * 5000),
        b'{"\\ud83d": 1}',
    ],
    ids=["empty", "cut", "bytes", "list", "null", "deep", "digits", "surrogate"],
)
def test_a_body_that_cannot_be_read_is_a_400(path, body, server):
    assert server.refusal(path, body)[0] == 400


@pytest.mark.parametrize("field", ["tools", "chat_template_kwargs", "response_format", "messages"])
@pytest.mark.parametrize("depth", [150, 900])
def test_deep_nesting_is_a_400(field, depth, server):
    fields = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": "DEEP"}}],
        "chat_template_kwargs": {"a": "DEEP"},
        "messages": [HELLO[0] | {"a": "DEEP"}],
    } | schema({"const": "DEEP"})
    body = json.dumps(USUAL[CHAT] | {field: fields[field]})
    assert server.refusal(CHAT, body.replace('"DEEP"', "[" * depth + "]" * depth))[0] == 400


def test_a_grammar_that_fails_later_is_a_400_too(server):
    rules = {f"b{index}": f'b{index} "{index}"' for index in range(3000)}
    lines = [f'start: "x" ({" | ".join(rules.values())})', *(f'{name}: "y"' for name in rules)]
    status, error = server.refusal(TEXT, {"prompt": "Hi", "grammar": "\n".join(lines)})
    assert (status, "could not be followed" in error["message"]) == (400, True)


def test_a_large_body_is_a_413(server):
    # The first is refused by its header, before it is sent.
    assert server.refusal(TEXT, b"", {"content-length": str(limits.BODY_BYTES + 1)})[0] == 413
    assert server.refusal(TEXT, iter([b" " * limits.BODY_BYTES, b" "]))[0] == 413


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/embeddings", {}, 404),
        (CHAT, None, 405),
        ("/tokenize", {"prompt": "a" * 200}, 400),
        ("/detokenize", {"tokens": [260]}, 400),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_errors_have_the_same_shape(path, body, status, server, monkeypatch):
    monkeypatch.setattr(limits, "TOKENS", 100)
    monkeypatch.setattr("trine._text.tokenizer.WINDOW", 100)
    assert server.refusal(path, body)[0] == status


def test_an_image_is_refused_and_not_fetched(server):
    before = server.metrics().get("trine_responses_total:200", 0) + 1
    part = {"type": "image_url", "image_url": {"url": f"{server.url}/health"}}
    status, error = server.refusal(CHAT, message(content=[part]))
    assert (status, error["param"]) == (400, "messages")
    assert "image_url" in error["message"]
    assert server.refusal(CHAT, USUAL[CHAT] | schema({"$ref": f"{server.url}/health"}))[0] == 400
    assert server.metrics()["trine_responses_total:200"] == before


def test_a_model_with_no_template_says_what_to_use():
    with serving(STORY_MODEL) as story, pytest.raises(openai.BadRequestError, match=TEXT):
        story.chat()


def test_a_model_with_no_tokenizer_is_not_served(tmp_path):
    with pytest.raises(ValueError, match="the server needs a tokenizer"):
        create_app(trine.Model.load(checkpoints.write_dense(tmp_path), device="cpu"))


def test_the_key_guards_all_but_health_and_the_page(server):
    app = create_app(server.model, api_key="secret")
    with in_thread(app) as guarded:
        paths = {route.path.replace("{name:path}", "a") for route in app.routes}
        for path in paths - (unguarded := {"/health", "/", "/page.js", "/page.css"}) | {"/none"}:
            for given in ("", "Bearer", "Bearer secre", "Bearer sécret", "Basic secret", "secret"):
                status, error = guarded.refusal(path, headers={"authorization": given})
                assert (status, error["code"]) == (401, "invalid_api_key")
        assert {guarded.call(path).status for path in unguarded} == {200}
        with pytest.raises(openai.AuthenticationError):
            guarded.chat()
        assert guarded.client.with_options(api_key="secret").models.list().data


@pytest.mark.parametrize("key", ["", " ", "secret\n", "sécret"])
def test_a_key_that_no_client_could_send_is_refused(key, server):
    with pytest.raises(ValueError, match="API key"):
        create_app(server.model, api_key=key)


def test_another_site_gets_no_cors_headers_and_cannot_post_a_form(server):
    origin = {"origin": "http://site.test", "access-control-request-method": "POST"}
    for response in (
        server.call("/health", None, origin),
        server.call(TEXT, None, origin, "OPTIONS"),
    ):
        assert not any(name.startswith("access-control") for name in response.headers)
    assert server.refusal(TEXT, USUAL[TEXT], origin | {"content-type": "text/plain"})[0] == 415
