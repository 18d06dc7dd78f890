"""Extends a real tokenizer to a larger vocabulary, with random merges of its own tokens."""

import json
from pathlib import Path

import numpy as np

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(folder: Path, vocab: int) -> None:
    """A new token is an old one and a common ending, as it would be if the training had gone on."""
    from huggingface_hub import hf_hub_download

    tokenizer = json.loads(Path(hf_hub_download(SOURCE, "tokenizer.json")).read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = [token for token in ids if token.isalpha() and token.removeprefix("Ġ").isascii()]
    endings = [token for token in words if token.isascii() and token.islower()][:500]
    random = np.random.default_rng(0)
    for left, right in random.integers((len(words), len(endings)), size=(2 * vocab, 2)).tolist():
        if len(ids) < vocab and (token := words[left] + endings[right]) not in ids:
            ids[token] = len(ids)
            merges.append(f"{words[left]} {endings[right]}")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
