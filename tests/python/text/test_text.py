"""Text in and out: special tokens, chat templates, stop strings and streaming."""

import itertools
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

import checkpoints
import transformers
import trine
from checkpoints import BOS, CHAT_TEMPLATE, EOS, USER, encode

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Grüße <&> "},
    {"role": "assistant", "content": "{{ 1 + 1 }}"},
    {"role": "user", "content": "Why?"},
]
CONTEXT = 192
# No byte comes twice. The emoji is four tokens.
SPEECH = "abc, 😀de."


@pytest.fixture(scope="module")
def speaker_folder(tmp_path_factory):
    script = [*encode(">" + SPEECH), USER, EOS]
    folder = checkpoints.write_scripted(
        tmp_path_factory.mktemp("speaker"), script, eos_token_id=EOS
    )
    return checkpoints.add_tokenizer(folder, chat_template=CHAT_TEMPLATE)


@pytest.fixture
def speaker(speaker_folder, device):
    """Answers ">" with SPEECH, a special token and the stop token."""
    return trine.Model.load(speaker_folder, device=device)


@pytest.fixture
def folder(tmp_path):
    return checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path))


def assert_read_as(folder, prompt, ids):
    """The answer fills the context, so its length tells the prompt's, and its tokens the rest."""
    model = trine.Model.load(folder, device="cpu", dtype="f32", max_context=CONTEXT)
    options = {"max_tokens": CONTEXT, "temperature": 1.0, "seed": 0, "ignore_eos": True}
    (actual,), (expected,) = (model.generate([form], **options) for form in (prompt, ids))
    assert len(actual.token_ids) == CONTEXT - len(ids)
    assert actual.token_ids == expected.token_ids


@pytest.mark.parametrize("text", ["Grüße 😀", "a</s>b", ""])
def test_a_string_gets_the_special_tokens_of_the_tokenizer(text, folder):
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    assert ids[0] == BOS
    assert_read_as(folder, text, ids)


def test_saved_truncation_and_padding_do_not_touch_a_prompt(folder):
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=32)
    checkpoints.add_tokenizer(folder, tokenizer)
    assert_read_as(folder, "a longer text", [BOS, *encode("a longer text")])


@pytest.mark.parametrize(
    ("settings", "template_file"),
    [
        ({"chat_template": CHAT_TEMPLATE}, None),
        ({}, CHAT_TEMPLATE),
        ({"chat_template": "the file comes first"}, CHAT_TEMPLATE),
        (
            {
                "chat_template": [
                    {"name": "tool_use", "template": "not this one"},
                    {"name": "default", "template": CHAT_TEMPLATE},
                ]
            },
            None,
        ),
        ({"bos_token": {"__type": "AddedToken", "content": "<s>"}}, CHAT_TEMPLATE),
        ({}, "{% for m in messages[1:] %}{{ m | tojson }}{% break %}{% endfor %}"),
        (
            {},
            "{{ strftime_now('%%') }}{% generation %}{{ messages[0].content }}{% endgeneration %}",
        ),
        ({"sep_token": "<|user|>", "eot_token": "</s>"}, "{{ sep_token }}{{ eot_token }}"),
        ({"extra_special_tokens": {"tool": "<|user|>"}}, "{{ tool }}"),
        ({}, "{{ messages[1] | tojson(true, 1) }}{{ dict(a=1) }}{{ dict.fromkeys('b') }}"),
    ],
    ids=[
        *("config", "file", "both", "named", "token-objects", "tojson-break", "extensions"),
        *("more-tokens", "extra-tokens", "functions"),
    ],
)
def test_a_chat_is_rendered_as_in_transformers(settings, template_file, folder):
    checkpoints.add_tokenizer(folder, **settings)
    if template_file:
        (folder / "chat_template.jinja").write_text(template_file)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert_read_as(folder, CHAT, ids)


