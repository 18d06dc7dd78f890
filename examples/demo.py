"""Streams a story from a small trained ternary model, and reports its size and its speed."""

import argparse
import shlex
import statistics
import sys
import sysconfig
import time
from pathlib import Path

import trine

MODEL = Path(__file__).parent / "story_model/model"
OPENING = "Once upon a time"
# Greedy decoding sends a model this small into loops, and hotter sampling makes it invent words.
TEMPERATURE, TOP_P = 0.7, 0.9
TIMED_TOKENS, TIMED_RUNS = 256, 3
CHAT_MODELS = {
    "microsoft/bitnet-b1.58-2B-4T": "ternary, 1.2 GB",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "dense, 270 MB",
}


def show(text: str) -> None:
    """Prints text without its control characters, which could otherwise drive the terminal."""
    print("".join(c for c in text if c.isprintable() or c in "\t\n"), end="", flush=True)


def tell_story(model: trine.Model, prompt: str, seed: int | None) -> None:
    # The story ends at the model's stop token, or else when it fills the context of 512 tokens.
    pieces = model.stream(prompt, max_tokens=512, temperature=TEMPERATURE, top_p=TOP_P, seed=seed)
    show(prompt)
    for piece in pieces:
        show(piece)
    print("\n")


def tokens_per_second(model: trine.Model) -> float:
    """Times one whole request, with its prefill, its sampling and its detokenisation."""
    start = time.perf_counter()
    (story,) = model.generate(
        [OPENING], max_tokens=TIMED_TOKENS, temperature=TEMPERATURE, top_p=TOP_P, ignore_eos=True
    )
    return len(story.token_ids) / (time.perf_counter() - start)


def report(model: trine.Model) -> None:
    info = model._info  # These are the facts that `trine info MODEL` prints.
    print(
        f"Weights: {info['weight_bytes'] / 1e6:.1f} MB for {info['parameters'] / 1e6:.1f} million "
        f"parameters, of which {info['ternary_parameters'] / 1e6:.1f} million are ternary"
    )
    tokens_per_second(model)  # The first run only warms up.
    speed = statistics.median(tokens_per_second(model) for _ in range(TIMED_RUNS))
    print(f"Speed:   {speed:,.0f} tokens/s for one stream on {info['device']}")
    print(f"         (the median of {TIMED_RUNS} runs of {TIMED_TOKENS} tokens, after a warm-up)")


def suggest_chats() -> None:
    command = shlex.quote(str(Path(sysconfig.get_path("scripts"), "trine")))
    print("\nTo download a model from the Hugging Face hub and chat with it:")
    for name, description in CHAT_MODELS.items():
        print(f"  {command} chat {name}  # {description}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=OPENING, help="the start of the story")
    parser.add_argument("--seed", type=int, help="makes the story repeatable")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    args = parser.parse_args()
    try:
        model = trine.Model.load(MODEL, device=args.device)
        # A token carries the space before its word, so a space at the end would mislead the model.
        tell_story(model, args.prompt.rstrip(), args.seed)
        report(model)
        suggest_chats()
        print(end="", flush=True)
    except (OSError, RuntimeError, ValueError) as error:
        sys.stdout = None  # If stdout is at fault, Python must not try to flush it again at exit.
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"demo: {error}")


if __name__ == "__main__":
    main()
