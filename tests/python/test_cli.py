"""The command line, run as a user runs it."""

import os
import subprocess
import sys

import pytest

import checkpoints
import trine
from checkpoints import ASSISTANT, EOS, encode


def run(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "trine", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=False,
    )


def output_of(*arguments):
    done = run(*arguments)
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


def test_sampling_options_reach_the_model(tmp_path):
    checkpoints.add_tokenizer(checkpoints.write_dense(tmp_path))
    options = {"max_tokens": 64, "temperature": 1.5, "top_k": 40, "top_p": 0.8, "seed": 3}
    model = trine.Model.load(tmp_path, device="cpu", dtype="bf16")
    (expected,) = model.generate(["Hello"], **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    text = output_of("generate", tmp_path, "Hello", "--device=cpu", "--dtype=bf16", *flags)
    assert text.splitlines() == (expected.text + "\n").splitlines()


def test_info(plain):
    assert trine.__version__ in output_of("info")
    assert "LlamaForCausalLM" in output_of("info", plain)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "{folder}/[nowhere]", "H"], "[nowhere]"),
        (["info", "{folder}/nowhere"], "nowhere"),
        (["generate", "nobody/nothing", "H"], "nobody/nothing"),
        (["generate", "{folder}", "H", "--chat"], "chat template"),
        (["generate", "{folder}", "H" * 5000], "do not fit the context"),
        (["generate", "{folder}", "H", "--top-p", "2"], "top_p"),
        (["generate", "{folder}", "H", "--dtype", "int8"], "int8"),
        (["generate", "{folder}", "H", "--device", "cuda"], "CUDA"),
    ],
    ids=["folder", "info", "hub", "template", "context", "option", "dtype", "no-gpu"],
)
def test_an_error_is_one_line(arguments, cause, plain):
    arguments = [argument.format(folder=plain) for argument in arguments]
    done = run(*arguments, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert cause in line