@pytest.mark.parametrize(
    ("settings", "older"),
    [
        ({}, {"bos_token": {"content": "<|user|>"}}),
        ({"added_tokens_decoder": {}}, {"bos_token": "<|user|>"}),
        ({"added_tokens_decoder": {"261": {"content": "ü"}, "260": {"content": "Why"}}}, {}),
        ({"added_tokens_decoder": {str(BOS): {"content": "<s>", "rstrip": True}}}, {}),
        ({"pad_token": "Why", "additional_special_tokens": ["Grü"]}, {}),
        ({"split_special_tokens": True}, {}),
    ],
    ids=["older-wins", "older-ignored", "added", "flags", "special", "split"],
)
def test_tokens_saved_beside_the_tokenizer_count_as_in_transformers(settings, older, tmp_path):
    checkpoints.write_dense(tmp_path, vocab_size=270)
    checkpoints.add_tokenizer(tmp_path, chat_template="{{ bos_token }} Why Grüße", **settings)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert_read_as(tmp_path, CHAT, tokenizer.apply_chat_template(CHAT, return_dict=False))


def test_files_saved_on_windows_in_a_folder_of_any_script(tmp_path):
    folder = checkpoints.write_dense(tmp_path / "模型 é", shard_size="1MB", eos_token_id=EOS)
    checkpoints.add_tokenizer(folder)
    checkpoints.edit_json(folder / "config.json", note="नमस्ते")
    (folder / "special_tokens_map.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("世界\n" + CHAT_TEMPLATE, encoding="utf-8")
    expected = trine.Model.load(folder, device="cpu").generate([CHAT], max_tokens=20)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), ensure_ascii=False, indent="\t")
            text = f"\n{text}\n".replace("\n", "\n \n")
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert trine.Model.load(folder, device="cpu").generate([CHAT], max_tokens=20) == expected


def test_a_batch_mixes_kinds_of_prompt(folder):
    checkpoints.add_tokenizer(folder, chat_template=CHAT_TEMPLATE)
    model = trine.Model.load(folder, device="cpu")
    prompts = ["text", CHAT, [1, 2, 3]]
    alone = [model.generate([prompt], max_tokens=8)[0] for prompt in prompts]
    assert model.generate(prompts, max_tokens=8) == alone


def test_text_holds_only_the_new_ordinary_tokens(speaker):
    (result,) = speaker.generate(["prompt>"])
    assert (result.text, result.finish_reason) == (SPEECH, "stop")
    assert result.token_ids == [*encode(SPEECH), USER]


@pytest.mark.parametrize("older", [{}, {"eos_token": "</s>"}], ids=["alone", "stale-map"])
@pytest.mark.parametrize("end", ["<|user|>", {"content": "<|user|>"}], ids=["string", "object"])
def test_an_end_token_that_only_the_tokenizer_names_ends_the_answer(end, older, tmp_path):
    script = [*encode(">a"), USER, *encode("b"), EOS]
    checkpoints.write_scripted(tmp_path, script, eos_token_id=EOS)
    checkpoints.add_tokenizer(tmp_path, eos_token=end)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    model = trine.Model.load(tmp_path, device="cpu")
    assert model.generate([">", "b"]) == [
        trine.Completion("a", encode("a"), "stop"),
        trine.Completion("", [], "stop"),
    ]
    assert model.generate([">"], ignore_eos=True, max_tokens=3)[0].text == "ab"


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "reason"),
    [
        (["c, "], 99, "ab", "stop"),
        ("de", 99, "abc, 😀", "stop"),
        (["a"], 99, "", "stop"),
        (["😀"], 99, "abc, ", "stop"),
        (["e", "c", "bc"], 99, "a", "stop"),
        (["bcx", ".x", ">"], 99, SPEECH, "stop"),
        (["bc"], 3, "a", "stop"),
        (["bc"], 2, "ab", "length"),
    ],
    ids=["spanning", "lone", "first", "emoji", "earliest", "false-starts", "last", "cut-short"],
)
def test_stop_strings(stop, max_tokens, text, reason, speaker):
    (result,) = speaker.generate([">"], stop=stop, max_tokens=max_tokens)
    assert (result.text, result.finish_reason) == (text, reason)
    assert "".join(speaker.stream(">", stop=stop, max_tokens=max_tokens)) == text


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<|user|>", "ab", 3),
        ("b<|user|>c", "a", 4),
        ("bc", "a", 4),
        (["<|user|>x", "user", "|>"], "abcd", 5),
    ],
)
def test_a_stop_string_may_hold_a_special_token(stop, text, tokens, tmp_path):
    checkpoints.write_scripted(tmp_path, [*encode(">ab"), USER, *encode("cd"), EOS])
    model = trine.Model.load(checkpoints.add_tokenizer(tmp_path), device="cpu")
    (result,) = model.generate([">"], stop=stop)
    assert (result.text, len(result.token_ids), result.finish_reason) == (text, tokens, "stop")
    assert "".join(model.stream(">", stop=stop)) == text


