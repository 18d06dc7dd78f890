"""The command and the library with the standard streams in every state, in real processes."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest

import checkpoints
import hub_server
from checkpoints import ASSISTANT, EOS, encode

ANSWER = "Hi 😀!\n"
ASCII = "LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0 "

# Python code that spoils all three streams once the process has started.
SPOILERS = {
    "none": "sys.stdin = sys.stdout = sys.stderr = None",
    "closed": "sys.stdin.close(); sys.stdout.close(); sys.stderr.close()",
    "descriptors closed": "os.closerange(0, 3)",
    "full": "sys.stdout = sys.stderr = open('/dev/full', 'w')",
    "only write": "sys.stdin = sys.stdout = sys.stderr = type('Sink', (), {'write': len})()",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speaker")
    checkpoints.write_scripted(folder, [ASSISTANT, *encode(ANSWER[:-1]), EOS], eos_token_id=EOS)
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


def shell(line, folder, **streams):
    """Runs a line of bash with `trine`, `$PYTHON` and `$M`, the model. Returns all its results."""
    environment = {"PYTHON": sys.executable, "M": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-c", f'trine() {{ "$PYTHON" -m trine "$@"; }}; {line}'],
        env=os.environ | environment | {"PYTHONDEVMODE": "1", "PYTHONUNBUFFERED": ""},
        encoding="utf-8",
        timeout=120,
        check=False,
        **{"input": "", "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )
    return done.returncode, done.stdout, done.stderr


def main_after(setup, arguments):
    return f'"$PYTHON" -c "import os, sys, trine._cli as c; {setup}; c.main()" {arguments}'


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("trine generate $M H >&-", "cannot write to stdout: it is not open"),
        ("trine info >/dev/full", "cannot write to stdout: No space left on device"),
        ("trine --help >/dev/full", "cannot write to stdout: No space left on device"),
        (main_after("sys.stdout.close()", "info"), "cannot write to stdout: it is not open"),
        (main_after("os.close(1)", "info $M"), "cannot write to stdout: Bad file descriptor"),
        ("trine chat $M <&-", "cannot read stdin: it is not open"),
        ("trine chat $M 0>/dev/null", "cannot read stdin: Bad file descriptor"),
        (r"trine generate $M $'\xff'", "Invalid value for .*: it is not text in UTF-8 .*"),
    ],
)
def test_a_stream_that_the_command_needs_gives_one_line(line, error, folder):
    status, output, errors = shell(line, folder)
    assert (status, output) == (1, "")
    assert re.fullmatch(f"trine: {error}\n", errors)


@pytest.mark.parametrize(
    "line",
    [
        "trine generate $M H 2>&- <&-",
        "echo H | trine chat $M 2>/dev/full",
        main_after("sys.stderr.close()", "generate $M H"),
        main_after(
            "write = lambda self, text: os.write(1, text.encode()); "
            "sys.stdout = type('Out', (), {'write': write})(); "
            "sys.stdin = sys.stderr = type('Sink', (), {'write': len})()",
            "generate $M H",
        ),
    ],
    ids=["descriptors closed", "full", "closed", "only write"],
)
def test_the_command_needs_no_other_stream(line, folder):
    assert shell(line, folder) == (0, ANSWER, "")


def test_an_error_with_no_stderr_stays_out_of_stdout(folder):
    assert shell("trine info $M/nowhere 2>&-", folder) == (1, "", "")


@pytest.mark.parametrize("arguments", ["generate $M H", "--help"])
def test_a_broken_pipe_ends_the_command_silently(arguments, folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert shell(f"trine {arguments}", folder, stdout=pipe) == (1, None, "")


@pytest.mark.parametrize(
    ("line", "output"),
    [
        (f"echo é | {ASCII} trine chat $M --system é", "Hi \\U0001f600!\n"),
        (f"{ASCII} trine generate $M é --stop 😀", "Hi \n"),
        (
            "PYTHONIOENCODING=utf-16-le trine generate $M H 2>&- | iconv -f utf-16le -t utf-8",
            ANSWER,
        ),
    ],
)
def test_text_in_other_encodings(line, output, folder):
    assert shell(line, folder)[:2] == (0, output)


def test_a_chat_answers_up_to_a_line_that_is_not_text(folder):
    line = r"printf 'H\n\xff\nH\n' | PYTHONIOENCODING=utf-8:strict trine chat $M"
    status, output, errors = shell(line, folder)
    assert (status, output) == (1, ANSWER)
    assert errors.splitlines()[1].startswith("trine: a line of stdin is not text in UTF-8")


def test_a_chat_at_a_terminal_goes_on_after_a_line_that_is_not_text(folder):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"\xff\nH\n\x04")
        status, output, errors = shell("trine chat $M", folder, stdin=stdin, input=None)
    assert (status, output) == (0, ANSWER)
    assert errors.startswith("> trine: a line of stdin is not text")


# It downloads a model and chats twice. In between it writes to descriptor 1, as a C library might.
LIBRARY_USER = """
import contextlib, os, sys, traceback, trine
report = open(os.dup(1), "w", encoding="utf-8")
{spoiler}
try:
    streams = sys.stdin, sys.stdout, sys.stderr
    model = trine.Model.load("owner/model", device="cpu")
    for _ in range(2):
        print(model.generate([[dict(role="user", content="H")]])[0].text, file=report)
        if {stray}:
            for descriptor in range(3):
                with contextlib.suppress(OSError):
                    os.write(descriptor, b"stray\\n")
    assert streams == (sys.stdin, sys.stdout, sys.stderr)
