"""The command line, run as a user runs it."""

import inspect
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import typer

import checkpoints
import gguf_files
import trine
from checkpoints import ASSISTANT, EOS, encode
from trine._cli import batch, measure
from trine._cli.commands import _recent, app


def run(*arguments, stdin="", **environment):
    return subprocess.run(
        [sys.executable, "-m", "trine", *map(str, arguments)],
        env=os.environ | environment,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=False,
    )


def output_of(*arguments, stdin=""):
    done = run(*arguments, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_speaker(folder, **tokenizer_settings):
    """Says "[b]Hi 😀!" in a chat, and goes on from the last character of a plain prompt."""
    script = [ASSISTANT, *encode("[b]Hi 😀!"), EOS]
    checkpoints.write_scripted(folder, script, eos_token_id=EOS)
    return checkpoints.add_tokenizer(folder, **tokenizer_settings)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return write_speaker(tmp_path_factory.mktemp("chatty"), chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_speaker(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"))
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


def test_text_goes_to_stdout_and_speed_to_stderr(chatty, device):
    done = run("generate", chatty, "H", "--device", device)
    # "[b]" would vanish if the text were read as markup.
    assert (done.returncode, done.stdout) == (0, "[b]Hi 😀!\n")
    assert "/s" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("folder", "options", "text"),
    [
        ("plain", [], "i 😀!"),
        ("chatty", ["--no-chat"], "i 😀!"),
        ("chatty", ["--chat", "--max-tokens", 4], "[b]H"),
        ("chatty", ["--stop", "i ", "--stop", "!"], "[b]H"),
    ],
)
def test_generate(folder, options, text, request):
    assert output_of("generate", request.getfixturevalue(folder), "H", *options) == text + "\n"


def test_a_template_and_its_arguments_come_from_flags(plain, tmp_path):
    (tmp_path / "template").write_text("{{ messages[0].content }}{{ ending }}")
    flags = "--chat-template", tmp_path / "template", "--template-args", '{"ending": "i"}'
    assert output_of("generate", plain, "H", *flags) == " 😀!\n"


def test_sampling_options_reach_the_model(tmp_path):
    checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path))
    options = {"max_tokens": 64, "temperature": 1.5, "top_k": 40, "top_p": 0.8, "seed": 3}
    model = trine.Model.load(tmp_path, device="cpu", dtype="bf16")
    (expected,) = model.generate(["Hello"], **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    text = output_of("generate", tmp_path, "Hello", "--device=cpu", "--dtype=bf16", *flags)
    assert text.splitlines() == (expected.text + "\n").splitlines()


@pytest.mark.parametrize(
    "data",
    [
        "é H\nनमस्ते\u2028世界 i\n".encode(),
        "\ufeffe\u0301 H \r\n\r\n \r\nनमस्ते\u2028世界 i".encode(),
        "\ré H\rनमस्ते\u2028世界 i\r\r".encode("utf-16"),
    ],
    ids=["clean", "windows", "utf-16"],
)
def test_a_file_of_prompts_as_json(data, plain, tmp_path):
    (tmp_path / "prompts").write_bytes(data)
    lines = output_of("generate", plain, "--file", tmp_path / "prompts", "--json", "--max-tokens=7")
    assert list(map(json.loads, lines.splitlines())) == [
        {"prompt": prompt, "text": text, "token_ids": encode(text), "finish_reason": reason}
        for prompt, text, reason in [
            ("é H", "i 😀!", "length"),
            ("नमस्ते\u2028世界 i", " 😀!", "stop"),
        ]
    ]


def test_a_batch_job_writes_records_as_they_finish_and_outlives_bad_lines(chatty, tmp_path):
    chat = [{"role": "user", "content": "Hello"}]
    bad = {
        b"{": "not valid JSON",
        b'"H"': "JSON object",
        b'{"prompt": "\xff"}': "UTF-8",
        b'{"prompt": "\\ud800"}': "surrogate",
        b"[" * 100_000: "not valid JSON",
        b"x" * (1 << 25): "past the limit",
        b'{"max_tokens": 1}': "either",
        b'{"messages": "H"}': "list of objects",
        b'{"prompt": 7}': "a prompt must be",
        b'{"prompt": "H", "max_token": 1}': "no option 'max_token'",
        b'{"prompt": "H", "top_p": 2}': "top_p",
        b'{"prompt": "H", "stop": 2}': "stop",
        b'{"prompt": "%s"}' % (b"H" * 5000): "do not fit the context",
    }
    first, last = {"messages": chat}, {"prompt": "H", "max_tokens": 1, "seed": None}
    lines = [json.dumps(first).encode("utf-8-sig"), b" ", *bad, json.dumps(last).encode()]
    (tmp_path / "job.jsonl").write_bytes(b"\r\n".join(lines))
    done = run("generate", chatty, "--file", tmp_path / "job.jsonl", "--no-chat", "--stop=!")
    assert (done.returncode, "13 of 15 requests failed" in done.stderr) == (0, True)
    *errors, short, long = map(json.loads, done.stdout.splitlines())
    for number, (record, cause) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert (record.pop("line"), cause in record.pop("error"), record) == (number, True, {})
    assert list(short) == ["line", "prompt", "text", "token_ids", "finish_reason"]
    assert list(short.values()) == [16, "H", "i", encode("i"), "length"]
    assert list(long.values()) == [1, chat, "[b]Hi 😀", encode("[b]Hi 😀!"), "stop"]


def test_a_batch_job_longer_than_the_batch_draws_as_generate_does(dense):
    model = trine.Model.load(dense, device="cpu", max_batch=2)
    options = {"max_tokens": 4, "temperature": 1.0, "seed": 5}
    file = io.StringIO('{"prompt": "a"}\n' * 7)
    records = sorted(batch.run(model, file, options, str), key=lambda record: record["line"])
    expected = model.generate(["a"] * 7, **options)
    assert [record["token_ids"] for record in records] == [one.token_ids for one in expected]


def test_sampling_flags_reach_the_engine(dense, tmp_path):
    flags = "--min-p 0.1 --repetition-penalty 2 --presence-penalty 1 --frequency-penalty 0.5 -n 2"
    flags += ' --logit-bias {"70":2} --stop-token-ids 71 --logprobs 1 --prompt-logprobs 0'
    flags += " --temperature 1 --seed 3 --regex [a-z]{9} --json --device cpu --no-chat"
    options = {"min_p": 0.1, "repetition_penalty": 2, "presence_penalty": 1, "n": 2}
    options |= {"frequency_penalty": 0.5, "logit_bias": {70: 2}, "stop_token_ids": [71]}
    options |= {"logprobs": 1, "prompt_logprobs": 0, "temperature": 1, "seed": 3}
    expected = trine.Model.load(dense, device="cpu").generate(["ab"], regex="[a-z]{9}", **options)
    expected = json.loads(json.dumps([batch.record_of("ab", each) for each in expected]))
    assert {"logprobs", "top_logprobs", "prompt_logprobs"} <= expected[0].keys()
    printed = output_of("generate", dense, "ab", *flags.split())
    assert list(map(json.loads, printed.splitlines())) == expected
    (tmp_path / "job.jsonl").write_text('{"prompt": "ab"}')
    printed = output_of("generate", dense, "--file", tmp_path / "job.jsonl", *flags.split())
    numbered = [{"line": 1, "sample": i, **record} for i, record in enumerate(expected)]
    assert list(map(json.loads, printed.splitlines())) == numbered


def test_a_schema_file_and_a_failed_request(dense, tmp_path):
    (tmp_path / "schema.json").write_text('{\r\n"const": "é"}', "utf-8-sig")
    assert output_of("generate", dense, "a", "--json-schema", tmp_path / "schema.json") == '"é"\n'
    done = run(
        "generate", dense, "a", "--regex=b", f'--logit-bias={{"{encode("b")[0]}":-Infinity}}'
    )
    assert (done.returncode, "no token can come next" in done.stderr) == (1, True)


def test_a_file_of_prompts_as_text(plain, tmp_path):
    (tmp_path / "prompts").write_text("H\ni\n")
    assert output_of("generate", plain, "--file", tmp_path / "prompts") == "i 😀!\n\n 😀!\n"


def test_chat_keeps_the_conversation(dense, device):
    model = trine.Model.load(dense, device=device, dtype="f32")
    history, expected = [{"role": "system", "content": "Be brief."}], ""
    for message in ("Grüße", "Why?"):
        history.append({"role": "user", "content": message})
        (answer,) = model.generate([history], max_tokens=12)
        history.append({"role": "assistant", "content": answer.text})
        expected += answer.text + "\n"
    options = ["--system=Be brief.", "--max-tokens=12", "--dtype=f32", f"--device={device}"]
    text = output_of("chat", dense, *options, stdin="\ufeffGrüße\r\n\nWhy?")
    assert text.splitlines() == expected.splitlines()


def test_chat_forgets_what_no_longer_fits(tmp_path):
    checkpoints.write_dense(tmp_path, max_position_embeddings=48)
    checkpoints.add_tokenizer(tmp_path, chat_template=checkpoints.CHAT_TEMPLATE)
    options = ["--system=Be brief.", "--max-tokens=8", "--device=cpu"]
    messages = ["The first question", "The second question", "The third question"]
    done = run("chat", tmp_path, *options, stdin="\n".join(messages))
    assert done.returncode == 0, done.stderr
    assert "Forgot the oldest messages" in done.stderr
    assert done.stdout.endswith(output_of("chat", tmp_path, *options, stdin=messages[-1]))


@pytest.mark.parametrize(("window", "stride"), [(16, 5), (16, 16), (500, 1)])
def test_perplexity_counts_each_token_once(window, stride, dense, device, tmp_path):
    text = "Each token counts once,\n\nin every script: 世界."
    ids = [checkpoints.BOS, *encode(text)]
    model = trine.Model.load(dense, device=device, dtype="f32")
    scores = {}
    for start in range(0, len(ids), stride):
        bos = [checkpoints.BOS] if start else []
        (row,) = model.score([bos + ids[start : start + window]])
        for place, score in enumerate(row[len(bos) :], start + 1):
            scores.setdefault(place, score)
    (tmp_path / "text").write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    options = [f"--window={window}", f"--stride={stride}", "--dtype=f32", f"--device={device}"]
    assert json.loads(output_of("perplexity", dense, tmp_path / "text", "--json", *options)) == {
        "perplexity": pytest.approx(np.exp(-np.mean(list(scores.values()))), rel=1e-4),
        "tokens": len(ids),
        "scored_tokens": len(scores),
        "window": window,
        "stride": stride,
    }


def test_a_window_as_long_as_the_context_gives_its_first_place_to_the_bos(tmp_path):
    checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path, max_position_embeddings=4))
    model = trine.Model.load(tmp_path, device="cpu")
    first, second = model.score(["abc", "cde"])
    expected = np.exp(-np.mean([*first, *second[1:]]))
    assert measure.perplexity(model, "abcde", 4, 2)["perplexity"] == pytest.approx(expected)