@pytest.mark.parametrize(
    "make",
    [
        lambda: "word " * 20_000_000,
        lambda: "word " * 200_000,
        lambda: [{"role": "user", "content": "word " * 20_000_000}],
        lambda: [{"role": "user", "content": "word " * 200_000}],
        lambda: range(10**12),
        lambda: itertools.repeat(1),
        lambda: b"word " * 20_000_000,
    ],
    ids=["text", "shorter-text", "chat", "shorter-chat", "ids", "endless", "bytes"],
)
def test_a_huge_prompt_is_refused_in_little_memory(make, speaker_folder):
    model, prompt = trine.Model.load(speaker_folder, device="cpu"), make()
    tracemalloc.start()
    with pytest.raises((TypeError, ValueError), match=r"fit the context of 4096|got b'") as caught:
        model.generate([prompt])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20
    assert len(str(caught.value)) < 200


def test_a_stop_string_ends_only_its_own_request(speaker):
    results = speaker.generate([">", "c"], stop=["b"])
    assert [result.text for result in results] == ["a", ", 😀de."]


def test_a_stream_yields_each_character_once_and_whole(speaker):
    assert len(encode("😀")) == 4
    assert list(speaker.stream(">")) == list(SPEECH)


def test_a_stream_equals_generate_on_bytes_that_are_no_text(folder):
    model = trine.Model.load(folder, device="cpu")
    for seed in range(8):
        options = {"max_tokens": 40, "temperature": 2.0, "seed": seed}
        (result,) = model.generate(["x"], **options)
        assert result.text == checkpoints.byte_tokenizer().decode(result.token_ids)
        assert "".join(model.stream("x", **options)) == result.text


def test_spaces_survive_a_decoder_that_strips_the_first(tmp_path):
    vocabulary = {"▁one": 0, "▁two": 1, "▁three": 2, "s": 3, "▁four": 4}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="s"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    checkpoints.add_tokenizer(checkpoints.write_scripted(tmp_path, [0, 1, 2, 3, 4]), tokenizer)
    pieces = trine.Model.load(tmp_path, device="cpu").stream("one", max_tokens=4)
    assert "".join(pieces).lstrip() == "two threes four"


@pytest.mark.parametrize("prompt", ["€", "é€"])
def test_byte_fallback_after_a_prompt_that_ends_in_bytes(prompt, tmp_path):
    # This decoder, which is Llama 2's, spoils a whole run of bytes if the run starts mid-character.
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    checkpoints.write_scripted(tmp_path, list("€😀".encode()))
    model = trine.Model.load(checkpoints.add_tokenizer(tmp_path, tokenizer), device="cpu")
    assert model.generate([prompt], max_tokens=4)[0].text == "😀"


@pytest.mark.parametrize("cache_tokens", [64, 1024], ids=["queued", "side-by-side"])
def test_interleaved_streams_and_generate(cache_tokens, speaker_folder, device):
    cache_bytes = cache_tokens * 2 * 2 * 64 * 4
    model = trine.Model.load(speaker_folder, device=device, dtype="f32", cache_bytes=cache_bytes)
    first, second = model.stream(">"), model.stream("b")
    starts = next(first), next(second)
    assert model.generate(["."], max_tokens=1)[0].token_ids == [USER]
    pieces = [starts, *itertools.zip_longest(first, second, fillvalue="")]
    assert ["".join(column) for column in zip(*pieces, strict=True)] == [SPEECH, SPEECH[2:]]


def test_a_paused_stream_still_ends_at_its_stop_string(speaker):
    stream = speaker.stream(">", stop="😀")
    assert next(stream) == "a"
    speaker.generate([">"])
    assert "".join(stream) == "bc, "


def test_threads_share_a_model(speaker):
    def answer(prompt):
        return "".join(speaker.stream(prompt)), speaker.generate([prompt])[0].text

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(answer, "abc," * 4))
    assert answers == [(SPEECH.partition(prompt)[2],) * 2 for prompt in "abc," * 4]
