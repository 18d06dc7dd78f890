"""Inference kernels with one API on NVIDIA GPUs and SIMD CPUs, and a small engine on top."""

from trine._attention import attention, cache_write, paged_attention
from trine._device import check
from trine._model import Model
from trine._request import Completion
from trine._ternary import TernaryWeight, ternary_linear

__version__ = "0.1.0"

__all__ = [
    "Completion",
    "Model",
    "TernaryWeight",
    "attention",
    "cache_write",
    "check",
    "paged_attention",
    "ternary_linear",
]
