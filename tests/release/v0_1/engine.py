"""The engine of version 0.1, given the scripted model's folder. Frozen: see README.md."""

import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_raises

from trine import Completion, Model

folder = sys.argv[1]
model = Model.load(Path(folder), device="cpu")
chat = [{"role": "user", "content": "Hello"}]

# A prompt is a text, a chat or token ids.
assert model.generate(["c", chat, [67]]) == [
    Completion("def", [67, 68, 69], "stop"),
    Completion("abcdef", [64, 65, 66, 67, 68, 69], "stop"),
    Completion(text="ef", token_ids=[68, 69], finish_reason="stop"),
]
(endless,) = model.generate(prompts=["z"])
assert endless.text == ("xyz" * 43)[:128]
assert endless.token_ids[:4] == [87, 88, 89, 87]
assert endless.finish_reason == "length"

# At this temperature every token is about as likely as any other, unless a filter keeps only one.
hot = {"temperature": 100.0, "max_tokens": 8}
for options, text in [
    ({"max_tokens": 2}, "bc"),
    ({"stop": "de"}, "bc"),
    ({"stop": ["?", "e"]}, "bcd"),
    ({"ignore_eos": True, "max_tokens": 8}, "bcdefxy"),
    (hot | {"top_k": 1}, "bcdef"),
    (hot | {"top_p": 0.001}, "bcdef"),
]:
    assert model.generate(["a"], **options)[0].text == text, options
    assert "".join(model.stream(prompt="a", **options)) == text, options

first, second = model.generate(["a", "a"], seed=7, **hot)
assert first != second
assert model.generate(["a"], seed=8, **hot) == [second]
assert "".join(model.stream("a", seed=7, **hot)) == first.text

stream = model.stream("z")
assert next(stream) == "x"
stream.close()
assert list(stream) == []

peak = (1 / 260 + 1e-6) ** -0.5
for logits in (model.logits([64, 65]), model.logits(token_ids=[64, 65])):
    assert logits.dtype == np.float32
    assert_allclose(logits, peak * np.eye(260)[[65, 66]], atol=1e-4)
total = np.log(np.exp(peak) + 259)
ids, text = model.score(sequences=[[64, 65, 64], "xy"])
assert_allclose(ids, [peak - total, -total], atol=1e-4)
assert_allclose(text, [-np.log(260), peak - total], atol=1e-4)
(scores,) = model.score([[{"role": "system", "content": "xy"}]])
assert_allclose(scores, [peak - total], atol=1e-4)

small = Model.load(
    folder_or_hub_id="release/scripted",
    device="cpu",
    dtype="f32",
    revision="v1",
    max_context=16,
    cache_bytes=1 << 20,
)
assert small.generate([[88] * 12]) == [Completion("zxyz", [89, 87, 88, 89], "length")]
assert_raises(ValueError, small.generate, [[88] * 17])
assert_raises(TypeError, small.generate, "a")
assert_raises(OSError, Model.load, Path(folder) / "absent")
for dtype in ("auto", "bf16", "f16"):
    assert Model.load(folder, device="auto", dtype=dtype).generate(["d"])[0].text == "ef"
