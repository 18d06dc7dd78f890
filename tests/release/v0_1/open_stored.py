"""Opens the pickles and packings that version 0.1 stored. Frozen: see README.md."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import trine

STORED = Path(__file__).parent / "stored"


def load(name):
    return pickle.loads((STORED / name).read_bytes())


# This comes first, since a pickle must open before the program has used the engine.
completion = load("completion.pkl")
assert completion == trine.Completion("def", [67, 68, 69], "stop")
assert dataclasses.asdict(completion)["text"] == "def"

# A function or a class is pickled as the module that defined it, and its name.
names = load("names.pkl")
assert len(names) == 23
for name, value in names.items():
    assert value is getattr(trine, name), name

trits = (np.arange(4 * 128) ** 2 // 7 % 3 - 1).astype(np.int8).reshape(4, 128)
scales = 0.5, [1, 2, 3, 4], [[1, 2], [3, 4], [5, 6], [7, 8]]
weights = [*zip(load("weights.pkl"), scales, strict=True), (load("gpu_weight.pkl"), 0.5)]
for packing, shape in [("row2", (4, 32)), ("hf", (1, 128))]:
    data = np.fromfile(STORED / f"weight.{packing}", np.uint8).reshape(shape)
    weights.append((trine.TernaryWeight.from_packed(data, packing), 1))
    assert_array_equal(trine.TernaryWeight.from_trits(trits).to_packed(packing), data)

for weight, scale in weights:
    assert_array_equal(weight.trits(), trits, strict=True)
    assert_array_equal(weight.scale(), np.float32(scale), strict=True)
    by_group = np.reshape(scale, (4, -1, 1)) if np.ndim(scale) else scale
    dense = (trits.reshape(4, 2, 64) * by_group).reshape(4, 128)
    assert_array_equal(trine.ternary_linear(np.eye(128, dtype=np.float32), weight), dense.T)
