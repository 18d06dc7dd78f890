"""The commands of version 0.1, given the scripted model's folder. Frozen: see README.md.

It writes files in the current folder. With `--kernels`, it runs only the benchmark of the kernels.
"""

import json
import math
import runpy
import sys
from pathlib import Path
from unittest import mock


def trine(line, *, stdin="", status=0):
    """The stdout of `python -m trine LINE`. It runs in this process, to import only once."""
    Path("stdin").write_text(stdin)
    with (
        open("stdin") as source,
        open("stdout", "w") as sink,
        mock.patch.multiple(sys, argv=["trine", *line.split()], stdin=source, stdout=sink),
    ):
        try:
            runpy.run_module("trine", run_name="__main__")
            code = 0
        except SystemExit as end:
            code = end.code or 0
    assert (1 if isinstance(code, str) else code) == status, (line, code)
    return Path("stdout").read_text()


def records(line):
    return [json.loads(record) for record in trine(f"{line} --json").splitlines()]


def holds(record, **expected):
    """A later version may add fields."""
    assert {name: record[name] for name in expected} == expected, record


def kernels():
    timed = records("bench --device cpu --repeats 1 --plot kernels.svg")
    assert {"cache write", "paged decode", "causal attention"} <= {one["kernel"] for one in timed}
    for record in timed:
        assert record.keys() >= {"device", "shape", "dtype", "microseconds", "bound"}
        assert math.isclose(record["share"], record["rate"] / record["ceiling"])
    assert "paged decode" in Path("kernels.svg").read_text()


def models(folder):
    Path("model").symlink_to(folder)
    local = "model --device cpu"
    hub = "release/scripted --revision v1 --device cpu --dtype f32"
    loaded = f"{hub} --cache-bytes 1048576"

    assert trine(f"generate {local} c") == "abcdef\n"
    assert trine(f"generate {loaded} c --chat --max-tokens 2") == "ab\n"
    assert trine(f"generate {local} c --no-chat") == "def\n"
    Path("prompts").write_text("c\n\nd\n")
    assert trine(f"generate {local} --file prompts --no-chat") == "def\n\nef\n"
    _, second = records(f"generate {local} --file prompts --no-chat")
    holds(second, prompt="d", text="ef", token_ids=[68, 69], finish_reason="stop")

    assert trine(f"chat {loaded} --system c", stdin="One\nTwo\n") == "def\ndef\n"
    # At this temperature every token is about as likely as any other, unless a filter keeps one.
    hot = "--temperature 100 --max-tokens 5"
    for command in (f"generate {local} Hello", f"chat {local}"):
        assert trine(f"{command} --stop d --stop ?", stdin="Hello\n") == "abc\n"
        assert trine(f"{command} {hot} --top-k 1", stdin="Hello\n") == "abcde\n"
        assert trine(f"{command} {hot} --top-p 0.001", stdin="Hello\n") == "abcde\n"
        drawn, again = (trine(f"{command} {hot} --seed 7", stdin="Hello\n") for _ in range(2))
        assert drawn == again != "abcde\n"

    # The model is all but certain of eight of these tokens, and has no guess for the first.
    Path("text").write_text("xyzxyzxyz")
    (record,) = records(f"perplexity {loaded} text --window 4 --stride 3")
    holds(record, tokens=10, scored_tokens=9, window=4, stride=3)
    expected = 260 ** (1 / 9)
    assert math.isclose(record["perplexity"], expected, rel_tol=1e-4), (record, expected)
    assert f"{expected:.3f}" in trine(f"perplexity {local} text")

    (record,) = records(f"bench {loaded} --batch 2 --prompt-tokens 5 --new-tokens 3 --repeats 1")
    holds(record, dtype="f32", batch=2, prompt_tokens=5, new_tokens=3)
    assert record["device"]
    assert min(record["prefill_tokens_per_second"], record["decode_tokens_per_second"]) > 0

    assert {"trine", "cpu", "gpu"} <= {line.split()[0] for line in trine("info").splitlines()}
    facts = [line.split() for line in trine(f"info {hub}").splitlines()]
    assert ["vocab", "260"] in facts
    assert ["cache", "dtype", "f32"] in facts
    assert "perplexity" in trine("--help")
    assert trine("generate absent Hello", status=1) == ""


if sys.argv[1] == "--kernels":
    kernels()
else:
    models(sys.argv[1])
