"""Humming, vLLM's library of quantised linear kernels, as an optional baseline on the GPU.

To use it, run `.venv/bin/pip install humming-kernels`. It compiles each kernel at its first call.
"""

import importlib.util
from functools import partial

import torch
from timing import Bench, Call, relative_error


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


class HummingLayers:
    """A matrix as Humming quantises it, with bf16 scales, in enough copies to overflow L2."""

    def __init__(self, bench: Bench, matrix: torch.Tensor, bits: int, group: int) -> None:
        from humming.layer import HummingLayer

        self.layers = []
        for _ in bench.copies(matrix.numel() * bits // 8):
            config = {"dtype": f"int{bits}", "group_size": group}
            layer = HummingLayer(*matrix.shape, config, torch_dtype=matrix.dtype).to(bench.device)
            layer.load_from_unquantized(matrix)
            if not self.layers:
                self.dense = layer.weight_schema.dequant_tensors(layer.state_dict()).to(matrix)
            layer.transform()
            self.layers.append(layer)

    def calls(self, x: torch.Tensor, out: torch.Tensor) -> list[Call]:
        """One call for each copy. It checks the first against Humming's own dequantised weights."""
        calls = [partial(layer, x, outputs=out) for layer in self.layers]
        if not (error := relative_error(calls[0](), x @ self.dense.T)) <= 0.02:
            raise SystemExit(f"Humming differs from its own weights by {error:.1e}")
        return calls
