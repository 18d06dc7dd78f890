"""Runs the application of `trine serve` as Ray Serve replicas, behind one address.

    pip install 'ray[serve]'
    serve run examples.ray_serve:build model=HuggingFaceTB/SmolLM2-135M-Instruct replicas=2

Each replica loads the model, and has a batch and a KV cache of its own. Ray places them on any
machines of its cluster, so `model` must be a name on the hub or a path that they all have. Add
`gpus=1` to give each a GPU, or `cpus=8` to give each that many threads.
"""

import os

from ray import serve
from starlette.types import ASGIApp

import trine
from trine.serve import create_app


# Ray's default of five requests a replica would leave the batch nearly empty.
@serve.deployment(max_ongoing_requests=1024)
@serve.ingress()
class Replica:
    def __init__(self, model: str, device: str, threads: int, api_key: str | None) -> None:
        loaded = trine.Model.load(model, device=device, threads=threads)
        self._app = create_app(loaded, name=model, api_key=api_key)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def build(arguments: dict[str, str]) -> serve.Application:
    cpus, gpus = int(arguments.get("cpus", 1)), float(arguments.get("gpus", 0))
    replicas = Replica.options(
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
    )
    device = "cuda" if gpus else "cpu"
    return replicas.bind(arguments["model"], device, cpus, os.environ.get("TRINE_API_KEY") or None)
