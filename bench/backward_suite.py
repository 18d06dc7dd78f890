"""Times the backward pass of causal attention against PyTorch's SDPA back ends."""

import contextlib
import os
from functools import partial
from unittest import mock

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torch
import trine
from causal_suite import GPU_PEERS, ON_CPU, SHAPES, Shape
from timing import Bench, relative_error


def _compare(
    bench: Bench, shape: Shape, peer: str, variant: str, dtype: torch.dtype | None
) -> None:
    inputs = [x.requires_grad_() for x in shape.random(bench, dtype)]
    by_head = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in inputs]
    out = trine.attention(*inputs, causal=True)
    with sdpa_kernel(GPU_PEERS[peer] if bench.on_gpu else SDPBackend.FLASH_ATTENTION):
        grouped = shape.heads != shape.kv_heads
        other = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=grouped)
    gradient = torch.randn_like(out)
    backward = partial(torch.autograd.grad, retain_graph=True)
    ours = partial(backward, out, inputs, gradient)
    theirs = partial(backward, other, by_head, gradient.transpose(1, 2).contiguous())
    pairs = zip(ours(), theirs(), strict=True)
    bench.compare(
        f"backward {shape}{variant}",
        [ours],
        peer,
        [theirs],
        error=max(relative_error(one, two.transpose(1, 2)) for one, two in pairs),
        tolerance=1e-4 if out.dtype == torch.float32 else 0.02,
        operations=shape.operations
        * 5
        // 2,  # Five products, as is usual, although trine does seven.
    )


def _beside(
    bench: Bench,
    shapes: list[Shape],
    peers: list[str],
    variant: str = "",
    dtype: torch.dtype | None = None,
    priority: int = 0,
) -> None:
    # A backward pass runs on its forward pass's stream, and the default one cannot be captured.
    stream = torch.cuda.stream(torch.cuda.Stream(priority=priority)) if bench.on_gpu else None
    with stream or contextlib.nullcontext():
        for shape in shapes:
            for peer in peers if bench.on_gpu else ["PyTorch"]:
                _compare(bench, shape, peer, variant, dtype)


def backward(bench: Bench) -> None:
    shapes = [*SHAPES, Shape(8, 2048, 20, 5)]
    on_cpu = [ON_CPU, ON_CPU._replace(kv_heads=4), Shape(8, 512, 6, 2, 64)]
    _beside(bench, shapes if bench.on_gpu else on_cpu, ["FlashAttn-2", "cuDNN"])


def other_kernels(bench: Bench) -> None:
    """The calls that Hopper's kernel does not take. On the CPU, that leaves bf16."""
    if not bench.on_gpu:
        return _beside(bench, [ON_CPU], [], ", bf16", torch.bfloat16)
    _beside(bench, [Shape(4, 4096, 16, 16, 256)], ["FlashAttn-2"])
    _beside(bench, [Shape(8, 1024)], ["PyTorch"], ", f32", torch.float32)
    # The target is read when a stream is first used, and no other suite uses this priority.
    with mock.patch.dict(os.environ, TRINE_CUDA_TARGET="sm80"):
        _beside(bench, [Shape(4, 4096)], ["FlashAttn-2"], ", sm80", priority=-2)
