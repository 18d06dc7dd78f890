"""test_distributed.py runs this under torchrun. Each process trains on half of a batch."""

import copy

import pytest
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch
from trine.torch import BitLinear


def build():
    torch.manual_seed(0)
    frozen = BitLinear(24, 40, bias=True).freeze()
    return torch.nn.Sequential(BitLinear(16, 24, bias=True), frozen, BitLinear(40, 7))


def train(model, x):
    """Returns the gradients of the second of two steps."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [one.grad for one in model.parameters()]


def main():
    torch.distributed.init_process_group("gloo")
    whole = build()
    x = torch.randn(2, 6, 16)
    replicated, sharded = DistributedDataParallel(copy.deepcopy(whole)), copy.deepcopy(whole)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in *sharded, sharded:
        fully_shard(module, mesh=mesh)
    expected, own = train(whole, x), x[torch.distributed.get_rank()]
    torch.testing.assert_close(train(replicated, own), expected)
    torch.testing.assert_close([one.full_tensor() for one in train(sharded, own)], expected)
    with pytest.raises(TypeError, match="cannot freeze a weight that is a DTensor"):
        sharded[0].freeze()
    print("both agree with one process\n", end="")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
