"""examples/ray_serve.py, with two replicas on this machine."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trine
from servers import STORY_MODEL, Server, openai, wait_until

# As `serve run` does, but on a port of our choice, and until stdin closes.
PROGRAM = """
import sys, ray
from ray import serve
from examples.ray_serve import build
ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
serve.run(build({"model": sys.argv[2], "replicas": "2"}))
print("ready", flush=True)
sys.stdin.read()
serve.shutdown()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Ray must stay on loopback. Without this file it would ask clouds' metadata services where it
    # runs, even with its statistics off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, str(port), STORY_MODEL],
        cwd=Path(__file__).parents[2],
        env=os.environ | local | {"HOME": str(home), "TRINE_API_KEY": "none"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert "ready\n" in process.stdout
        yield Server(port)


def by_replica(cluster, name):
    """A metric of each replica. A request goes to either, so this asks until both have answered."""
    found = {}

    def has_both():
        metrics = cluster.metrics({"authorization": "Bearer none"})
        found[metrics["trine_prompt_tokens_created"]] = metrics.get(name, 0)
        return len(found) == 2

    wait_until(has_both)
    return list(found.values())


def test_both_replicas_give_the_librarys_answers(cluster):
    prompts = [f"Once upon a time, {count} cats" for count in range(32)]

    def read(prompt):
        chunks = cluster.complete(prompt, temperature=0, stream=True)
        whole = cluster.complete(prompt, temperature=0).choices[0].text
        return {whole, "".join(chunk.choices[0].text for chunk in chunks)}

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(read, prompts))
    expected = trine.Model.load(STORY_MODEL, device="cpu").generate(prompts, max_tokens=16)
    assert answers == [{completion.text} for completion in expected]
    served = by_replica(cluster, "trine_choices_total:length")
    assert (sum(served), min(served) > 0) == (64, True)


def test_a_disconnect_reaches_the_replica(cluster):
    with cluster.complete(
        "Once", n=64, max_tokens=500, stream=True, extra_body={"ignore_eos": True}
    ) as chunks:
        next(chunks)
    wait_until(lambda: sum(by_replica(cluster, "trine_choices_total:cancelled")) == 64)
    wait_until(lambda: by_replica(cluster, "trine_choices_running") == [0, 0])


def test_the_key_the_errors_and_the_page_work_behind_ray(cluster):
    assert cluster.refusal("/v1/models")[0] == 401
    assert {cluster.call(path).status for path in ("/", "/page.js", "/health")} == {200}
    with pytest.raises(openai.BadRequestError, match="suffix"):
        cluster.complete("Once", suffix="end")
