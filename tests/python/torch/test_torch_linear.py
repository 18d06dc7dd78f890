"""`linear` under autograd and torch.compile; TernaryLinear, its state, and adapters on it."""

import copy
import io
import pickle
import re

import pytest
import safetensors.torch

import torch
import trine
from references import TOLERANCES, error, random_int_weight
from trine.torch import TernaryLinear


def random_layer(device, rows=70, columns=128, scale_shape=(), activations="float"):
    """A layer, and its matrix in float64."""
    torch.manual_seed(rows)
    trits = torch.randint(-1, 2, (rows, columns), dtype=torch.int8)
    scale = (torch.rand(scale_shape) + 0.5) / 8
    weight = trine.TernaryWeight.from_trits(trits, scale)
    layer = TernaryLinear.from_weight(weight, torch.randn(rows), activations=activations)
    scale = scale.reshape(rows, -1) if scale_shape else scale.reshape(1, 1)
    dense = trits.double() * scale.repeat_interleave(columns // scale.shape[1], 1)
    return layer.to(device), dense.to(device)


def oracle(x, dense, bias, activations="float"):
    x64 = x.double()
    if activations == "int8":
        factor = 127 / x.detach().float().abs().amax(-1, keepdim=True)
        x64 = x64 + ((x.float() * factor).round() / factor.double() - x64).detach()
    return x64 @ dense.T + bias.double()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize(
    ("batch", "columns", "scale_shape"), [((), 101, ()), ((5,), 128, (70,)), ((2, 3), 192, (70, 3))]
)
def test_values_and_gradients(device, dtype, activations, batch, columns, scale_shape):
    layer, dense = random_layer(device, 70, columns, scale_shape, activations)
    layer.to(dtype)
    x = torch.randn(*batch, columns, device=device, dtype=dtype, requires_grad=True)
    y, expected = layer(x), oracle(x, dense, layer.bias, activations)
    with torch.no_grad():
        assert torch.equal(layer(x), y)
    gradient = torch.randn_like(y)
    actual = torch.autograd.grad(y, (x, layer.bias), gradient)
    wanted = torch.autograd.grad(expected, (x, layer.bias), gradient.double())
    for result, reference in zip((y, *actual), (expected, *wanted), strict=True):
        assert result.dtype == dtype
        assert error(result.detach(), reference.detach()) < TOLERANCES[dtype]


@pytest.mark.parametrize("kind", ["int4", "int8", "dense"])
@pytest.mark.parametrize("compiled", [False, True])
def test_linear_trains_with_any_weight(device, compiling, kind, compiled):
    w, dense = random_int_weight(device, 8 if kind == "int8" else 4, 96, (70, 3), offsets=True)
    trained = [torch.randn(70, device=device, requires_grad=True)]
    if kind == "dense":
        w = dense.float().requires_grad_()
        trained.append(w)

    def layer(x):
        return trine.linear(x, w, bias=trained[0])

    if compiled:
        layer = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 3, 9:
        x = torch.randn(2, tokens, 96, device=device, requires_grad=True)
        y, expected = layer(x), oracle(x, w.double() if kind == "dense" else dense, trained[0])
        gradient = torch.randn_like(y)
        actual = torch.autograd.grad(y, (x, *trained), gradient)
        wanted = torch.autograd.grad(expected, (x, *trained), gradient.double())
        for result, reference in zip((y, *actual), (expected, *wanted), strict=True):
            assert error(result.detach(), reference.detach()) < 1e-5


def test_one_compiled_function_follows_the_layout_of_each_weight(device, compiling):
    """Quantising gives f16 scales that are exact in bf16, and the random ones are neither."""
    multiply = torch.compile(trine.linear, fullgraph=True, backend="aot_eager")
    w, dense = random_int_weight(device, 4, 64, (70, 2), offsets=False)
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    for one in w, trine.IntWeight.quantize(dense.float(), 4, 32), w:
        assert torch.equal(multiply(x, one), trine.linear(x, one))


def test_a_gradient_needs_a_dense_weight_to_be_a_tensor():
    with pytest.raises(TypeError, match=r"linear: .* must be a PyTorch tensor, got ndarray"):
        trine.linear(torch.ones(4, requires_grad=True), torch.eye(4).numpy())


def test_second_derivatives(device):
    layer, dense = random_layer(device)
    x = torch.randn(128, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert error(second, 2 * (dense.T @ dense).sum(0)) < 1e-5


def test_a_compiled_layer_trains(device, compiling):
    layer, dense = random_layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 3, 9:
        x = torch.randn(tokens, 128, device=device, requires_grad=True)
        y = compiled(x)
        y.sum().backward()
        assert error(y.detach(), oracle(x, dense, layer.bias).detach()) < 1e-5
        assert error(x.grad, dense.sum(0).expand_as(x)) < 1e-5


@torch.no_grad()
def test_a_layer_replays_in_cuda_graphs(gpu, compiling):
    layer, dense = random_layer(gpu)
    x = torch.randn(3, 128, device=gpu)
    graph = torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x.normal_()
        graph.replay()
        assert error(y, oracle(x, dense, layer.bias)) < 1e-5
        assert torch.equal(compiled(x), y)


def test_a_state_is_loaded_in_place(device):
    """A CUDA graph keeps the address."""
    layer, dense = random_layer(device)
    fresh = TernaryLinear(128, 70, device=device)
    held = fresh.weight
    fresh.load_state_dict(layer.state_dict())
    assert fresh.weight.data_ptr() == held.data_ptr()
    x = torch.randn(3, 128, device=device)
    assert error(fresh(x).detach(), oracle(x, dense, layer.bias).detach()) < 1e-5


def test_a_pickle_names_no_private_module():
    weight = trine.TernaryWeight.from_dense(torch.eye(4))
    stored = pickle.dumps((weight, TernaryLinear.from_weight(weight)))
    assert not re.search(rb"trine[.\w]*\._", stored)


def test_a_pickled_layer_takes_two_bits_a_weight():
    layer, _ = random_layer("cpu", 201, 1023)
    assert len(pickle.dumps(layer)) < 201 * (256 + 4) + 2500


def test_the_stored_form_is_fixed(device):
    """Rows (1, -1, 0, 1, -1) and (0, 0, -1, -1, 1), low bits first, with 01 for +1."""
    state = {
        "weight": torch.tensor([[0b01001001, 0b10], [0b10100000, 0b01]], dtype=torch.uint8),
        "weight_scale": torch.tensor([0.5, 2.0]),
        "bias": torch.tensor([100.0, 200.0]),
    }
    layer = TernaryLinear(5, 2, device=device)
    x = torch.tensor([1.0, 2, 4, 8, 16], device=device)
    assert layer(x).tolist() == [0, 0]
    layer.load_state_dict(state)
    assert layer(x).tolist() == [95.5, 208]
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0, check_device=False)


def through_safetensors(model):
    fresh = torch.nn.Sequential(TernaryLinear(model[0].in_features, model[0].out_features))
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    return fresh


def through_pickle(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)


@pytest.mark.parametrize("route", [through_safetensors, through_pickle, copy.deepcopy])
@pytest.mark.parametrize(("columns", "scale_shape"), [(101, ()), (6, (70,)), (192, (70, 3))])
def test_a_layer_from_any_device_opens_on_the_cpu(device, route, columns, scale_shape):
    layer, dense = random_layer(device, 70, columns, scale_shape)
    copied = route(torch.nn.Sequential(layer)).cpu()
    x = torch.eye(columns, device=device)
    with torch.no_grad():
        assert error(copied(x.cpu()), oracle(x, dense, layer.bias)) < 1e-6
        assert error(layer(x), oracle(x, dense, layer.bias)) < 1e-6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.zeros(70, 128)}, r"weight: it must be uint8 \[70, 32\], got torch.float"),
        ({"weight": torch.zeros(70, 31).byte()}, r"must be uint8 \[70, 32\], got .* \[70, 31\]"),
        ({"weight_scale": torch.ones(3)}, "scale must be one number"),
        ({"weight_scale": torch.tensor(torch.nan)}, "scale must be finite"),
        ({"weight_scale": None}, "must come together"),
        ({"weight": None, "weight_scale": None}, 'Missing key.*"weight", "weight_scale"'),
        ({"spare": torch.ones(1)}, 'Unexpected key.*"spare"'),
    ],
)
def test_a_bad_state_is_refused_and_the_layer_is_kept(changes, message):
    layer, _ = random_layer("cpu")
    before = layer.state_dict()
    state = {name: value for name, value in (before | changes).items() if value is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_skeleton_on_the_meta_device_takes_a_state(device):
    layer, dense = random_layer(device)
    with torch.device("meta"):
        assigned, emptied = TernaryLinear(128, 70), TernaryLinear(128, 70)
    assert assigned(torch.empty(3, 128, device="meta")).shape == (3, 70)
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(layer.state_dict())
    x = torch.randn(3, 128, device=device)
    with torch.no_grad():
        for loaded in assigned.to(device), emptied:
            assert error(loaded(x), oracle(x, dense, layer.bias)) < 1e-5


def test_bad_arguments_are_named():
    weight = trine.TernaryWeight.from_trits(torch.zeros(3, 8, dtype=torch.int8))
    with pytest.raises(TypeError, match="weight must be a TernaryWeight, got Tensor"):
        TernaryLinear.from_weight(torch.zeros(3, 8))
    with pytest.raises(ValueError, match=r"bias must be \[N\] = \[3\], got \[8\]"):
        TernaryLinear.from_weight(weight, torch.zeros(8))
    with pytest.raises(TypeError, match="bias must be a tensor, got ndarray"):
        TernaryLinear.from_weight(weight, torch.zeros(3).numpy())
    with pytest.raises(ValueError, match='activations must be "float" or "int8"'):
        TernaryLinear(8, 3, activations="int4")
    with pytest.raises(ValueError, match="K = 8"):
        TernaryLinear(8, 3)(torch.zeros(7))


def test_tiles_that_were_moved_or_cut_by_hand_are_refused(device):
    layer, _ = random_layer(device)
    x, tiles = torch.zeros(128, device=device), layer._tiles
    layer._tiles = tiles[:-1]
    with pytest.raises(ValueError, match="contiguous bytes"):
        layer(x)
    layer._tiles = random_layer("cpu")[0]._tiles.cuda() if tiles.is_cuda else tiles.char()
    with pytest.raises(ValueError, match="tiled for another kind of device"):
        layer(x)


def test_lora_learns_through_two_layers(device):
    peft = pytest.importorskip("peft")
    first, _ = random_layer(device, 128, 64, activations="int8")
    second, _ = random_layer(device, 32, 128)
    base = torch.nn.Sequential(first, second)
    x = torch.randn(256, 64, device=device)
    with torch.no_grad():  # The target differs by rank one, in the first layer.
        target = second(first(x) + x[:, :1] * torch.randn(128, device=device))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["0"]))
    optimiser = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 0.02)
    losses = []
    for _ in range(100):
        optimiser.zero_grad()
        loss = (model(x) - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 100
