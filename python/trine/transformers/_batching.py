"""Lets transformers' continuous batching, and so `generate_batch`, run a converted model.

Its manager accepts a closed list of attention implementations, and has no way to register another.
So we wrap the one method that checks, and change nothing for a model that is not ours.
"""

from typing import Any

from packaging.version import Version
from transformers.generation.continuous_batching import ContinuousBatchingManager

import transformers

_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
# From this version on, a model updates the paged cache itself and hands attention a packed batch.
# Before it, each implementation did that, in a way that changed from one version to the next.
_GIVES_PACKED_BATCHES = Version(transformers.__version__) >= Version("5.24")


def _switch_unless_ours(manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
    if model.config._attn_implementation != "trine":
        _switch(manager, model, *arguments, **options)
    elif not _GIVES_PACKED_BATCHES:
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        _switch(manager, model, *arguments, **options)
        manager._original_attn_impl = "trine"  # The manager restores this when it stops.


def allow_continuous_batching() -> None:
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_unless_ours
