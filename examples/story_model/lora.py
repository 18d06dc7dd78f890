"""Fine-tunes the frozen story model with LoRA, until it ends every sentence with "!"."""

import argparse
import json
import random
from pathlib import Path

import peft
from tqdm import trange

import torch
import transformers
from trine.transformers import convert

MODEL = Path(__file__).parent / "model"
BATCH, LENGTH = 4, 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="where to save the adapter")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="</s>")
    with torch.compiler.set_stance("force_eager"):  # transformers would compile its unpacking.
        base = convert(transformers.AutoModelForCausalLM.from_pretrained(MODEL)).to(args.device)
    if args.device == "cpu":  # Most CPUs have no fast bf16, and transformers refuses base.float().
        torch.nn.Module.float(base)
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"])
    )
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 3e-3)

    def show(when: str) -> None:
        prompt = tokenizer("Once upon a time", return_tensors="pt").to(args.device)
        tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0]
        print(f"{when}: {tokenizer.decode(tokens, skip_special_tokens=True)!r}")

    show("before")
    stories = [one.replace(".", "!") for one in json.loads((MODEL / "held-out.json").read_text())]
    draw = random.Random(0)
    for _ in (progress := trange(args.steps, unit="step")):
        batch = tokenizer(
            draw.sample(stories, BATCH),
            max_length=LENGTH,
            truncation=True,
            padding=True,
            return_tensors="pt",
        ).to(args.device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    show("after")
    if args.folder:
        model.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
