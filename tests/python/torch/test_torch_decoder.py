"""The decoder's public ops against PyTorch in float64, and the example engine that uses them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from torch.nn import functional

import torch
import trine
from references import error

EXAMPLE = Path(__file__).parents[3] / "examples/paged_engine.py"


def normed(x, weight):
    return functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-6)


def rotated(x, positions, frequencies, interleaved):
    """Each pair is a complex number."""
    pairs, x = len(frequencies), x.double().clone()
    sides = [slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)]
    real, imaginary = sides if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    angles = (positions[..., None, None] * frequencies).double()
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles)
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5,), (0, 8), (3, 2, 128), (2, 3, 2564), (2, 5001), (1, 9000)])
def test_rms_norm(shape, dtype, device):
    torch.manual_seed(0)
    x = torch.randn(*shape, 2, device=device).to(dtype).movedim(-1, 0).contiguous()[1]
    x = x.transpose(0, 1) if x.ndim == 3 else x
    weight, residual = torch.randn(shape[-1], device=device), torch.randn(x.shape, device=device)
    bound = {"atol": 1e-6, "rtol": max(torch.finfo(dtype).eps, 1e-5), "check_dtype": False}
    torch.testing.assert_close(trine.rms_norm(x, weight), normed(x, weight), **bound)
    for other in (residual, residual.to(dtype)):
        out, total = trine.rms_norm(x, weight, residual=other)
        assert (out.dtype, torch.equal(total, x + other)) == (dtype, True)
        torch.testing.assert_close(out, normed(total, weight), **bound)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("tokens", "dim", "pairs"), [((5,), 128, 64), ((2, 3), 80, 16), ((4,), 7, 3), ((1,), 1024, 512)]
)
def test_rope_turns_q_and_k_within_their_shared_array(tokens, dim, pairs, interleaved, device):
    torch.manual_seed(0)
    positions = torch.randint(200_000, tokens, device=device)
    frequencies = 1e4 ** -torch.rand(pairs, device=device)
    for dtype in (torch.float32, torch.float16):
        qkv = torch.randn(*tokens, 9, dim, device=device).to(dtype)
        expected = rotated(qkv, positions, frequencies, interleaved)
        expected[..., 7:, :] = qkv[..., 7:, :]
        trine.rope(
            qkv[..., :5, :], qkv[..., 5:7, :], positions, frequencies, interleaved=interleaved
        )
        assert error(qkv, expected) < 4 * max(torch.finfo(dtype).eps, 1e-6)


def test_embedding_takes_every_kind_of_weight(device):
    torch.manual_seed(0)
    codes = torch.randint(-1, 2, (37, 128), dtype=torch.int8, device=device)
    scale = 2.0 ** torch.randint(-3, 3, (37,), device=device)
    dense, ids = codes * scale[:, None], torch.randint(37, (3, 5), device=device).T
    packed = (
        trine.TernaryWeight.from_trits(codes, scale),
        trine.IntWeight.from_codes(codes, scale, bits=4),
    )
    for w in (dense, *packed):
        assert torch.equal(trine.embedding(w, ids), dense[ids])
        assert torch.equal(trine.embedding(w, ids[0].int(), dtype="bf16"), dense[ids[0]].bfloat16())
        assert trine.embedding(w, ids[:0]).shape == (0, 3, 128)
        with pytest.raises(ValueError, match="embedding: ids"):  # noqa: PT012
            trine.embedding(w, ids + 37)
            trine.check()


def test_sample_follows_the_distribution(device):
    logits = torch.tensor([2.0, 0, 1, -1, 1.5, -9], device=device)
    tokens = trine.sample(logits.expand(20_000, 6), temperature=2, top_k=4, seed=5)
    expected = (logits / 2).exp() * (logits >= 0)
    assert tokens.dtype == torch.int32
    assert (tokens.bincount(minlength=6) / 20_000 - expected / expected.sum()).abs().max() < 0.01


def test_an_array_of_options_gives_each_row_its_own(device):
    torch.manual_seed(0)
    logits = torch.randn(40, 300, device=device)
    logits[7, 3] = torch.nan
    options = {
        "temperature": torch.tensor([0, 0.5, 1, 2] * 10).half(),
        "top_k": torch.tensor([0, 3, 50, 0, 1] * 8),
        "top_p": torch.tensor([1, 0.5, 0.9, 1, 1, 1, 0.125, 1] * 5),
        "min_p": torch.tensor([0, 0.25] * 20),
        "seed": torch.arange(100, 140, dtype=torch.int32),
    }
    arrays = {name: values.to(device) for name, values in options.items()}
    tokens = trine.sample(logits, **arrays).tolist()
    assert tokens == trine.sample(logits, **arrays | {"seed": 100}).tolist()
    for row, token in enumerate(tokens):
        own = {name: values[row].item() for name, values in options.items()}
        assert token == trine.sample(logits[row : row + 1], **own).item()
    assert (tokens[7], tokens[::4]) == (-1, logits[::4].argmax(1).tolist())


def test_numpy_arrays():
    x = trine.embedding(np.eye(4, dtype=np.float32), np.array([[3, 0]]))[0]
    trine.rope(x[:, None], x[:, :0, None].repeat(4, 2), np.array([1, 1]), np.float32([np.pi / 2]))
    out = trine.rms_norm(x, np.ones(4, np.float32), eps=0)
    np.testing.assert_allclose(out, [[0, 0, 0, 2], [0, 2, 0, 0]], atol=1e-6)
    assert trine.sample(out, temperature=0, seed=0).tolist() == [3, 1]


X, IDS = torch.zeros(2, 1, 4), torch.zeros(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: trine.rms_norm(X, torch.ones(3)), "weight must"),
        (lambda: trine.rms_norm(X, torch.ones(4), eps=-1), "eps must"),
        (lambda: trine.rms_norm(X, torch.ones(4), residual=X[0]), "residual must"),
        (lambda: trine.rope(X, X + 1, IDS, torch.ones(3)), "3 frequencies need 6 channels"),
        (lambda: trine.rope(X, X + 1, IDS[:1], torch.ones(2)), "positions must"),
        (lambda: trine.rope(X, X, IDS, torch.ones(2)), "overlap"),
        (lambda: trine.rope(X, X + 1, IDS, torch.ones(513)), "at most 512"),
        (lambda: trine.embedding(X[0], IDS, dtype="f64"), "dtype must"),
        (lambda: trine.embedding(X[0], [0]), "ids must"),
        (lambda: trine.sample(X, temperature=1, seed=0), "logits must"),
        (lambda: trine.sample(X[0], temperature=-1, seed=0), "temperature must"),
        (lambda: trine.sample(X[0], temperature=1, top_p=0, seed=0), "top_p must"),
        (lambda: trine.sample(X[0], temperature=1, seed=IDS), "seed must"),
        (lambda: trine.sample(X[0], temperature=1, seed=None), "seed must"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_gradients_are_right_or_refused(device):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device) for shape in [(9, 32), (32,), (4, 32)]]
    ids = torch.tensor([1, 8, 1, 0], device=device)

    def gradients(loss, dtype):
        own = [leaf.to(dtype).clone().requires_grad_() for leaf in leaves]
        return torch.autograd.grad(loss(*own), own)

    def ours(table, weight, residual):
        out, total = trine.rms_norm(trine.embedding(table, ids), weight, residual=residual)
        return (trine.rms_norm(out, weight) * total).sum()

    def theirs(table, weight, residual):
        total = table[ids] + residual
        return (normed(normed(total, weight), weight) * total).sum()

    for mine, other in zip(
        gradients(ours, torch.float32), gradients(theirs, torch.float64), strict=True
    ):
        assert error(mine, other) < 1e-4
    q = leaves[2].clone().requires_grad_().clone()[:, None]
    with pytest.raises(RuntimeError, match="rope works in place"):
        trine.rope(q, q.detach() + 1, ids, leaves[1][:4])


def step(w, ids, weight, frequencies, seeds):
    x = trine.embedding(w, ids)
    x, total = trine.rms_norm(x, weight, residual=x * 2)
    heads = x.unflatten(1, (4, 32))
    trine.rope(heads[:, :3], heads[:, 3:], ids, frequencies)
    return trine.sample(x, temperature=1.0, top_k=5, seed=seeds), x, trine.rms_norm(total, weight)


def step_inputs(device):
    torch.manual_seed(0)
    w = trine.TernaryWeight.quantize(torch.randn(20, 128, device=device))
    ids, seeds = torch.randint(20, (2, 6), device=device).unbind()
    return (
        w,
        ids.clone(),
        torch.randn(128, device=device),
        torch.rand(16, device=device),
        seeds.clone(),
    )


@pytest.mark.usefixtures("compiling")
def test_they_compile_into_one_graph(device):
    inputs = step_inputs(device)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), step(*inputs), atol=0, rtol=0)


def test_a_cuda_graph_replays_them_on_new_ids_and_seeds(gpu):
    inputs, graph, stream = step_inputs(gpu), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        results = step(*inputs)
    inputs[1].random_(20)
    inputs[4].random_(1000)
    graph.replay()
    torch.testing.assert_close(results, step(*inputs), atol=0, rtol=0)


def test_the_example_engine_gives_the_models_tokens(device):
    example = runpy.run_path(EXAMPLE)
    model = trine.Model.load(example["STORY_MODEL"], device=device, dtype="f32")
    texts = [
        "Once upon a time",
        "The",
        "One day a small dog found a red ball, and " * 3,
        "She said",
    ]
    prompts = list(map(model.tokenize, texts))
    engine = example["Engine"](example["STORY_MODEL"], device, pages=6)
    answers = engine.generate(prompts, 20)
    assert len(engine.free_pages) == 6
    for prompt, answer in zip(prompts, answers, strict=True):
        # An int8 activation can round the other way, which may flip a near tie.
        logits = model.logits(prompt + answer)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[range(20), answer]).max() < 0.1
    same = [
        a == b.token_ids
        for a, b in zip(answers, model.generate(prompts, max_tokens=20), strict=True)
    ]
    assert sum(same) >= 3
