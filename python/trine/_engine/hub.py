"""Finding a model's folder, on disk or on the Hugging Face hub."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trine import _core
from trine._text.untrusted import quote

# Data only: no pickles and no code. Shards are fetched by the names in the index.
_FILES = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def find_folder(model: str | os.PathLike[str], revision: str | None) -> Path:
    """A local folder as it is, or else the hub's model of that name, downloaded once."""
    folder = Path(model)
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision is for models on the hub, but {folder} is a folder")
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{folder} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise FileNotFoundError(f"{model} is neither a folder nor a hub name such as owner/model")
    return _download(model, revision)


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    with _downloading(name):
        config = Path(hub.hf_hub_download(name, "config.json", revision=revision))
    # A model that we cannot run is refused before its weights are fetched.
    _core.check_config(config.parent)
    with _downloading(name):
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=_FILES))
    if missing := [shard for shard in _core.list_shards(folder) if not (folder / shard).exists()]:
        # A snapshot's folder is named after its commit, which the branch may have left by now.
        patterns = list(map(glob.escape, missing))
        with _downloading(name):
            hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns)
    return folder


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors share no narrower class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OSError(f"{name} is not a folder, and cannot be downloaded: {quote(cause)}") from None
