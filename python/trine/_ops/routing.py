"""Chooses between the native module and PyTorch's custom ops for a call.

A call normally goes straight to the native module, which is fastest but invisible to PyTorch.
When PyTorch is tracing or recording gradients, it must go through a custom op. Every plain function
asks `needs_torch_op`, and if so calls its counterpart in `torch_ops()`.

torch.compile traces this file, so keep to constructs that PyTorch 2.11's Dynamo supports.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def assume_constant_result(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing PyTorch.

    Dynamo runs such a function instead of tracing it, and keeps its result as a constant.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# PyTorch 2.11 would trace through all of sys.modules, and fail whenever that loads another module.
@assume_constant_result
def torch_is_loaded() -> bool:
    return "torch" in sys.modules


@functools.cache
def tracing_test() -> Callable[[], object]:
    """Makes a function that says whether PyTorch is tracing, outside Dynamo.

    Small calls ask it each time, and looking up its parts would take longer than running them.
    """
    import torch

    dispatch_modes = torch._C._len_torch_dispatch_stack  # make_fx, torch.export and others
    is_jit_tracing = torch._C._is_tracing
    forward = torch.autograd.forward_ad  # Forward mode ignores requires_grad.
    return lambda: dispatch_modes() or is_jit_tracing() or forward._current_level >= 0


def needs_torch_op(*values: object) -> bool:
    """Whether PyTorch must see a call, because it is tracing tensors or needs their gradient."""
    if not torch_is_loaded():
        return False
    import torch

    if torch.compiler.is_compiling() or tracing_test()():
        return any(isinstance(value, torch.Tensor) for value in values)
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def torch_ops() -> Any:
    """The module of the functions that call trine's custom ops. The first call registers those.

    This is the package's only import from a lower layer to a higher one. It lets a program use
    torch.compile and autograd without importing `trine.torch` itself.
    """
    from trine.torch import _ops

    return _ops
