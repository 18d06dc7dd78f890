"""Every op from eight threads at once, and in a forked child, against float64."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import torch
import trine
from references import attend
from test_fuse_harness import REFERENCE, assert_near, fused, host, run_python, softmax

THREADS = 8
IMPORT_PATHS = [str(folder) for folder in Path(__file__).parents[:2]]
SOFTMAX = fused(softmax)


class Work:
    """Inputs for every op, large enough to be split among threads or blocks, and their results."""

    def __init__(self, device, seed):
        random, self.device = np.random.default_rng(seed), device
        tokens = 16 * (40 + 5 * seed)
        q = random.standard_normal((70, 4, 64), np.float32)
        k, v = random.standard_normal((2, tokens, 2, 64), np.float32)
        x = random.standard_normal((1 + 5 * seed, 1024), np.float32)
        trits = random.integers(-1, 2, (256, 1024), np.int8)
        pages = random.permutation(tokens // 16)
        slots = (16 * pages[:, None] + np.arange(16)).ravel()
        caches = np.full((2, len(pages), 16, 2, 64), np.nan, np.float32)
        arrays = q, k, v, x, trits, pages[None], np.array([tokens]), slots, caches
        self.arrays = [a if device == "cpu" else torch.from_numpy(a).to(device) for a in arrays]

        out = attend(*map(torch.from_numpy, (q, k, v)), causal=True)[0].numpy()
        y = host(x) @ trits.T / 32
        self.expected = out[-1:], out[None], y, softmax(REFERENCE, y), np.abs(np.tanh(y) - y).sum()

    def run(self):
        q, k, v, x, trits, table, lengths, slots, caches = self.arrays
        trine.cache_write(k, v, *caches, slots)
        decoded = trine.paged_attention(q[-1:], *caches, table, lengths)
        parts = [
            trine.attention(q[None], k[None, keys], v[None, keys], causal=causal, return_lse=True)
            for keys, causal in [(slice(300), False), (slice(300, None), True)]
        ]
        merged, _ = trine.merge_attention([out for out, _ in parts], [lse for _, lse in parts])
        y = trine.ternary_linear(x, trine.TernaryWeight.from_trits(trits, 1 / 32))
        return decoded, merged, y, SOFTMAX(y), trine.tanh_l1(y, y)[2]

    def check(self, rounds):
        # All are queued before any is read, so that the kernels of different threads overlap.
        for results in [self.run() for _ in range(rounds)]:
            for result, expected in zip(results, self.expected, strict=True):
                assert_near(result, expected, 1e-5)


@pytest.mark.parametrize("streams", ["shared", "own"])
def test_eight_threads_call_every_op(device, streams):
    if (device, streams) == ("cpu", "own"):
        pytest.skip("the CPU has no streams")
    works, start = [Work(device, seed) for seed in range(THREADS)], threading.Barrier(THREADS)
    trine.check(device)

    def check(work):
        with torch.cuda.stream(torch.cuda.Stream()) if streams == "own" else nullcontext():
            start.wait(60)
            work.check(3 if device == "cpu" else 20)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(check, works))
    trine.check(device)


def test_a_child_forked_amid_busy_threads_calls_every_op():
    script = f"""
import os, signal, sys, threading
sys.path[:0] = {IMPORT_PATHS!r}
from test_threads import Work
mine, theirs, done = Work("cpu", 7), Work("cpu", 1), threading.Event()
mine.check(1)
def keep_busy():
    while not done.is_set():
        theirs.run()
busy = threading.Thread(target=keep_busy)
busy.start()
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(20)
        mine.check(1)
        os._exit(0)
    print(os.wait()[1], flush=True)
done.set()
"""
    assert run_python(script, OMP_NUM_THREADS="2").split() == ["0"] * 5


def test_calls_on_tensors_use_pytorchs_threads_and_others_their_own():
    script = """
import pathlib, numpy as np, torch, trine
def own_threads():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum(name.read_text() == "trine\\n" for name in names)
x = torch.arange(2.0**20)
for count in (1, 3):
    torch.set_num_threads(count)
    assert torch.equal(trine.add(x, x), 2 * x)
    assert f", {count} thread" in trine.add.explain(x, x)
assert own_threads() == 0
assert np.array_equal(trine.add(x.numpy(), x.numpy()), 2 * x.numpy())
print(own_threads())
"""
    assert run_python(script, OMP_NUM_THREADS="5,2") == "4\n"


@pytest.mark.parametrize("variable", ["", "0", "many"])
def test_the_default_thread_count_follows_the_affinity_mask(variable):
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, trine
print(trine.add.explain(np.ones(1, np.float32), 1))
"""
    assert ", 1 thread)" in run_python(script, OMP_NUM_THREADS=variable)


def test_a_model_loads_and_runs_on_no_more_threads_than_it_is_given():
    script = f"""
import pathlib, trine
folder = {str(Path(__file__).parents[3] / "examples/story_model/model")!r}
for threads in (1, 2):
    trine.Model.load(folder, device="cpu", threads=threads).generate(["Once upon a time"])
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    print(sum(name.read_text() == "trine\\n" for name in names))
"""
    assert run_python(script, OMP_NUM_THREADS="5").split() == ["0", "1"]


@pytest.mark.parametrize("pinned", ["the caller", "by OpenMP"])
def test_workers_may_use_every_core_though_their_caller_is_pinned(pinned):
    script = """
import os, pathlib, threading
cpus = os.sched_getaffinity(0)
import numpy as np, trine
def call():
    os.sched_setaffinity(0, [min(cpus)])
    trine.add(np.ones(2**20, np.float32), 1)
if "OMP_PROC_BIND" in os.environ:
    import torch
    assert len(os.sched_getaffinity(0)) == 1
caller = threading.Thread(target=call)
caller.start()
caller.join()
for task in pathlib.Path("/proc/self/task").iterdir():
    if int(task.name) != caller.native_id and (task / "comm").read_text() == "trine\\n":
        print(os.sched_getaffinity(int(task.name)) == cpus)
"""
    variables = {"OMP_PROC_BIND": "true"} if pinned == "by OpenMP" else {}
    assert run_python(script, OMP_NUM_THREADS="3", **variables).split() == ["True"] * 2


@pytest.mark.parametrize("target", ["sm80", "general"])
def test_lower_gpu_paths_keep_to_their_streams(gpu, target):
    script = f"""
import sys
sys.path[:0] = {IMPORT_PATHS!r}
import test_frameworks, test_threads
test_frameworks.test_a_whole_step_runs_on_the_current_stream("cuda")
test_threads.test_eight_threads_call_every_op("cuda", "own")
"""
    run_python(script, TRINE_CUDA_TARGET=target)
