"""Checkpoints come from strangers: limits, odd files, code that must not run, and terminals."""

import json
import os
import pickle
import pty
import shutil
import subprocess
import sys
import traceback

import pytest
import safetensors

import checkpoints
import trine
import trine._text.template
from checkpoints import EOS, edit_json, encode

MIB = 1 << 20
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = ["tokenizer_config.json", "special_tokens_map.json"]
JSON_FILES = ["config.json", "generation_config.json", INDEX, "tokenizer.json", *SETTINGS]
ALL_FILES = [*JSON_FILES, "chat_template.jinja", WEIGHTS]
HELLO = [{"role": "user", "content": "Hello"}]
EMPTY = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}

# Loads each folder that it is sent, in 1 GB of address space.
CAPPED_LOADER = """
import json, resource, signal, sys, time
import tokenizers, trine

resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
for folder in sys.stdin:
    signal.alarm(60)
    started, outcome = time.perf_counter(), "loaded"
    try:
        trine.Model.load(folder.strip(), device="cpu", max_context=16, cache_bytes=1 << 20)
    except (OSError, ValueError) as error:
        outcome = str(error)
    signal.alarm(0)
    print(json.dumps([outcome, time.perf_counter() - started]), flush=True)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.write_dense(folder, hidden_size=16, intermediate_size=16)
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture
def folder(original, tmp_path):
    yield shutil.copytree(original, tmp_path / "model")
    shutil.rmtree(tmp_path / "model")  # Some of its files are sparse and look huge.


@pytest.fixture(scope="module")
def capped_loader():
    with subprocess.Popen(
        [sys.executable, "-c", CAPPED_LOADER],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.fixture
def outcome(capped_loader, folder, record_property):
    """The error that loading the folder gives under the cap, or else "loaded"."""

    def load():
        print(folder, file=capped_loader.stdin, flush=True)
        line = capped_loader.stdout.readline()
        assert line, f"the loader ended with status {capped_loader.wait()}"
        text, seconds = json.loads(line)
        record_property("seconds", seconds)
        return text

    return load


def vacate(folder, name):
    """The path of one of the files that are read, with nothing there or in its way."""
    (folder / (WEIGHTS if name == INDEX else name)).unlink(missing_ok=True)
    return folder / name


def pack(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_shards(folder, headers):
    names = {f"t{number}": f"{number}.safetensors" for number in range(len(headers))}
    vacate(folder, INDEX).write_text(json.dumps({"weight_map": names}))
    for name, header in zip(names.values(), headers, strict=True):
        (folder / name).write_bytes(pack(header))


def bytes_at(begin, end):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}


def logits(folder):
    return trine.Model.load(folder, device="cpu").logits([1, 2, 3])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", *SETTINGS])
def test_a_file_at_the_limits_loads(name, folder, outcome):
    path = folder / name
    settings = json.loads(path.read_text()) if path.exists() else {}
    text = json.dumps(settings | {"deep": json.loads("[" * 31 + "]" * 31)})
    path.write_text(text.ljust(4 * MIB))
    assert outcome() == "loaded"


@pytest.mark.parametrize("excess", [1, 2**40])
@pytest.mark.parametrize("name", [*JSON_FILES, "chat_template.jinja"])
def test_a_file_that_is_too_large(name, excess, folder, outcome):
    limit = (64 if name == "tokenizer.json" else 4) * MIB
    with vacate(folder, name).open("wb") as file:
        file.truncate(limit + excess)
    assert f"{name}: {limit + excess} bytes is past the limit of {limit}" in outcome()


@pytest.mark.parametrize("form", ["one-too-many", "endless", "after-a-million-objects"])
@pytest.mark.parametrize("name", [*JSON_FILES, WEIGHTS])
def test_json_that_nests_too_deep(name, form, folder, outcome):
    limit = 128 if name == "tokenizer.json" else 32
    # Inside three levels.
    value = "[" * 3 * MIB if form == "endless" else "[" * (limit - 2) + "]" * (limit - 2)
    wide = "{}," * 1_390_000 if form == "after-a-million-objects" else ""
    text = f'{{"model": {{"vocab": [{wide}{value}]}}}}'
    vacate(folder, name).write_bytes(pack(text) if name == WEIGHTS else text.encode())
    message = outcome()
    assert name in message
    assert ("recursion limit" if name == "tokenizer.json" else "past the limit of 32") in message


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "No such file"),
        (lambda path: path.symlink_to(path), "symbolic links"),
    ],
    ids=["pipe", "folder", "device", "broken-link", "loop"],
)
@pytest.mark.parametrize("name", ALL_FILES)
def test_what_is_not_a_regular_file(name, make, cause, folder, outcome):
    make(vacate(folder, name))
    message = outcome()
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("vocab_size", 2**24),
        ("hidden_size", 2**20),
        ("intermediate_size", 2**20),
        ("num_hidden_layers", 1024),
        ("num_attention_heads", 4096),
        ("head_dim", 256),
        ("max_position_embeddings", 2**24),
    ],
)
def test_config_sizes(key, limit, folder, outcome):
    for size in (limit + 1, 2**63, 2**64, 0, -1):
        edit_json(folder / "config.json", **{key: size})
        assert f"{key} must be a whole number from 1 to {limit}" in outcome()
    # Nothing is allocated on the word of the config alone.
    edit_json(folder / "config.json", **{key: limit})
    assert ("loaded" if key == "max_position_embeddings" else "the tensor model.") in outcome()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"eos_token_id": [0] * 1025}, "eos_token_id is longer than the limit of 1024"),
        ({"eos_token_id": [0] * MIB}, "eos_token_id is longer than the limit of 1024"),
        ({"rms_norm_eps": 1e39}, "within the range of f32"),
        ({"rms_norm_eps": 1e-50}, "within the range of f32"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-37, "rope_theta": 1e-30}}, "of f32"),
    ],
    ids=["list", "long-list", "large", "small", "rope"],
)
def test_config_values(changes, cause, folder, outcome):
    edit_json(folder / "config.json", **changes)
    assert cause in outcome()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pack("{}".ljust(4 * MIB + 1)), "bytes is past the limit of 4194304"),
        (lambda: b"\xff" * 16, "do not hold its header"),
        (lambda: pack(dict.fromkeys(range(32769), EMPTY)), "tensors than the limit of 32768"),
        (lambda: pack(dict.fromkeys(range(300_000), 0)), "tensors than the limit of 32768"),
        (lambda: pack({"n" * 256: EMPTY}), "name is past the limit of 255 bytes"),
        (lambda: pack({"a": EMPTY | {"shape": [0] * 9}}), "at most 8 axes"),
        (lambda: pack({"a": EMPTY | {"shape": [0] * MIB}}), "longer than the limit"),
        (lambda: pack({"a": EMPTY | {"shape": [2**32, 2**32]}}), "over 2^56 elements"),
        (lambda: pack({"a": bytes_at(0, 2**56)}), "is cut off"),
        (lambda: pack({"a": bytes_at(2**63 - 2, 2**63 - 1)}), "starts at offset"),
        (lambda: pack({"a": bytes_at(2**64 - 2, 2**64 - 1)}), "data_offsets must be whole"),
        (lambda: pack('{"a": {}, "a": {}}'), "the key a comes twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_past_a_limit(make, cause, folder, outcome):
    (folder / WEIGHTS).write_bytes(make())
    assert cause in outcome()


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": bytes_at(1, 2)}, 2, "a starts at offset 1 and not 0"),
        ({"a": bytes_at(0, 2), "b": bytes_at(1, 3)}, 3, "b starts at offset 1 and not 2"),
        ({"a": bytes_at(0, 2), "b": bytes_at(1, 1)}, 2, "b starts at offset 1 and not 2"),
        ({"a": bytes_at(0, 1)}, 3, "2 bytes at the end belong to no tensor"),
        ({"a": bytes_at(0, 2) | {"shape": [3]}}, 2, "must span the 3 bytes"),
        ({"a": bytes_at(-1, 0)}, 0, "must span"),
        ({"a": bytes_at(0, 1) | {"shape": 1}}, 1, "shape must be a list"),
        ({"a": {"dtype": "U8", "data_offsets": [0, 1]}}, 1, "shape is missing"),
        ("{}\0more", 0, "zero byte"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_what_the_safetensors_library_refuses(header, size, cause, folder, outcome):
    data = pack(header, bytes(size))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    (folder / WEIGHTS).write_bytes(data)
    assert cause in outcome()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ["{}"] * 1025, "more shards than the limit of 1024"),
        (lambda: ["{}".ljust(MIB)] * 5, "brings the headers to 5242880 bytes"),
        (
            lambda: [{f"{shard}{n}": EMPTY for n in range(20_000)} for shard in "ab"],
            "more tensors than the limit of 32768",
        ),
    ],
    ids=["shards", "headers", "tensors"],
)
def test_shards_share_the_limits(make, cause, folder, outcome):
    write_shards(folder, make())
    assert cause in outcome()


def test_misaligned_tensors_that_do_not_fit(folder):
    entry = {"dtype": "F32", "shape": [2**39], "data_offsets": [0, 2**41]}
    start = pack(json.dumps({"a": entry}).ljust(257))
    (folder / WEIGHTS).write_bytes(start)
    os.truncate(folder / WEIGHTS, len(start) + 2**41)
    with pytest.raises(MemoryError, match=f"misaligned tensors need {2**41} bytes"):
        logits(folder)


@pytest.mark.parametrize(
    "name",
    [
        *("../outside.safetensors", "{parent}/outside.safetensors", "up/outside.safetensors"),
        *("up/../outside.safetensors", "", ".", "..", "up\0.safetensors", "pytorch_model.bin"),
    ],
)
def test_a_shard_name_cannot_leave_the_folder(name, folder, outcome):
    (folder / WEIGHTS).rename(folder.parent / "outside.safetensors")
    (folder / "up").symlink_to("..")
    shards = {"a": name.format(parent=folder.parent)}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    assert "a shard must be a file in the model's folder" in outcome()


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def add_traps(folder, sprung):
    """A pickle, and code that the config points to. Each makes `sprung` if it is run."""
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))
    for name in ("remote.py", "jinja2.py"):
        (folder / name).write_text(f"import os; os.mkdir({str(sprung)!r})")
    classes = ["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"]
    for name in ("config.json", "tokenizer_config.json"):
        edit_json(folder / name, auto_map=dict.fromkeys(classes, "remote.Thing"))


def test_no_pickle_is_read_and_no_code_runs(folder, original, tmp_path, monkeypatch):
    add_traps(folder, tmp_path / "sprung")
    monkeypatch.chdir(folder)
    trine._text.template._stop_workers()
    answers = [trine.Model.load(path, device="cpu").generate([HELLO]) for path in (".", original)]
    trine._text.template._stop_workers()
    assert answers[0] == answers[1]
    (folder / WEIGHTS).unlink()
    with pytest.raises(OSError, match="only safetensors checkpoints are read"):
        logits(folder)
    shutil.copy(folder / "pytorch_model.bin", folder / WEIGHTS)
    with pytest.raises(OSError, match="not a safetensors file"):
        logits(folder)
    assert not (tmp_path / "sprung").exists()


# Sets the title, clears the screen with an 8-bit introducer, and rewrites the line.
ESCAPES = "\x1b]0;x\x07\x9b2J\r\x08\x7f"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: edit_json(folder / "config.json", hidden_act=ESCAPES),
        lambda folder: edit_json(folder / "config.json", hidden_size=ESCAPES),
        lambda folder: (folder / "config.json").write_text('{"a": "\x9b' + ESCAPES),
        lambda folder: (folder / WEIGHTS).write_bytes(pack({ESCAPES: {}})),
        lambda folder: (folder / WEIGHTS).write_bytes(pack({ESCAPES: bytes_at(0, 1)})),
        lambda folder: checkpoints.edit_tensors(
            folder, {ESCAPES: checkpoints.read_tensors(folder)["model.norm.weight"]}
        ),
        lambda folder: write_shards(folder, [{ESCAPES: EMPTY}] * 2),
        lambda folder: vacate(folder, INDEX).write_text(
            json.dumps({"weight_map": {"a": ESCAPES + ".safetensors"}})
        ),
        lambda folder: edit_json(folder / "tokenizer.json", version=ESCAPES),
        lambda folder: (folder / "chat_template.jinja").write_text(
            "{{ raise_exception('" + ESCAPES + "') }}"
        ),
    ],
    ids=["value", "type", "syntax", "key", "cut", "spare", "twice", "shard", "tokens", "template"],
)
def test_an_error_quotes_no_control_character(spoil, folder):
    spoil(folder)
    with pytest.raises((OSError, ValueError)) as caught:
        trine.Model.load(folder, device="cpu").generate([HELLO])
    assert "".join(traceback.format_exception(caught.value)).replace("\n", "").isprintable()


def test_a_tokenizer_that_panics(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["post_processor"]["special_tokens"] = {}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="tokenizer"):
        trine.Model.load(folder, device="cpu").generate(["Hello"])


@pytest.mark.parametrize("mode", ["stream", "file", "json", "chat"])
def test_output_reaches_a_terminal_spelled_out(mode, tmp_path):
    checkpoints.write_scripted(tmp_path, [*encode(">" + ESCAPES), EOS], eos_token_id=EOS)
    checkpoints.add_tokenizer(tmp_path, chat_template=">")
    (tmp_path / "prompts").write_text(">")
    arguments = {
        "stream": ["generate", tmp_path, ">"],
        "file": ["generate", tmp_path, "--file", tmp_path / "prompts"],
        "json": ["generate", tmp_path, ">", "--json"],
        "chat": ["chat", tmp_path],
    }[mode]
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "trine", *arguments, "--device=cpu"]
    subprocess.run(command, input=b">\n", stdout=terminal, timeout=120, check=True)
    os.write(terminal, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    line = shown.decode().removesuffix("\r\nEND")
    assert line.isprintable()
    if mode == "json":
        assert json.loads(line)["text"] == ESCAPES
    else:
        assert line == r"\x1b]0;x\x07\x9b2J\x0d\x08\x7f"
