"""Which layers `modules_to_not_convert` leaves as floats, against transformers' own rule."""

import re
import shutil

import pytest
from transformers.quantizers.quantizers_utils import should_convert_module

import checkpoints
import trine


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 12, "head_dim": 4}
    return checkpoints.write_dense(tmp_path_factory.mktemp("tiny"), **sizes)


@pytest.fixture
def load(original, tmp_path):
    """Packs all but the layers that `is_float` picks. One wrong layer then fails the load."""

    def load(patterns, is_float):
        folder = shutil.copytree(original, tmp_path / "model")
        modules = [name.removesuffix(".weight") for name in checkpoints.read_tensors(folder)]
        linear = [module for module in modules if module.endswith(("_proj", "lm_head"))]
        floats = list(filter(is_float, linear))
        checkpoints.ternarise(folder, "packed", floats=floats, modules_to_not_convert=patterns)
        trine.Model.load(folder, device="cpu", max_context=16)
        return len(floats)

    return load


@pytest.mark.parametrize(
    ("patterns", "count"),
    [
        (["lm_head$"], 1),
        (["^lm_head$", "q_proj$"], 1),  # An expression must match from the start.
        ([r"model\.layers\.1"], 7),
        ([r"model\.layers\.1$"], 0),
        ([r"model\.layers\.1\."], 7),
        ([r"model.layers.1\d"], 14),
        (["lm|model.layers.2|model.layers.3.m"], 7),  # Each alternative must end with a module.
        ([r"model\.layers\.\d{2}\.mlp", r".*[.][0-2][.]\w+[.](?:q|k)_proj$"], 12),
        ([r".*?\.(gate|up)_proj", "l[^.]+"], 25),
        (["model.layers.1.*.mlp", "v_proj", "model.layers.2."], 27),
        ([""], 85),
        # These would keep a backtracking matcher busy for years.
        (["lm_head", ".*" * 5000 + "x"], 1),
        (["lm_head", "(.*)*" * 20 + "x"], 1),
        ([f"model.layers.{layer}.mlp.*" for layer in range(1024)], 36),
    ],
    ids=lambda value: str(value)[:40],
)
def test_patterns(patterns, count, load):
    quick = [pattern for pattern in patterns if not pattern.endswith("*x")][:12]
    ends_early = patterns[0] in (r"model\.layers\.1", "lm|model.layers.2|model.layers.3.m")
    if ends_early and not should_convert_module("layers.10", [r"layers\.1"]):
        pytest.skip("this transformers still lets a match end within a module's name")
    assert load(patterns, lambda module: not should_convert_module(module, quick)) == count


def test_a_dot_in_a_plain_name_is_only_a_dot(load):
    """transformers would let it stand for the 0 of layer 10 too."""
    assert load(["model.layers.1."], lambda module: ".1." in module) == 7


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(lm_head", "is not valid"),
        ("a)|(b", "is not valid"),
        ("*", "is not valid"),
        ("a{,2}", "is not valid"),
        ("(?!lm_head).*", "is not supported"),
        ("(?i)LM_HEAD", "is not supported"),
        (r"(a)\1", "is not supported"),
        (r"lm_head\Z", "is not supported"),
        (".*+", "is not supported"),
        ("[[:alpha:]]", "is not supported"),
        ("é?", "is not supported"),
        ("((.*){99}){99}", "repeats too much"),
        ("(" * 100_000, "goes past the limit of 2048 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_pattern_is_refused_by_name(pattern, cause, load):
    with pytest.raises(ValueError, match=f"expression {re.escape(pattern[:60])} {cause}"):
        load(["lm_head$", pattern], lambda module: module == "lm_head")
