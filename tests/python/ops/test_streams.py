"""Each library's arrays on that library's own stream, alone and mixed.

A write is held up on one stream, so an op or a read that does not wait for it gets the old value.
Every case runs twice, because a first call loads kernels, and that may wait by itself.
"""

import contextlib
import itertools
import threading

import numpy as np
import pytest

import torch
import trine
from test_frameworks import Foreign
from trine._ops import frameworks


class Library:
    """PyTorch, CuPy or an unknown library, with a new stream made current."""

    def __init__(self, name, stack):
        # An unknown library is played by PyTorch behind a wrapper.
        self.show = Foreign if name == "unknown" else lambda array: array
        if name == "cupy":
            cupy = pytest.importorskip("cupy")
            stream = stack.enter_context(cupy.cuda.Stream(non_blocking=True))
            self.stream = torch.cuda.ExternalStream(stream.ptr)
            self.zeros = lambda: cupy.zeros(4, "float32")
        else:
            self.stream = torch.cuda.Stream()
            stack.enter_context(torch.cuda.stream(self.stream))
            self.zeros = lambda: torch.zeros(4, device="cuda")

    def increase_late(self, array):
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(10**8)
        array += 1


@pytest.fixture
def library(gpu):
    with contextlib.ExitStack() as stack:
        yield lambda name: Library(name, stack)
        torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_an_op_joins_the_current_stream_and_does_not_wait(library, name):
    own = library(name)
    x = own.zeros()
    for turn in (1, 2):
        own.increase_late(x)
        y = trine.add(x, x)
        assert turn == 1 or not own.stream.query()
        assert (type(y), y.tolist()) == (type(x), [2 * turn] * 4)


@pytest.mark.parametrize(
    "names",
    [*itertools.permutations(["torch", "cupy"]), ("unknown", "cupy"), ("cupy", "unknown")],
    ids="-".join,
)
@pytest.mark.parametrize("late", [0, 1])
def test_libraries_on_different_streams_mix(library, names, late):
    first, second = both = [library(name) for name in names]
    a, b = arrays = [one.zeros() for one in both]
    out = second.zeros()
    for turn in (1, 2):
        both[late].increase_late(arrays[late])
        trine.add(first.show(a), second.show(b), out=second.show(out))
        assert out.tolist() == [turn] * 4


def test_an_unknown_library_can_read_its_output_at_once(library):
    own = library("unknown")
    x, out = own.zeros(), own.zeros()
    for turn in (1, 2):
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(10**8)
        x += 1
        trine.add(Foreign(x), Foreign(x), out=Foreign(out))
        assert out.tolist() == [2 * turn] * 4


def test_threads_on_the_per_thread_stream_share_no_counters(gpu):
    cupy = pytest.importorskip("cupy")
    total = trine.fuse(lambda x: x.sum())
    sums = {}

    def work(value):
        with cupy.cuda.Stream.ptds:
            x = cupy.full(1 << 20, value, "float32")
            sums[value] = {result.item() for result in [total(x) for _ in range(200)]}

    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {1: {1 << 20}, 2: {2 << 20}}


@pytest.mark.parametrize("first", ["jax", "torch"])
def test_jax_arrays_that_are_still_being_computed(device, jax, first):
    @jax.jit
    def slowly(matrix):
        return jax.lax.fori_loop(0, 100, lambda _, product: product @ matrix, matrix)[0, :4]

    size = 128 if device == "cpu" else 2048
    identity = jax.device_put(np.eye(size, dtype=np.float32), jax.devices(device)[0])
    with torch.cuda.stream(None if device == "cpu" else torch.cuda.Stream()):
        for turn in (1, 2):
            other = torch.full((4,), float(turn), device=device)
            late = slowly(identity) * turn
            y = trine.add(late, other) if first == "jax" else trine.add(other, late)
            assert (y + 1).tolist() == [2 * turn + 1, *[turn + 1] * 3]


@pytest.mark.parametrize(
    ("device_type", "ours", "told"),
    [(2, 0, 1), (2, 2, 2), (2, 4096, 4096), (13, 4096, 4096), (1, 4096, None), (3, 4096, None)],
)
def test_a_producer_is_told_our_stream_as_dlpack_numbers_it(device_type, ours, told):
    class Producer:
        def __dlpack__(self, *, stream, max_version):
            return stream

        def __dlpack_device__(self):
            return device_type, 0

    assert frameworks.framework_for(Producer).export_to(Producer(), ours) == told
