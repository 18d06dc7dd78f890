"""The pages and layouts of a KV cache that the attention suites share."""

import torch

PAGE = 16
# The order in memory of a cache's axes [pages, page_size, kv_heads, dim].
LAYOUTS = {"token-major": (0, 1, 2, 3), "token-minor": (0, 2, 3, 1)}


def shuffled_pages(tokens: int, device: str) -> torch.Tensor:
    return torch.randperm(tokens // PAGE, dtype=torch.int32, device=device)


def in_layout(cache: torch.Tensor, layout: str) -> torch.Tensor:
    """Returns a copy with the same values and shape, and the strides of one of LAYOUTS."""
    like = {"dtype": cache.dtype, "device": cache.device}
    return torch.empty_permuted(cache.shape, LAYOUTS[layout], **like).copy_(cache)
