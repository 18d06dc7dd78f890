"""The options of a call, which may differ among its prompts, and those that a model recommends."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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


def options_of_each(options: Mapping[str, Any], prompts: int) -> list[Mapping[str, Any]] | None:
    """Each prompt's own options, or None if all have the same."""
    varied = {name: value._values for name, value in options.items() if isinstance(value, Each)}
    for name, values in varied.items():
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} values for {prompts} prompts")
    if not varied:
        return None
    if "seed" not in varied and hasattr(seed := options.get("seed", ()), "__index__"):
        varied["seed"] = tuple(range(seed, int(seed) + prompts))
    rows = zip(*varied.values(), strict=True)
    return [{**options, **dict(zip(varied, row, strict=True))} for row in rows]


def read_sampling_defaults(path: Path, gguf_metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """The sampling options that the model's files set. A value that is not valid is left out."""
    saved: dict[str, Any] = {}
    if gguf_metadata is not None:
        keys = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p"}
        saved = {name: gguf_metadata.get(f"general.sampling.{key}") for name, key in keys.items()}
    elif is_listed(file := path / "generation_config.json"):
        saved = read_object(file)
    if saved.get("do_sample") is False:
        return {"temperature": 0.0}
    defaults: dict[str, Any] = {"temperature": 1.0} if saved.get("do_sample") else {}
    numbers = {name: value for name, value in saved.items() if type(value) in (int, float)}
    if 0 <= numbers.get("temperature", math.nan) < 1e38:
        defaults["temperature"] = float(numbers["temperature"])
    if 0 <= numbers.get("top_k", math.nan) < 2**63:
        defaults["top_k"] = int(numbers["top_k"])
    if 0 < numbers.get("top_p", math.nan) <= 1:
        defaults["top_p"] = float(numbers["top_p"])
    return defaults
