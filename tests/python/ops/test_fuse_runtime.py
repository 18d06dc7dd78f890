"""Repeatable bits, threads, streams, CUDA graphs and the cache of compiled kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import torch
import trine
from test_fuse_harness import (
    REFERENCE,
    assert_near,
    fused,
    host,
    normal,
    place,
    run_python,
    softmax,
)


def sums(m, x):
    return softmax(m, x), x.sum(0), m.tanh(x).sum(), x / abs(x).sum()


def assert_sums(results, x):
    for result, expected in zip(results, sums(REFERENCE, host(x)), strict=True):
        assert_near(result, expected, 1e-5)


def test_the_same_bits_on_a_repeat(device):
    x, function = place(normal(3001, 515), device), fused(sums)
    runs = {b"".join(host(result).tobytes() for result in function(x)) for _ in range(5)}
    assert len(runs) == 1


DIGEST = """
import hashlib, numpy as np, trine
sums = trine.fuse(lambda x: (x.sum(), x.sum(0), x.mean(1), x / trine.exp(x).sum()))
def digest():
    shapes = [(3001, 515), (3, 400_001), (400_001, 3)]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    return hashlib.sha256(b"".join(y.tobytes() for x in inputs for y in sums(x))).hexdigest()
"""


def test_the_same_bits_at_every_thread_count():
    script = DIGEST + "print(digest())"
    assert len({run_python(script, OMP_NUM_THREADS=count) for count in "1237"}) == 1


def test_eight_threads_share_a_function(device):
    function = fused(sums)
    inputs = [place(normal(20 + 90 * index, 512) + 1, device) for index in range(8)]

    def work(x):
        for _ in range(5):
            assert_sums(function(x), x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, inputs))


def test_a_child_forked_after_threads_finishes():
    script = """
import concurrent.futures, os, signal
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    (expected,) = {digest(), *pool.map(lambda _: digest(), range(8))}
if os.fork() == 0:
    signal.alarm(30)
    os._exit(digest() != expected)
print(os.wait()[1])
"""
    assert run_python(DIGEST + script, OMP_NUM_THREADS="2") == "0\n"


def test_a_call_runs_on_the_current_stream(gpu):
    x = torch.zeros(2**20, device=gpu)
    total = trine.fuse(lambda x: x.sum())
    total(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.fill_(3)
        assert total(x).item() == 3 * 2**20


def test_a_graph_replays_with_new_data(gpu):
    x, function = place(normal(1000, 512), gpu), fused(sums)
    function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(x)
    for _ in range(3):
        x += 0.5
        graph.replay()
        assert_sums(results, x)


def test_new_numbers_and_sizes_compile_nothing(gpu, tmp_path):
    script = """
import os, torch, trine
scale = trine.fuse(lambda x, a: (x * a, (x * a).sum()))
centre = trine.fuse(lambda x, a: x - a * x.mean(-1, keepdims=True))
for step in range(12):
    x = torch.ones(2**20 + 4096 * (step + 1), device="cuda")
    assert scale(x, step + 0.5)[0].eq(step + 0.5).all()
    x = torch.ones(3000 + step, 1024 - 16 * (step + 1), device="cuda")
    assert centre(x, step).sub(1 - step).abs().max() < 1e-4
    print(len(os.listdir(os.environ["XDG_CACHE_HOME"] + "/trine")))
"""
    assert run_python(script, XDG_CACHE_HOME=str(tmp_path)).split() == ["2"] * 12


FOUR_KERNELS = """
import torch, trine
x = torch.ones(8, device="cuda")
print([trine.fuse(lambda x: (x * k).sum())(x).item() for k in (2, 3, 4, 5)])
"""


def assert_four_kernels_run(cache_home):
    assert run_python(FOUR_KERNELS, XDG_CACHE_HOME=str(cache_home)) == "[16.0, 24.0, 32.0, 40.0]\n"


def test_a_damaged_cache_costs_a_recompile(gpu, tmp_path):
    assert_four_kernels_run(tmp_path)
    files = intact, empty, truncated, flipped = sorted((tmp_path / "trine").iterdir())
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    data = np.fromfile(flipped, np.uint8)
    data[len(data) // 2] ^= 4
    data.tofile(flipped)
    before, inode = [file.read_bytes() for file in files], intact.stat().st_ino

    assert_four_kernels_run(tmp_path)
    assert sorted((tmp_path / "trine").iterdir()) == files
    assert intact.stat().st_ino == inode
    replaced = [file.read_bytes() != old for file, old in zip(files, before, strict=True)]
    assert replaced == [False, True, True, True]


def test_an_unwritable_cache_costs_a_recompile(gpu, tmp_path):
    # Unlike permissions, a file in the folder's place also stops root.
    (tmp_path / "trine").write_text("in the way")
    assert_four_kernels_run(tmp_path)
    assert (tmp_path / "trine").read_text() == "in the way"
