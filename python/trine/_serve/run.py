"""`trine serve`: the application under uvicorn, in this process."""

import ipaddress
import resource
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from trine._engine.model import Model
from trine._serve.app import create_app
from trine._serve.guard import Guard, names_this_machine

# Clients' pools keep a connection for up to a minute. If we closed it first, a request could be
# sent just as it closes.
_KEEP_ALIVE_SECONDS = 75
# The engine's thread needs the GIL between steps. By default it would wait for it up to 5 ms,
# which is several steps on a GPU.
_SWITCH_SECONDS = 2e-4


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's would end a clean exit with the signal, and a forced one with tracebacks."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it.
    return listener


def run(
    load: Callable[[], Model],
    name: str,
    host: str,
    port: int,
    api_key: str | None,
    origins: Sequence[str],
) -> None:
    """Serves until SIGTERM or Ctrl-C. It takes the port first, since loading may be slow."""
    with _listen(host, port) as listener:
        address, port, *_ = listener.getsockname()
        app: ASGIApp = create_app(load(), name=name, api_key=api_key)
        if api_key is None and ipaddress.ip_address(address).is_loopback:
            app = Guard(app, names_this_machine(host))
        elif api_key is None:
            warnings.warn(f"anyone who can reach {address} may use it; set --api-key", stacklevel=1)
        if origins:
            origins = [origin.rstrip("/") for origin in origins]
            app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http="h11",  # Unlike httptools, it limits the size of headers.
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = _Server(config)
        # A connection is an open file, and the usual soft limit of 1,024 is less than the queue.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        sys.setswitchinterval(_SWITCH_SECONDS)
        # uvicorn sets these too, but only after the line below has said that we are ready.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        shown = f"[{address}]" if ":" in address else address
        print(f"Serving at http://{shown}:{port}, with the API under /v1", file=sys.stderr)
        server.run([listener])
