"""Downloading files from the Hugging Face hub into its cache, and explaining a failure.

A branch may move while a model downloads. So only the first file is fetched by the user's revision,
and the others come from the commit that it resolved to.
"""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trine._text.untrusted import quote

_PARALLEL_DOWNLOADS = 8
_LONGEST_EXPLANATION = 1000


class AbsentError(OSError):
    """A server has answered that the repository has no such file."""

    file: str


def fetch_first(repository: str, file: str, revision: str | None) -> Path:
    """Returns the cache's folder for the commit that the file came from."""
    import huggingface_hub as hub

    with downloading(repository, file):
        try:
            path = hub.hf_hub_download(repository, file, revision=revision)
        except Exception as error:
            # huggingface_hub falls back on its cache for only some kinds of network failure.
            cached = hub.try_to_load_from_cache(repository, file, revision=revision)
            if response_of(error) is not None or not isinstance(cached, str):
                raise
            path = cached
    return _commit_folder(path, file)


def fetch(repository: str, file: str, commit: str) -> None:
    import huggingface_hub as hub

    with downloading(repository, file):
        path = hub.hf_hub_download(repository, file, revision=commit)
        if (given := _commit_folder(path, file).name) != commit:
            raise OSError(f"the server gave commit {given} in place of {commit}")


def fetch_all(repository: str, files: Iterable[str], commit: str) -> None:
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(lambda file: fetch(repository, file, commit), files))


def _commit_folder(path: str, file: str) -> Path:
    return Path(path).parents[len(Path(file).parts) - 1]


def response_of(error: Exception) -> Any:
    """The HTTP response behind an error, or None if no server answered.

    A mirror's 404 and a network failure both raise LocalEntryNotFoundError. Only the cause differs.
    """
    response = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if response is None else response


def is_absent(error: Exception) -> bool:
    """Whether the error is a server's answer that the file does not exist."""
    response = response_of(error)
    return (
        response is not None
        and (response.request.method, response.status_code) == ("HEAD", 404)
        and response.headers.get("X-Error-Code", "EntryNotFound") == "EntryNotFound"
    )


def explanation(error: Exception) -> str:
    """The hub's own words, such as that a repository is gated, or else the network's error."""
    is_an_answer = getattr(error, "response", None) is not None
    return quote(error if is_an_answer else error.__cause__ or error, _LONGEST_EXPLANATION)


@contextlib.contextmanager
def downloading(repository: str, file: str) -> Iterator[None]:
    """Turns any error into an OSError of one line."""
    try:
        yield
    except Exception as error:  # The hub's errors share no narrower base class.
        message = f"{repository} is not a folder, and its {quote(file)} cannot be downloaded: "
        message += explanation(error)
        if not is_absent(error):
            raise OSError(message) from None
        absent = AbsentError(message)
        absent.file = file
        raise absent from None
