"""What trine's plain functions call in place of the native module when PyTorch must see a call.

Importing this module registers every op under `torch.ops.trine`.
"""

from trine.torch._attention import attention, cache_write, merge_attention, paged_attention
from trine.torch._fused import call_outside_graph, fused, fused_accepts
from trine.torch._linear import linear

__all__ = [
    "attention",
    "cache_write",
    "call_outside_graph",
    "fused",
    "fused_accepts",
    "linear",
    "merge_attention",
    "paged_attention",
]
