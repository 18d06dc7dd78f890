"""`trine serve` as a process: its flags, its signals and its errors."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from servers import STORY_MODEL, as_command, wait_until

STORY = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "n": 2}


def preflight(server, origin):
    asked = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    response = server.call("/v1/completions", None, asked | {"origin": origin}, "OPTIONS")
    return response.headers["access-control-allow-origin"]


def test_by_default_it_answers_only_as_this_machine():
    with as_command(STORY_MODEL) as server:
        assert server.client.models.list().data[0].id == str(STORY_MODEL)
        for host in ("localhost:1", "LOCALHOST", "[::1]:1", "127.0.0.1"):
            assert server.call("/v1/models", None, {"host": host}).status == 200
        for host in ("site.test", "localhost.site.test:1", "127.0.0.1.site.test"):
            assert server.refusal("/v1/models", None, {"host": host})[0] == 403
        assert preflight(server, "http://site.test") is None


@pytest.mark.parametrize("source", ["flag", "environment"])
def test_a_key_and_origins_can_be_given(source):
    flags = ["--cors-origin=http://a.test", "--cors-origin=http://b.test/"]
    flags += ["--api-key=secret"] * (source == "flag")
    with as_command(
        STORY_MODEL, *flags, TRINE_API_KEY="x" if source == "flag" else "secret"
    ) as server:
        assert server.refusal("/metrics")[0] == 401
        headers = {
            "authorization": "Bearer secret",
            "host": "proxy.test",
            "origin": "http://a.test",
        }
        response = server.call("/v1/models", None, headers)
        assert response.status == 200
        assert response.headers["access-control-allow-origin"] == "http://a.test"
        assert preflight(server, "http://b.test") == "http://b.test"
        assert preflight(server, "http://c.test") is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_lets_running_requests_finish(number):
    with as_command(STORY_MODEL, "--threads=1") as server:
        whole = server.begin("/v1/completions", STORY)
        wait_until(lambda: server.metrics()["trine_choices_running"])
        streamed = server.begin("/v1/completions", STORY | {"stream": True}).getresponse()
        idle = server.begin("/health")
        idle.getresponse().read()
        server.process.send_signal(number)
        assert idle.sock.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.call("/health")
        assert json.load(whole.getresponse())["usage"]["completion_tokens"] == 800
        events = streamed.read().decode()
        assert events.count('"finish_reason":"length"') == 2
        assert events.endswith("data: [DONE]\n\n")
        assert (server.process.wait(), server.process.stderr.read()) == (0, "")


def test_a_second_ctrl_c_ends_it_at_once():
    with as_command(STORY_MODEL, "--threads=1") as server:
        streamed = server.begin("/v1/completions", STORY | {"stream": True, "n": 128}).getresponse()
        idle = server.begin("/health")
        idle.getresponse().read()
        server.process.send_signal(signal.SIGINT)
        assert idle.sock.recv(1) == b""
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(), server.process.stderr.read()) == (-signal.SIGINT, "")
        streamed.close()


def failure(*arguments, before=""):
    program = f"import sys; {before}\nfrom trine._cli import main; main()"
    command = [sys.executable, "-c", program, "serve", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure("/none", f"--port={port}")


def test_a_missing_extra_is_named():
    assert "trine[serve]" in failure(STORY_MODEL, before="sys.modules['uvicorn'] = None")
