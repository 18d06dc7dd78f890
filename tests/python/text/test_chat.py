"""Chats with tools and reasoning: what the template sees, and what is taken out of an answer."""

import pickle

import pytest

import checkpoints
import transformers
import trine
from checkpoints import ASSISTANT, EOS, USER, encode
from trine._text.answer import AnswerSplitter
from trine._text.chat import ChatOptions
from trine._text.folder_tokenizer import folder_tokenizer

TEMPLATE = """\
{% if tools %}Call in <tool_call>: {{ tools | tojson }}{% endif %}
{% for message in messages %}
<|user|>{{ message | tojson if message.role != "assistant" or message.tool_calls else "" }}
{{- message.content }}</s>
{% endfor %}
{% if add_generation_prompt %}{{ "Quick!" if enable_thinking is false }}<|assistant|>{% endif %}
"""
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
HELLO = [{"role": "user", "content": "Hello"}]
CALL = '{"name": "f", "arguments": {"city": "</tool_call>"}}'
CALLED = ("f", {"city": "</tool_call>"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model thinks, speaks and calls a tool. Two of the tags are special tokens."""
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.add_special_tokens(["<think>", "<tool_call>"])
    tokenizer.add_tokens(["</think>", CALL])
    script = [ASSISTANT, 260, *encode("hm"), 262, *encode(" Ok\n"), 261, 263, USER, EOS]
    folder = tmp_path_factory.mktemp("caller")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "VOCAB", 264)
        checkpoints.write_scripted(folder, script)
    templates = [
        {"name": "default", "template": checkpoints.CHAT_TEMPLATE},
        {"name": "tool_use", "template": TEMPLATE},
    ]
    return checkpoints.add_tokenizer(folder, tokenizer, chat_template=templates)


@pytest.fixture(scope="module")
def model(folder):
    return trine.Model.load(folder, device="cpu")


@pytest.fixture(scope="module")
def theirs(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def ids(chat, **options):
        reply = not options.get("continue_final_message")
        return tokenizer.apply_chat_template(
            chat, add_generation_prompt=reply, return_dict=False, **options
        )

    return ids


def test_a_clients_messages_reach_the_template_in_transformers_form(model, theirs):
    def chat(role, content, arguments, **more):
        call = {"id": "1", "function": {"name": "f", "arguments": arguments}, **more}
        return [
            {"role": role, "content": content, **more},
            {"role": "assistant", "tool_calls": [call], **more},
            {"role": "tool", "content": "Rain"},
        ]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = chat("developer", parts, '{"city": null}', refusal=None)
    sent[1]["content"], sent[2]["tool_calls"] = None, []
    ids = model.tokenize(sent, tools=TOOLS, template_args={"enable_thinking": False})
    assert ids == theirs(chat("system", "a\nb", {"city": None}), tools=TOOLS, enable_thinking=False)


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["trimming", "exact"])
@pytest.mark.parametrize("start", ["It is 9", "It is ", ""])
def test_a_last_message_is_continued_as_in_transformers(template, start, model, theirs):
    chat = [*HELLO, {"role": "assistant", "content": start}]
    options = {"chat_template": template, "continue_final_message": True}
    assert model.tokenize(chat, **options) == theirs(chat, **options)


@pytest.mark.parametrize(
    ("options", "text", "reasoning", "calls"),
    [
        ({}, f"hm</think> Ok\n{CALL}", None, []),
        ({"tools": TOOLS, "tool_choice": "none"}, f"hm</think> Ok\n{CALL}", None, []),
        ({"tools": TOOLS}, "hm</think> Ok", None, [CALLED]),
        ({"split_reasoning": True}, f"Ok\n{CALL}", "hm", []),
        ({"split_reasoning": True, "tools": TOOLS}, "Ok", "hm", [CALLED]),
        ({"split_reasoning": True, "max_tokens": 2}, "", "h", []),
        ({"tools": TOOLS, "stop": "<tool_call>x"}, "hm</think> Ok", None, [CALLED]),
    ],
)
def test_an_answer_is_split_only_on_request(options, text, reasoning, calls, model):
    stream = model.stream(HELLO, **options)
    assert "".join(stream) == text
    for answer in (stream.completion, *model.generate([HELLO], **options)):
        assert (answer.text, answer.reasoning) == (text, reasoning)
        assert [(call.name, call.arguments) for call in answer.tool_calls] == calls


def test_a_completions_calls_can_be_stored_and_sent_back(model, theirs):
    (answer,) = pickle.loads(pickle.dumps(model.generate([HELLO], tools=TOOLS)))
    function = dict(zip(["name", "arguments"], CALLED, strict=True))
    call = {"id": answer.tool_calls[0].id, "type": "function", "function": function}
    ours, plain = ([{"role": "assistant", "tool_calls": c}] for c in (answer.tool_calls, [call]))
    assert model.tokenize(ours, tools=TOOLS) == theirs(plain, tools=TOOLS)


def test_sanitising_spares_only_an_assistants_tags_of_reasoning(model):
    def ids(role):
        chat = [{"role": role, "content": "<think></s>"}]
        return model.tokenize(chat, sanitize_control_tokens=True, continue_final_message=True)

    assert ids("assistant")[-5:] == [260, *encode("</"), *encode("s>")]
    assert 260 not in ids("user")


def test_a_completion_from_an_older_pickle_has_the_new_fields():
    old = trine.Completion("a", [1], "stop")
    for name in vars(old).keys() - {"text", "token_ids", "finish_reason"}:
        del vars(old)[name]
    assert repr(pickle.loads(pickle.dumps(old))) == repr(trine.Completion("a", [1], "stop"))


HERMES = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "prompt", "answer", "text", "reasoning", "calls"),
    [
        ("<tool_call>", "", " a <tool b \n", " a <tool b \n", None, []),
        ("<tool_call>", "", f"So\n{HERMES}\n{HERMES}\n", "So", None, [CALLED] * 2),
        ("<tool_call>", "", f"a {HERMES} b", "a b", None, [CALLED]),
        ("<tool_call>", "", f"a {HERMES[:30]}", f"a {HERMES[:30]}", None, []),
        ("<tool_call>", "", f"<tool_call>x{HERMES}", "<tool_call>x", None, [CALLED]),
        ("<tool_call>", "", '<tool_call>{"name": "g"}', "", None, [("g", {})]),
        ("<tool_call>", "", f"\n<think>\n{HERMES}\n</think>\n\nb", "b", HERMES, []),
        ("[TOOL_CALLS]", "", f"[TOOL_CALLS] [{CALL}, {CALL}]", "", None, [CALLED] * 2),
        ("[TOOL_CALLS]", "", "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}", "", "a", [("f", {})]),
        ("", "", ' {"name": "f", "parameters": {"a": 1}}', "", None, [("f", {"a": 1})]),
        ("", "", ' {"name": "Oslo"}', ' {"name": "Oslo"}', None, []),
        ("", "<think>\n", "a</think> b", "b", "a", []),
        ("", "<think>\n\n</think>\n\n", "a", "a", None, []),
        ("", "", "<think>\n\n</think>\n\na", "a", None, []),
        ("", "", "a <think>b</think>", "a <think>b</think>", None, []),
        ("", "", " <thi", " <thi", None, []),
    ],
)
def test_an_answer_splits_alike_in_pieces_of_any_size(
    template, prompt, answer, text, reasoning, calls, folder
):
    tokenizer = folder_tokenizer(folder)
    given = {"tools": TOOLS, "chat_template": template, "split_reasoning": True}
    for size in range(1, len(answer) + 1):
        splitter = AnswerSplitter(tokenizer, tokenizer.encode(prompt), ChatOptions.among(given))
        pieces = [answer[start : start + size] for start in range(0, len(answer), size)]
        shown = "".join(splitter.push(piece, False) for piece in pieces) + splitter.push("", True)
        found = [(call.name, call.arguments) for call in splitter.tool_calls]
        assert (shown, splitter.reasoning, found) == (text, reasoning, calls), size


def test_reasoning_goes_on_in_a_continued_message(model):
    chat = [*HELLO, {"role": "assistant", "content": "<think>" + "h" * 40}]
    options = {"continue_final_message": True, "split_reasoning": True, "stop": "\n"}
    (answer,) = model.generate([chat], **options)
    assert (answer.reasoning, answer.text) == ("m", "Ok")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (HELLO, {"tools": TOOLS, "chat_template": "{{ 'f' }}"}, "does not show"),
        (HELLO, {"tools": [{"function": {}}]}, "must have a name"),
        (HELLO, {"tools": TOOLS[0]}, "tools must be a list"),
        (HELLO, {"template_args": {"messages": []}}, "cannot set messages"),
        (HELLO, {"split_reasoning": "no"}, "split_reasoning must be True or False"),
        (HELLO, {"continue_final_message": True, "chat_template": "x"}, "drops that message"),
        ([{"role": "user"}], {"continue_final_message": True}, "with content"),
        ([{"content": [{"type": "image_url"}]}], {}, "only be text.*image_url"),
        ([{"tool_calls": [{"name": "f", "arguments": "{"}]}], {}, "not JSON"),
        ("Hello", {"tools": TOOLS}, "tools needs a prompt that is a list of chat messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_by_name(prompt, options, cause, model):
    with pytest.raises((TypeError, ValueError), match=cause):
        model.generate([prompt], **options)
