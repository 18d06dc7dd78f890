"""Wrote stored/, with a build of commit da4e47c. Frozen: see README.md."""

import importlib.util
import pickle
from pathlib import Path

import numpy as np
import safetensors.torch

import torch
import trine
from trine import TernaryWeight
from trine.torch import TernaryLinear

# Later commits have the same version number, but no file of this name.
assert trine.__version__ == "0.1.0"
assert Path(importlib.util.find_spec("trine._ternary").origin).name == "_ternary.py"

STORED = Path(__file__).parent / "stored"


def store(name, value):
    (STORED / name).write_bytes(pickle.dumps(value, protocol=4))


class AsIfOnGpu:
    """Pickles as a weight on a GPU did, but names the CPU, so that it opens on any machine."""

    def __init__(self, weight):
        self.weight = weight

    def __reduce__(self):
        return TernaryWeight.to, (self.weight, "cpu")


trits = (np.arange(4 * 128) ** 2 // 7 % 3 - 1).astype(np.int8).reshape(4, 128)
scales = 0.5, np.float32([1, 2, 3, 4]), np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
weights = [TernaryWeight.from_trits(trits, scale) for scale in scales]
store("weights.pkl", weights)
store("gpu_weight.pkl", AsIfOnGpu(weights[0]))
store("completion.pkl", trine.Completion("def", [67, 68, 69], "stop"))
store("names.pkl", {name: getattr(trine, name) for name in trine.__all__})
for packing in ("row2", "hf"):
    (STORED / f"weight.{packing}").write_bytes(weights[0].to_packed(packing).tobytes())

# Five columns leave the packing's last byte partly empty.
ragged = TernaryWeight.from_trits(
    np.int8([[1, -1, 0, 1, -1], [0, 0, -1, -1, 1]]), np.float32([0.5, 2])
)
layer = TernaryLinear.from_weight(ragged, torch.tensor([100.0, 200.0]))
torch.save((ragged, layer), STORED / "weight_and_layer.pt")
store("int8_layer.pkl", TernaryLinear.from_weight(weights[2], activations="int8"))
state = torch.nn.Sequential(layer).state_dict()
torch.save(state, STORED / "state.pt")
safetensors.torch.save_file(state, STORED / "state.safetensors")
