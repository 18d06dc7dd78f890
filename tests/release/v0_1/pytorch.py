"""Version 0.1 in PyTorch and transformers, given a BitNet model's folder. Frozen: see README.md."""

import pickle
import sys
import tempfile
from pathlib import Path

import safetensors.torch
from torch.testing import assert_close

import torch
import transformers
import trine
from trine.torch import TernaryLinear
from trine.transformers import convert

STORED = Path(__file__).parent / "stored"
X = torch.tensor([1.0, 2, 4, 8, 16])


def layers():
    trits = torch.tensor([[1, -1, 0, 1, -1], [0, 0, -1, -1, 1]], dtype=torch.int8)
    weight, bias = trine.TernaryWeight.from_trits(trits, 2), torch.tensor([100.0, 200.0])
    assert TernaryLinear.from_weight(weight, bias)(X).tolist() == [82, 208]

    layer = TernaryLinear.from_weight(weight=weight, bias=bias, activations="float")
    x = X.clone().requires_grad_()
    trine.add(layer.forward(x=x), trine.ternary_linear(x, weight)).sum().backward()
    assert x.grad.tolist() == [4, -4, -4, 0, 0]
    assert layer.bias.grad.tolist() == [1, 1]

    assert TernaryLinear(5, 2, False, "cpu", torch.float32).bias is None
    int8 = TernaryLinear(
        in_features=5, out_features=2, bias=True, device="cpu", dtype=torch.half, activations="int8"
    )
    assert isinstance(int8, torch.nn.Linear)
    assert (int8.in_features, int8.out_features, int8.activations) == (5, 2, "int8")
    assert (int8.weight.device.type, int8.bias.dtype) == ("cpu", torch.half)
    assert "int8" in int8.extra_repr()
    int8.load_state_dict(layer.state_dict())
    int8.reset_parameters()
    assert_close(int8.to("cpu")(torch.tensor([127, 0.4, 0, 0, 0])), torch.tensor([354.0, 200]))


def stored():
    weight, layer = torch.load(STORED / "weight_and_layer.pt", weights_only=False)
    assert trine.ternary_linear(X, weight).tolist() == [-4.5, 8]
    assert layer(X).tolist() == [95.5, 208]

    int8 = pickle.loads((STORED / "int8_layer.pkl").read_bytes())
    trits = (torch.arange(4 * 128) ** 2 // 7 % 3 - 1).view(4, 128)
    dense = trits * torch.arange(1.0, 9).view(4, 2).repeat_interleave(64, dim=1)
    assert_close(int8(127 * torch.eye(128) + 0.4 * (1 - torch.eye(128))), 127 * dense.T)

    for state in (
        torch.load(STORED / "state.pt", weights_only=True),
        safetensors.torch.load_file(STORED / "state.safetensors"),
    ):
        model = torch.nn.Sequential(TernaryLinear(5, 2))
        model.load_state_dict(state)
        assert model(X).tolist() == [95.5, 208]


def converted(folder):
    """The oracle is transformers' own model."""
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(15).view(5, 3)
    model = load(folder)
    expected = model(ids).logits

    def agrees(logits):
        # The last bit of an activation can flip its rounding to int8, in a rare sequence.
        errors = (logits - expected).abs().amax((1, 2))
        assert errors.median() < 1e-4, errors

    agrees(load(folder, attn_implementation="trine")(ids).logits)
    assert convert(model=model) is model
    assert isinstance(model.model.layers[0].mlp.up_proj, TernaryLinear)
    agrees(model(ids).logits)
    with tempfile.TemporaryDirectory() as saved:
        convert(load(folder)).save_pretrained(saved)
        engine = trine.Model.load(saved, device="cpu", dtype="f32")
        agrees(torch.stack([torch.from_numpy(engine.logits(row)) for row in ids.tolist()]))


layers()
stored()
# transformers' BitNet layers would otherwise compile themselves.
with torch.no_grad(), torch.compiler.set_stance("force_eager"):
    converted(sys.argv[1])
