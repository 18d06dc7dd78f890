"""trine in PyTorch: ternary layers as modules, and the ops under `torch.ops.trine`.

trine's own functions call these ops whenever PyTorch is tracing or wants a gradient.
"""

from trine.torch import _ops  # noqa: F401 (it registers the ops)
from trine.torch._bit_linear import BitLinear
from trine.torch._layer import TernaryLinear

__all__ = ["BitLinear", "TernaryLinear"]
