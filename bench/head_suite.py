"""The screened head: the rows that it rescores in trained models, and the time that it saves."""

import statistics
from collections.abc import Iterator
from functools import partial

import random_models
import torch
from decoder_suite import sample_options
from engine_suite import TOP_P, decode_rate, loaded
from timing import Bench, Result
from trine import _core

TRAINED = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Write a Python function that merges two sorted lists.",
    "What is 17 times 23? Show your work.",
    "Give me ideas for a birthday party.",
    "Why did the Roman Empire fall?",
    "Write a poem about autumn.",
    "Draft an email that asks for a day off.",
    "How do vaccines work?",
    "What should I see in Lisbon?",
)
ANSWER_TOKENS = 50
# Temperature and top-k. Top-p does not change the candidates.
DRAWS = {
    "greedy": (0, 0),
    "top-k 50": (1, 50),
    "temperature 1": (1, 0),
    "temperature 0.7": (0.7, 0),
}


@torch.no_grad()
def _trained(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the head, and the hidden states from which transformers samples its answers."""
    import transformers  # It takes seconds, which other suites are spared.

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    states: list[torch.Tensor] = []
    model.lm_head.register_forward_pre_hook(lambda _, given: states.append(given[0][:, -1]))
    model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=True, top_k=0, top_p=0.95)
    return model.lm_head.weight.bfloat16(), torch.cat(states)


def _heads() -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    for name in TRAINED:
        yield name.split("/")[1], *_trained(name)
    spec = random_models.BITNET
    head = torch.randn(spec.vocab, spec.hidden, dtype=torch.bfloat16).mul_(random_models.DEVIATION)
    norm = torch.tensor(random_models.final_norm(spec.hidden)).float()
    yield "The random BitNet", head, torch.randn(100, spec.hidden) * norm


def candidates(_bench: Bench) -> None:
    """Counts on the CPU, where a rescored logit has the exact head's bits.

    The distance is the total variation between the screened distribution and the exact one.
    """
    for name, head, states in _heads():
        exact, screened = torch.empty(2, len(states), len(head))
        _core.dense_linear(states, head, exact)
        for draw, (temperature, top_k) in DRAWS.items():
            options = sample_options(len(states), "cpu", temperature, top_k)
            _core.screened_logits(states, head, options, screened)
            counts = (screened == exact).sum(-1).float()
            line = f"{name + ', ' + draw:<42}rows: median {counts.median():,.0f}, "
            line += f"mean {counts.mean():,.0f}, most {counts.max():,.0f}"
            if temperature > 0 and top_k == 0:
                ours, theirs = (
                    (side.double() / temperature).softmax(-1) for side in (screened, exact)
                )
                distances = (ours - theirs).abs().sum(-1) / 2
                line += f"; distance: mean {distances.mean():.0e}, most {distances.max():.0e}"
            elif not screened.topk(top_k or 1).values.equal(exact.topk(top_k or 1).values):
                raise SystemExit(f"{name}: the screen lost a token of {draw}")
            print(line, flush=True)


def against_the_exact_head(bench: Bench) -> None:
    """Times a decode step of the random BitNet against one with `screen_head=False`."""
    draws = {"greedy": {}, "top-k 50": {"temperature": 1.0, "top_k": 50}}
    cases = [("greedy", 1), ("top-k 50", 1), ("greedy", 4)]
    if bench.on_gpu:
        draws["top-p 0.95"] = TOP_P
        cases += [("top-p 0.95", 1), ("top-p 0.95", 8), ("top-k 50", 16), ("greedy", 64)]
    tokens = 64 if bench.on_gpu else 24
    with loaded(bench) as screened, loaded(bench, screen_head=False) as exact:
        for draw, count in cases:
            sides = [partial(generate, **draws[draw]) for generate in (screened, exact)]
            # The sides take turns, and the first round is a warm-up.
            rounds = [[decode_rate(side, count, tokens, 4) for side in sides] for _ in range(4)]
            ours, theirs = (statistics.median(side) for side in zip(*rounds[1:], strict=True))
            label, rate = f"bitnet, decode, {draw}, batch {count}", f"{ours:,.1f} tokens/s"
            step, exact_step = count / ours * 1e6, count / theirs * 1e6
            bench.record(Result(label, step, rate, "exact head", exact_step, None))
