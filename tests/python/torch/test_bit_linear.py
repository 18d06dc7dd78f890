"""BitLinear against the straight-through rule in float64, and both layers in PyTorch's tools."""

import copy
import pickle
import re
import warnings

import pytest
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch
import trine
from references import TOLERANCES, error, straight_through
from trine.torch import BitLinear, TernaryLinear


def random_layer(device, columns=128, rows=70, dtype=torch.float32, bias=True):
    torch.manual_seed(columns)
    return BitLinear(columns, rows, bias, device, dtype)


def assert_trains(call, layer, x, tolerance, dtype=None):
    """`call` stands for the layer, and computes in `dtype`."""
    trained = [x.requires_grad_(), *layer.parameters()]
    y = call(x)
    expected = straight_through(x.to(dtype or x.dtype), layer.weight, layer.bias)
    gradient = torch.randn_like(y)
    actual = torch.autograd.grad(y, trained, gradient)
    wanted = torch.autograd.grad(expected, trained, gradient.double())
    assert y.dtype == (dtype or x.dtype)
    for result, reference in zip((y, *actual), (expected, *wanted), strict=True):
        assert error(result.detach(), reference.detach()) < tolerance


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("batch", "columns", "rows"),
    [((), 101, 70), ((5,), 128, 3), ((2, 3), 200, 64), ((3, 150), 384, 520)],
)
def test_values_and_gradients(device, dtype, batch, columns, rows):
    layer = random_layer(device, columns, rows, dtype, bias=rows != 64)
    x = torch.randn(*batch, columns, device=device, dtype=dtype)
    assert_trains(layer, layer, x, TOLERANCES[dtype])
    frozen = layer.freeze()
    assert type(frozen) is TernaryLinear
    with torch.no_grad():
        assert torch.equal(frozen(x), layer(x))


def test_strided_tensors(device):
    layer = random_layer(device)
    layer.weight = torch.nn.Parameter(torch.randn(128, 70, device=device).T)
    assert_trains(layer, layer, torch.randn(9, 257, device=device)[:, 1::2], 1e-5)


def test_the_rounding_is_bitnets(device):
    """The mean magnitude is 1 and the peak of x is 127, so halves are ties, which go to even."""
    layer = BitLinear(4, 2, device=device)
    layer.load_state_dict({"weight": torch.tensor([[0.5, -0.5, 0.75, -3], [2, -0.25, 0, 1]])})
    x = torch.tensor([127, 9, 2.5, 3.5], device=device, requires_grad=True)
    y = layer(x)
    y.backward(torch.tensor([1.0, 10], device=device))
    assert y.tolist() == [2 - 4, 127 + 4]
    assert x.grad.tolist() == [10, 0, 1, 9]
    assert layer.weight.grad.tolist() == [[127, 9, 2, 4], [1270, 90, 20, 40]]


def test_only_int8_activations_are_saved(device):
    layer, saved = random_layer(device), []
    x = torch.randn(1000, 128, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    others = [one for one in saved if one.data_ptr() != layer.weight.data_ptr()]
    assert sum(one.nbytes for one in others) == 1000 * (128 + 4) + 4


def test_a_row_that_is_not_finite_spoils_only_its_own_result(device):
    x = torch.randn(4, 128, device=device)
    x[1, 5], x[2, 7], x[3] = torch.nan, torch.inf, 0
    layer = random_layer(device)
    y = layer(x)
    assert y[1:3].isnan().all()
    assert y[0].isfinite().all()
    assert torch.equal(y[3], layer.bias)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("tokens", "columns", "rows"), [(0, 8, 4), (3, 0, 4), (3, 8, 0)])
def test_empty_sizes(device, tokens, columns, rows):
    layer = BitLinear(columns, rows, device=device)
    y = layer(torch.ones(tokens, columns, device=device))
    y.sum().backward()
    assert y.shape == (tokens, rows)
    assert not layer.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    layer, x = random_layer(device), torch.randn(6, 128, device=device)
    call = torch.autocast(device, dtype)(layer)
    assert_trains(call, layer, x, TOLERANCES[dtype], dtype)
    assert torch.equal(torch.autocast(device, dtype)(layer.freeze())(x), call(x))


@pytest.mark.parametrize("columns", [101, 128])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiled_layer_trains(device, compiling, columns, autocast):
    layer = random_layer(device, columns)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    dtype = torch.bfloat16 if autocast else torch.float32
    for tokens in 3, 9:
        call = torch.autocast(device, torch.bfloat16, enabled=autocast)(compiled)
        assert_trains(
            call, layer, torch.randn(2, tokens, columns, device=device), TOLERANCES[dtype], dtype
        )


