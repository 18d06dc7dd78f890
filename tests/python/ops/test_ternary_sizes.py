"""The GPU's ternary kernels at the sizes of real models, where rings wrap and blocks take many
tiles. The float64 reference runs on the GPU too. TRINE_CUDA_TARGET picks the path."""

import random

import pytest

import torch
import trine

SHAPES = [(2560, 2560), (13824, 2560), (2560, 6912), (3203, 8640), (40000, 1024), (999, 320)]
TOKENS = [1, 2, 3, 4, 5, 16, 17, 32, 50, 64, 65, 128, 129, 200, 256, 257, 400, 1000, 2500]
ROUNDING = {torch.float32: 0, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def reference(x, dense, activations):
    if activations == "float":
        return x.double() @ dense.T
    peak = x.float().abs().amax(-1, keepdim=True)
    factor = torch.full_like(peak, 127) / peak
    return (x * factor).round().double() @ dense.T / factor


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_every_batch_matches_float64(gpu, rows, columns, grouped, activations):
    torch.manual_seed(rows)
    choose = random.Random(rows).choice
    groups = columns // (64 if columns % 128 else 128) if grouped else 1
    trits = torch.randint(-1, 2, (rows, columns), dtype=torch.int8, device=gpu)
    scale = torch.rand(rows, groups, device=gpu) + 0.5
    w = trine.TernaryWeight.from_trits(trits, scale)
    dense = trits * scale.double().repeat_interleave(columns // groups, 1)
    bias = torch.randn(rows, device=gpu)
    for tokens in TOKENS:
        for dtype in ROUNDING:
            x = torch.randn(tokens, columns, device=gpu).to(dtype)
            out = torch.full((tokens + 1, rows), torch.nan, device=gpu, dtype=choose([*ROUNDING]))
            trine.ternary_linear(x, w, bias=bias, activations=activations, out=out[:-1])
            expected = reference(x, dense, activations) + bias
            error = (out[:-1] - expected).abs().max() / expected.abs().max()
            assert error < 1e-5 + ROUNDING[out.dtype], (tokens, dtype, out.dtype)
            assert out[-1].isnan().all()


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_int8_rows_have_the_same_bits_in_every_batch(gpu, rows, columns):
    torch.manual_seed(rows)
    trits = torch.randint(-1, 2, (rows, columns), dtype=torch.int8, device=gpu)
    w = trine.TernaryWeight.from_trits(trits, torch.rand(rows, device=gpu))
    x = torch.randn(max(TOKENS), columns, device=gpu)
    whole = trine.ternary_linear(x, w, activations="int8")
    for tokens in TOKENS:
        assert torch.equal(trine.ternary_linear(x[:tokens], w, activations="int8"), whole[:tokens])


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_chain_of_layers_waits_for_each_result(gpu, tokens, activations):
    """On Hopper each kernel starts before the last has ended, here on the very same buffers."""
    torch.manual_seed(0)
    w = trine.TernaryWeight.quantize(torch.randn(2560, 2560, device=gpu) / 35)
    start = torch.randn(tokens, 2560, device=gpu).bfloat16()
    buffers = torch.empty(2, *start.shape, device=gpu, dtype=start.dtype)

    def chain(between):
        buffers[0] = start
        for step in range(20):
            x, out = buffers[step % 2], buffers[1 - step % 2]
            trine.ternary_linear(x, w, activations=activations, out=out)
            between()

    chain(torch.cuda.synchronize)
    expected = buffers.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(buffers, expected)
