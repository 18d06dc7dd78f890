"""The values that a fused function's body works on, and the functions of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import numpy as np

from trine import _core

Value: TypeAlias = "Traced | float"
Axis: TypeAlias = int | Iterable[int] | None

_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def expression_of(value: object) -> _core.Expr:
    if isinstance(value, Traced):
        return value._expr
    if isinstance(value, Real):
        return _core.Expr(float(value))
    raise TypeError(
        f"a fused expression is made of its function's arguments and numbers, got "
        f"{type(value).__name__}; pass an array as an argument of a @trine.fuse function"
    )


def _apply(op: str, *inputs: object) -> Traced:
    return Traced(_core.Expr.apply(op, [expression_of(value) for value in inputs]))


def _operator(op: str, *, swapped: bool = False) -> Callable[[Traced, Value], Traced]:
    def method(self: Traced, other: Value) -> Traced:
        return _apply(op, other, self) if swapped else _apply(op, self, other)

    return method


class Traced:
    """An array or a number inside a fused function. It has no shape or value until a call."""

    __array_ufunc__ = None  # This makes NumPy's scalars defer to our reflected operators.

    def __init__(self, expr: _core.Expr) -> None:
        self._expr = expr

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __pos__(self) -> Traced:
        return self

    def __neg__(self) -> Traced:
        return _apply("neg", self)

    def __abs__(self) -> Traced:
        return _apply("abs", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value is not known until the kernel runs, so Python's control flow and math "
            "cannot use it; write trine.where(condition, a, b), trine.maximum or trine.sqrt"
        )

    __float__ = __index__ = __iter__ = __bool__

    def astype(self, dtype: Any) -> Traced:
        """Rounds to "f32", "f16" or "bf16", or to the same dtype of NumPy or PyTorch."""
        name = (
            np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        )
        name = _DTYPES.get(name, name)
        if name not in _DTYPES.values():
            raise TypeError(f"astype: dtype must be f32, f16 or bf16, got {name}")
        return Traced(self._expr.astype(name))

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Traced:
        """Sums over the axes, in f32 whatever the input's dtype."""
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Traced:
        """Averages over the axes, in f32 whatever the input's dtype."""
        return self._reduce("mean", axis, keepdims)

    def max(self, axis: Axis = None, keepdims: bool = False) -> Traced:
        """The largest element over the axes, or NaN if any of them is NaN."""
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Traced:
        """The smallest element over the axes, or NaN if any of them is NaN."""
        return self._reduce("min", axis, keepdims)

    def _reduce(self, op: str, axis: Axis, keepdims: bool) -> Traced:
        if isinstance(axis, Traced):
            raise TypeError(f"{op}: axis must be fixed in the function, not one of its arguments")
        if axis is None:
            return Traced(self._expr.reduce(op, [], bool(keepdims)))
        axes = [operator.index(one) for one in (axis if isinstance(axis, Iterable) else [axis])]
        if not axes:  # As in NumPy, an empty tuple of axes reduces nothing.
            return self.astype("f32") if op in ("sum", "mean") else self
        return Traced(self._expr.reduce(op, axes, bool(keepdims)))


def exp(x: Value) -> Traced:
    """`e ** x`, elementwise."""
    return _apply("exp", x)


def log(x: Value) -> Traced:
    """The natural logarithm, elementwise."""
    return _apply("log", x)


def sqrt(x: Value) -> Traced:
    """The square root, elementwise."""
    return _apply("sqrt", x)


def rsqrt(x: Value) -> Traced:
    """`1 / sqrt(x)`."""
    return _apply("rsqrt", x)


def tanh(x: Value) -> Traced:
    """The hyperbolic tangent, elementwise."""
    return _apply("tanh", x)


def sigmoid(x: Value) -> Traced:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x)


def erf(x: Value) -> Traced:
    """The error function, elementwise."""
    return _apply("erf", x)


def maximum(a: Value, b: Value) -> Traced:
    """The elementwise maximum, which is NaN if either argument is."""
    return _apply("maximum", a, b)


def minimum(a: Value, b: Value) -> Traced:
    """The elementwise minimum, which is NaN if either argument is."""
    return _apply("minimum", a, b)


def where(condition: Value, a: Value, b: Value) -> Traced:
    """`a` where the condition is not 0, else `b`."""
    return _apply("where", condition, a, b)
