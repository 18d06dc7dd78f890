"""Choosing one GGUF file of a repository on the hub, and downloading it with its other splits.

Such a repository holds one model in many quantisations. The user gives a file's name or a part of
it, which is matched against the repository's listing. Some mirrors have no listing, so an exact
name needs none, and a part is then tried in the names that publishers usually give.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from trine._engine.hub_files import AbsentError, downloading, explanation, fetch_all, fetch_first
from trine._text.untrusted import quote

_SPLIT = re.compile(r"(.*)-[0-9]{5}-of-(?!0{5})([0-9]{5})(\.gguf)", re.IGNORECASE)
_MOST_NAMES_SHOWN = 50


class GgufRepository:
    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import constants

        self._name = name
        self._revision = revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")

    def has_no_other_weights(self) -> bool:
        """Whether the listing shows GGUF files and no safetensors."""
        with contextlib.suppress(OSError):
            suffixes = {Path(file).suffix.lower() for file in self._listing}
            return ".gguf" in suffixes and ".safetensors" not in suffixes
        return False

    def was_loaded_before(self) -> bool:
        """Whether the repository's bare name has stood for a GGUF file."""
        return self._record("").exists()

    def download(self, part: str) -> Path:
        """Returns the file that `part` names, or its first split. "" names the only file."""
        try:
            file = self._find(part)
        except OSError:
            if (cached := self._find_cached(part)) is None:
                raise
            folder, file = cached
        else:
            folder = fetch_first(self._name, file, self._revision)
        splits = _splits(file)
        fetch_all(self._name, splits, folder.name)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            self._record(part).parent.mkdir(exist_ok=True)
            self._record(part).write_text(f"{folder.name}/{file}", encoding="utf-8")
        return folder / splits[0]

    @functools.cached_property
    def _listing(self) -> list[str]:
        import huggingface_hub as hub

        try:
            info = hub.HfApi().model_info(
                self._name, revision=self._revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT
            )
            return [str(sibling.rfilename) for sibling in info.siblings or []]
        except Exception as error:  # The hub's errors share no narrower base class.
            raise OSError(explanation(error)) from None

    def _exists(self, file: str) -> bool:
        """Asks just once. A download would retry for half a minute with no network."""
        import huggingface_hub as hub

        with contextlib.suppress(AbsentError), downloading(self._name, file):
            hub.get_hf_file_metadata(hub.hf_hub_url(self._name, file, revision=self._revision))
            return True
        return False

    def _find(self, part: str) -> str:
        if part.lower().endswith(".gguf") and self._exists(part):
            return part
        try:
            files = _models(self._listing)
        except OSError as error:
            for guess in _usual_names(self._name, part):
                if self._exists(guess):
                    return guess
            raise FileNotFoundError(
                f"{self._name} has no file of a usual name for {part!r}. Write the whole name, "
                f"as in {self._name}:FILE.gguf, since its files cannot be listed: {error}"
            ) from None
        if not files:
            raise FileNotFoundError(f"{self._name} has no GGUF files")
        matches = _whole_word_matches(files, part) or [
            file for file in files if part.lower() in file.lower()
        ]
        if not matches:
            raise FileNotFoundError(
                f"{self._name} has no GGUF file that matches {part!r}; {self._choices(files)}"
            )
        if len(matches) > 1:
            which = f" that match {part!r}" if part else ""
            raise ValueError(
                f"{self._name} has {len(matches)} GGUF files{which}; {self._choices(matches)}"
            )
        return matches[0]

    def _choices(self, files: list[str]) -> str:
        names = ", ".join(map(quote, files[:_MOST_NAMES_SHOWN]))
        more = f" and {len(files) - _MOST_NAMES_SHOWN} more" if files[_MOST_NAMES_SHOWN:] else ""
        return f"write {self._name}:NAME, with all or part of one of these: {names}{more}"

    def _record(self, part: str) -> Path:
        """Holds the commit and the file that `part` last stood for, to find them offline."""
        key = repr((self._revision, part.lower())).encode()
        return self._cache / ".trine_names" / hashlib.sha256(key).hexdigest()

    def _find_cached(self, part: str) -> tuple[Path, str] | None:
        """The folder of a commit in the cache, and the file in it that `part` names."""
        snapshots = self._cache / "snapshots"
        with contextlib.suppress(OSError):
            commit, _, file = self._record(part).read_text(encoding="utf-8").partition("/")
            if (snapshots / commit / file).is_file():
                return snapshots / commit, file
        # Another program may have filled the cache. It holds only some of the files, so a loose
        # match could give BF16 for F16.
        ref = self._cache / "refs" / self._revision
        folder = snapshots / (ref.read_text().strip() if ref.is_file() else self._revision)
        files = _models(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        matches = _whole_word_matches(files, part)
        return (folder, matches[0]) if len(matches) == 1 else None


def _splits(file: str) -> list[str]:
    """All the files of the model that `file` belongs to, in order."""
    if (match := _SPLIT.fullmatch(file)) is None:
        return [file]
    return [_split(match, number) for number in range(1, int(match[2]) + 1)]


def _split(match: re.Match[str], number: int) -> str:
    return f"{match[1]}-{number:05}-of-{match[2]}{match[3]}"


def _models(files: Iterable[str]) -> list[str]:
    """The GGUF files among `files`. The first split stands for its model."""
    found = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({_split(split, 1) if (split := _SPLIT.fullmatch(f)) else f for f in found})


def _whole_word_matches(files: list[str], part: str) -> list[str]:
    """The files that match best. So Q2_0 means neither PQ2_0 nor Q2_0_g64, if there is a Q2_0."""
    if not part:
        return []
    word, ending = re.escape(part), r"(-[0-9]{5}-of-[0-9]{5})?(\.gguf)?$"
    for pattern in (
        f"(^|/){word}{ending}",
        f"[-_./]{word}{ending}",
        f"(^|[-_./]){word}[-./]",
    ):
        if matches := [file for file in files if re.search(pattern, file, re.IGNORECASE)]:
            return matches
    return []


def _usual_names(repository: str, part: str) -> list[str]:
    """The names that `part` is likely to stand for, as a quantisation tag or as a file's stem."""
    if not part:
        return []
    model = re.sub(r"[-_.]gguf$", "", repository.partition("/")[2], flags=re.IGNORECASE)
    tag = re.sub(r"\.gguf$", "", part, flags=re.IGNORECASE)
    starts = (f"{model}-", f"{model}.", f"{model.lower()}-", f"{model.lower()}.", "ggml-model-", "")
    names = (f"{start}{case}.gguf" for start in starts for case in (tag, tag.upper(), tag.lower()))
    return list(dict.fromkeys(names))
