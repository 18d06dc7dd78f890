"""Prompt lookup on a trained model, against the same model without it."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import trine
from engine_suite import medians
from head_suite import QUESTIONS
from model_suite import SMOLLM2
from timing import Bench, Result

PAGE = """\
The ferry to the island leaves the harbour at seven each morning, and the crossing takes a \
little under an hour. Anna has worked on it for nine years. She checks the ropes, counts the \
cars, and sells tea from a hatch beside the stairs. In winter the boat is nearly empty, and she \
knows every passenger by name: the teacher, the vet, and the two brothers who mend the roads. In \
summer the decks fill with visitors, who ask her where the seals lie and whether it will rain. \
Anna always says that it might. When the fog comes down, the captain sounds the horn every two \
minutes, and she stands at the bow to listen for the bell on the outer buoy. Last spring the \
company bought a faster boat, but it could not turn in the narrow channel at low tide, so the \
old one was painted and brought back. Nobody on the island was sorry. They held a party on the \
pier, and Anna was asked to give a speech. She thanked them, looked at her watch, and said that \
the ferry would leave in five minutes."""
REPEAT = f"Repeat this text word for word, but change Anna to Maria.\n\n{PAGE}"


def _rate(model: trine.Model, questions: Sequence[str], **options: Any) -> float:
    """Tokens per second after each answer's first, with one request at a time."""
    tokens, seconds = 0, 0.0
    for question in questions:
        with model._start(
            [[{"role": "user", "content": question}]], {"max_tokens": 200, **options}
        ) as job:
            (request,) = job.requests
            while not (request.token_ids or job.has_ended):
                job.poll()
            start = time.perf_counter()
            tokens += len(next(job.completions()).token_ids) - 1
            seconds += time.perf_counter() - start
    return tokens / seconds


def lookup(bench: Bench) -> None:
    plain = trine.Model.load(SMOLLM2, device=bench.device)
    # So small a model copies the page and forgets the change, unless the old name is banned.
    banned = {"logit_bias": dict.fromkeys(plain.tokenize(" Anna"), -100.0)}
    for task, questions, options in [
        ("repeating a page", [REPEAT], {}),
        ("repeating a page with a name banned", [REPEAT], banned),
        ("free text", QUESTIONS if bench.on_gpu else QUESTIONS[:3], {}),
    ]:
        model = trine.Model.load(SMOLLM2, device=bench.device, draft="lookup")
        mine, other = medians(
            *(partial(_rate, side, questions, **options) for side in (model, plain))
        )
        load = model._native.load()
        label = f"{task}, {load['accepted'] / max(load['guessed'], 1):.0%} of guesses accepted"
        bench.record(
            Result(label, 1e6 / mine, f"{mine:,.0f} tokens/s", "no draft", 1e6 / other, None)
        )
