"""The tracer that turns a Python function into one kernel, and three formulas made with it."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from trine import _core
from trine._ops.frameworks import Array
from trine._ops.routing import assume_constant_result, needs_torch_op, torch_is_loaded, torch_ops
from trine._ops.traced import Traced, expression_of, tanh

Trace: TypeAlias = tuple[_core.Fused, bool, str]
"""The graph, whether the function returns a tuple, and the graph as text."""


class FusedFunction:
    """What `fuse` returns. Its body is traced once, for all shapes, dtypes and scalar values."""

    # In PyTorch 2.11 a function marked assume_constant_result can take a string but not an object,
    # so `_formula_of` finds the function here by its key.
    _by_key: ClassVar[weakref.WeakValueDictionary[str, "FusedFunction"]] = (
        weakref.WeakValueDictionary()
    )
    _serials = itertools.count()

    def __init__(self, function: Callable[..., Any]) -> None:
        # This comes first because it copies the function's attributes, and could overwrite ours.
        functools.update_wrapper(self, function)
        self._key = str(next(self._serials))
        self._by_key[self._key] = self
        self._function = function
        self._name = getattr(function, "__name__", "fused")
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        if "out" in parameters:
            raise TypeError(f"{self._name}: the name out is kept for the results")
        positional = all(one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters.values())
        self._plain_count = len(parameters) if positional else None
        # The key is the number of arguments, with the names of any keyword-only ones.
        self._traces: dict[object, Trace] = {}
        # A call tries this before `__call__`, once the body is traced. See `_core.add_shortcut`.
        self._shortcut: Callable[[tuple[Any, ...], Any], Any] = lambda args, out: None

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if in_dynamo := torch_is_loaded():
            import torch

            in_dynamo = torch.compiler.is_dynamo_compiling()
        plain = not kwargs and len(args) == self._plain_count
        values, names = (args, ()) if plain else self._bind(args, kwargs)
        if _any_traced(values):
            return self._function(*args, **kwargs)
        if not in_dynamo:
            native, several, _ = self._trace(len(values), names)
            if not needs_torch_op(*values, *(out if isinstance(out, tuple | list) else [out])):
                return native.run(values, out, several)
        elif not torch_ops().fused_accepts(values):
            return torch_ops().call_outside_graph(self, *args, out=out, **kwargs)
        formula, several = _formula_of(self._key, len(values), names)
        return torch_ops().fused(self._name, formula, values, out, several)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Describes the kernels that a call with these arguments would run, with their source."""
        values, names = self._bind(args, kwargs)
        return self._trace(len(values), names)[0].explain(values)

    def __reduce__(self) -> str:
        """Like a plain function, it is pickled by name, and copying it returns the same object."""
        return getattr(self, "__qualname__", self._name)

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        """Returns all arguments in order, and the names of the trailing keyword-only ones."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        keywords = bound.kwargs
        return (*bound.args, *keywords.values()), tuple(keywords)

    def _trace(self, count: int, names: tuple[str, ...]) -> Trace:
        key = (count, *names) if names else count
        if key not in self._traces:
            inputs = [Traced(_core.Expr.argument(index)) for index in range(count)]
            split = count - len(names)
            keywords = dict(zip(names, inputs[split:], strict=True))
            returned = self._function(*inputs[:split], **keywords)
            several = isinstance(returned, tuple | list)
            results = [expression_of(result) for result in (returned if several else [returned])]
            native = _core.Fused(self._name, count, results)
            self._traces[key] = native, several, native.text()
            if key == self._plain_count:
                self._shortcut = functools.partial(native.try_run, several)
        return self._traces[key]


_core.add_shortcut(FusedFunction)


@assume_constant_result
def _formula_of(key: str, count: int, names: tuple[str, ...]) -> tuple[str, bool]:
    """Returns the graph as text, and whether it gives a tuple. Dynamo cannot trace the tracer."""
    _, several, formula = FusedFunction._by_key[key]._trace(count, names)
    return formula, several


def _any_traced(values: tuple[Any, ...]) -> bool:
    """Whether the call comes from the body of another fused function."""
    return any(isinstance(value, Traced) for value in values)


def fuse(function: Callable[..., Any]) -> FusedFunction:
    """Makes a function of elementwise steps and reductions run in as few kernels as it needs.

    Call the result with arrays and Python numbers, and optionally `out=`. NumPy's rules for
    broadcasting and NaN hold. The body may use `+ - * / **`, `& | ~`, `abs`, comparisons, trine's
    elementwise functions such as `exp`, `round`, `clamp` and `where`, or those of NumPy and
    PyTorch, and the methods `astype`, `sum`, `mean`, `max`, `min` and `argmax`. PyTorch can
    differentiate and compile it.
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


def _lsgan(a: Traced, b: Traced, g: Traced, label: Traced) -> tuple[Traced, ...]:
    n_a, n_b = (Traced(expression_of(x).count()) for x in (a, b))
    return (a - label) ** 2, (b - label) ** 2, g * (a - label) / n_a, g * (b - label) / n_b


_lsgan.__name__ = "lsgan"
_fused_lsgan = fuse(_lsgan)


def lsgan(
    a: Array, b: Array, g: Array, *, label: float = 1.0, out: tuple[Array, ...] | None = None
) -> tuple[Array, Array, Array, Array]:
    """The least-squares GAN loss and its gradient: `(sq_a, sq_b, grad_a, grad_b)`.

    For `x` in `a` and `b`, of n elements: `sq_x = (x - label)^2`, `grad_x = g * (x - label) / n`.
    """
    sq_a, sq_b, grad_a, grad_b = _fused_lsgan(a, b, g, label, out=out)
    return sq_a, sq_b, grad_a, grad_b
