"""The program that renders chat templates. It imports nothing of trine, so that it starts quickly.

Jinja's sandbox keeps a template from Python's internals, but not from endless loops or huge values.
This process's limits on CPU time and memory stop those. Each line of stdin is a request in JSON,
[template, variables, maximum length of the text]. Each line of stdout answers one, with
{"text": ...} or {"error": ...}.
"""

import functools
import json
import re
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# transformers adds this tag to mark the assistant's words for training. It changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def _public(name: Any) -> Any:
    if isinstance(name, str) and name.startswith("_"):
        raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
    return name


class _Namespace(Namespace):
    """A namespace that refuses names such as `__html__`, which libraries would call as hooks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__({_public(name): value for name, value in dict(*args, **kwargs).items()})

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_public(name), value)


class _Dict:
    """Stands in for `dict`, whose unbound methods would let a template change its input."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Compiles a template with the same settings and functions as transformers does."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_Dict(),
        namespace=_Namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return environment.from_string(_GENERATION_TAG.sub(r"\1\2with", source))


def _answer(request: bytes, max_bytes: int) -> dict[str, str]:
    try:
        source, variables, longest = json.loads(request)
        text = _compile(source).render(variables)
    except MemoryError:
        return {"error": f"it needs more memory than the limit of {max_bytes} bytes"}
    except Exception as error:  # A template is a program, and can fail in any way.
        return {"error": str(error)[:1000]}
    if len(text) > longest:
        return {"error": f"it wrote {len(text)} characters, past the limit of {longest}"}
    return {"text": text} if text else {"error": "it wrote nothing"}


def main(max_seconds: int, max_bytes: int) -> None:
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited != resource.RLIM_INFINITY:
        max_bytes = min(max_bytes, inherited)
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    # The timer counts CPU time, and its signal ends the process even inside one long operation.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    # We use bytes, because PYTHONIOENCODING may name an encoding such as UTF-16.
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, max_seconds)
        sys.stdout.buffer.write(f"{json.dumps(_answer(request, max_bytes))}\n".encode())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
