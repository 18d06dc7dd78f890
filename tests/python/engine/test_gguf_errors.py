"""A GGUF file that is broken, or that the engine cannot run, gets an error that names the cause."""

import struct

import numpy as np
import pytest

import checkpoints
import gguf_files
import trine
from gguf_files import convert

UP = "blk.0.ffn_up.weight"
F32, Q8_0, I2_S = 0, 8, 36


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return checkpoints.write_dense(tmp_path_factory.mktemp("tiny"), **sizes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def refusal(path, kind=ValueError):
    with pytest.raises(kind) as caught:
        trine.Model.load(path, device="cpu")
    assert str(path.parent) in str(caught.value)
    return str(caught.value)


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(*fields, tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(fields)


def key(name, layout, *values):
    return string(name) + struct.pack(f"<{layout}", *values)


def with_tensors(*records, data=0):
    """Each record is a name, the axes from the fastest, a type and an offset."""
    fields = [key(b"general.architecture", "I", 8) + string(b"llama")]
    for name, axes, kind, offset in records:
        fields.append(key(name, f"I{len(axes)}QIQ", len(axes), *axes, kind, offset))
    start = header(*fields, tensors=len(records), keys=1)
    return start + bytes(-len(start) % 32 + data)


BROKEN = {
    "not a GGUF file": b"GGML" + bytes(20),
    "version 1 is not supported": b"GGUF\1\0\0\0" + bytes(16),
    "big-endian": b"GGUF\0\0\0\3" + bytes(16),
    "tensors is past the limit of 32768": header(tensors=2**63),
    "keys is past the limit of 4096": header(keys=4097),
    "name is past the limit of 255": header(struct.pack("<Q", 256), keys=1),
    "header past the limit of 67108864": header(key(b"a", "IQ", 8, 2**64 - 1), keys=1),
    "arrays past the limit of 4194304": header(key(b"a", "IIQ", 9, 10, 2**61), keys=1),
    "array of arrays": header(key(b"a", "IIQ", 9, 9, 1), keys=1),
    r"\xff\x1b has the unknown value type 13": header(key(b"\xff\x1b", "I", 13), keys=1),
    "key a comes twice": header(2 * key(b"a", "IB", 0, 0), keys=2),
    "must be a power of two, got 24": header(key(b"general.alignment", "II", 4, 24), keys=1),
    "general.architecture is missing": header(),
    "a has 5 axes": with_tensors((b"a", [1] * 5, F32, 0)),
    "has an axis of 0": with_tensors((b"a", [0], F32, 0)),
    "has an axis of 4294967296": with_tensors((b"a", [2**32, 2**32], F32, 0)),
    "the tensor a has the type Q3_K": with_tensors((b"a", [256], 11, 0)),
    "the tensor a has the type with id 999": with_tensors((b"a", [256], 999, 0)),
    "does not divide into Q8_0's blocks of 32": with_tensors((b"a", [16, 2], Q8_0, 0)),
    "does not divide into I2_S's blocks of 128": with_tensors((b"a", [16, 4], I2_S, 0)),
    "b starts at offset 0 and not 32": with_tensors(
        (b"a", [8], F32, 0), (b"b", [8], F32, 0), data=64
    ),
    "tensor a comes twice": with_tensors((b"a", [8], F32, 0), (b"a", [8], F32, 32), data=64),
    "7 bytes at the end belong to no tensor": with_tensors((b"a", [8], F32, 0), data=39),
    "token_embd.weight is missing": with_tensors((b"a", [8], F32, 0), data=32),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_broken_headers(cause, path):
    path.write_bytes(BROKEN[cause])
    assert cause in refusal(path)


def test_a_file_cut_anywhere(folder, path):
    whole = convert(folder, path, "Q8_0").path.read_bytes()
    for size in [*range(0, 1400, 7), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert "is cut off" in refusal(path, OSError)


def test_a_pointer_of_git_lfs(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(path, OSError)


UNSUPPORTED = {
    "architecture gemma3 is not supported": {"architecture": "gemma3"},
    "experts (llama.expert_count)": {"keys": {"llama.expert_count": 8}},
    "prism.hadamard.size": {"keys": {"prism.hadamard.size": 128}},
    "sliding window in only some layers": {
        "architecture": "qwen3",
        "keys": {"qwen3.attention.sliding_window": 16},
    },
    "llama.block_count is missing": {"keys": {"llama.block_count": None}},
    "block_count must be a whole number from 1 to 1024": {"keys": {"llama.block_count": 1025}},
    "freq_base must be a number above 0": {"keys": {"llama.rope.freq_base": float("nan")}},
    "head_count has several values": {"keys": {"llama.attention.head_count": [4, 2]}},
    "dimension_count must be the size of a head, 8": {"keys": {"llama.rope.dimension_count": 4}},
    "none, linear or yarn, got longrope": {"keys": {"llama.rope.scaling.type": "longrope"}},
    f"{UP} is missing": {"tensors": {UP: None}},
    f"{UP} must be [32, 32] by its metadata, got [8, 32]": {"tensors": {UP: np.ones((8, 32))}},
    "blk.0.ssm_a has no place": {"tensors": {"blk.0.ssm_a": [1]}},
    "blk.1.ffn_norm.weight has no place": {"tensors": {"blk.1.ffn_norm.weight": [1]}},
    f"scale of {UP} must be one finite float": {"tensors": {"blk.0.ffn_up.scale": [1, 2]}},
    "rope_freqs.weight holds 0": {"tensors": {"rope_freqs.weight": [1, 1, 0, 1]}},
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_models_that_cannot_run(cause, folder, path):
    assert cause in refusal(convert(folder, path, **UNSUPPORTED[cause]).path)


@pytest.mark.parametrize(
    ("kind", "at", "spoilt", "cause"),
    [
        ("Q8_0", 3 * 34, b"\0\x7c", "has a scale that is NaN or infinite in row 3"),
        ("I2_S", 256, b"\xff" * 4, "has a scale that is NaN or infinite"),
        ("I2_S", 2, b"\x75", "holds the invalid 2-bit code 3 at [1, 2]"),
    ],
)
def test_bad_blocks(kind, at, spoilt, cause, folder, path):
    whole = bytearray(convert(folder, path, {UP: kind}).path.read_bytes())
    weight = gguf_files.read_floats(folder)["model.layers.0.mlp.up_proj.weight"]
    start = whole.index(gguf_files.encode(weight, kind).data.tobytes()) + at
    whole[start : start + len(spoilt)] = spoilt
    path.write_bytes(whole)
    assert f"{UP} {cause}" in refusal(path)


def test_broken_splits(folder, path):
    first = convert(folder, path, split=4).path
    second, third = (path.with_name(f"model-0000{part}-of-00003.gguf") for part in (2, 3))
    whole = first.read_bytes()
    first.write_bytes(whole.replace(b"tensors.count\5\0\0\0\x0c", b"tensors.count\5\0\0\0\x0d"))
    assert "split.tensors.count is 13, but the parts hold 12" in refusal(first)
    path.write_bytes(whole)
    assert "must be named as in" in refusal(path)
    third.unlink()
    assert third.name in refusal(first, OSError)
    third.write_bytes(second.read_bytes())
    assert "expected part 3 of 3, got part 2 of 3" in refusal(first)
