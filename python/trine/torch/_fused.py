"""Fused functions as PyTorch ops.

One op runs every fused function. Its `formula` argument is the expression graph as text, so
compiled and exported programs depend on nothing in this process. A gradient is another formula,
which the same op runs.

An op cannot take a list that mixes tensors and numbers, so it takes one list of each. The string
`kinds` has a letter for each argument of the formula, which says which list it comes from.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

import torch
from torch import Tensor
from trine import _core
from trine.torch._calls import tensors_in, wants_gradient

_ARGUMENT_TYPES = (Tensor, int, float, torch.SymInt, torch.SymFloat)

_TENSOR = "t"
_NUMBER = "n"
# A number passed as an f32 tensor of shape []. It is weakly typed, so it promotes no dtype.
_NUMBER_IN_TENSOR = "w"

_library = torch.library.Library("trine", "FRAGMENT")
_INPUTS = "str formula, str kinds, Tensor[] tensors, float[] numbers"
_library.define(f"fused({_INPUTS}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_library.define(
    f"fused_into({_INPUTS}, Tensor(a!)[] out) -> ()", tags=[torch.Tag.pt2_compliant_tag]
)


def fused_accepts(values: Sequence[Any]) -> bool:
    """Whether every value is a tensor or a number, which is all that the op can take."""
    return all(isinstance(value, _ARGUMENT_TYPES) for value in values)


def fused(
    name: str,
    formula: str,
    values: Sequence[Any],
    out: Tensor | Sequence[Tensor] | None,
    several: bool,
) -> Any:
    """Runs a formula through the op, and returns a tuple if `several`. Dynamo traces this."""
    first = next((value for value in values if isinstance(value, Tensor)), None)
    kinds, tensors, numbers = "", [], []
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            kinds += _TENSOR
            tensors.append(value)
        elif not isinstance(value, _ARGUMENT_TYPES):
            raise TypeError(
                f"{name}: for a gradient or a trace, argument {index} must be a "
                f"PyTorch tensor or a number, got {type(value).__name__}"
            )
        elif first is None or has_static_value(value):
            kinds += _NUMBER
            numbers.append(float(value))
        else:
            # If this symbolic number were passed as a float, PyTorch would recompile for each of
            # its values. As a tensor, it is also read again by each replay of a CUDA graph.
            kinds += _NUMBER_IN_TENSOR
            tensors.append(first.new_ones((), dtype=torch.float32) * value)
    if first is None:
        raise TypeError(f"{name}: at least one argument must be an array")
    tensors_in(name, tensors, out)
    if out is None:
        out = torch.ops.trine.fused(formula, kinds, tensors, numbers)
    else:
        out = list(out) if isinstance(out, (tuple, list)) else [out]
        torch.ops.trine.fused_into(formula, kinds, tensors, numbers, out)
    return tuple(out) if several else out[0]


@torch.compiler.disable(reason="an argument is not a PyTorch tensor or a number")
def call_outside_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _parsed(formula: str, kinds: str) -> _core.Fused:
    weak = sum(1 << index for index, kind in enumerate(kinds) if kind == _NUMBER_IN_TENSOR)
    return _core.Fused.parse(formula, weak)


_gradient = functools.lru_cache(maxsize=1024)(_core.Fused.gradient)


def _merged(kinds: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
    if not numbers and len(tensors) == len(kinds):
        return tuple(tensors)
    if (len(numbers), len(tensors) + len(numbers)) != (kinds.count(_NUMBER), len(kinds)):
        raise ValueError(
            f"fused: kinds is {kinds!r}, for {len(tensors)} tensors and {len(numbers)} numbers"
        )
    next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__
    return tuple(next_number() if kind == _NUMBER else next_tensor() for kind in kinds)


def _run(formula: str, kinds: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    return list(_parsed(formula, kinds).run(_merged(kinds, tensors, numbers), None, True))


def _run_into(
    formula: str, kinds: str, tensors: list[Tensor], numbers: list[float], out: list[Tensor]
) -> None:
    _parsed(formula, kinds).run(_merged(kinds, tensors, numbers), out, True)


def _fake(formula: str, kinds: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    """Infers the results' shapes. The native module sees each symbolic size as a negative label."""
    symbols: list[torch.SymInt] = []

    def label(size: Any) -> int:
        if isinstance(size, int):
            return size
        if guard_or_false(size == 1):
            return 1
        symbols.append(size)
        return -len(symbols)

    def size_of(label: int) -> Any:
        return label if label >= 0 else symbols[-label - 1]

    forms = [([*map(label, x.shape)], str(x.dtype).removeprefix("torch.")) for x in tensors]
    arguments = _merged(kinds, forms, [None] * len(numbers))
    results, equal = _parsed(formula, kinds).result_forms(arguments)
    shapes = [list(x.shape) for x in tensors]
    for a, b in equal:
        torch._check(size_of(a) == size_of(b), lambda: f"the shapes {shapes} do not broadcast")
    return [
        tensors[0].new_empty([*map(size_of, shape)], dtype=getattr(torch, dtype))
        for shape, dtype in results
    ]


class _Differentiable(torch.autograd.Function):
    """The op's autograd rule. That of `custom_op` is several times slower on lists of tensors."""

    @staticmethod
    def forward(
        context: Any, formula: str, kinds: str, numbers: list[float], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        context.call = formula, kinds, numbers
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(torch.ops.trine.fused.default(formula, kinds, tensors, numbers))

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, kinds, numbers = context.call
        places = [index for index, kind in enumerate(kinds) if kind != _NUMBER]
        needs = zip(places, context.needs_input_grad[3:], strict=True)
        wanted = tuple(place for place, needed in needs if needed)
        given = {index: one for index, one in enumerate(gradients) if one is not None}
        backward, reached = _gradient(formula, wanted, tuple(given))
        found = {}
        if reached:
            tensors = [*context.saved_tensors, *given.values()]
            kinds += _TENSOR * len(given)
            results = torch.ops.trine.fused.default(backward, kinds, tensors, numbers)
            found = dict(zip(reached, results, strict=True))
        return None, None, None, *map(found.get, places)


def _record(formula: str, kinds: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    return list(_Differentiable.apply(formula, kinds, numbers, *tensors))


def _record_into(
    formula: str, kinds: str, tensors: list[Tensor], numbers: list[float], out: list[Tensor]
) -> None:
    if wants_gradient([*tensors, *out]):
        raise RuntimeError(
            f"{formula.rpartition('; ')[2]}(): functions with out=... arguments don't support "
            "automatic differentiation, but one of the arguments requires grad."
        )
    with torch._C._AutoDispatchBelowAutograd():
        torch.ops.trine.fused_into.default(formula, kinds, tensors, numbers, out)


_library.impl("fused", torch.compiler.disable(_run), "CompositeExplicitAutograd")
_library.impl("fused_into", torch.compiler.disable(_run_into), "CompositeExplicitAutograd")
_library.impl("fused", torch.compiler.disable(_record), "Autograd")
_library.impl("fused_into", torch.compiler.disable(_record_into), "Autograd")
torch.library.register_fake("trine::fused", _fake, lib=_library)
torch.library.register_fake("trine::fused_into", lambda *inputs: None, lib=_library)