def test_a_layer_trains_in_cuda_graphs(gpu, compiling):
    layer = random_layer(gpu, 200)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            layer.weight.normal_()
        # The compiler's division is not exact, which may move a code by 1.
        assert_trains(compiled, layer, torch.randn(40, 200, device=gpu), 5e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model = torch.nn.Sequential(random_layer(device), torch.nn.ReLU(True), random_layer(device, 70))
    x = torch.randn(5, 128, device=device, requires_grad=True)
    trained = [x, *model.parameters()]
    expected = torch.autograd.grad(model(x).square().sum(), trained)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert all(torch.equal(one.grad, other) for one, other in zip(trained, expected, strict=True))


def test_a_frozen_weight_still_passes_gradients_on(device):
    layer = random_layer(device).requires_grad_(False)
    x = torch.randn(5, 128, device=device, requires_grad=True)
    (actual,) = torch.autograd.grad(layer(x).sum(), x)
    (expected,) = torch.autograd.grad(straight_through(x, layer.weight).sum(), x)
    assert error(actual, expected) < 1e-5
    assert not layer.freeze().bias.requires_grad


def test_derivatives_that_it_lacks_are_refused():
    layer, x = random_layer("cpu"), torch.randn(128, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        layer(forward_ad.make_dual(x, torch.ones(128)))


def test_bad_arguments_are_named(device):
    layer = random_layer(device)
    with pytest.raises(ValueError, match=r"K = 128, got shape \[3, 127\]"):
        layer(torch.zeros(3, 127, device=device))
    with pytest.raises(TypeError, match=r"x must be f32, f16 or bf16, got torch\.float64"):
        layer(torch.zeros(128, device=device, dtype=torch.float64))
    with pytest.raises(ValueError, match="on meta"):
        layer(torch.zeros(128, device="meta"))


def test_it_has_the_state_of_a_linear_layer():
    torch.manual_seed(0)
    dense = torch.nn.Linear(8, 4, bias=False)
    torch.manual_seed(0)
    layer = BitLinear(8, 4)
    torch.testing.assert_close(layer.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert not re.search(rb"trine[.\w]*\._", pickle.dumps(layer))


@pytest.mark.parametrize("kind", [BitLinear, TernaryLinear])
def test_a_huge_layer_on_meta_holds_no_data(kind):
    with torch.device("meta"):
        layer, x = kind(2**20, 2**20, True), torch.empty(3, 2**20, requires_grad=True)
    for one in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)).bfloat16():
        one.load_state_dict(layer.state_dict())
        assert all(value.is_meta for value in one.state_dict().values())
        y = one(x)
        assert (y.shape, y.is_meta) == ((3, 2**20), True)
        assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape
    with pytest.raises(ValueError, match="K = 1048576"):
        layer(x[:, 1:])


@pytest.mark.parametrize("kind", [BitLinear, TernaryLinear])
def test_pytorchs_tools_take_either_layer(device, kind):
    layer = random_layer(device) if kind is BitLinear else random_layer(device).freeze()
    x = torch.randn(5, 128, device=device)
    expected = layer(x)

    def new(**options):
        return (
            TernaryLinear(128, 70, activations="int8", **options)
            if kind is TernaryLinear
            else BitLinear(128, 70, True, **options)
        )

    emptied, assigned = new(device="meta").to_empty(device=device), new(device="meta")
    emptied.reset_parameters()
    emptied.load_state_dict(layer.state_dict())
    assigned.load_state_dict(layer.state_dict(), assign=True)
    exported = torch.export.export(layer, (x,)).module()
    tensors = dict([*layer.named_parameters(), *layer.named_buffers()])
    for call in emptied, assigned, exported, copy.deepcopy(layer).share_memory():
        assert error(call(x).detach(), expected.detach()) < 1e-5
    assert torch.equal(torch.func.functional_call(new(device=device), tensors, x), expected)
    assert torch.nn.utils.skip_init(kind, 128, 70).weight.device.type == "cpu"
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 5 * 128 * 70
    with pytest.raises(RuntimeError, match="meta"):
        layer.load_state_dict(new(device="meta").state_dict())


@pytest.mark.parametrize("kind", [BitLinear, TernaryLinear])
def test_a_layer_can_be_built_of_fake_tensors(kind):
    with FakeTensorMode():
        assert kind(8, 4)(torch.ones(2, 8)).shape == (2, 4)


def test_shared_memory_covers_a_packed_weight():
    assert TernaryLinear(8, 4).share_memory().weight.is_shared()


def test_a_layer_on_meta_freezes():
    assert BitLinear(8, 4, device="meta").freeze().state_dict()["weight"].is_meta


MAKERS = {
    "TernaryWeight.quantize": trine.TernaryWeight.quantize,
    "TernaryWeight.from_dense": trine.TernaryWeight.from_dense,
    "TernaryWeight.from_trits": lambda w: trine.TernaryWeight.from_trits(w.char(), w[:, 0]),
    "TernaryWeight.from_packed": lambda w: trine.TernaryWeight.from_packed(
        w.byte(), "row2", w[0, 0]
    ),
    "IntWeight.quantize": lambda w: trine.IntWeight.quantize(w, group=None),
    "IntWeight.from_codes": lambda w: trine.IntWeight.from_codes(w.char(), w[:, 0], bits=4),
    "IntWeight.from_codes: offset": lambda w: trine.IntWeight.from_codes(
        w.char(), torch.ones(4), bits=4, offset=w[:, 0]
    ),
}


@pytest.mark.parametrize("name", MAKERS)
def test_packing_warns_of_a_gradient_that_it_drops(name):
    make, w = MAKERS[name], torch.ones(4, 16, requires_grad=True)
    with pytest.warns(UserWarning, match=f"{name}.* requires a gradient.*BitLinear") as caught:
        assert make(w).shape[0] == 4
    assert caught[0].filename == __file__
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="requires a gradient"):
        make(forward_ad.make_dual(w.detach(), torch.ones(4, 16)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make(w.detach())
        with torch.no_grad():
            make(w)