def test_forgetting_takes_a_few_renderings_and_keeps_all_that_fits(dense, monkeypatch):
    model = trine.Model.load(dense, device="cpu")
    exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    chat = [*exchange * 500, {"role": "user", "content": "x" * 3000}]
    calls, encode_one = [], model._preparer.encode
    monkeypatch.setattr(
        model._preparer, "encode", lambda *given: calls.append(1) or encode_one(*given)
    )
    kept = _recent(model, chat, {"max_tokens": 96})
    assert len(calls) <= 11
    # An exchange takes 8 tokens, and the rest takes 3,006 of the 4,000.
    assert kept == chat[-1 - 2 * (994 // 8) :]


def test_perplexity_states_its_window_and_stride(dense):
    lines = output_of("perplexity", dense, dense / "tokenizer_config.json").splitlines()
    assert [line.split() for line in lines[-2:]] == [["window", "2,048"], ["stride", "1,024"]]


def test_bench_needs_no_tokenizer(tmp_path, device):
    folder = checkpoints.write_dense(tmp_path, eos_token_id=list(range(200)))
    options = ["--batch=3", "--prompt-tokens=200", "--new-tokens=4", f"--device={device}"]
    record = json.loads(output_of("bench", folder, "--json", *options))
    assert (record["batch"], record["prompt_tokens"], record["new_tokens"]) == (3, 200, 4)
    assert min(record["prefill_tokens_per_second"], record["decode_tokens_per_second"]) > 0


def test_a_gguf_file_chats(chatty, tmp_path):
    path = gguf_files.convert(chatty, tmp_path / "model.gguf").path
    assert output_of("chat", path, stdin="H") == "[b]Hi 😀!\n"


def test_every_command_has_the_options_of_load(dense):
    options = inspect.signature(trine.Model.load).parameters.keys()
    for name, command in typer.main.get_command(app).commands.items():
        missing = options - {parameter.name for parameter in command.params}
        assert missing == {"folder_or_hub_id", "max_context"}, name
    flags = "--device=cpu", "--threads=3", "--max-batch=7", "--no-screen-head", "--batch-invariant"
    facts = " ".join(output_of("info", dense, *flags).split())
    assert "3 threads" in facts
    assert "max batch 7 " in facts


def test_a_command_can_quantize(dense):
    sizes = [
        trine.Model.load(dense, quantize=kind)._info["weight_bytes"] for kind in (None, "int4")
    ]
    assert sizes[1] < sizes[0] / 2
    assert f" {sizes[1]:,}\n" in output_of("info", dense, "--quantize=int4")


def test_a_warning_is_one_plain_line(tmp_path):
    checkpoints.write_dense(tmp_path)
    (name, *_) = checkpoints.round_to_ternary(tmp_path, ("0.mlp.up_proj",))
    weight = checkpoints.read_tensors(tmp_path)[name]
    weight[-1, :2] = weight.abs().max() * weight.new_tensor([3, 5])
    checkpoints.edit_tensors(tmp_path, {name: weight})
    with pytest.warns(UserWarning, match="up_proj") as caught:
        trine.Model.load(tmp_path, device="cpu")
    assert [warning.filename for warning in caught] == [__file__]
    assert run("info", tmp_path, "--device=cpu").stderr == f"trine: warning: {caught[0].message}\n"


def test_info(plain):
    facts = dict(line.split(maxsplit=1) for line in output_of("info").splitlines())
    assert facts["trine"] == trine.__version__
    # A build with CUDA was made beside a toolkit, so it finds these.
    assert all(os.path.isfile(facts[name]) for name in facts.keys() & {"nvrtc", "cublaslt"})
    assert "LlamaForCausalLM" in output_of("info", plain)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "{folder}/[nowhere]", "H"], "[nowhere]"),
        (["info", "{folder}/nowhere"], "nowhere"),
        (["info", "--dtype", "f32"], "--dtype needs a MODEL"),
        (["info", "{folder}", "--max-batch", "0"], "max_batch must be from 1 to 4096"),
        (["bench", "--quantize", "int8"], "--quantize needs a MODEL"),
        (["info", "{folder}", "--quantize", "int3"], "int3"),
        (["info", "{folder}/config.json"], "give a .gguf file"),
        (["generate", "nobody/nothing", "H"], "nobody/nothing"),
        (["chat", "nobody/nothing:Q4_0"], "nobody/nothing"),
        (["generate", "{folder}", "H", "--chat"], "chat template"),
        (["generate", "{folder}", "H" * 5000], "do not fit the context"),
        (["generate", "{folder}", "H", "--top-p", "2"], "top_p"),
        (["generate", "{folder}", "H", "--dtype", "int8"], "int8"),
        (["generate", "{folder}", "H", "--device", "cuda"], "CUDA"),
        (["generate", "{folder}"], "PROMPT or --file"),
        (["generate", "{folder}", "--file", "{folder}/nowhere"], "nowhere"),
        (["generate", "{folder}", "--file", os.devnull], "no text"),
        (["chat", "{folder}"], "chat template"),
        (["chat", "{folder}", "--template-args=[]"], "JSON object"),
        (["perplexity", "{folder}", "{folder}/model.safetensors"], "UTF-8"),
        (["perplexity", "{folder}", "{folder}/config.json", "--window=4097"], "4096, got 4097"),
        (["perplexity", "{folder}", "{folder}/config.json", "--stride=0"], "--stride"),
        (["bench", "{folder}", "--prompt-tokens=4096"], "context of 4226"),
        (["bench", "{folder}", "--batch=1000"], "cache of 32768 tokens"),
        (["bench", "{folder}", "--batch=1500", "--prompt-tokens=8", "--new-tokens=8"], "cache of"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_error_is_one_line(arguments, cause, plain):
    arguments = [argument.format(folder=plain) for argument in arguments]
    done = run(*arguments, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert cause in line
