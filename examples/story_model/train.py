"""Trains a tokenizer and a small BitNet on trine, and saves a packed checkpoint.

For several processes, start it with torchrun. They then share each batch.
"""

import argparse
import json
import lzma
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from matplotlib.figure import Figure
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import torch
import transformers
from torch import Tensor, distributed
from trine.transformers import convert

VOCAB = 4096
BOS, EOS = 0, 1
CONTEXT = 512
LEARNING_RATE = 4e-3
WARM_UP = 0.03  # As a share of the training.
HELD_OUT = 200
RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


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


def tokens_of(tokenizer: tokenizers.Tokenizer, stories: list[str]) -> Tensor:
    encoded = tokenizer.encode_batch_fast(stories)
    return torch.tensor([token for story in encoded for token in (*story.ids, EOS)])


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
    torch.manual_seed(0)
    return transformers.BitNetForCausalLM(config)


def loss_of(model: torch.nn.Module, batch: Tensor) -> Tensor:
    # Most CPUs have no fast bf16.
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        return model(batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, tokens: Tensor) -> float:
    windows = [window for window in tokens.split(CONTEXT) if len(window) > 1]
    total = sum(loss_of(model, window[None]) * (len(window) - 1) for window in windows)
    return float(total / sum(len(window) - 1 for window in windows))


def shares_of_time(seconds: float, device: torch.device) -> Iterator[float]:
    """Yields the share of the time that has passed. The first step compiles, and is not counted."""
    yield 0
    start = time.monotonic()
    while True:
        done = torch.tensor((time.monotonic() - start) / seconds, device=device)
        if PROCESSES > 1:
            distributed.broadcast(done, 0)  # Every process must stop at the same step.
        if done >= 1:
            return
        yield float(done)


def train(model: torch.nn.Module, tokens: Tensor, args: argparse.Namespace) -> list[float]:
    """Trains on random windows, and returns each step's loss on this process's share of them."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    norms = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    if PROCESSES > 1:
        model = DistributedDataParallel(model)
    if tokens.is_cuda and not args.eager:
        model = torch.compile(model)

    windows = tokens.unfold(0, min(CONTEXT, len(tokens)), 1)
    draws = torch.Generator(tokens.device).manual_seed(0)
    shares = [(step + 0.5) / args.steps for step in range(args.steps)]
    schedule = shares_of_time(args.seconds, tokens.device) if args.seconds else shares
    losses = []
    for done in (progress := tqdm(schedule, unit="step", disable=RANK > 0)):
        for group in optimizer.param_groups:  # The rate rises, then falls linearly to 0.
            group["lr"] = LEARNING_RATE * min(done / WARM_UP, 1 - done)
        starts = torch.randint(len(windows), (args.batch,), generator=draws, device=tokens.device)
        loss = loss_of(model, windows[starts[RANK::PROCESSES]])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if len(losses) % 10 == 1:  # Reading the loss waits for the GPU.
            progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return torch.stack(losses).tolist()


def plot(losses: list[float], held_out: float, path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss, in nats a token")
    axes.plot(range(1, len(losses) + 1), losses, linewidth=1, label="Training")
    axes.plot(len(losses), held_out, "o", label=f"Held out: {held_out:.3f}")
    axes.legend()
    figure.savefig(path, dpi=150)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", type=Path, help="what write_stories.py wrote, plain or as .xz")
    parser.add_argument("folder", type=Path, help="where to save the model and loss.png")
    parser.add_argument("seconds", type=float, nargs="?", help="train this long, and not --steps")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=128, help="windows a step, in all processes")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--eager", action="store_true", help="on a GPU, skip torch.compile")
    args = parser.parse_args()
    if args.steps < 1 or args.batch < 1 or args.batch % PROCESSES:
        parser.error(f"--steps must be positive, and --batch a positive multiple of {PROCESSES}")
    return args


def main() -> None:
    args = read_arguments()
    with (lzma.open if args.stories.suffix == ".xz" else open)(args.stories, "rb") as lines:
        stories = [json.loads(line) for line in lines]
    if len(stories) < 10:
        raise SystemExit(f"{args.stories} must hold at least 10 stories, got {len(stories)}")
    random.Random(0).shuffle(stories)
    split = min(HELD_OUT, len(stories) // 10)
    held_out, stories = stories[:split], stories[split:]
    args.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer(stories)

    if PROCESSES > 1:
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("gloo" if args.device == "cpu" else "nccl")
    model = convert(make_model(), trainable=True).to(args.device)
    losses = train(model, tokens_of(tokenizer, stories).to(args.device), args)
    if PROCESSES > 1:
        distributed.destroy_process_group()
    if RANK > 0:
        return

    # This freezes the ternary layers. The embedding is then most of the model, so it is halved.
    convert(model).bfloat16().save_pretrained(args.folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(args.folder)
    (args.folder / "held-out.json").write_text(json.dumps(held_out, indent=0))
    loss = held_out_loss(model, tokens_of(tokenizer, held_out).to(args.device))
    plot(losses, loss, args.folder / "loss.png")
    print(f"{len(losses)} steps; last training loss {losses[-1]:.3f}; held-out loss {loss:.3f}")


if __name__ == "__main__":
    main()
