"""Arrays of each library, streams and CUDA graphs."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import torch
import trine
from references import assert_paged
from trine import TernaryWeight

TRITS = np.array([[1, 1, 1, 1], [1, 0, -1, 0]], np.int8)
X = np.array([[1, 2, 3, 4], [5, 6, 8, 8]], np.float32)
Y = [[10, -2], [27, -3]]


@pytest.fixture(scope="module")
def w():
    return TernaryWeight.from_trits(TRITS)


class Foreign:
    """An array of a library that trine knows only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Offset(Foreign):
    """Predates DLPack 1.0, leaves out the strides, and starts 16 bytes into its data."""

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor")
        words = (ctypes.c_uint64 * 6).from_address(pointer)
        words[0], words[4], words[5] = words[0] - 16, 0, 16
        return capsule


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_in_numpy_out(w, dtype):
    x = X[::-1].astype(dtype)[::-1]
    x.flags.writeable = False
    y = trine.ternary_linear(x, w)
    assert (type(y), y.dtype, y.tolist()) == (np.ndarray, dtype, Y)


def test_numpy_fp8_cache():
    rows = np.array([[[1, -3]], [[2000, 0.53]]], np.float32)
    k, v = np.zeros((2, 1, 2, 1, 2), ml_dtypes.float8_e4m3fn)
    scales = {"k_scale": np.float32(1), "v_scale": np.array([2], np.float32)}
    trine.cache_write(rows, rows, k, v, np.arange(2), **scales)
    assert v.astype(np.float32).ravel().tolist() == [0.5, -1.5, 448, 0.25]
    q = np.zeros((1, 1, 2), np.float16)
    out, lse = trine.paged_attention(
        q, k, v, np.array([[0]]), np.array([2]), return_lse=True, **scales
    )
    assert (type(out), out.dtype, out.tolist()) == (np.ndarray, np.float16, [[[448.5, -1.25]]])
    assert (type(lse), lse.item()) == (np.ndarray, pytest.approx(np.log(2)))


def test_the_first_array_decides_the_result(w):
    y = trine.ternary_linear(torch.nn.Parameter(torch.from_numpy(X), False), w, bias=X[0, :2])
    assert type(y) is torch.Tensor
    assert y.tolist() == [[11, 0], [28, -1]]


@pytest.mark.parametrize("wrap", [Foreign, Offset])
def test_any_dlpack_array_works(w, wrap):
    assert np.from_dlpack(trine.ternary_linear(wrap(X), w)).tolist() == Y


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_read_only_output_is_refused(w, wrap):
    out = np.zeros((2, 2), np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        trine.ternary_linear(X, w, out=wrap(out))


def test_an_output_that_its_library_copied_is_refused(w):
    class Copied(Foreign):
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options, copy=True)

    with pytest.raises(ValueError, match="out must be writable"):
        trine.ternary_linear(Copied(X), w, out=Copied(np.zeros((2, 2), np.float32)))


@pytest.mark.parametrize("library", ["numpy", "cupy", "jax"])
def test_every_op_gives_what_it_gives_pytorch(device, library, request):
    if library == ("cupy" if device == "cpu" else "numpy"):
        pytest.skip(f"{library} has no arrays on {device}")
    module = request.getfixturevalue("jax").dlpack if library == "jax" else None
    module = module or pytest.importorskip(library)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 16, 4, 64, device=device, dtype=torch.float16)
    table, lengths = torch.tensor([[[1], [0]], [[16], [9]]], device=device, dtype=torch.int32)
    tensors = [tensor.clone() for tensor in (q, k, v, q[:, 0], table, lengths[:, 0])]

    def results(q, k, v, one_query, table, lengths):
        out, lse = trine.attention(q, k, v, causal=True, return_lse=True)
        return [
            *trine.merge_attention([out, q], [lse, lse]),
            trine.paged_attention(one_query, k, v, table, lengths),
            *trine.tanh_l1(q, k),
        ]

    arrays = [module.from_dlpack(tensor) for tensor in tensors]
    for ours, expected in zip(results(*arrays), results(*tensors), strict=True):
        assert type(ours) is type(arrays[0])
        assert ours.tolist() == expected.tolist()


