"""Times the grouped linear layer on the 128 experts of Qwen3-30B-A3B, 8 of which a token takes."""

from functools import partial
from itertools import pairwise

import torch
import trine
from timing import Bench, relative_error
from trine._ops.linear import Activations

EXPERTS, CHOSEN, ROWS, COLUMNS = 128, 8, 768, 2048


def _random_starts(bench: Bench, tokens: int) -> torch.Tensor:
    chosen = torch.rand(tokens, EXPERTS, device=bench.device).topk(CHOSEN).indices
    counts = chosen.flatten().bincount(minlength=EXPERTS)
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _loop(x: torch.Tensor, dense: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    groups = zip(dense, pairwise(starts.tolist()), strict=True)
    return torch.cat([x[begin:end] @ weight.T for weight, (begin, end) in groups if end > begin])


def _grouped_mm(x: torch.Tensor, dense: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(x, dense.mT, starts[1:])


def _compare(
    bench: Bench,
    kind: str,
    weights: list[trine.TernaryWeight] | list[trine.IntWeight] | torch.Tensor,
    dense: torch.Tensor,
    activations: Activations = "float",
) -> None:
    """`dense` has the values of the weights."""
    stacks = [trine.WeightStack(weights)]
    stacks += [trine.WeightStack(weights) for _ in bench.copies(stacks[0].nbytes)[1:]]
    peer, baseline = ("_grouped_mm", _grouped_mm) if bench.on_gpu else ("PyTorch f32", _loop)
    for tokens in (1, 64, 4096) if bench.on_gpu else (1, 64, 512):
        x, out = bench.random(tokens * CHOSEN, COLUMNS), bench.random(tokens * CHOSEN, ROWS)
        # Each call has its own routing, so that even one token's experts are not in the cache.
        routings = [
            _random_starts(bench, tokens) for _ in range(96 if tokens == 1 else len(stacks))
        ]
        multiply = partial(trine.grouped_linear, x, activations=activations, out=out)
        ours = [partial(multiply, stacks[i % len(stacks)], one) for i, one in enumerate(routings)]
        theirs = [partial(baseline, x, dense, starts) for starts in routings]
        used = int(routings[0].diff().count_nonzero())
        bench.compare(
            f"experts of {ROWS} x {COLUMNS}, tokens={tokens}, {kind}",
            ours,
            peer,
            theirs,
            error=relative_error(ours[0](), theirs[0]()),
            moved=stacks[0].nbytes * used // EXPERTS,
            operations=2 * x.numel() * ROWS if tokens > 64 else 0,
        )


def ternary(bench: Bench) -> None:
    trits = torch.randint(-1, 2, (EXPERTS, ROWS, COLUMNS), dtype=torch.int8, device=bench.device)
    weights = [trine.TernaryWeight.from_trits(one) for one in trits]
    _compare(bench, "ternary int8", weights, trits.to(bench.dtype), "int8")


def other_formats(bench: Bench) -> None:
    codes = torch.randint(-8, 8, (EXPERTS, ROWS, COLUMNS), dtype=torch.int8, device=bench.device)
    scales = 2.0 ** torch.randint(-8, -5, (EXPERTS, ROWS, COLUMNS // 128), device=bench.device)
    dense = (codes.unflatten(2, (-1, 128)) * scales[..., None]).flatten(2).to(bench.dtype)
    weights = [trine.IntWeight.from_codes(*one, bits=4) for one in zip(codes, scales, strict=True)]
    _compare(bench, "int4", weights, dense)
    _compare(bench, "dense", dense, dense)
