"""Tokenizers that are built from GGUF keys, against those that the keys were taken from."""

from pathlib import Path

import pytest
import tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

import checkpoints
import gguf_files
import transformers
import trine
import vocabularies
from checkpoints import BOS, EOS, USER, encode
from trine._text.chat import ChatOptions, encode_chat
from trine._text.gguf_tokenizer import gguf_tokenizer
from vocabularies import DECOMPOSED, PAGE, byte_level_keys, prefixed

STORY_MODEL = Path(__file__).parents[3] / "examples/story_model/model"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Grüße "},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]
WRONG_TEMPLATE = "Human: {{ messages[-1].content }}\n\nBITNETAssistant: {{ eos_token }}"


def build(keys):
    return gguf_tokenizer({key: keys[key] for key in keys if keys[key] is not None}, "x.gguf")


def original(rule):
    """The pipeline that transformers has for each family, around our small vocabulary."""
    vocabulary, merges = vocabularies.byte_level()
    if rule == "llama-bpe":
        converter = TikTokenConverter(extra_special_tokens=[])
        converter.extract_vocab_merges_from_model = lambda file: (vocabulary, merges)
        return converter.converted()
    family = {"qwen2": "Qwen2", "olmo": "GPTNeoX"}.get(rule, "GPT2")
    tokenizer = getattr(transformers, f"{family}Tokenizer")(vocab=vocabulary, merges=merges)
    backend, steps = tokenizer.backend_tokenizer, tokenizers.pre_tokenizers
    if rule == "smollm":
        digits = steps.Digits(individual_digits=True)
        backend.pre_tokenizer = steps.Sequence([digits, steps.ByteLevel(add_prefix_space=False)])
    return backend


def test_each_rule_gives_the_ids_of_its_family():
    results = set()
    for rule in ("llama-bpe", "qwen2", "smollm", "gpt-2", "olmo"):
        ours, theirs = build(byte_level_keys(rule)), original(rule)
        ids = ours.encode(PAGE + DECOMPOSED, special_tokens=False)
        assert ids == theirs.encode(PAGE + DECOMPOSED, add_special_tokens=False).ids, rule
        assert ours.decode(ours.encode(PAGE)) == PAGE, rule
        results.add(tuple(ids))
    assert len(results) == 5, "the page must tell the rules apart"


def test_the_story_models_tokenizer():
    theirs = tokenizers.Tokenizer.from_file(str(STORY_MODEL / "tokenizer.json"))
    ours = build(gguf_files.tokenizer_keys(STORY_MODEL, theirs.get_vocab_size()))
    assert ours.encode(PAGE) == theirs.encode(PAGE).ids


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece(add_space_prefix):
    theirs, keys = vocabularies.sentencepiece(add_space_prefix)
    ours = build(keys)
    assert any(map(theirs.is_byte, theirs.encode(PAGE)))
    for text in (PAGE, DECOMPOSED, "", " ", *(f"a{' ' * count}b" for count in range(20))):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


def test_pieces_of_equal_score_are_joined_from_the_left():
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁▁▁", "▁▁▁▁"]
    keys = prefixed(model="llama", tokens=tokens, scores=[0.0] * 4 + [-1e9] * 3)
    assert build(keys).encode(" " * 5 + "?") == [1, 6, 4, 0]


@pytest.mark.parametrize(
    ("rule", "keys", "expected"),
    [
        ("gpt-2", {}, "a"),
        ("llama-bpe", {}, "<s>a"),
        ("llama-bpe", {"add_bos_token": False}, "a"),
        ("llama-bpe", {"bos_token_id": 2**32 - 1}, "a"),
        ("qwen2", {"add_bos_token": True, "add_eos_token": True}, "<s>a</s>"),
    ],
)
def test_a_string_gets_the_tokens_that_the_file_asks_for(rule, keys, expected):
    keys = byte_level_keys(rule) | prefixed(**keys)
    tokens = keys["tokenizer.ggml.tokens"]
    assert "".join(tokens[index] for index in build(keys).encode("a")) == expected


