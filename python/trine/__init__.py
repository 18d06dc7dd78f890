"""Inference kernels with one API on NVIDIA GPUs and SIMD CPUs, and a small engine on top."""

from trine._attention import attention, cache_write, merge_attention, paged_attention
from trine._device import check
from trine._fuse import add, fuse, lsgan, tanh_l1
from trine._model import Model
from trine._request import Completion
from trine._ternary import TernaryWeight, ternary_linear
from trine._traced import erf, exp, log, maximum, minimum, rsqrt, sigmoid, sqrt, tanh, where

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
