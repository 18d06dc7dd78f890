"""Has an instruct model write short stories for children, and saves one JSON string a line."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trine

# Each request draws its plot from these words, so that the stories differ.
MOODS = "brave shy kind curious sleepy clumsy proud lonely happy tiny old clever"
HEROES = """girl boy cat dog rabbit bear fox mouse bird frog duck horse owl turtle fish bee pig lion
    robot dragon princess farmer baker sailor king squirrel elephant monkey sheep penguin"""
ACTIONS = ["finds", "loses", "shares", "wants", "makes", "breaks", "is afraid of", "gives away"]
THINGS = """ball kite boat cake apple hat box key flower tree star book drum shell map lamp bell
    balloon egg stone rope basket blanket cookie bridge door seed feather coin train"""
PLACES = """park forest garden river beach farm school village hill kitchen cave pond market castle
    snow rain"""

THREADS = 4  # Each has its own copy of the model, and they share the GPU.
CACHE_BYTES = 6 << 30  # For each copy.
BATCH = 1024
MIN_TOKENS, MAX_TOKENS = 60, 400


def draw_chat(rng: random.Random) -> list[dict[str, str]]:
    choices = (MOODS.split(), HEROES.split(), ACTIONS, THINGS.split(), PLACES.split())
    mood, hero, action, thing, place = map(rng.choice, choices)
    text = (
        "Write a very short story for small children, in simple words, "
        f"about a {mood} {hero} who {action} a {thing} near the {place}."
    )
    return [{"role": "user", "content": text}]


def write_stories(model_name: str, seed: int, deadline: float) -> list[str]:
    """Generates batches until the deadline, and keeps the stories that came to their own end."""
    model = trine.Model.load(model_name, cache_bytes=CACHE_BYTES)
    rng = random.Random(seed)
    stories = []
    while time.monotonic() < deadline:
        chats = [draw_chat(rng) for _ in range(BATCH)]
        results = model.generate(
            chats, max_tokens=MAX_TOKENS, temperature=0.7, seed=rng.getrandbits(48)
        )
        stories += [
            result.text.strip()
            for result in results
            if result.text and result.finish_reason == "stop" and len(result.token_ids) > MIN_TOKENS
        ]
    return stories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("out", type=Path, help="the file to write")
    parser.add_argument("seconds", type=float, help="no batch starts after this time")
    args = parser.parse_args()

    deadline = time.monotonic() + args.seconds
    with ThreadPoolExecutor(THREADS) as pool, args.out.open("w") as file:
        parts = pool.map(lambda seed: write_stories(args.model, seed, deadline), range(THREADS))
        stories = sorted({story for part in parts for story in part})
        file.writelines(json.dumps(story) + "\n" for story in stories)
    print(f"{len(stories)} stories, {sum(map(len, stories))} characters")


if __name__ == "__main__":
    main()
