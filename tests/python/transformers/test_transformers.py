"""Models on trine inside transformers, against the same models on transformers' own code."""

import copy

import numpy as np
import pytest
from transformers.integrations.bitnet import replace_with_bitnet_linear

import torch
import transformers
import trine
from checkpoints import (
    SIZES,
    load_oracle,
    oracle_logits,
    random_ids,
    relative_error,
    ternarise,
    write_dense,
)
from references import error
from trine.torch import TernaryLinear
from trine.transformers import convert

CAUSAL = transformers.AutoModelForCausalLM
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "head_dim": 32},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
PADDING = {
    "none": ["111111111111"] * 3,
    "left": ["111111111111", "000011111111", "000000000001"],
    "right": ["111111111111", "111111110000", "100000000000"],
    "right, all alike": ["111111111000"] * 3,
    "gaps": ["110011110111", "011111010100", "111111111111"],
}


def mask_of(padding, device):
    return torch.tensor([[int(bit) for bit in row] for row in PADDING[padding]], device=device)


def model_pair(device, family, kind=CAUSAL):
    """On transformers' plain attention, and on trine's."""
    torch.manual_seed(0)
    settings = SIZES | {"initializer_range": 0.08, "pad_token_id": 0} | FAMILIES.get(family, {})
    config = transformers.AutoConfig.for_model(family, **settings)
    if config.is_encoder_decoder:
        config.update({"decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64})
    plain = kind.from_config(config, attn_implementation="eager").to(device).eval()
    return plain.requires_grad_(False), convert(copy.deepcopy(plain))


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_under_padding(device, family, padding):
    plain, ours = model_pair(device, family)
    ids, mask = torch.tensor(random_ids(3, 12), device=device), mask_of(padding, device)
    if padding == "gaps" and family != "llama":
        with pytest.raises(ValueError, match="a window over gaps"):
            ours(ids, attention_mask=mask)
        return
    expected = plain(ids, attention_mask=mask).logits
    for use_cache in False, True:
        logits = ours(ids, attention_mask=mask, use_cache=use_cache).logits
        assert logits.isfinite().all()
        assert error(logits[mask == 1], expected[mask == 1]) < 2e-5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_every_generated_step_agrees(device, family, padding, cache):
    ids, mask = torch.tensor(random_ids(3, 12), device=device), mask_of(padding, device)
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    plain, ours = (
        model.generate(ids, attention_mask=mask, **options) for model in model_pair(device, family)
    )
    # What follows a padded token means nothing.
    rows = mask[:, -1] == 1
    assert torch.equal(ours.sequences[rows], plain.sequences[rows])
    assert error(torch.stack(ours.logits)[:, rows], torch.stack(plain.logits)[:, rows]) < 2e-5


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_chunks_into_a_static_cache_ignore_its_unwritten_keys(device, compiling, padded, compiled):
    plain, ours = model_pair(device, "llama")
    ids = torch.tensor(random_ids(3, 12), device=device)
    mask = mask_of("gaps" if padded else "none", device)
    cache = transformers.StaticCache(ours.config, max_cache_len=40)
    chunks = []
    for start, end in (0, 5), (5, 6), (6, 12):
        model = ours
        if compiled and end == 12:
            model = torch.compile(ours, fullgraph=True, backend="aot_eager")
        seen = mask[:, :end] if padded else None
        chunks.append(model(ids[:, start:end], attention_mask=seen, past_key_values=cache).logits)
    expected = plain(ids, attention_mask=mask).logits
    assert error(torch.cat(chunks, 1)[mask == 1], expected[mask == 1]) < 2e-5


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_continuous_batching_agrees_with_generate(device, family):
    plain, ours = model_pair(device, family)
    prompts = [random_ids(length) for length in (30, 1, 7, 12)]
    settings = transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1, do_sample=False)
    # So few tokens a step that prompts are cut into chunks, and share steps with decoding.
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    for model in ours, plain:
        results = model.generate_batch(prompts, settings, sizes)
        for prompt, result in zip(prompts, results.values(), strict=True):
            ids = torch.tensor([prompt], device=device)
            whole = plain.generate(ids, settings, attention_mask=torch.ones_like(ids))
            assert result.generated_tokens == whole[0, len(prompt) :].tolist()
    assert ours.config._attn_implementation == "trine"


def test_generate_compiles_into_cuda_graphs(gpu, compiling):
    plain, ours = model_pair(gpu, "llama")
    ids, mask = torch.tensor(random_ids(3, 12), device=gpu), mask_of("left", gpu)
    options = {"attention_mask": mask, "max_new_tokens": 8}
    tokens = ours.generate(
        ids,
        cache_implementation="static",
        compile_config=transformers.CompileConfig(fullgraph=True),
        **options,
    )
    assert torch.equal(tokens, plain.generate(ids, **options))


@pytest.mark.parametrize("padding", ["none", "right", "gaps"])
def test_an_encoder_sees_both_ways(device, padding):
    plain, ours = model_pair(device, "bert", transformers.AutoModel)
    ids, mask = torch.tensor(random_ids(3, 12), device=device), mask_of(padding, device)
    states = [model(ids, attention_mask=mask).last_hidden_state for model in (ours, plain)]
    assert error(*states) < 2e-5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["bart", "gemma2"])
