"""Servers on loopback for tests, in this process or as the command, and models for them."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import trine
from trine._engine import driver

openai = pytest.importorskip("openai")
uvicorn = pytest.importorskip("uvicorn")
create_app = pytest.importorskip("trine.serve").create_app

STORY_MODEL = Path(__file__).parents[2] / "examples/story_model/model"
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = """\
{% if tools %}Call in <tool_call>: {{ tools | tojson }}{% endif %}
{% for message in messages %}
<|user|>{{ message.role }}:{{ message.reasoning_content }}{{ message.content }}
{%- for call in message.tool_calls %}{{ call.function.arguments.city }}{% endfor %}</s>
{% endfor %}
{% if add_generation_prompt %}{{ "~" if enable_thinking is false else "<|assistant|>" }}{% endif %}
"""


def write_speaker(folder, pieces, unthinking_from=0):
    """A model that answers any chat with a token for each piece.

    With `enable_thinking` false it starts at the piece `unthinking_from`.
    """
    import checkpoints

    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.add_tokens(pieces)
    ids = list(map(tokenizer.token_to_id, pieces))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "VOCAB", checkpoints.VOCAB + 4 * len(pieces))
        checkpoints.write_scripted(folder, [checkpoints.ASSISTANT, *ids, checkpoints.EOS])
    head = checkpoints.read_tensors(folder)["lm_head.weight"]
    head[ids[unthinking_from], tokenizer.token_to_id("~")] = 1
    checkpoints.edit_tensors(folder, {"lm_head.weight": 4 * head})  # It holds at temperature 1.
    return checkpoints.add_tokenizer(folder, tokenizer, chat_template=TEMPLATE)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class Server:
    def __init__(self, port, model=None, process=None):
        self.port, self.model, self.process = port, model, process
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="any", prompt=prompt, **fields)

    def begin(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns the connection without reading from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *request, **options):
        """The response, with its whole body as `text`."""
        with contextlib.closing(self.begin(*request, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def refusal(self, *request, **options):
        """The status and the error, which must have OpenAI's shape."""
        response = self.call(*request, **options)
        assert response.headers["content-type"] == "application/json", response.text
        error = json.loads(response.text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert 0 < len(error["message"]) < 600
        return response.status, error

    def metrics(self, headers=None):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics", None, headers).text)
        samples = (sample for family in families for sample in family.samples)
        return {
            ":".join([sample.name, *sample.labels.values()]): sample.value for sample in samples
        }


@contextlib.contextmanager
def in_thread(app, model=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # A reader soon lags.
        config = uvicorn.Config(
            app, loop="asyncio", http="h11", ws="none", lifespan="off", log_config=None
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Server(listener.getsockname()[1], model)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def serving(folder, name=None, api_key=None, **options):
    model = trine.Model.load(folder, device="cpu", threads=1, **options)
    return in_thread(create_app(model, name=name, api_key=api_key), model)


@contextlib.contextmanager
def as_command(folder, *flags, **environment):
    command = [sys.executable, "-m", "trine", "serve", folder, "--port=0", "--device=cpu", *flags]
    environment = os.environ | environment
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            address = re.search(r"http://127\.0\.0\.1:(\d+)", line)
            assert address, line
            yield Server(int(address[1]), process=process)
        finally:
            process.kill()


class Steps:
    """Within a `with` block, the engines of this process run only the steps that `run` allows."""

    def __enter__(self):
        self._changed = threading.Condition()
        self._allowed = 0
        self._advance, driver._advance = driver._advance, self._gated
        return self

    def __exit__(self, *error):
        driver._advance = self._advance
        self.allow(float("inf"))

    def _gated(self, *arguments):
        with self._changed:
            self._changed.wait_for(lambda: self._allowed > 0)
        try:
            return self._advance(*arguments)
        finally:
            self.allow(-1)

    def allow(self, count):
        with self._changed:
            self._allowed += count
            self._changed.notify_all()

    def run(self, count=1):
        self.allow(count)
        wait_until(lambda: self._allowed == 0)
