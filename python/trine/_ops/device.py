"""Conversion between device names and the native module's indices, and `check`."""

import re

from trine import _core

CPU = -1


def device_index(device: object) -> int:
    """Returns the index of "cuda:N", or `CPU`. A torch.device works, as it prints as its name."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if match is None:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {device!r}')
    return CPU if match[0] == "cpu" else int(match[1] or 0)


def device_name(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{index}"


def check(device: object = "cuda") -> None:
    """Waits for a device, and raises ValueError if a kernel met a bad index since the last check.

    On a GPU a slot, page or length out of range cannot raise at once: the write is dropped or the
    row is NaN. On the CPU the op itself raises, and this does nothing. "cuda" stands for
    every GPU that trine has used.
    """
    _core.check(device_index(device), str(device) == "cuda")
