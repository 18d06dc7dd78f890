"""Times a training step of BitNet layers on trine, against the same layers in PyTorch.

Every side runs under torch.compile in bf16, with fused AdamW. The peers use PyTorch's default
attention. torchao is timed only if it is installed.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable

from torch.nn import functional

import torch
import trine
from timing import Bench, Result, relative_error
from torch import Tensor
from trine.torch import BitLinear

# The sizes of BitNet 2B-4T.
HIDDEN, INNER, HEADS, KV_HEADS, DIM = 2560, 6912, 20, 5, 128
LAYERS, BATCH, LENGTH = 4, 8, 2048


class SimulatedLinear(torch.nn.Linear):
    """The layer of the BitNet paper, which rounds in floats."""

    def forward(self, x: Tensor) -> Tensor:
        factor = 127 / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-5)
        rounded = ((x * factor).round() / factor).to(x.dtype)
        weight = self.weight
        scale = weight.float().abs().mean().clamp(min=1e-5)
        ternary = ((weight.float() / scale).round().clamp(-1, 1) * scale).to(x.dtype)
        return functional.linear(x + (rounded - x).detach(), weight + (ternary - weight).detach())


def _pytorch_attention(*inputs: Tensor) -> Tensor:
    by_head = (x.transpose(1, 2) for x in inputs)
    out = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(torch.nn.Module):
    def __init__(self, linear: type[torch.nn.Linear]) -> None:
        super().__init__()
        self.on_trine = linear is BitLinear
        self.q, self.k, self.v, self.o = (
            linear(HIDDEN, heads * DIM, bias=False) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
        )
        self.gate, self.up = (linear(HIDDEN, INNER, bias=False) for _ in range(2))
        self.down = linear(INNER, HIDDEN, bias=False)
        self.norms = torch.nn.ModuleList(
            torch.nn.RMSNorm(width, 1e-5) for width in (HIDDEN, HIDDEN, HIDDEN, INNER)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (one(normed).unflatten(-1, (-1, DIM)) for one in (self.q, self.k, self.v))
        inputs = _rotate(q, cos, sin), _rotate(k, cos, sin), v
        mixed = (
            trine.attention(*inputs, causal=True) if self.on_trine else _pytorch_attention(*inputs)
        )
        x = x + self.o(self.norms[1](mixed.flatten(-2)))
        normed = self.norms[2](x)
        return x + self.down(self.norms[3](self.gate(normed).relu().square() * self.up(normed)))


def _with_torchao(model: torch.nn.Module) -> None:
    from torchao.prototype.quantized_training import bitnet_training
    from torchao.quantization import quantize_

    quantize_(model, bitnet_training())


SIDES: dict[str, tuple[type[torch.nn.Linear], Callable[[torch.nn.Module], None] | None]] = {
    "trine": (BitLinear, None),
    "simulated": (SimulatedLinear, None),
    "dense": (torch.nn.Linear, None),
    "torchao": (torch.nn.Linear, _with_torchao),
}


class Trainer:
    """One side. Its first step compiles, and records its output and its activations' memory."""

    def __init__(self, bench: Bench, side: str) -> None:
        linear, prepare = SIDES[side]
        torch.manual_seed(0)
        with torch.device(bench.device):
            self.layers = torch.nn.ModuleList(Layer(linear) for _ in range(LAYERS)).to(bench.dtype)
            angles = torch.outer(torch.arange(LENGTH), 5e5 ** -torch.linspace(0, 1, DIM // 2))
        if prepare is not None:
            prepare(self.layers)
        for layer in self.layers:
            layer.compile(fullgraph=True, dynamic=False)
        angles = angles.repeat(1, 2)[:, None]
        self.rotation = angles.cos().to(bench.dtype), angles.sin().to(bench.dtype)
        self.x, self.gradient = (bench.random(BATCH, LENGTH, HIDDEN) for _ in range(2))
        self.optimizer = torch.optim.AdamW(self.layers.parameters(), 1e-5, fused=True)

        before = torch.cuda.memory_allocated()
        out = self.forward()
        self.activation_bytes = torch.cuda.memory_allocated() - before
        self.first_output = out.detach()
        self.update(out)

    def forward(self) -> Tensor:
        x = self.x.detach().requires_grad_()
        for layer in self.layers:
            x = layer(x, *self.rotation)
        return x

    def update(self, out: Tensor) -> None:
        out.backward(self.gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, steps: int = 2) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.update(self.forward())
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps


def compare(bench: Bench, trainers: dict[str, Trainer], turns: int = 5) -> None:
    samples: dict[str, list[float]] = {side: [] for side in trainers}
    for turn in range(turns):
        for side in sorted(trainers, reverse=turn % 2 == 1):
            samples[side].append(trainers[side].seconds())
    seconds = {side: statistics.median(values) for side, values in samples.items()}
    name = f"training step, {LAYERS} layers, {BATCH} x {LENGTH}"
    rate = f"{BATCH * LENGTH / seconds['trine']:,.0f} tokens/s"
    for side in [side for side in trainers if side != "trine"]:
        outputs = trainers["trine"].first_output, trainers[side].first_output
        error = None if side == "dense" else relative_error(*outputs)
        if error is not None and not error < 0.1:
            raise SystemExit(f"{name}: trine and {side} differ by {error:.1e}")
        bench.record(Result(name, seconds["trine"] * 1e6, rate, side, seconds[side] * 1e6, error))
    sizes = (f"{side} {one.activation_bytes / 1e9:.2f} GB" for side, one in trainers.items())
    print("activations:", ", ".join(sizes))


def training_step(bench: Bench) -> None:
    if not bench.on_gpu:
        raise SystemExit("training needs a GPU")
    sides = [side for side in SIDES if side != "torchao" or importlib.util.find_spec("torchao")]
    compare(bench, {side: Trainer(bench, side) for side in sides})
