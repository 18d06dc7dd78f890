"""Inference kernels with one API on NVIDIA GPUs and SIMD CPUs, and a small engine on top."""

import sys as _sys
import typing as _typing

from trine._ops.attention import attention, cache_write, merge_attention, paged_attention
from trine._ops.decoder import embedding, rms_norm, rope, sample
from trine._ops.device import check
from trine._ops.experts import WeightStack, grouped_linear
from trine._ops.fuse import add, fuse, lsgan, tanh_l1
from trine._ops.linear import linear, ternary_linear
from trine._ops.traced import (
    ceil,
    clamp,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from trine._ops.weights import IntWeight, TernaryWeight

if _typing.TYPE_CHECKING:
    from trine._engine.model import Model
    from trine._engine.options import Each
    from trine._engine.request import Completion
else:

    def __getattr__(name: str) -> type:
        """Imports the engine at first use, so that a program that uses only kernels never does."""
        if name not in ("Model", "Completion", "Each"):
            raise AttributeError(f"module 'trine' has no attribute {name!r}")
        from trine._engine.model import Model
        from trine._engine.options import Each
        from trine._engine.request import Completion

        Model.__module__ = Completion.__module__ = __name__  # See the end of this file.
        return {"Model": Model, "Completion": Completion, "Each": Each}[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "Completion",
    "Each",
    "IntWeight",
    "Model",
    "TernaryWeight",
    "WeightStack",
    "add",
    "attention",
    "cache_write",
    "ceil",
    "check",
    "clamp",
    "cos",
    "embedding",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fuse",
    "grouped_linear",
    "linear",
    "log",
    "log1p",
    "lsgan",
    "maximum",
    "merge_attention",
    "minimum",
    "paged_attention",
    "rms_norm",
    "rope",
    "round",
    "rsqrt",
    "sample",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "stop_gradient",
    "tanh",
    "tanh_l1",
    "ternary_linear",
    "where",
]

# A pickle finds a function or class by its __module__, so that must be a name that never changes.
for _name in globals().keys() & __all__:
    globals()[_name].__module__ = __name__

# Pickles from version 0.1 look for public names in these modules, and the package has them all.
for _name in ("_attention", "_device", "_fuse", "_model", "_request", "_ternary", "_traced"):
    _sys.modules[f"trine.{_name}"] = _sys.modules[__name__]
