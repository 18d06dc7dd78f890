"""Trains a tokenizer and a small BitNet in plain PyTorch, and saves a packed checkpoint."""

import argparse
import json
import random
import time
from pathlib import Path

import tokenizers
from safetensors.torch import save_file

import torch
import transformers

VOCAB = 4096
BOS, EOS = 0, 1
CONTEXT = 512
BATCH = 128
LEARNING_RATE = 4e-3
WARM_UP = 0.03  # As a share of the training time.
HELD_OUT = 200


def train_tokenizer(stories: list[str]) -> tokenizers.Tokenizer:
    """Byte-level BPE, which starts every text with <s>."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(stories[:50000], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def ternarise(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """BitNet's absmean rounding: values of -1, 0 or 1, and one scale for the whole matrix."""
    scale = weight.abs().mean().clamp(min=1e-5)
    return (weight / scale).round().clamp(-1, 1), scale


def straight_through(exact: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    """Has the value of `rounded` and the gradient of `exact`, since rounding has no gradient."""
    return exact + (rounded - exact).detach()


class BitLinear(torch.nn.Linear):
    """Keeps float weights, but computes with ternary weights and int8 activations."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
        trits, scale = ternarise(self.weight)
        return torch.nn.functional.linear(
            straight_through(x, (x / step).round() * step),
            straight_through(self.weight, trits * scale),
        )


def make_model() -> transformers.BitNetForCausalLM:
    config = transformers.BitNetConfig(
        architectures=["BitNetForCausalLM"],
        vocab_size=VOCAB,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=8,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        tie_word_embeddings=True,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    model = transformers.BitNetForCausalLM(config)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.__class__ = BitLinear  # This keeps the weights that transformers initialised.
    return model


def train(model: transformers.BitNetForCausalLM, tokens: torch.Tensor, seconds: float) -> None:
    """Trains on random windows of `tokens`. The learning rate rises, then falls linearly to 0."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    norms = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    @torch.compile
    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            logits = model(batch[:, :-1], use_cache=False).logits
        targets = batch[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets)

    def draw_batch() -> torch.Tensor:
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1), device=tokens.device)
        return tokens[starts + torch.arange(CONTEXT + 1, device=tokens.device)]

    loss_of(draw_batch()).backward()  # Compiles both passes before the clock starts.
    start, steps = time.monotonic(), 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(done / WARM_UP, 1 - done)
        optimizer.zero_grad()
        loss = loss_of(draw_batch())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        steps += 1
        if steps % 500 == 0:
            print(f"step {steps}: loss {loss.item():.3f}", flush=True)
    rate = steps * BATCH * CONTEXT / seconds
    print(f"{len(tokens)} tokens of text; {steps} steps; {rate:.0f} tokens/s")


def save_packed(model: transformers.BitNetForCausalLM, folder: Path) -> None:
    """Saves in transformers' packing, where a byte holds one weight of each quarter of the rows."""
    tensors = {name: value.detach().bfloat16().cpu() for name, value in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, BitLinear):
            trits, scale = ternarise(module.weight.detach())
            a, b, c, d = (trits + 1).to(torch.uint8).chunk(4)
            tensors[f"{name}.weight"] = (a | b << 2 | c << 4 | d << 6).cpu()
            tensors[f"{name}.weight_scale"] = scale.view(1).bfloat16().cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model.config.quantization_config = {
        "quant_method": "bitnet",
        "linear_class": "autobitlinear",
        "quantization_mode": "offline",
    }
    model.config.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", type=Path, help="the file that write_stories.py wrote")
    parser.add_argument("folder", type=Path, help="where to save the model")
    parser.add_argument("seconds", type=float, help="how long to train")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    stories = [json.loads(line) for line in args.stories.read_text().splitlines()]
    random.Random(0).shuffle(stories)
    held_out, stories = stories[:HELD_OUT], stories[HELD_OUT:]
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "held-out.json").write_text(json.dumps(held_out, indent=0))

    tokenizer = train_tokenizer(stories)
    tokens = [
        token for story in tokenizer.encode_batch_fast(stories) for token in (*story.ids, EOS)
    ]
    torch.manual_seed(0)
    model = make_model().to(args.device)
    train(model, torch.tensor(tokens, device=args.device), args.seconds)

    save_packed(model, args.folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
