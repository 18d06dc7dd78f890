"""Translates transformers' attention masks for trine's kernels, once for each forward pass.

The kernels take no mask. Instead, each row of the batch gets a list of the keys that it uses, which
serves as its page table. The causal mask is aligned bottom-right, so a row's padding queries are
moved to the front, and its real queries then line up with the end of that list.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

USE_SDPA = 'use model.set_attn_implementation("sdpa")'
_NOT_A_TENSOR = f"this model computes with its mask, and trine's attention makes none; {USE_SDPA}"
# Inductor pastes this into a kernel's source without escaping it, so it must hold no quotes.
_OTHER_MASK = (
    "attention on trine takes padding with a causal, sliding-window or full mask, and this is "
    "another kind, such as packed sequences or a window over gaps; "
    "choose sdpa with model.set_attn_implementation"
)


@dataclass
class Visible:
    """The keys that each query sees. The model passes this to its layers in place of a mask."""

    causal: bool
    window: int | None = None
    count: int | None = None  # Without `keys`, every row uses this many keys, from the first.
    keys: Tensor | None = None  # [batch, keys]: the positions in use, and then the others.
    lengths: Tensor | None = None  # [batch]
    query_order: Tensor | None = None  # [batch, queries]

    ndim = 4  # transformers passes on a mask with four axes unchanged.

    # Some models do arithmetic on their mask. These methods give them a clear error.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise ValueError(_NOT_A_TENSOR)

    def __radd__(self, scores: object) -> NoReturn:
        raise ValueError(_NOT_A_TENSOR)


def visible_keys(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visible | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Visible:
    if isinstance(attention_mask, Visible):  # With a static cache, generate makes it in advance.
        return attention_mask
    causal = mask_function is not masking_utils.bidirectional_mask_function
    plain = not causal or mask_function is masking_utils.causal_mask_function
    window = None if plain else local_size
    ends_align = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
    if plain and attention_mask is None and (ends_align or not causal):
        return Visible(causal)

    real = torch.ones(batch_size, kv_offset + kv_length, dtype=torch.bool, device=device)
    if attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset).bool()
    used = real[:, kv_offset : kv_offset + kv_length]
    positions = torch.arange(kv_length, device=device)
    if causal:
        used = used & (positions + kv_offset < q_offset + q_length)
        real_queries = real[:, torch.arange(q_length, device=device) + q_offset]
    if not plain:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        mask = masking_utils.sdpa_mask(*sizes, mask_function, real, device=device, **options)[:, 0]
        used = _keys_of(mask, real_queries, window)
        # A compiled model with no cache always comes here, since it cannot rule out packed
        # sequences. With no padding, every key is then in use.
        whole = attention_mask is None and ends_align and q_length == kv_length
        if whole and torch.compiler.is_compiling():
            torch._assert_async(used.all(), _OTHER_MASK)
            return Visible(causal, window)

    # If no row has padding, the unpaged kernel can run. Finding that out reads the mask on the
    # host, so we skip it when compiling, and in a static cache's decode steps, whose shapes must
    # not change.
    if not torch.compiler.is_compiling() and (q_length > 1 or ends_align):
        count = int(used.sum()) // max(batch_size, 1)
        if (
            used[:, :count].all()
            and not used[:, count:].any()
            and (not causal or real_queries.all())
        ):
            return Visible(causal, window, count)
    order = real_queries.byte().argsort(stable=True) if causal and q_length > 1 else None
    return Visible(causal, window, None, (~used).byte().argsort(stable=True), used.sum(1), order)


def _keys_of(mask: Tensor, real_queries: Tensor, window: int | None) -> Tensor:
    """Returns the keys that a mask `[batch, queries, keys]` uses. It must be causal over them."""
    mask = mask & real_queries[:, :, None]
    used = mask.any(1)
    keys_after = used.sum(1, keepdim=True) - used.cumsum(1)
    queries_after = real_queries.sum(1, keepdim=True) - real_queries.cumsum(1)
    first, rank = queries_after[:, :, None], keys_after[:, None]
    ours = used[:, None] & real_queries[:, :, None] & (rank >= first)
    if window is not None:
        ours &= rank < first + window
    same = (ours == mask).all()
    if torch.compiler.is_compiling():
        torch._assert_async(same, _OTHER_MASK)
    elif not same:
        raise ValueError(_OTHER_MASK)
    return used
