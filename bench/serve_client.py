"""`trine serve` in another process, and a client that is light enough not to limit it."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

HOST = "127.0.0.1"


@contextlib.contextmanager
def serving(folder: Path, *flags: str) -> Iterator[int]:
    """Yields the server's port."""
    command = [sys.executable, "-m", "trine", "serve", folder, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (address := re.search(rf"{HOST}:(\d+)", line := process.stderr.readline())):
                if not line:
                    raise SystemExit("the server did not start")
                print(line, end="", file=sys.stderr)
            threading.Thread(target=shutil.copyfileobj, args=(process.stderr, sys.stderr)).start()
            yield int(address[1])
        finally:
            process.terminate()
            process.wait()


def read_metrics(port: int) -> dict[str, float]:
    with urllib.request.urlopen(f"http://{HOST}:{port}/metrics") as response:
        lines = response.read().decode().splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines if line[0] != "#"}


@dataclass
class Answer:
    status: int = 0
    text: str = ""
    tokens: int = 0
    times: list[float] = field(default_factory=list)  # Of each event with text, from the start.


async def complete(port: int, body: dict[str, Any], patience: float | None = None) -> Answer:
    """Posts to /v1/completions. After `patience` seconds the client hangs up, with what it has."""
    answer, start = Answer(), time.perf_counter()
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection(HOST, port)
    head = f"Host: {HOST}\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode() + data)

    async def read() -> None:
        answer.status = int((await reader.readline()).split()[1])
        # The server never splits an event, so the lines of HTTP's chunks can simply be skipped.
        async for line in reader:
            if line.startswith((b"data: {", b"{")):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    answer.status = 500 if answer.status == 200 else answer.status
                for choice in chunk.get("choices", ()):
                    answer.text += choice["text"]
                    answer.times.append(time.perf_counter() - start)
                answer.tokens = (chunk.get("usage") or {}).get("completion_tokens", 0)

    with contextlib.closing(writer), contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(read(), patience)
    return answer


def latencies(answers: Sequence[Answer]) -> str:
    """Tokens that share an event arrive together, so the gaps are those between events."""

    def percentiles(seconds: Any) -> str:
        return "median {:.2f} ms, p99 {:.2f} ms".format(*np.percentile(seconds, [50, 99]) * 1e3)

    gaps = np.concatenate([np.diff(answer.times) for answer in answers])
    events = sum(len(answer.times) for answer in answers)
    return (
        f"  first token: {percentiles([answer.times[0] for answer in answers])}; "
        f"between tokens: {percentiles(gaps)}; "
        f"{sum(answer.tokens for answer in answers) / events:.1f} tokens an event"
    )
