"""At ten times a usual size, a process's peak memory grows no faster than the job.

On the GPU an op has only its scratch, which the C++ tests bound.
"""

import pytest

import checkpoints
from test_fuse_harness import run_python

# A job makes its arrays for the larger size, and then `call(1)` or `call(10)` uses part or all.
SCRIPT = """
import re, numpy as np, trine
def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)
def peak():
    # A first call also maps the library's code, in pieces as large as the file cache chooses.
    kib = dict(re.findall(r"(\\w+):\\s*(\\d+) kB", open("/proc/self/status").read()))
    return (int(kib["VmHWM"]) - int(kib["RssFile"])) * 1024
{job}
before = peak()
for times in (1, 10):
    call(times)
    print(peak() - before)
"""
SLACK = 3 * 2**20  # Threads' stacks, and the allocator's rounding up to a huge page.
# Each with the bytes that the larger call may add.
OPS = {
    "attention's context": (
        """
q, k, v, out = ones(4, 1, 5120, 2, 64)
def call(n):
    trine.attention(*(x[:, : 512 * n] for x in (q, k, v)), causal=True, out=out[:, : 512 * n])
""",
        0,
    ),
    "decode's context and batch": (
        """
(q, out), (k, v), table = ones(2, 160, 4, 64), ones(2, 2, 16, 1, 64), ones(160, 1280, dtype=int)
def call(n):
    lengths = np.full(16 * n, 2048 * n)
    trine.paged_attention(q[: 16 * n], k, v, table[: 16 * n], lengths, out=out[: 16 * n])
""",
        0,
    ),
    "cache_write and merge_attention": (
        """
(k, out), caches, (lse, sums) = ones(2, 40960, 2, 64), ones(2, 40960, 1, 2, 64), ones(2, 40960, 2)
def call(n):
    rows = slice(4096 * n)
    trine.cache_write(k[rows], k[rows], *caches, np.arange(4096 * n))
    trine.merge_attention([k[rows]] * 2, [lse[rows]] * 2, out=(out[rows], sums[rows]))
""",
        0,
    ),
    "a ternary weight": (
        """
matrix = ones(25600, 2560, dtype=np.float16)
def call(n):
    trine.TernaryWeight.quantize(matrix[: 2560 * n])
""",
        25600 * 2560 // 4,
    ),
    "ternary_linear's batch": (
        """
x, out, w = ones(5120, 2560), ones(5120, 64), trine.TernaryWeight.quantize(ones(64, 2560))
def call(n):
    trine.ternary_linear(x[: 512 * n], w, activations="int8", out=out[: 512 * n])
""",
        5120 * 2560 * 9 // 8,
    ),
    "a fused expression": (
        """
(x, out), share = ones(2, 10240, 1024), trine.fuse(lambda x: trine.exp(x) / trine.exp(x).sum(0))
def call(n):
    share(x[: 1024 * n], out=out[: 1024 * n])
""",
        0,
    ),
}


def growth(job):
    return [*map(int, run_python(SCRIPT.format(job=job), OMP_NUM_THREADS="2").split())]


@pytest.mark.parametrize("name", OPS)
def test_an_op_takes_only_what_it_must(name):
    job, needed = OPS[name]
    assert growth(job)[1] <= needed + SLACK


@pytest.mark.parametrize("prompts", ["[[1] * 400 * n]", "[[i] * 64 for i in range(8 * n)]"])
def test_the_engine_grows_with_its_context_and_batch(prompts, tmp_path):
    usual, larger = growth(f"""
model = trine.Model.load({str(checkpoints.write_dense(tmp_path))!r}, device="cpu")
def call(n):
    model.generate({prompts}, max_tokens=4)
""")
    assert 0 < larger <= 10 * usual + SLACK
