"""The tracer that turns a Python function into one kernel, and three formulas made with it."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from trine import _core
from trine._frameworks import Array
from trine._traced import Traced, expression_of, tanh


class FusedFunction:
    """What `fuse` returns. One trace of the body serves every shape, dtype and number."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", "fused")
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        if "out" in parameters:
            raise TypeError(f"{self._name}: the name out is kept for the results")
        positional = all(one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters.values())
        self._plain_count = len(parameters) if positional else None
        # By the number of positional arguments and the names of the others: the graph, and whether
        # it returns several results.
        self._traces: dict[object, tuple[_core.Fused, bool]] = {}
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        trace = None if kwargs or len(args) != self._plain_count else self._traces.get(len(args))
        try:
            (native, several), values = (trace, args) if trace else self._prepare(args, kwargs)
            return native.run(values, out, several)
        except TypeError:
            # Looked for only now, to keep small calls quick: another fused function is calling.
            if not any(isinstance(value, Traced) for value in (*args, *kwargs.values())):
                raise
        return self._function(*args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The kernels that this call would run, and their source."""
        (native, _), values = self._prepare(args, kwargs)
        return native.explain(values)

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[_core.Fused, bool], tuple[Any, ...]]:
        key: object = len(args)
        values = args
        if kwargs or key != self._plain_count:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._name}: {error}") from None
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
            key, values = (len(args), *kwargs) if kwargs else len(args), (*args, *kwargs.values())
        if (trace := self._traces.get(key)) is None:
            trace = self._traces[key] = self._trace(len(args), list(kwargs))
        return trace, values

    def _trace(self, count: int, names: list[str]) -> tuple[_core.Fused, bool]:
        inputs = [Traced(_core.Expr.argument(index)) for index in range(count + len(names))]
        returned = self._function(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)))
        several = isinstance(returned, tuple | list)
        results = [expression_of(result) for result in (returned if several else [returned])]
        return _core.Fused(self._name, len(inputs), results), several


def fuse(function: Callable[..., Any]) -> FusedFunction:
    """Makes a function of elementwise steps and reductions run in as few kernels as it needs.

    Call the result with float arrays and Python numbers, and optionally `out=`. NumPy's rules for
    broadcasting and NaN hold. The body may use `+ - * / **`, `abs`, comparisons, trine's `exp`,
    `log`, `sqrt`, `rsqrt`, `tanh`, `sigmoid`, `erf`, `maximum`, `minimum` and `where`, and the
    methods `astype`, `sum`, `mean`, `max` and `min`.
    """
    return FusedFunction(function)


@fuse
def add(a: Traced, b: Traced) -> Traced:
    """`a + b`. `out=` may be either of them."""
    return a + b


@fuse
def tanh_l1(x: Traced, target: Traced) -> tuple[Traced, Traced, Traced]:
    """Returns `y = tanh(x)`, `diff = y - target` and `loss = sum(abs(diff))`, of shape `[]`."""
    y = tanh(x)
    diff = y - target
    return y, diff, abs(diff).sum()


def _lsgan(
    a: Traced, b: Traced, g: Traced, label: Traced, n_a: Traced, n_b: Traced
) -> tuple[Traced, ...]:
    return (a - label) ** 2, (b - label) ** 2, g * (a - label) / n_a, g * (b - label) / n_b


_lsgan.__name__ = "lsgan"
_fused_lsgan = fuse(_lsgan)


def lsgan(
    a: Array, b: Array, g: Array, *, label: float = 1.0, out: tuple[Array, ...] | None = None
) -> tuple[Array, Array, Array, Array]:
    """The least-squares GAN loss and its gradient: `(sq_a, sq_b, grad_a, grad_b)`.

    For `x` in `a` and `b`, of n elements: `sq_x = (x - label)^2`, `grad_x = g * (x - label) / n`.
    """
    counts = (math.prod(getattr(x, "shape", ())) for x in (a, b))
    sq_a, sq_b, grad_a, grad_b = _fused_lsgan(a, b, g, label, *counts, out=out)
    return sq_a, sq_b, grad_a, grad_b
