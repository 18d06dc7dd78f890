"""Training through `convert`, against transformers' own layers, and on to the engine."""

import copy
import math

import numpy as np
import pytest
from transformers.integrations.bitnet import replace_with_bitnet_linear

import torch
import transformers
import trine
from checkpoints import SIZES, load_oracle, random_ids, relative_error, ternarise, write_dense
from references import error
from trine.torch import BitLinear, TernaryLinear
from trine.transformers import convert

CAUSAL = transformers.AutoModelForCausalLM
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}


def new_model(family="llama", kind=CAUSAL, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | SMALL | settings)
    return kind.from_config(config, attn_implementation="eager")


def names_of(model, kind):
    return {name for name, module in model.named_modules() if isinstance(module, kind)}


def gradients_of(model, ids, **inputs):
    loss = model(ids, **{"labels": ids} | inputs).loss
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("rows", [["111111"] * 2, ["111111", "001111"], ["111100", "111111"]])
def test_attention_trains_under_padding(device, family, rows):
    settings = {
        "sliding_window": 3,
        "head_dim": 16,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    }
    plain = new_model(family, initializer_range=0.1, **settings).to(device)
    ids = torch.tensor(random_ids(2, 6), device=device)
    mask = torch.tensor([[int(bit) for bit in row] for row in rows], device=device)
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    ours, theirs = (
        gradients_of(model, ids, attention_mask=mask, labels=labels)
        for model in (convert(copy.deepcopy(plain)), plain)
    )
    assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize("padded", [False, True])
def test_a_whole_model_compiles(device, compiling, padded):
    model = convert(new_model("bitnet"), trainable=True).to(device)
    ids = torch.tensor(random_ids(2, 6), device=device)
    mask = (torch.arange(12, device=device) < 10).view(2, 6) if padded else None
    inputs = {"attention_mask": mask, "use_cache": False}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert error(gradients_of(compiled, ids, **inputs), gradients_of(model, ids, **inputs)) < 1e-4


def test_inductor_compiles_the_checks_of_a_mask(device, compiling):
    model = convert(new_model()).to(device)
    ids = torch.tensor(random_ids(2, 6), device=device)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True)(ids, use_cache=False)
        assert error(compiled.logits, model(ids).logits) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_those_of_transformers_bitnet_layers(device, checkpointing):
    theirs = new_model("bitnet", attention_bias=True).to(device)
    ours = convert(copy.deepcopy(theirs), trainable=True)
    if checkpointing:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    state, online = (
        theirs.state_dict(),
        transformers.BitNetQuantConfig(None, "autobitlinear", "online"),
    )
    replace_with_bitnet_linear(theirs, ["lm_head"], online).load_state_dict(state, assign=True)
    batches = torch.tensor(random_ids(9, 1, 4), device=device)
    errors = [error(gradients_of(ours, ids), gradients_of(theirs, ids)) for ids in batches]
    assert np.median(errors) < 1e-4  # A rounding step can flip an int8 value.
    assert max(errors) < 0.1


@pytest.mark.parametrize(
    ("family", "settings"), [("bitnet", {"tie_word_embeddings": True}), ("qwen2", {})]
)
def test_a_trained_model_keeps_its_perplexity_everywhere(device, tmp_path, family, settings):
    model = new_model(family, **settings).to(device)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-2)
    convert(model, trainable=True)
    assert names_of(model, BitLinear) == names_of(model, torch.nn.Linear) - {"lm_head"}
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))
    ids = torch.tensor(random_ids(4, 12), device=device)

    def loss_of(candidate):
        return candidate(ids, labels=ids).loss

    for _ in range(20):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    trained = loss_of(model).item()
    assert trained < math.log(SIZES["vocab_size"]) / 2

    model.save_pretrained(tmp_path / "masters")
    convert(model).save_pretrained(tmp_path / "packed")
    assert len(names_of(model, TernaryLinear)) == 7
    assert loss_of(model).item() == pytest.approx(trained, rel=1e-6)
    for folder in tmp_path / "masters", tmp_path / "packed":
        assert loss_of(load_oracle(folder).to(device)).item() == pytest.approx(trained, rel=2e-3)
        engine = trine.Model.load(folder, device=device, dtype="f32")
        assert -np.mean(engine.score(ids.tolist())) == pytest.approx(trained, rel=2e-3)


@pytest.mark.parametrize("frozen_first", [False, True])
@pytest.mark.parametrize("layout", ["bitlinear", "packed", "online"])
def test_training_resumes_from_a_bitnet_checkpoint_with_its_outputs(tmp_path, layout, frozen_first):
    folder = write_dense(tmp_path / "before", "bitnet", attention_bias=True, **SMALL)
    floats = ["lm_head", "down_proj"]
    ternarise(folder, layout, use_rms_norm=True, floats=floats, modules_to_not_convert=floats)
    ids = torch.tensor(random_ids(32, 4))
    model = load_oracle(folder)
    expected = model(ids).logits.numpy()

    def assert_unchanged(candidate):
        assert (
            np.median(relative_error(candidate(ids).logits.detach().numpy(), expected, -1)) < 1e-5
        )

    convert(convert(model) if frozen_first else model, trainable=True)
    assert len(names_of(model, BitLinear)) == 6
    assert_unchanged(model)
    model.save_pretrained(tmp_path / "masters")
    convert(model).save_pretrained(tmp_path / "packed")
    for name in "masters", "packed":
        assert_unchanged(load_oracle(tmp_path / name))


def test_a_head_of_any_kind_stays_float():
    model = new_model(kind=transformers.AutoModelForSequenceClassification)
    assert names_of(convert(model, trainable=True), BitLinear) == names_of(
        model, torch.nn.Linear
    ) - {"score"}


def test_a_model_on_meta_becomes_trainable_but_cannot_freeze():
    with torch.device("meta"):
        model = convert(new_model(), trainable=True)
    assert len(names_of(model, BitLinear)) == 7
    with pytest.raises(ValueError, match="q_proj: its weight is on meta"):
        convert(model)


def test_a_model_that_could_not_be_saved_is_refused_before_training():
    model = new_model(intermediate_size=50)
    with pytest.raises(ValueError, match=r"gate_proj: .* multiple of 4 output features, got 50"):
        convert(model, trainable=True)
    assert not names_of(model, BitLinear)
    assert not hasattr(model.config, "quantization_config")
