"""The options of a call, which may differ among its prompts, and those that a model recommends."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, TypeVar

from trine._text.untrusted import brief, is_listed, read_object

_Value_co = TypeVar("_Value_co", covariant=True)


@dataclass(frozen=True, init=False)
class Each(Generic[_Value_co]):
    """An option with one value for each prompt, as in `max_tokens=trine.Each([10, 200])`."""

    __module__ = "trine"  # The name that pickles keep.

    _values: tuple[_Value_co, ...]

    def __init__(self, values: Iterable[_Value_co]) -> None:
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"Each takes a list with one value a prompt, got {brief(values)}")
        object.__setattr__(self, "_values", tuple(values))

    def __repr__(self) -> str:
        return f"Each({list(self._values)!r})"


def integer(name: str, value: Any, *, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {brief(value)}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {number}")
    return number


def samples_in(options: Mapping[str, Any]) -> int:
    return integer("n", options.get("n", 1), least=1, most=4096)


def has_each(options: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Each) for value in options.values())


def options_of_each(options: Mapping[str, Any], prompts: int) -> list[dict[str, Any]]:
    """Each prompt's own options."""
    varied = {name: value._values for name, value in options.items() if isinstance(value, Each)}
    for name, values in varied.items():
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} values for {prompts} prompts")
    each = [{**options, **{name: varied[name][i] for name in varied}} for i in range(prompts)]
    if "seed" not in varied and hasattr(seed := options.get("seed", ()), "__index__"):
        for its, first in zip(
            each, accumulate(map(samples_in, each), initial=int(seed)), strict=False
        ):
            its["seed"] = first
    return each


def read_sampling_defaults(path: Path, gguf_metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """The sampling options that the model's files set. A value that is not valid is left out."""
    saved: dict[str, Any] = {}
    if gguf_metadata is not None:
        keys = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
        keys["repetition_penalty"] = "penalty_repeat"
        saved = {name: gguf_metadata.get(f"general.sampling.{key}") for name, key in keys.items()}
    elif is_listed(file := path / "generation_config.json"):
        saved = read_object(file)
    defaults: dict[str, Any] = {"temperature": 1.0} if saved.get("do_sample") else {}
    numbers = {name: value for name, value in saved.items() if type(value) in (int, float)}
    if 1e-38 < numbers.get("repetition_penalty", math.nan) < 1e38:
        defaults["repetition_penalty"] = float(numbers["repetition_penalty"])
    if saved.get("do_sample") is False:
        return defaults | {"temperature": 0.0}
    if 0 <= numbers.get("temperature", math.nan) < 1e38:
        defaults["temperature"] = float(numbers["temperature"])
    if 0 <= numbers.get("top_k", math.nan) < 2**63:
        defaults["top_k"] = int(numbers["top_k"])
    if 0 < numbers.get("top_p", math.nan) <= 1:
        defaults["top_p"] = float(numbers["top_p"])
    if 0 <= numbers.get("min_p", math.nan) <= 1:
        defaults["min_p"] = float(numbers["min_p"])
    return defaults
