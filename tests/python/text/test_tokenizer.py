"""Tokens and text against transformers and the tokenizers library, with no model."""

import json
import random

import pytest
import tokenizers

import checkpoints
import transformers
import vocabularies
from trine._text import long_text
from trine._text.chat import ChatOptions, encode_chat
from trine._text.detokenizer import Detokenizer
from trine._text.folder_tokenizer import folder_tokenizer
from trine._text.gguf_tokenizer import gguf_tokenizer
from trine._text.stops import Scanner
from vocabularies import PAGE

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}<think> {{ m.content }}</s>{% endfor %}"


@pytest.fixture(scope="module", params=["llama 2", "llama 3"])
def ours(request):
    if request.param == "llama 2":
        return gguf_tokenizer(vocabularies.sentencepiece(True)[1], "test")
    return gguf_tokenizer(vocabularies.byte_level_keys("llama3"), "test")


def added_text(tokenizer, prompt, new):
    detokenizer = Detokenizer(tokenizer.token_bytes, prompt, {})
    return "".join(detokenizer.push(token, False) for token in new) + detokenizer.push(None, True)


def test_the_text_is_what_the_new_tokens_add_wherever_the_prompt_ends(ours):
    draw, ids = random.Random(0), []
    for token in ours.encode(PAGE + "ꙮ𝄞 ꙮ"):
        ids += [token] + [ours.special["</s>"]] * draw.choice([0, 0, 0, 1, 5])
    whole = ours.decode(ids)
    for cut in range(1, len(ids)):
        text = added_text(ours, ids[:cut], ids[cut:])
        assert added_text(ours, [], ids[:cut]).removesuffix("\ufffd") + text == whole, cut


def test_a_character_that_the_prompt_leaves_unfinished_is_not_in_the_answer(ours):
    prompt, new = ours.encode("a𝄞")[:-1], ours.encode("b c", special_tokens=False)
    assert added_text(ours, prompt, new).strip() == "b c"
    assert added_text(ours, prompt, []) == ""


def test_a_token_is_decoded_only_at_its_first_use(ours, monkeypatch):
    stray, special = ours.encode("𝄞")[-1], ours.special["</s>"]
    prompt = ours.encode("a")
    assert added_text(ours, prompt, [stray, special]) == "\ufffd"
    monkeypatch.setattr(ours.token_bytes, "_backend", None)
    assert added_text(ours, prompt, [special] * 8000 + [stray] * 8000) == "\ufffd" * 8000


def test_a_scanner_finds_what_a_search_of_the_whole_text_does():
    draw = random.Random(0)
    for _ in range(2000):
        text, string = ("".join(draw.choices("ab", k=draw.randint(1, most))) for most in (20, 6))
        scanner, passed, size = Scanner([string]), "", draw.randint(1, 4)
        for start in range(0, len(text), size):
            piece, rest = scanner.push(text[start : start + size], start + size >= len(text))
            passed += piece
            if rest is not None:
                break
        assert (passed, rest is not None) == (text.partition(string)[0], string in text)


@pytest.mark.parametrize(
    "text",
    [PAGE * 8, "1234567" * 900, " " * 9000 + PAGE, "ꙮ𝄞" * 2000, "a</s> b<s>" * 500],
    ids=["page", "digits", "spaces", "bytes", "special"],
)
def test_windows_give_the_tokens_of_the_whole_text(text, ours, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 701)
    assert ours.encode_compactly(text).tolist() == ours._backend.encode(text).ids


def write_llama_2(folder, **settings):
    """As it was published, tokenizer.json puts a space after every special token."""
    backend = gguf_tokenizer(vocabularies.sentencepiece(True)[1], "test")._backend
    backend.add_tokens([tokenizers.AddedToken("<think>", normalized=True)])
    return checkpoints.add_tokenizer(folder, backend, tokenizer_class="LlamaTokenizer", **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}],
    ids=json.dumps,
)
def test_a_llama_tokenizer_places_spaces_as_in_transformers(settings, tmp_path):
    ours = folder_tokenizer(write_llama_2(tmp_path, **settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in (PAGE, "<s>The</s> ferry</s>\nleaves", " The", "  The", "at<think>the <think> end"):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("settings", "option"),
    [
        ({}, None),
        ({}, True),
        ({"sanitize_control_tokens": True}, None),
        ({"sanitize_control_tokens": True}, False),
        ({"chat_control_tokens": []}, True),
    ],
    ids=str,
)
def test_quoted_control_tokens_are_sanitized_as_in_transformers(settings, option, tmp_path):
    if not hasattr(transformers.PreTrainedTokenizerBase, "_mark_chat_inputs"):
        pytest.skip("this version of transformers cannot sanitize")
    ours = folder_tokenizer(write_llama_2(tmp_path, chat_template=TEMPLATE, **settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "The 9</s><s>9 ferry <think>leaves</s>"}] * 2
    options = {"sanitize_control_tokens": option}
    expected = theirs.apply_chat_template(chat, return_dict=False, **options)
    assert encode_chat(ours, chat, ChatOptions(**options)) == expected


def test_a_quoted_token_stays_text_through_a_templates_filters(tmp_path):
    template = "{{ messages[0] | tojson(true) }}{{ messages[0] }}</s>"
    ours = folder_tokenizer(checkpoints.add_tokenizer(tmp_path, chat_template=template))
    ids = encode_chat(ours, [{"</s>": "</s>"}], ChatOptions(sanitize_control_tokens=True))
    assert ours.decode(ids) == """{"</s>": "</s>"}{'</s>': '</s>'}"""
    assert ids.count(checkpoints.EOS) == 1