def test_only_control_and_unused_tokens_are_hidden():
    tokens = ["a", "<|end|>", "<think>", "  ", "[PAD4]", "<s>", "Ġ"]
    types = [1, 3, 4, 4, 5, 1, 1]
    keys = prefixed(model="gpt2", pre="gpt-2", tokens=tokens, token_type=types, bos_token_id=5)
    assert build(keys).encode("<s>a<think>  a <|end|>") == [5, 0, 2, 3, 0, 6, 1]
    assert build(keys).decode(range(7)) == "a<think>   "


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokens": "abc"}, "tokens must be of type list, got str"),
        ({"tokens": [1, 2]}, "tokens must hold items of type str, got int"),
        ({"token_type": [1]}, "token_type has 1 items for"),
        ({"merges": ["a \x1b"]}, r"merges has 'a \\+x1b', which makes no token"),
        ({"merges": ["Tick ets"], "tokens": ["Tickets"], "token_type": None}, "bad tokenizer"),
        ({"pre": 3}, "pre must be of type str"),
        ({"add_bos_token": True, "bos_token_id": 9999}, "bos_token_id is 9999"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 items for"),
        ({"model": "llama", "tokens": ["a" * 513], "token_type": None}, "limit of 512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_key_is_named(keys, cause):
    with pytest.raises(ValueError, match=rf"x\.gguf.*{cause}"):
        build(byte_level_keys("gpt-2") | prefixed(**keys))


def bitnet_keys(architecture):
    keys = byte_level_keys(None)
    keys["tokenizer.ggml.tokens"][-1] = "<|eot_id|>"
    return keys | {"general.architecture": architecture, "tokenizer.chat_template": WRONG_TEMPLATE}


@pytest.mark.parametrize("architecture", ["bitnet-b1.58", "bitnet-25"])
def test_the_official_bitnet_file_gets_its_rule_and_its_trained_template(architecture):
    ours, theirs = build(bitnet_keys(architecture)), original("llama-bpe")
    theirs.add_special_tokens(["<s>", "<|eot_id|>"])
    assert ours.encode(PAGE) == theirs.encode(f"<s>{PAGE}").ids
    turns = ["<s>System: Be brief.", "User: Grüße", "Assistant: Hello", "User: Why?", "Assistant: "]
    assert encode_chat(ours, CHAT, ChatOptions()) == theirs.encode("<|eot_id|>".join(turns)).ids


def test_no_other_file_is_repaired():
    assert build(bitnet_keys("llama") | prefixed(pre="qwen2")).chat_template == WRONG_TEMPLATE
    keys = bitnet_keys("bitnet-b1.58") | prefixed(pre="gpt-2") | {"tokenizer.chat_template": "own"}
    assert build(keys).chat_template == "own"
    assert build(keys).encode(PAGE) == original("gpt-2").encode(PAGE).ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"), eos_token_id=EOS)
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.mark.parametrize("give_the_folder", [False, True])
def test_a_file_reads_text_as_its_checkpoint_does(folder, give_the_folder, device, tmp_path):
    path = gguf_files.convert(folder, tmp_path / "model.gguf").path
    ours = trine.Model.load(tmp_path if give_the_folder else path, device=device, dtype="f32")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = [
        theirs.encode("Grüße 😀"),
        theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False),
    ]
    assert [sequence.count(BOS) for sequence in ids] == [1, 1]
    options = {"max_tokens": 16, "temperature": 1.0, "seed": 0}
    results = ours.generate(["Grüße 😀", CHAT], **options)
    assert results == ours.generate(ids, **options)
    assert results[0].text == theirs.decode(results[0].token_ids, skip_special_tokens=True)


def test_a_file_with_the_official_bitnet_faults_chats_and_stops(tmp_path, device):
    """The turn ends with a token that is not the file's EOS."""
    script = [*encode(" Hi"), USER, *encode("x")]
    folder = checkpoints.write_scripted(tmp_path / "hf", script, family="bitnet")
    keys = gguf_files.tokenizer_keys(checkpoints.add_tokenizer(folder), checkpoints.VOCAB)
    keys["tokenizer.ggml.tokens"][USER] = "<|eot_id|>"
    keys |= {"tokenizer.ggml.pre": None, "tokenizer.chat_template": WRONG_TEMPLATE}
    # transformers sizes this norm by the hidden size, though the two heads of 64 are narrower.
    norm = {"blk.0.attn_sub_norm.weight": [1.0] * 128}
    path = gguf_files.convert(folder, tmp_path / "model.gguf", keys=keys, tensors=norm).path
    (result,) = trine.Model.load(path, device=device).generate([CHAT])
    assert (result.text, result.finish_reason) == ("Hi", "stop")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "new\x1brule"}, r"unknown rule 'new\\+x1brule'.*trine knows llama-bpe"),
        ({"pre": None}, "no rule"),
        ({"model": "t5"}, "of the kind 't5'"),
        (dict.fromkeys(["model", "tokens", "token_type"]), r"model\.gguf holds none"),
    ],
    ids=["unknown-rule", "no-rule", "unknown-kind", "absent"],
)
def test_with_no_usable_tokenizer_only_token_ids_work(keys, cause, folder, tmp_path):
    path = gguf_files.convert(folder, tmp_path / "model.gguf", keys=prefixed(**keys)).path
    model, expected = (trine.Model.load(name, device="cpu", dtype="f32") for name in (path, folder))
    with pytest.raises(ValueError, match=f"needs a tokenizer.*{cause}"):
        model.generate(["text"])
    (ours,), (theirs,) = (each.generate([[1, 2]], max_tokens=4) for each in (model, expected))
    assert (ours.text, ours.token_ids) == (None, theirs.token_ids)
