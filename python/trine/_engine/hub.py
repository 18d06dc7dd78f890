"""Finding a model, on disk or on the Hugging Face hub.

Some mirrors of the hub serve files but no listing of a repository, so each file of a folder is
fetched by name.
"""

import contextlib
import logging
import os
import re
import sys
import warnings
from pathlib import Path

from trine import _core
from trine._engine.hub_files import (
    AbsentError,
    fetch,
    fetch_all,
    fetch_first,
    is_absent,
    response_of,
)
from trine._engine.hub_gguf import GgufRepository
from trine._streams import is_writable

# Only data is fetched, never pickles or code. A model need not have any of these files.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_OTHER_SETTINGS = ("chat_template.jinja", "generation_config.json", "special_tokens_map.json")
# The first of these that exists is used. The index names the shards.
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


def find_model(model: str | os.PathLike[str], revision: str | None) -> Path:
    """Returns a local folder or file as it is, or else downloads the hub's model of that name."""
    path = Path(model)
    if path.exists():
        if revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise ValueError(f"revision is for models on the hub, but {path} is a {kind}")
        if not path.is_dir() and _core.find_gguf(path) is None:
            raise NotADirectoryError(
                f"{path} is a file; give a .gguf file, or the folder that holds config.json"
            )
        return path
    match = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if match is None:
        raise FileNotFoundError(
            f"{model} is neither a folder, a file nor a hub name such as owner/model"
        )
    _spare_broken_streams()
    name, part = match[1], match[2] or ""
    gguf_files = GgufRepository(name, revision)
    if not part and not gguf_files.was_loaded_before():
        try:
            return _download_folder(name, revision)
        except (OSError, ValueError) as error:
            # A repository of GGUF files has no config.json, or one that is only for show.
            if not gguf_files.has_no_other_weights():
                if isinstance(error, AbsentError) and error.file == "config.json":
                    raise OSError(f"{error} For a GGUF file, write {name}:FILE.gguf") from None
                raise
    return gguf_files.download(part)


def _download_folder(name: str, revision: str | None) -> Path:
    folder = fetch_first(name, "config.json", revision)
    # A model that we cannot run is refused before its weights are fetched.
    _core.check_config(folder)
    snapshot = _Snapshot(name, folder)
    snapshot.fetch_settings()
    snapshot.fetch_weights()
    return folder


class _Snapshot:
    """One commit of a repository in the hub's cache, which may hold any subset of its files.

    A file that the cache lacks counts as absent only if a server has said so. Otherwise a network
    failure would give a model with no tokenizer, chat template or stop tokens.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder
        self._commit = folder.name
        self._listing = _cached_listing(name, self._commit)
        # huggingface_hub remembers the hub's own 404, but not a mirror's, which lacks its headers.
        # We keep those apart and ask again when we can, because a mirror's 404 may be temporary.
        self._not_found = folder.parents[1] / ".trine_not_found" / self._commit

    def fetch_settings(self) -> None:
        # Older versions of huggingface_hub keep no record of what a whole download left out. Such
        # a cache must still load offline, so it is accepted, with a warning, if it looks complete.
        looks_complete = self._has_weights() and all(map(self._has, _TOKENIZER_FILES))
        unchecked = []
        for file in (*_TOKENIZER_FILES, *_OTHER_SETTINGS):
            if not self._fetch_optional(file, may_stay_unknown=looks_complete):
                unchecked.append(file)
        if unchecked and is_writable(sys.stderr):
            warnings.warn(
                f"{self._name} is loaded without {', '.join(unchecked)}: the cache has no copy, "
                "and the hub cannot be reached to ask whether the model has one",
                stacklevel=5,  # The caller of Model.load.
            )

    def fetch_weights(self) -> None:
        if self._has_weights():
            return
        for file in _WEIGHT_FILES:
            self._fetch_optional(file)
            if self._has(file):
                break
        missing = [shard for shard in _core.list_shards(self._folder) if not self._has(shard)]
        fetch_all(self._name, sorted(missing), self._commit)

    def _has(self, file: str) -> bool:
        return (self._folder / file).exists()

    def _has_weights(self) -> bool:
        if not any(map(self._has, _WEIGHT_FILES)):
            return False
        return all(map(self._has, _core.list_shards(self._folder)))

    def _fetch_optional(self, file: str, *, may_stay_unknown: bool = False) -> bool:
        """Fetches a file if the commit has it. Returns whether that question was settled."""
        import huggingface_hub as hub

        if self._listing is not None:
            if file in self._listing:
                fetch(self._name, file, self._commit)
            return True
        # This gives a path or the hub's own mark of absence, and None if it knows of neither.
        if hub.try_to_load_from_cache(self._name, file, revision=self._commit) is not None:
            return True
        was_not_found = (self._not_found / file).exists()
        if was_not_found or may_stay_unknown:
            # A download would retry for half a minute with no network, so we ask just once.
            url = hub.hf_hub_url(self._name, file, revision=self._commit)
            try:
                hub.get_hf_file_metadata(url)
            except Exception as error:
                if is_absent(error) or was_not_found:
                    self._note_not_found(file)
                    return True
                if response_of(error) is None:
                    return False
        try:
            fetch(self._name, file, self._commit)
        except AbsentError:
            self._note_not_found(file)
        return True

    def _note_not_found(self, file: str) -> None:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            self._not_found.mkdir(parents=True, exist_ok=True)
            (self._not_found / file).touch()


def _cached_listing(name: str, commit: str) -> set[str] | None:
    """The commit's files, if an earlier `snapshot_download` has left their listing in the cache."""
    import huggingface_hub as hub

    if not hasattr(hub, "get_cached_repo_tree"):  # Older versions keep no listings.
        return None
    try:
        return {file.path for file in hub.get_cached_repo_tree(name, revision=commit)}
    except hub.errors.CachedRepoTreeNotFoundError:
        return None


def _spare_broken_streams() -> None:
    """Turns off huggingface_hub's progress bars and warnings if showing them would raise."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (is_writable(sys.stderr) and is_writable(sys.stdout)):  # tqdm flushes both.
        disable_progress_bars()
    if not is_writable(sys.stderr):
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
