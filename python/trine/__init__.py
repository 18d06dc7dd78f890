"""Inference kernels with one API on NVIDIA GPUs and SIMD CPUs, and a small engine on top."""

import sys as _sys
import typing as _typing

from trine._ops.attention import attention, cache_write, merge_attention, paged_attention
from trine._ops.device import check
from trine._ops.fuse import add, fuse, lsgan, tanh_l1
from trine._ops.ternary import TernaryWeight, ternary_linear
from trine._ops.traced import erf, exp, log, maximum, minimum, rsqrt, sigmoid, sqrt, tanh, where

if _typing.TYPE_CHECKING:
    from trine._engine.model import Model
    from trine._engine.request import Completion
else:

    def __getattr__(name: str) -> type:
        """The engine is imported at first use, which a program of kernels alone never pays for."""
        if name not in ("Model", "Completion"):
            raise AttributeError(f"module 'trine' has no attribute {name!r}")
        from trine._engine import model

        return getattr(model, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Pickles from version 0.1 look for public names in these modules, and the package has them all.
for _module in ("_attention", "_device", "_fuse", "_model", "_request", "_ternary", "_traced"):
    _sys.modules[f"trine.{_module}"] = _sys.modules[__name__]

__version__ = "0.1.0"

__all__ = [
    "Completion",
    "Model",
    "TernaryWeight",
    "add",
    "attention",
    "cache_write",
    "check",
    "erf",
    "exp",
    "fuse",
    "log",
    "lsgan",
    "maximum",
    "merge_attention",
    "minimum",
    "paged_attention",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "tanh",
    "tanh_l1",
    "ternary_linear",
    "where",
]