def test_cupy(gpu, w):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        y = trine.ternary_linear(cupy.asarray(X), w.to(gpu), bias=torch.zeros(2, device=gpu))
        assert (type(y), y.tolist()) == (cupy.ndarray, Y)


def test_jax_arrays_are_read_and_never_written(device, w, jax):
    x = jax.device_put(X, jax.devices(device)[0])
    y = trine.ternary_linear(x, w.to(device))
    assert isinstance(y, jax.Array)
    assert y.tolist() == Y
    with pytest.raises(ValueError, match="out must be writable"):
        trine.ternary_linear(x, w.to(device), out=y)


def test_ops_run_on_the_current_stream(gpu):
    q, k, v = torch.zeros(3, 1, 8, 1, 64, device=gpu, dtype=torch.float16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        v.fill_(3)
        assert (trine.attention(q, k, v) == 3).all()


def test_a_graph_replays_with_new_lengths(gpu):
    q = torch.zeros(2, 1, 64, device=gpu, dtype=torch.float16)
    k, v = torch.zeros(2, 320, 16, 1, 64, device=gpu, dtype=torch.float16)
    v[250:] = 1
    table = torch.arange(320, device=gpu).expand(2, -1)
    lengths = torch.tensor([4, 4], device=gpu)
    trine.paged_attention(q, k, v, table, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = trine.paged_attention(q, k, v, table, lengths)
    lengths.copy_(torch.tensor([5000, 4500]))
    for _ in range(2):
        graph.replay()
        assert out[:, 0, 0].tolist() == pytest.approx([0.2, 1 / 9], rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_one_graph_serves_any_batch(gpu, dtype, batch_invariant, chunked):
    torch.manual_seed(0)
    q = torch.randn(300 if chunked else 8, 8, 128, device=gpu, dtype=dtype)
    k, v = torch.randn(2, 2048, 16, 2, 128, device=gpu, dtype=dtype)
    table = torch.randint(2048, (8, 1280), device=gpu)
    lengths = torch.full((8,), 4, device=gpu)
    starts = torch.arange(9, device=gpu) if chunked else None
    options = {"q_starts": starts, "batch_invariant": batch_invariant, "return_lse": True}
    trine.paged_attention(q, k, v, table, lengths, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = trine.paged_attention(q, k, v, table, lengths, **options)
    for new_lengths, new_starts in [
        ([20480, 1, 17, 0, 256, 3, 40, 2], [0, 1, 2, 3, 4, 5, 6, 7, 8]),
        ([5, 300, 0, 16, 1, 33, 2, 20001], [0, 5, 285, 285, 286, 287, 290, 292, 296]),
        ([3000] * 8, [0, 0, 0, 300, 300, 300, 300, 300, 300]),
        ([0] * 8, [0] * 9),
        ([4] * 8, [0, 4, 5, 6, 7, 8, 9, 10, 11]),
    ]:
        lengths.copy_(torch.tensor(new_lengths))
        if chunked:
            starts.copy_(torch.tensor(new_starts))
        out.fill_(torch.nan)
        lse.fill_(torch.nan)
        graph.replay()
        assert_paged((out, lse), q, k, v, table, lengths, starts)
        assert not (chunked and out[new_starts[-1] :].any())
    trine.check(gpu)


def test_a_whole_step_runs_on_the_current_stream(gpu):
    q, k, v = torch.zeros(3, 1, 1, 64, device=gpu, dtype=torch.float16)
    caches = torch.zeros(2, 1, 16, 1, 64, device=gpu, dtype=torch.float16)
    zero, one = torch.arange(2, device=gpu).view(2, 1)

    def step():
        trine.cache_write(k, v, *caches, zero)
        out, lse = trine.paged_attention(q, *caches, zero[None], one, return_lse=True)
        return trine.merge_attention([out], [lse])[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()  # Making the stream's context or loading a kernel could wait for the slow write.
        torch.cuda._sleep(10**8)
        v.fill_(3)
        assert (step() == 3).all()
