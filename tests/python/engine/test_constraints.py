"""Constrained output. The weights are random, so only the masks can make an answer valid."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

import checkpoints
import gguf_files
import trine
import vocabularies
from checkpoints import EOS
from trine import Each

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "Fähre 😀"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "enrol", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait", "parameters": {"properties": {}}}},
]
HELLO = [{"role": "user", "content": "Hello"}]
HOT = {"temperature": 1.0, "seed": 0, "max_tokens": 900, "logit_bias": {EOS: 3}}
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"]


def assert_valid(record):
    assert list(record) == ["name", "age", "pets"]
    assert (len(record["name"]) <= 6, record["age"] in range(3, 121)) == (True, True)
    assert (len(record["pets"]) <= 2, {*record["pets"]} <= {"cat", "Fähre 😀"}) == (True, True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"), vocab_size=270)
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def cpu_model(folder):
    return trine.Model.load(folder, device="cpu")


@pytest.fixture
def model(folder, device, _overlap):
    return trine.Model.load(folder, device=device, dtype="f32")


def test_every_sample_matches_its_schema(model, device):
    samples = 5 if device == "cpu" else 70  # The GPU adjusts a large batch in parts.
    for result in model.generate(["a", "b"], json_schema=SCHEMA, n=samples, **HOT):
        assert result.finish_reason == "stop"
        assert_valid(json.loads(result.text))


def test_each_request_of_a_batch_has_its_own_constraint(model):
    lark, gbnf = 'start: "(" start ")" | "x"', 'root ::= ("yes" | "no") " " [0-9]'
    results = model.generate(
        ["a"] * 6,
        json_schema=Each([json.dumps(SCHEMA), *[None] * 5]),
        regex=Each([None, r"\d{3}/[a-c]+", "", None, None, None]),
        grammar=Each([None, None, None, lark, gbnf, None]),
        **HOT,
    )
    assert_valid(json.loads(results[0].text))
    patterns = ["[0-9]{3}/[a-c]+", "", r"\(*x\)*", "(yes|no) [0-9]"]
    for pattern, result in zip(patterns, results[1:], strict=False):
        assert re.fullmatch(pattern, result.text)
    assert results[3].text.count("(") == results[3].text.count(")")
    (free,) = model.generate(["a"], **HOT | {"seed": 5, "max_tokens": 20})
    assert results[5].token_ids[:20] == free.token_ids


def test_greedy_takes_the_likeliest_allowed_token(model, folder):
    prompt, digits = [1, 2, 3], checkpoints.encode("0123456789")
    (result,) = model.generate([prompt], regex="[0-9]{12}", logprobs=1)
    logits = checkpoints.oracle_logits(checkpoints.load_oracle(folder), [prompt + result.token_ids])
    checkpoints.assert_likeliest(logits[0, 2:-1][:, digits], list(map(int, result.text)))
    assert [*result.top_logprobs[0]] == [logits[0, 2].argmax()]


def test_how_a_constrained_answer_ends(model):
    def end(pattern, **options):
        (result,) = model.generate(["a"], regex=pattern, **options)
        return result.text, len(result.token_ids), result.finish_reason

    assert end("abc", max_tokens=3) == ("abc", 3, "stop")
    assert end("abc", max_tokens=2) == ("ab", 2, "length")
    assert end("abc", stop="c") == ("ab", 3, "stop")
    for ignore_eos in (False, True):
        assert end("ab+", logit_bias={EOS: 100}, ignore_eos=ignore_eos) == ("ab", 2, "stop")
    assert end("ab", logit_bias={checkpoints.encode("b")[0]: -np.inf}) == ("a", 1, "error")


def test_streams_threads_and_tasks_give_what_a_batch_does(model):
    options = HOT | {"json_schema": SCHEMA}
    seeded = [options | {"seed": seed} for seed in range(10)]
    expected = [result.text for result in model.generate(["a"], n=10, **options)]

    unread = model.stream("a", **options)
    first = next(unread)
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(lambda own: "".join(model.stream("a", **own)), seeded)) == expected
    assert first + "".join(unread) == expected[0]

    async def gathered():
        return await asyncio.gather(*(model.agenerate(["a"], **own) for own in seeded))

    assert [result.text for (result,) in asyncio.run(gathered())] == expected


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_other_tokenizers(kind, tmp_path):
    keys = vocabularies.byte_level_keys("llama-bpe")
    if kind == "sentencepiece":
        keys = vocabularies.sentencepiece(True)[1]
    checkpoints.write_dense(tmp_path / "hf", vocab_size=len(keys["tokenizer.ggml.tokens"]))
    gguf_files.convert(tmp_path / "hf", tmp_path / "model.gguf", keys=keys)
    model = trine.Model.load(tmp_path / "model.gguf", device="cpu")
    for result in model.generate(["The ferry"], json_schema=SCHEMA, n=8, **HOT):
        assert_valid(json.loads(result.text))
    for text in ("the ferry is late", " the ferry  is"):
        assert model.generate(["The"], regex=text)[0].text == text


def test_fixed_text_is_written_as_it_is_whatever_the_tokenizer_would_make_of_it(tmp_path):
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.normalizer = tokenizers.normalizers.NFKC()
    folder = checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path), tokenizer)
    model = trine.Model.load(folder, device="cpu")
    for text in ("<s> a", "a</s>b", "e\u0301 \u00bd"):
        assert json.loads(model.generate(["a"], json_schema={"const": text})[0].text) == text
        assert model.generate(["a"], regex=text)[0].text == text
        assert model.generate(["a"], grammar=f'root ::= "{text}"')[0].text == text


@pytest.fixture(scope="module", params=["tags as text", "tags as tokens"])
def caller(request, tmp_path_factory):
    tokenizer = checkpoints.byte_tokenizer()
    if request.param == "tags as tokens":
        tokenizer.add_special_tokens(TAGS[::2])
        tokenizer.add_tokens(TAGS[1::2])
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("caller"), vocab_size=266)
    return trine.Model.load(checkpoints.add_tokenizer(folder, tokenizer), device="cpu")


@pytest.mark.parametrize("tags", ["<tool_call>", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", ""])
def test_a_forced_call_matches_its_tools_schema(tags, caller):
    options = HOT | {"tools": TOOLS, "chat_template": "{{ tools | tojson }}" + tags, "n": 8}
    required = caller.generate([HELLO], tool_choice="required", **options)
    named = caller.generate([HELLO], tool_choice=TOOLS[0], **options)
    for result in required + named:
        assert (result.text, result.finish_reason, bool(result.tool_calls)) == ("", "stop", True)
        for call in result.tool_calls:
            if call.name == "wait":
                assert call.arguments == {}
            else:
                assert_valid(call.arguments)
    assert {call.name for result in required for call in result.tool_calls} == {"enrol", "wait"}
    assert [[call.name for call in result.tool_calls] for result in named] == [["enrol"]] * 8


@pytest.mark.parametrize(
    "form",
    [
        'So <tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>',
        '[TOOL_CALLS][{"name": "%s", "arguments": %s}]',
        "So[TOOL_CALLS]%s[ARGS]%s",
        '\n{"name": "%s", "parameters": %s}',
    ],
)
def test_a_strict_tool_binds_its_calls_and_leaves_text_free(form, caller):
    tools = [{"name": name, "parameters": SCHEMA, "strict": name == "a"} for name in "ab"]
    options = {"tools": tools, "chat_template": "{{ tools | tojson }}" + form}
    (group,) = caller._preparer.prepare([HELLO], options)

    def is_allowed(answer):
        matcher = group.grammar.new_matcher()
        return matcher.consume_tokens(caller.tokenize(answer)[1:]) and matcher.is_accepting()

    right, wrong = (json.dumps({"name": "Al", "age": age, "pets": []}) for age in (3, 2))
    assert all(map(is_allowed, ["", " Hi,\n<tool {é} [TOOL", form % ("a", right)]))
    assert is_allowed(form % ("b", wrong))
    assert not any(map(is_allowed, [form % ("a", wrong), form % ("c", right)]))


def test_the_server_can_allow_only_one_forced_call(caller):
    options = {"tools": TOOLS[1:], "chat_template": "{{ tools | tojson }}<tool_call>"}
    options |= {"tool_choice": "required", "logit_bias": {EOS: -50}, "max_tokens": 130}
    for is_parallel in (False, True):
        with caller._start([HELLO], options | {"parallel_tool_calls": is_parallel}) as job:
            (result,) = job.completions()
        assert (len(result.tool_calls) > 1, result.finish_reason == "length") == (is_parallel,) * 2


def test_with_tools_and_a_schema_the_answer_is_a_call_or_matches(caller):
    template = "{{ tools | tojson }}<tool_call>"
    options = HOT | {"temperature": 5.0, "logit_bias": {EOS: 30}, "n": 12}
    results = caller.generate([HELLO], tools=TOOLS, chat_template=template, regex="no", **options)
    assert {(result.text, bool(result.tool_calls)) for result in results} == {
        ("no", False),
        ("", True),
    }


def test_a_constraint_starts_after_the_reasoning(tmp_path):
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    script = [
        *checkpoints.encode("?"),
        260,
        *checkpoints.encode("hm"),
        261,
        *checkpoints.encode("x"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "VOCAB", 262)
        checkpoints.write_scripted(tmp_path, script)
    model = trine.Model.load(checkpoints.add_tokenizer(tmp_path, tokenizer), device="cpu")
    for result in model.generate(["?", "<think>"], regex="yes", split_reasoning=True):
        assert (result.reasoning, result.text) == ("hm", "yes")
    assert model.generate(["?"], regex="yes")[0].text == "yes"
    strict = {"tools": [{"name": "f", "strict": True}], "chat_template": "{{ tools }}?"}
    assert model.generate([HELLO], max_tokens=5, **strict)[0].text == "<think>hm</think>x"


def test_reasoning_whose_end_is_plain_text(tmp_path):
    tokenizer = checkpoints.byte_tokenizer()
    checkpoints.write_scripted(tmp_path, checkpoints.encode(" a</think>x"))
    model = trine.Model.load(checkpoints.add_tokenizer(tmp_path, tokenizer), device="cpu")
    (result,) = model.generate(["<think> "], regex="yes", split_reasoning=True)
    assert (result.reasoning, result.text) == ("a", "yes")


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": UNIQUE}, "json_schema cannot be enforced.*uniqueItems"),
        ({"json_schema": UNIQUE | {"x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "format": "shoe"}}, "format: shoe"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": {"const": {1}}}, "json_schema is not valid JSON"),
        ({"json_schema": "[]"}, "json_schema must be a JSON object"),
        ({"json_schema": "[" * 100_000}, "json_schema is not valid JSON"),
        ({"json_schema": {"enum": ["a" * 1000] * 10**6}}, "json_schema is past the limit"),
        ({"json_schema": 3}, "json_schema must be a dict"),
        ({"regex": "(?=a)b"}, "regex cannot be enforced.*look-ahead"),
        ({"regex": re.compile("a")}, "regex must be a string"),
        ({"regex": "a" * (1 << 21)}, "regex is past the limit"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced.*missing"),
        ({"grammar": "hello"}, "grammar is neither Lark nor GBNF"),
        ({"regex": "a", "grammar": 'start: "a"'}, "regex and grammar cannot be used together"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "enrol"}, "tool_choice must be"),
        ({"tools": TOOLS[1:], "tool_choice": TOOLS[0]}, "'enrol', which is not among the tools"),
        (
            {
                "tools": [{"name": "f", "parameters": {"properties": {"a": UNIQUE}}}],
                "tool_choice": "required",
                "chat_template": "{{ tools | tojson }}",
            },
            "tools cannot be enforced.*uniqueItems",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(options, cause, cpu_model):
    with pytest.raises((TypeError, ValueError), match=cause):
        cpu_model.generate([HELLO], **options)
