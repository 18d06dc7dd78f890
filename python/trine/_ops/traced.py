"""The values that a fused function's body works on, and the functions of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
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
    if isinstance(value, Real | np.bool_):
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


def exp(x: Value) -> Traced:
    """`e ** x`, elementwise."""
    return _apply("exp", x)


def expm1(x: Value) -> Traced:
    """`exp(x) - 1`, which stays accurate near 0."""
    return _apply("expm1", x)


def log(x: Value) -> Traced:
    """The natural logarithm, elementwise."""
    return _apply("log", x)


def log1p(x: Value) -> Traced:
    """`log(1 + x)`, which stays accurate near 0."""
    return _apply("log1p", x)


def sin(x: Value) -> Traced:
    """The sine of an angle in radians."""
    return _apply("sin", x)


def cos(x: Value) -> Traced:
    """The cosine of an angle in radians."""
    return _apply("cos", x)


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


def round(x: Value) -> Traced:
    """The nearest integer. Ties go to the even one."""
    return _apply("round", x)


def floor(x: Value) -> Traced:
    """The largest integer that is at most `x`."""
    return _apply("floor", x)


def ceil(x: Value) -> Traced:
    """The smallest integer that is at least `x`."""
    return _apply("ceil", x)


def sign(x: Value) -> Traced:
    """-1, 0 or 1, or NaN for NaN."""
    return _apply("sign", x)


def stop_gradient(x: Value) -> Traced:
    """The value of `x`, through which no gradient flows."""
    return _apply("stop_gradient", x)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Traced:
    """`minimum(maximum(x, min), max)`. Either bound may be left out."""
    return _apply("clamp", x, -math.inf if min is None else min, math.inf if max is None else max)


def maximum(a: Value, b: Value) -> Traced:
    """The elementwise maximum, which is NaN if either argument is."""
    return _apply("maximum", a, b)


def minimum(a: Value, b: Value) -> Traced:
    """The elementwise minimum, which is NaN if either argument is."""
    return _apply("minimum", a, b)


def where(condition: Value, a: Value, b: Value) -> Traced:
    """`a` where the condition is not 0, else `b`."""
    return _apply("where", condition, a, b)


def _reduction(op: str, summary: str) -> Callable[..., Traced]:
    def method(
        self: Traced,
        axis: Axis = None,
        keepdims: bool = False,
        *,
        dim: Axis = None,
        keepdim: bool | None = None,
    ) -> Traced:
        if axis is not None and dim is not None:
            raise TypeError(f"{op}: give axis or dim, and not both")
        over, keeps = dim if axis is None else axis, bool(keepdims or keepdim)
        result = self._reduce(op, over, keeps)
        if op not in ("max", "min") or over is None:
            return result
        return _Extremum(
            result,
            lambda: (self if op == "max" else -self).argmax(over, keeps),
            is_pair=dim is not None or keepdim is not None,
        )

    method.__name__, method.__doc__ = op, summary
    return method


class Traced:
    """An array or a number inside a fused function. It has no shape or value until a call."""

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
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")

    def __invert__(self) -> Traced:
        return _apply("not", self)

    def __pos__(self) -> Traced:
        return self

    def __neg__(self) -> Traced:
        """The negative, elementwise."""
        return _apply("neg", self)

    def __abs__(self) -> Traced:
        """The absolute value, elementwise."""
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

    sum = _reduction("sum", "Sums over the axes, in f32 whatever the input's dtype.")
    mean = _reduction("mean", "Averages over the axes, in f32 whatever the input's dtype.")
    max = _reduction("max", "The largest element over the axes, or NaN if any of them is NaN.")
    min = _reduction("min", "The smallest element over the axes, or NaN if any of them is NaN.")
    argmax = _reduction("argmax", "The index of the first largest element or NaN, as int32.")

    # PyTorch's spellings.
    exp, expm1, log, log1p, sin, cos = exp, expm1, log, log1p, sin, cos
    sqrt, rsqrt, tanh, sigmoid, erf = sqrt, rsqrt, tanh, sigmoid, erf
    round, floor, ceil, sign, detach = round, floor, ceil, sign, stop_gradient
    clamp, clip, maximum, minimum = clamp, clamp, maximum, minimum
    abs, neg, amax, amin, to = __abs__, __neg__, max, min, astype
    __round__ = round

    def pow(self, exponent: Value) -> Traced:
        """`self ** exponent`."""
        return self**exponent

    def square(self) -> Traced:
        """`self ** 2`."""
        return self * self

    def float(self) -> Traced:
        """Rounds to f32."""
        return self.astype("f32")

    def half(self) -> Traced:
        """Rounds to f16."""
        return self.astype("f16")

    def bfloat16(self) -> Traced:
        """Rounds to bf16."""
        return self.astype("bf16")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Traced:
        name, options = function.__name__, dict(kwargs or {})
        if name in ("max", "min") and len(args) > 1:
            if isinstance(args[1], Traced):
                return _call("torch", name + "imum", args, options)
            options |= zip(("dim", "keepdim"), args[1:], strict=False)
            args = args[:1]
        return _call("torch", name.removeprefix("special_"), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Traced:
        options = {name.removeprefix("a_"): value for name, value in kwargs.items()}
        return _call("numpy", function.__name__, args, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Traced:
        # NumPy turns its scalars into arrays before it compares them.
        inputs = [x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in args]
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call("numpy", name, inputs, kwargs)

    def _reduce(self, op: str, axis: Axis, keepdims: bool) -> Traced:
        if isinstance(axis, Traced):
            raise TypeError(f"{op}: axis must be fixed in the function, not one of its arguments")
        if axis is None:
            return Traced(self._expr.reduce(op, [], bool(keepdims)))
        axes = [operator.index(one) for one in (axis if isinstance(axis, Iterable) else [axis])]
        if not axes:  # As in NumPy, an empty tuple of axes reduces nothing.
            if op == "argmax":
                raise ValueError("argmax: needs at least one axis")
            return self.astype("f32") if op in ("sum", "mean") else self
        return Traced(self._expr.reduce(op, axes, bool(keepdims)))


class _Extremum(Traced):
    """The result of `max` or `min` over an axis: NumPy's array, and also PyTorch's pair."""

    def __init__(self, values: Traced, find: Callable[[], Traced], *, is_pair: bool) -> None:
        super().__init__(values._expr)
        self.values, self._find, self._is_pair = values, find, is_pair

    @property
    def indices(self) -> Traced:
        return self._find()

    def __iter__(self) -> Iterator[Traced]:  # type: ignore[override]
        if not self._is_pair:  # In NumPy, an index would pick a row.
            raise TypeError("a traced value cannot be indexed; for PyTorch's pair, write .values")
        return iter((self.values, self.indices))

    def __getitem__(self, index: int) -> Traced:
        return tuple(self)[index]


# The functions of NumPy and PyTorch whose names are not those of a method of Traced.
_SYNONYMS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    **dict.fromkeys(["sub", "subtract"], operator.sub),
    **dict.fromkeys(["mul", "multiply"], operator.mul),
    **dict.fromkeys(["div", "divide", "true_divide"], operator.truediv),
    "power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": operator.abs,
    **dict.fromkeys(["lt", "less"], operator.lt),
    **dict.fromkeys(["le", "less_equal"], operator.le),
    **dict.fromkeys(["gt", "greater"], operator.gt),
    **dict.fromkeys(["ge", "greater_equal"], operator.ge),
    **dict.fromkeys(["eq", "equal"], operator.eq),
    **dict.fromkeys(["ne", "not_equal"], operator.ne),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    **dict.fromkeys(["bitwise_not", "invert"], operator.invert),
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_not": lambda x: x == 0,
    **dict.fromkeys(["rint", "around"], round),
    "expit": sigmoid,
    "where": where,
}


def _call(library: str, name: str, args: Iterable[Any], options: dict[str, Any]) -> Traced:
    """Traces a function of NumPy or PyTorch."""
    function = _SYNONYMS.get(name) or getattr(Traced, name, None)
    # torch.equal compares whole tensors.
    if function is None or (library, name) == ("torch", "equal"):
        raise TypeError(f"a fused function cannot use {library}.{name}")
    first, *others = args
    result: Traced = function(Traced(expression_of(first)), *others, **options)
    return result
