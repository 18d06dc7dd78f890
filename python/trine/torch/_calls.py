"""What custom ops lack: argument checks, `out=`, and a clear error for a missing backward pass."""

from collections.abc import Sequence
from typing import Any

from torch.autograd import forward_ad

import torch
from torch import Tensor


def tensors_in(name: str, *arguments: Any) -> list[Tensor]:
    """Returns the tensors among the arguments and in their lists, and checks that an op can run."""
    values = [one for a in arguments for one in (a if isinstance(a, (list, tuple)) else [a])]
    for value in values:
        # PyTorch 2.11 cannot compile hasattr of None.
        plain = value is None or isinstance(value, (Tensor, int, float, str))
        if not plain and hasattr(value, "__dlpack__"):
            refuse_type(name, value)
    tensors = [value for value in values if isinstance(value, Tensor)]
    # With any meta tensor PyTorch runs the fake kernel, which would leave a real result unwritten.
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise ValueError(f"{name}: some of its tensors or weights are on meta, and hold no data")
    return tensors


def refuse_type(name: str, value: object) -> None:
    raise TypeError(
        f"{name}: for a gradient or a trace, every array must be a PyTorch tensor, "
        f"got {type(value).__name__}"
    )


def wants_gradient(tensors: Sequence[Tensor]) -> bool:
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return backward or _has_tangent(tensors)


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def call_op(name: str, op: Any, first: Any, *others: Any, out: Any, pair: bool = False) -> Any:
    """Calls an op, and copies its results into `out` if that is given.

    The dtype of the first result is appended to the op's arguments. Returns the first result, or
    the first two if `pair` is set.
    """
    tensors = tensors_in(name, first, *others, out)
    outs = [] if out is None else out if isinstance(out, (list, tuple)) else [out]
    like = first[0] if isinstance(first, list) else first
    for value in like, *outs:
        if not isinstance(value, Tensor):
            refuse_type(name, value)
    if _has_tangent(tensors):  # A custom op would silently drop the tangent.
        raise RuntimeError(f"{name} has no forward-mode derivative")
    if outs and wants_gradient(tensors):
        raise RuntimeError(
            f"{name}: out= does not support gradients, and an argument requires one; "
            "leave out= out, or call it under torch.no_grad()"
        )
    returned = op(first, *others, (outs[0] if outs else like).dtype)
    results = [returned] if isinstance(returned, Tensor) else returned[: 2 if pair else 1]
    if out is not None:
        expected, got = ([list(one.shape) for one in group] for group in (results, outs))
        if expected != got:
            raise ValueError(f"{name}: out must have the shapes {expected}, got {got}")
        results = [to.copy_(result) for to, result in zip(outs, results, strict=True)]
    return tuple(results) if pair else results[0]


# torch.compile traces the backward pass even if it is never run. Raising inside an op puts the
# error off until it does run.
@torch.library.custom_op("trine::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, op: str) -> Tensor:
    raise RuntimeError(
        f"{op} has no backward. Detach its arguments; only trine.attention can be trained through"
    )


_refuse_gradient.register_fake(lambda gradient, op: gradient.new_empty(()))


def refuse_gradients(op: Any, name: str) -> None:
    """Registers a backward pass that raises, so that a gradient is never silently lost."""

    def form(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            return [form(one) for one in value]
        wanted = isinstance(value, Tensor) and value.requires_grad
        return (value.shape, value.dtype) if wanted else None

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.forms = [form(value) for value in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        refused = _refuse_gradient(sum(one.sum() for one in tensors_in(name, *gradients)), name)

        def gradient_of(form: Any) -> Any:
            if isinstance(form, list):
                return [gradient_of(one) for one in form]
            return form and refused.to(form[1]).expand(form[0])

        return tuple(gradient_of(one) for one in ctx.forms)

    op.register_autograd(backward, setup_context=setup)