def test_beam_search_agrees(device, family, cache):
    kind = transformers.AutoModelForSeq2SeqLM if family == "bart" else CAUSAL
    ids, mask = torch.tensor(random_ids(3, 12), device=device), mask_of("left", device)
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "num_beams": 2}
    plain, ours = (
        model.generate(ids, attention_mask=mask, **options)
        for model in model_pair(device, family, kind)
    )
    assert error(torch.stack(ours.logits), torch.stack(plain.logits)) < 2e-5


@pytest.mark.parametrize("padding", ["none", "left"])
def test_autocast(device, padding):
    plain, ours = model_pair(device, "llama")
    ids, mask = torch.tensor(random_ids(3, 12), device=device), mask_of(padding, device)
    exact = plain(ids, attention_mask=mask).logits[mask == 1]
    with torch.autocast(device, torch.bfloat16):
        theirs, logits = (one(ids, attention_mask=mask).logits[mask == 1] for one in (plain, ours))
    assert error(logits, exact) < 2 * error(theirs, exact)


@pytest.mark.parametrize("option", ["position_bias", "indices", "block_indices", "sinks"])
def test_an_option_that_would_change_the_result_is_refused(option):
    attend, q = transformers.AttentionInterface()["trine"], torch.ones(1, 1, 2, 8)
    with pytest.raises(ValueError, match=f"takes no {option}"):
        attend(torch.nn.Identity(), q, q, q, None, is_causal=True, **{option: torch.zeros(1)})


def test_causality_is_never_guessed():
    attend, q = transformers.AttentionInterface()["trine"], torch.ones(1, 1, 2, 8)
    with pytest.raises(ValueError, match="neither a mask nor is_causal"):
        attend(torch.nn.Identity(), q, q, q, None)


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_with_an_attention_of_its_own_is_refused(family):
    config = transformers.AutoConfig.for_model(family, **SIZES)
    model = CAUSAL.from_config(config, attn_implementation="trine")
    with pytest.raises((AttributeError, ValueError), match="computes with its mask"):
        model(torch.tensor(random_ids(1, 6)))
    with pytest.raises(ValueError, match="does not use transformers' attention interface"):
        convert(model)


def test_what_the_kernels_cannot_do_is_refused():
    _, ours = model_pair("cpu", "llama")
    ids = torch.tensor(random_ids(1, 6))
    with pytest.raises(TypeError, match="no mask of 4 axes"):
        ours(ids, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool))
    with pytest.raises(ValueError, match="packed sequences"):
        ours(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), use_cache=False)
    ours.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="no dropout"):
        ours.train()(ids)
    with pytest.raises(TypeError, match="must be a PreTrainedModel, got Linear"):
        convert(torch.nn.Linear(1, 1))


def test_the_attention_can_be_named_when_loading(tmp_path):
    write_dense(tmp_path)
    model = CAUSAL.from_pretrained(tmp_path, attn_implementation="trine")
    ids = random_ids(2, 9)
    logits = oracle_logits(model.requires_grad_(False), ids)
    assert relative_error(logits, oracle_logits(load_oracle(tmp_path), ids)) < 1e-5


