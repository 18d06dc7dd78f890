"""Shards a ternary layer and attention over several processes with torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py

For GPUs, put each process's tensors on its own device and use the "nccl" backend.
"""

import torch.distributed as dist

import torch
import trine
from trine.torch import TernaryLinear


def gather(part: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part)
    return parts


def own_share(whole: torch.Tensor, axis: int = 0) -> torch.Tensor:
    return whole.tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def linear_by_rows(x: torch.Tensor, trits: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Tensor parallelism: each rank holds some rows of the weight, and computes those outputs."""
    weight = trine.TernaryWeight.from_trits(own_share(trits), own_share(scale))
    return torch.cat(gather(TernaryLinear.from_weight(weight)(x)), dim=-1)


def attention_by_keys(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Each rank attends to a contiguous shard of the keys, and the partial results are merged.

    The queries' own keys are all in the last shard, so only that rank needs the causal mask.
    """
    is_last = dist.get_rank() == dist.get_world_size() - 1
    out, lse = trine.attention(q, own_share(k, 1), own_share(v, 1), causal=is_last, return_lse=True)
    return trine.merge_attention(gather(out), gather(lse))[0]


def report(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    error = (result - expected).abs().max() / expected.abs().max()
    print(f"rank {dist.get_rank()}: {name} differs from float64 by {error:.1e}\n", end="")


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)  # Every rank generates the same full tensors, and keeps its own shard.

    x, scale = torch.randn(3, 256), torch.rand(480)
    trits = torch.randint(-1, 2, (480, 256), dtype=torch.int8)
    report("the layer", linear_by_rows(x, trits, scale), x.double() @ trits.double().T * scale)

    q, k, v = torch.randn(2, 4, 8, 64), torch.randn(2, 301, 8, 64), torch.randn(2, 301, 8, 64)
    seen = torch.ones(4, 301, dtype=torch.bool).tril(301 - 4)
    by_head = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, attn_mask=seen)
    report("attention", attention_by_keys(q, k, v), expected.transpose(1, 2))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
