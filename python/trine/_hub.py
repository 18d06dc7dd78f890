"""Finding a model's folder, on disk or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from trine import _core

# Data only: no pickles and no code.
_FILES = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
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
    # A model that we cannot run is refused before its weights are fetched.
    _core.check_config(_download(model, revision, None).parent)
    return _download(model, revision, _FILES)


def _download(name: str, revision: str | None, files: list[str] | None) -> Path:
    """The folder of these files, or with None the path of config.json."""
    import huggingface_hub as hub

    try:
        if files is None:
            return Path(hub.hf_hub_download(name, "config.json", revision=revision))
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # The hub's errors share no narrower class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OSError(f"{name} is not a folder, and cannot be downloaded: {cause}") from error