except BaseException:
    traceback.print_exc(file=report)
report.close()
os._exit(0)
"""


@pytest.mark.parametrize("state", SPOILERS)
def test_the_library_needs_no_stream(state, folder, tmp_path):
    program = LIBRARY_USER.format(spoiler=SPOILERS[state], stray=state == "descriptors closed")
    with hub_server.serving() as hub:
        hub.commit(hub_server.files_of(folder))
        hub.headers["X-HF-Warning"] = "advice; huggingface_hub logs this."
        line = f'HF_HUB_OFFLINE=0 HF_ENDPOINT={hub.url} HF_HOME={tmp_path} "$PYTHON" -'
        line = f"unset HF_TOKEN HF_HUB_CACHE HF_HUB_DISABLE_PROGRESS_BARS; {line}"
        assert shell(line, folder, input=program)[:2] == (0, 2 * ANSWER)


def on_terminal(program, folder):
    """Everything that a Python program sends to its terminal."""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", program, folder]
    environment = os.environ | {"TERM": "xterm"}
    sent = b""
    with subprocess.Popen(command, env=environment, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while data := os.read(screen, 4096):
                sent += data
    os.close(screen)
    assert process.returncode == 0, sent
    return sent.decode()


def lines_shown(sent):
    """What stays on the screen. Any control sequence that is not modelled here fails the test."""
    lines, column, saved = [""], 0, 0
    for token in re.findall(r"\x1b\[[?\d]*\w|\x1b.|[^\x1b]", sent):
        if token == "\n":
            lines.append("")
        elif token == "\r":
            column = 0
        elif token == "\x1b[K":
            lines[-1] = lines[-1][:column]
        elif token == "\x1b7":
            saved = column
        elif token == "\x1b8":
            column = saved
        elif token not in ("\x1b[?7l", "\x1b[?7h"):
            assert token.isprintable()
            lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
            column += 1
    return lines


def test_the_bar_is_drawn_and_leaves_the_screen_as_it_was(folder):
    program = """
import sys, trine
print("Starting... ", end="", flush=True)
trine.Model.load(sys.argv[1], device="cpu")
print("done")
"""
    sent = on_terminal(program, folder)
    assert "Loading [" in sent
    assert lines_shown(sent) == ["Starting... done", ""]


def test_the_bar_erases_nothing_that_is_printed_beside_it(folder):
    program = """
import sys, time
from trine._progress import tracked
for word in tracked(["one ", "two\\n", "three"], "Counting"):
    assert (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
    print(word, end="", flush=True)
    time.sleep(0.11)
"""
    sent = on_terminal(program, folder)
    assert re.findall(r"(\d+)%", sent) == ["0", "33", "67"]
    first, second = lines_shown(sent)
    assert first.startswith("one two")
    assert second == "three"


def test_no_line_is_lost_while_two_threads_load(folder):
    program = """
import sys, threading, time, trine
def load():
    for _ in range(3):
        trine.Model.load(sys.argv[1], device="cpu")
threads = [threading.Thread(target=load) for _ in range(2)]
for thread in threads:
    thread.start()
count = 0
while any(thread.is_alive() for thread in threads):
    assert (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
    print(count, file=[sys.stdout, sys.stderr][count % 2])
    count += 1
    time.sleep(0.001)
print(count, "lines")
"""
    *lines, total, _ = lines_shown(on_terminal(program, folder))
    assert lines == [str(number) for number in range(int(total.split()[0]))]
