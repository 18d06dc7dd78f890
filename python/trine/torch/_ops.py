"""What trine's plain functions call in place of the native module when PyTorch must see a call.

Importing this module registers every op under `torch.ops.trine`.
"""

from trine.torch._attention import attention, cache_write, merge_attention, paged_attention
from trine.torch._decoder import embedding, rms_norm, rope, sample
from trine.torch._experts import grouped_linear
from trine.torch._fused import call_outside_graph, fused, fused_accepts
from trine.torch._linear import linear

__all__ = [
    "attention",
    "cache_write",
    "call_outside_graph",
    "embedding",
    "fused",
    "fused_accepts",
    "grouped_linear",
    "linear",
    "merge_attention",
    "paged_attention",
    "rms_norm",
    "rope",
    "sample",
]
