"""Times the CPU engine against llama.cpp, with random weights of BitNet 2B-4T's size.

llama.cpp gets TQ2_0 weights and an f16 LM head. Install it from source, so that it is built for
this CPU: `pip install gguf llama-cpp-python --no-binary llama-cpp-python`.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import torch
from engine_suite import Generate, decode_rate, loaded, prefill_rate
from random_gguf import MODULES
from random_models import BITNET
from timing import Bench, Result


def _write_gguf(path: Path) -> None:
    import gguf

    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "bitnet")
    writer.add_vocab_size(BITNET.vocab)
    writer.add_context_length(BITNET.context)
    writer.add_embedding_length(BITNET.hidden)
    writer.add_feed_forward_length(BITNET.inner)
    writer.add_block_count(BITNET.layers)
    writer.add_head_count(BITNET.heads)
    writer.add_head_count_kv(BITNET.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    table = torch.randn(BITNET.vocab, BITNET.hidden).half() * 0.02
    writer.add_tensor("token_embd.weight", table.numpy())
    writer.add_tensor("output_norm.weight", np.ones(BITNET.hidden, np.float32))
    kind = gguf.GGMLQuantizationType.TQ2_0
    packed = {
        name: gguf.quantize(random.integers(-1, 2, shape).astype(np.float32) * 0.02, kind)
        for name, shape in BITNET.linears.items()
    }
    for layer in range(BITNET.layers):
        for name, blocks in packed.items():
            writer.add_tensor(f"blk.{layer}.{MODULES[name]}.weight", blocks, raw_dtype=kind)
        for name, width in BITNET.norms.items():
            weight = random.standard_normal(width, np.float32)
            writer.add_tensor(f"blk.{layer}.{MODULES[name]}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _peer(path: Path) -> Generate:
    """Returns the baseline, which runs the model as llama-bench does, without sampling."""
    import llama_cpp

    threads = torch.get_num_threads()
    model = llama_cpp.Llama(
        str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def generate(count: int, length: int, tokens: int) -> None:
        assert count == 1
        model.reset()
        model.eval(list(range(length)))
        for token in range(tokens - 1):
            model.eval([token])

    return generate


def beside_llama_cpp(bench: Bench) -> None:
    measures: dict[str, Callable[[Generate], float]] = {
        "decode": partial(decode_rate, count=1, tokens=48),
        "prefill of 512": partial(prefill_rate, count=1, length=512),
    }
    with tempfile.TemporaryDirectory() as folder, loaded(Bench("cpu", bench.models)) as ours:
        _write_gguf(Path(folder, "model.gguf"))
        sides = ours, _peer(Path(folder, "model.gguf"))
        for side in sides:
            side(1, 8, 2)
        for name, measure in measures.items():
            samples = [[measure(side) for side in sides] for _ in range(3)]
            mine, other = (statistics.median(side) for side in zip(*samples, strict=True))
            rate = f"{mine:.1f} tokens/s"
            bench.record(Result(f"CPU {name}", 1e6 / mine, rate, "llama.cpp", 1e6 / other, None))