def assert_same_tokens(logits, expected):
    """A rounding step can flip an int8 value, so the median token is the sharp measure."""
    errors = relative_error(logits, expected, axis=-1)
    assert np.median(errors) < 1e-5
    assert errors.max() < 0.1


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias and norm"])
@pytest.mark.parametrize("layout", ["bitlinear", "packed", "online"])
def test_bitnet_layers_are_swapped_and_saved(device, tmp_path, layout, extras):
    folder = write_dense(tmp_path / "before", "bitnet", attention_bias=extras)
    ternarise(folder, layout, use_rms_norm=extras)
    ids = random_ids(64, 4)
    expected = oracle_logits(load_oracle(folder), ids)

    def logits_of(model):
        return model(torch.tensor(ids, device=device)).logits.cpu().numpy()

    model = convert(load_oracle(folder).to(device))
    assert sum(isinstance(module, TernaryLinear) for module in model.modules()) == 14
    assert_same_tokens(logits_of(model), expected)
    assert_same_tokens(logits_of(convert(copy.deepcopy(model))), expected)
    model.load_state_dict(model.state_dict())
    assert_same_tokens(logits_of(model), expected)

    model.save_pretrained(tmp_path / "after")
    assert_same_tokens(oracle_logits(load_oracle(tmp_path / "after"), ids), expected)
    engine = trine.Model.load(tmp_path / "after", device=device, dtype="f32")
    assert_same_tokens(np.stack([engine.logits(row) for row in ids]), expected)


@pytest.mark.parametrize("layout", ["bitlinear", "packed", "online"])
def test_a_saved_bf16_model_runs_in_transformers_again(tmp_path, layout):
    settings = {"storage": torch.bfloat16, "num_hidden_layers": 1, "attention_bias": True}
    folder = write_dense(tmp_path / "before", "bitnet", **settings)
    model = CAUSAL.from_pretrained(ternarise(folder, layout))
    ids = torch.tensor(random_ids(8, 4))
    with torch.no_grad():
        expected = model(ids).logits
        assert error(convert(model)(ids).logits, expected) < 0.1
        model.save_pretrained(tmp_path / "after")
        logits = CAUSAL.from_pretrained(tmp_path / "after")(ids).logits
    assert logits.dtype == torch.bfloat16
    assert error(logits, expected) < 0.1


@pytest.mark.parametrize("settings", [None, {"quant_method": "bitnet"}])
def test_a_bitnet_model_that_was_built_by_hand(settings):
    model, _ = model_pair("cpu", "llama")
    online = transformers.BitNetQuantConfig(None, "autobitlinear", "online")
    state = model.state_dict()
    replace_with_bitnet_linear(model, ["lm_head"], online).load_state_dict(state, assign=True)
    if settings:
        model.config.quantization_config = settings
    ids = random_ids(64, 4)
    expected = oracle_logits(model.requires_grad_(False), ids)
    convert(model).init_weights()
    assert_same_tokens(oracle_logits(model, ids), expected)


def test_a_refused_model_is_unchanged(tmp_path):
    model = load_oracle(ternarise(write_dense(tmp_path, "bitnet"), "packed"))
    model.model.layers[1].mlp.down_proj.weight[3, 4] = 0.5
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj: .* only -1, 0 and 1"):
        convert(model)
    assert model.config._attn_implementation != "trine"
    assert not any(isinstance(module, TernaryLinear) for module in model.modules())


def test_lora_gets_the_gradients_of_the_unconverted_model(tmp_path):
    peft = pytest.importorskip("peft")
    folder = ternarise(write_dense(tmp_path, "bitnet", num_hidden_layers=1), "packed")
    ids, gradients = torch.tensor(random_ids(9, 1, 4)), []
    for model in load_oracle(folder), convert(load_oracle(folder)):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"]))
        trained = [one for one in adapted.parameters() if one.requires_grad]
        each = [torch.autograd.grad(adapted(row, labels=row).loss, trained) for row in ids]
        gradients.append(np.stack([torch.cat([one.flatten() for one in row]) for row in each]))
    assert_same_tokens(*reversed(gradients))
