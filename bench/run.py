"""Times trine against a baseline, usually PyTorch. A ratio above 1 means that trine is faster."""

import argparse
import os
from functools import partial
from pathlib import Path

import backward_suite
import cache_suite
import causal_suite
import cpu_engine_suite
import decode_suite
import decoder_suite
import engine_suite
import experts_suite
import fused_suite
import grouped_suite
import head_suite
import llama_cpp_suite
import load_suite
import lookup_suite
import model_suite
import requests_suite
import scaling_suite
import serve_suite
import ternary_suite
import threads_suite
import torch
import training_suite
import transformers_suite
import variants_suite
from timing import Bench
from trine import _core

SUITES = {
    "cache": cache_suite.cache_write,
    "decode": decode_suite.decode,
    "decode-skewed": decode_suite.skewed,
    "decode-fp8": decode_suite.fp8,
    "decode-f32": decode_suite.f32_layouts,
    "decode-invariant": decode_suite.batch_invariant,
    "decode-variants": variants_suite.decode,
    "causal": causal_suite.causal,
    "causal-paged": causal_suite.paged,
    "causal-sm80": causal_suite.sm80,
    "causal-f32": causal_suite.f32,
    "causal-gqa": causal_suite.grouped_heads,
    "causal-256": causal_suite.dim_256,
    "causal-variants": variants_suite.prefill,
    "backward": backward_suite.backward,
    "backward-other": backward_suite.other_kernels,
    "training": training_suite.training_step,
    "ternary": ternary_suite.ternary,
    "ternary-f32": ternary_suite.ternary_f32,
    "ternary-groups": grouped_suite.ternary_groups,
    "ternary-sweep": ternary_suite.ternary_sweep,
    "int4": grouped_suite.int4,
    "int8": grouped_suite.int8,
    "int-small-groups": grouped_suite.small_groups,
    "experts": experts_suite.ternary,
    "experts-formats": experts_suite.other_formats,
    "fused": fused_suite.fused,
    "fused-backward": fused_suite.fused_backward,
    "fused-functions": fused_suite.functions,
    "fused-calls": fused_suite.fused_calls,
    "decoder": decoder_suite.decoder,
    "sampling": decoder_suite.sampling,
    "head": head_suite.against_the_exact_head,
    "head-candidates": head_suite.candidates,
    "smollm2": model_suite.smollm2,
    "transformers": transformers_suite.before_and_after,
    "engine": partial(
        engine_suite.throughput, name="bitnet", batches=(1, 4, 8, 64, 256), in_depth=True
    ),
    "engine-8b": partial(engine_suite.throughput, name="qwen3-8b", batches=(1, 64)),
    "engine-moe": partial(engine_suite.throughput, name="qwen3-moe", batches=(1,)),
    "engine-1b": partial(engine_suite.throughput, name="llama-1b", batches=(1,)),
    "engine-135m": partial(engine_suite.throughput, name="smollm2", batches=(1,)),
    "engine-sweep": engine_suite.sweep,
    "engine-invariant": engine_suite.invariance,
    "engine-profile": engine_suite.step_profile,
    "request-options": requests_suite.options,
    "request-sharing": requests_suite.sharing,
    "serve": serve_suite.streams,
    "serve-soak": serve_suite.soak,
    "lookup": lookup_suite.lookup,
    "scaling": scaling_suite.scaling,
    "threads": threads_suite.threads,
    "cpu-engine": cpu_engine_suite.cpu_engine,
    "load": load_suite.load,
    "llama-cpp": llama_cpp_suite.beside_llama_cpp,
}
# Without a GPU these run only when named.
FOR_GPU = {
    "causal-f32",
    "causal-sm80",
    "decode-invariant",
    *(name for name in SUITES if name.startswith("engine")),
    "head",
    "head-candidates",
    "load",
    "lookup",
    "request-options",
    "request-sharing",
    "scaling",
    "serve",
    "ternary-f32",
    "ternary-sweep",
    "training",
    "transformers",
}


def print_ceilings(bench: Bench) -> None:
    """Prints the read bandwidth and matmul rate that PyTorch reaches now, as a roofline."""
    data = bench.random(2**28, dtype=torch.float32)
    size = 8192 if bench.on_gpu else 2048
    a, b, out = bench.random(3, size, size)
    # A CPU core reads faster from several address streams than from one, so a GEMV is timed too.
    read = min(bench.time([data.sum], [lambda: torch.mv(data.view(-1, 4096), data[:4096])]))
    (product,) = bench.time([lambda: torch.matmul(a, b, out=out)])
    print(f"read {data.nbytes / read / 1e9:,.1f} GB/s", end=", ")
    print(f"matmul {2 * size**3 / product / 1e9:,.0f} GFLOP/s")


def main() -> None:
    on_gpu = _core.cuda_device_count() > 0
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if on_gpu else "cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--models", type=Path, help="keep the engine's random checkpoints here")
    parser.add_argument(
        "--baseline", metavar="PYTHON", help="a Python with another trine, for cpu-engine"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")

    bench = Bench(arguments.device, arguments.models, arguments.baseline)
    # llama.cpp is optional, and the soak and the suites of a large model on the CPU are slow.
    skipped = {"llama-cpp", "serve-soak", "threads", "cpu-engine"}
    if not bench.on_gpu:
        skipped |= FOR_GPU
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        skipped |= {"smollm2", "head-candidates", "lookup", "request-options", "serve"}
    machine = f"{_core.describe(0 if bench.on_gpu else -1)}, PyTorch {torch.__version__}"
    print(machine)
    torch.manual_seed(0)
    print_ceilings(bench)
    for name in arguments.suites or [name for name in SUITES if name not in skipped]:
        SUITES[name](bench)
        if arguments.json:
            bench.save(arguments.json, machine)


if __name__ == "__main__":
    main()
