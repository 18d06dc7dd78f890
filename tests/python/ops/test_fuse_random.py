"""Seeded random graphs against float64.

Each value carries a bound on the error of computing it in f32. A step that would take the bound
past the tolerance is dropped, so every graph is well conditioned and a mismatch is a bug.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest

from test_fuse_harness import (
    NUMPY,
    REFERENCE,
    TOLERANCE,
    as_tuple,
    assert_matches,
    assert_near,
    dtype_of,
    fused,
    host,
    layouts,
    place,
    rounded,
)

STEP_ERROR = 2**-21
SIZES = [1, 2, 3, 4, 4, 7, 8, 8, 16, 33, 64, 130, 1000, 4100]
ELEMENTWISE = [
    lambda m, a: -a,
    lambda m, a: 1.5 - a * 0.25,
    lambda m, a: a**2,
    lambda m, a: m.exp(a),
    lambda m, a: m.log(abs(a) + 2),
    lambda m, a: m.sqrt(abs(a) + 0.5),
    lambda m, a: m.rsqrt(a * a + 1),
    lambda m, a: m.tanh(a),
    lambda m, a: m.sigmoid(a),
    lambda m, a: m.erf(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a - b,
    lambda m, a, b: a * b,
    lambda m, a, b: a / (abs(b) + 1),
    lambda m, a, b: (abs(a) + 1) ** m.tanh(b),
    lambda m, a, b: m.maximum(a, b),
    lambda m, a, b: m.minimum(a, b),
    lambda m, a, b: (a <= b) * 1.0,
    lambda m, a, b, c: a * b + c,
    lambda m, a, b, c: m.where(a > b, a * c, b),
]


def arity(step):
    return step.__code__.co_argcount - 1


@dataclass
class Value:
    exact: np.ndarray
    bound: np.ndarray
    dtype: str
    step: object = None
    operands: tuple = ()


class Graph:
    def __init__(self, seed, device):
        self.random, self.reduces = random.Random(seed), False
        shape = [2**20]
        while np.prod(shape) > (40_000 if seed % 10 else 600_000):
            shape = self.random.choices(SIZES, k=self.random.randint(1, 4))
        self.arguments = [
            self.new_input(shape, index, device) for index in range(self.random.randint(1, 4))
        ]
        self.values = [Value(host(x), np.zeros(x.shape), dtype_of(x)) for x in self.arguments]
        count = len(self.values) + self.random.randint(2, 14)
        while len(self.values) < count:
            self.try_step()
        self.outputs = [-1, *self.random.sample(range(count), self.random.randint(0, 3))]

    def new_input(self, shape, index, device):
        if index > 0:
            kept = shape[self.random.choice([0, 0, *range(len(shape) + 1)]) :]
            shape = [size if self.random.random() < 0.7 else 1 for size in kept]
        values = np.random.default_rng(self.random.getrandbits(32)).normal(0.5, 1, shape)
        layout = self.random.choice(["dense"] * 3 + layouts(device))
        return place(values, device, self.random.choice(["f32", *NUMPY]), layout)

    def pick(self):
        """Mostly recent values, so that graphs are deep and not only wide."""
        weights = [(index + 2) ** 2 for index in range(len(self.values))]
        return self.random.choices(range(len(self.values)), weights)

    def try_step(self):
        kind, operands = self.random.random(), self.pick()
        source = self.values[operands[0]]
        if kind < 0.3 and source.exact.ndim > 0:
            rank, self.reduces = source.exact.ndim, True
            axes = tuple(self.random.sample(range(-rank, 0), self.random.randint(1, rank)))
            method = self.random.choice(["sum", "mean", "max", "min"])
            options = self.random.choice([axes, axes[0], axes[0], None]), self.random.random() < 0.6

            def step(m, x):
                return getattr(x, method)(axis=options[0], keepdims=options[1])

            summed = method in ("sum", "mean")
            terms = step(REFERENCE, abs(source.exact)) if summed else None
            self.accept(step, operands, "f32" if summed else source.dtype, terms)
            if self.random.random() < 0.5:
                step = self.random.choice([step for step in ELEMENTWISE if arity(step) == 2])
                self.accept(step, [*operands, len(self.values) - 1])
        elif kind > 0.93:
            dtype = self.random.choice(list(NUMPY))

            def step(m, x):
                return rounded(x, dtype) if m is REFERENCE else x.astype(dtype)

            self.accept(step, operands, dtype)
        else:
            step = self.random.choice(ELEMENTWISE)
            others = self.random.choices(range(len(self.values)), k=arity(step) - 1)
            self.accept(step, operands + others)

    def accept(self, step, operands, dtype=None, terms=None):
        inputs = [self.values[index] for index in operands]
        dtype = dtype or (inputs[0].dtype if len({x.dtype for x in inputs}) == 1 else "f32")
        try:
            if np.prod(np.broadcast_shapes(*(x.exact.shape for x in inputs))) > 600_000:
                return
        except ValueError:
            return
        with np.errstate(all="ignore"):
            exact = np.asarray(step(REFERENCE, *(x.exact for x in inputs)))
            bound = np.zeros(exact.shape)
            for corner in itertools.product(
                *([x.exact - x.bound, x.exact + x.bound] for x in inputs)
            ):
                bound = np.maximum(bound, abs(step(REFERENCE, *corner) - exact))
            bound = bound + STEP_ERROR * (abs(exact) if terms is None else terms)
        scale = abs(exact).max()
        # The range keeps f16 results clear of overflow and of subnormals.
        if 0.05 < scale < 6e4 and bound.max() < TOLERANCE["f32"] * scale:
            self.values.append(Value(exact, bound, dtype, step, tuple(operands)))

    def __call__(self, m, *arguments):
        results = list(arguments)
        for value in self.values[len(arguments) :]:
            results.append(value.step(m, *(results[index] for index in value.operands)))
        return tuple(results[i] for i in self.outputs) if self.outputs[1:] else results[-1]


def assert_right_in_place(graph, results):
    """Each result replaces an argument of its shape and type, where one is left."""
    free, outs = list(graph.arguments), list(results)
    for index, result in enumerate(results):
        alike = [
            i for i, x in enumerate(free) if (x.shape, x.dtype) == (result.shape, result.dtype)
        ]
        if alike:
            outs[index] = free.pop(alike[0])
    try:
        written = as_tuple(fused(graph)(*graph.arguments, out=tuple(outs)))
    except ValueError as error:
        # Only elementwise graphs are promised this: a reduction may need the argument again.
        if graph.reduces and "overlap" in str(error):
            return
        raise
    for out, index in zip(written, graph.outputs, strict=True):
        assert_near(out, graph.values[index].exact, TOLERANCE[dtype_of(out)])


@pytest.mark.parametrize("batch", range(30))
def test_random_graphs(device, batch):
    # On the GPU each graph costs a compile.
    for seed in range(batch, 300 if device == "cpu" else 60, 30):
        print("seed", seed)
        graph = Graph(seed, device)
        layout = graph.random.choice(layouts(device))
        results = assert_matches(graph, device, *graph.arguments, out_layout=layout)
        assert [*map(dtype_of, results)] == [graph.values[index].dtype for index in graph.outputs]
        assert_right_in_place(graph, results)
