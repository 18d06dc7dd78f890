"""Times `trine serve` through loopback against `Model.generate`, and soaks it."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import random_models
import trine
from serve_client import Answer, complete, latencies, read_metrics, serving
from timing import Bench, Result

PROMPT_TOKENS, NEW_TOKENS = 128, 256
STORY_MODEL = Path(__file__).parents[1] / "examples/story_model/model"
GREEDY = {"temperature": 0.0, "ignore_eos": True}


def streams(
    bench: Bench, name: str = "bitnet-text", counts: Sequence[int] = (1, 64), rounds: int = 5
) -> None:
    """So many clients stream at once. Both sides' times run from the prompts to the last text."""
    generator = np.random.default_rng(0)

    def prompts(count: int) -> list[list[int]]:
        """Each is new, so it misses the prefix cache."""
        vocab = random_models.MODELS[name].vocab
        return generator.integers(vocab, size=(count, PROMPT_TOKENS)).tolist()

    async def ask(port: int, count: int) -> tuple[float, list[Answer]]:
        body = GREEDY | {"max_tokens": NEW_TOKENS, "stream": True}
        clients = [complete(port, body | {"prompt": prompt}) for prompt in prompts(count)]
        start = time.perf_counter()
        answers = await asyncio.gather(*clients)
        assert all(answer.tokens == NEW_TOKENS for answer in answers)
        return time.perf_counter() - start, answers

    def generate(model: trine.Model, count: int) -> float:
        batch, start = prompts(count), time.perf_counter()
        model.generate(batch, max_tokens=NEW_TOKENS, **GREEDY)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as temporary:
        folder = (bench.models or Path(temporary)) / name
        if not folder.exists():
            random_models.write(name, folder)
        model = trine.Model.load(folder, device=bench.device)
        with serving(folder, f"--device={bench.device}") as port:
            for count in counts:
                # The sides take turns, and the first round is a warm-up.
                both = [
                    (*asyncio.run(ask(port, count)), generate(model, count))
                    for _ in range(1 + rounds)
                ]
                served, answers, direct = zip(*both[1:], strict=True)
                mine, other = (statistics.median(s) / count / NEW_TOKENS for s in (served, direct))
                label, rate = f"{name}, served, {count} streaming", f"{1 / mine:,.0f} tokens/s"
                bench.record(Result(label, mine * 1e6, rate, "generate", other * 1e6, None))
                print(latencies([answer for batch in answers for answer in batch]))


@dataclass
class Soak:
    statuses: Counter[int] = field(default_factory=Counter)  # 0 is a client that left before one.
    left_early: int = 0
    wrong_answers: int = 0
    held_pages: int = 0
    resident_bytes: list[float] = field(default_factory=list)  # After each tenth of the requests.
    seconds: float = 0.0
    answers: list[Answer] = field(default_factory=list)


def run_soak(requests: int = 10_000, clients: int = 256) -> Soak:
    """Half of the requests stream. In a fifth the client hangs up, at a random moment.

    The cache is too small for a full batch, so requests also wait and are preempted.
    """
    generator, soak = random.Random(0), Soak()
    stories = [story.split() for story in json.loads((STORY_MODEL / "held-out.json").read_text())]
    texts = [" ".join(words[: generator.randint(3, 60)]) for words in stories * 5]
    lengths = [generator.randint(1, 48) for _ in texts]
    model = trine.Model.load(STORY_MODEL, device="cpu")
    expected = model.generate(texts, max_tokens=trine.Each(lengths))
    numbers = iter(range(1, requests + 1))

    async def client(port: int) -> None:
        usual_seconds = 0.1
        for number in numbers:
            case, is_streamed = generator.randrange(len(texts)), generator.random() < 0.5
            body = {"prompt": texts[case], "temperature": 0, "stream": is_streamed}
            if number % 5 == 0:
                # This asks for far more than it will wait for.
                body |= {"max_tokens": 400, "ignore_eos": True}
                answer = await complete(port, body, generator.uniform(0, 1.5 * usual_seconds))
                soak.left_early += not answer.tokens
            else:
                answer = await complete(port, body | {"max_tokens": lengths[case]})
                soak.wrong_answers += answer.text != expected[case].text
                usual_seconds = answer.times[-1] if answer.times else usual_seconds
                soak.answers.append(answer)
                answer.times = answer.times if is_streamed else []
            soak.statuses[answer.status] += 1
            if number % (requests // 10) == 0:
                metrics = await asyncio.to_thread(read_metrics, port)
                soak.resident_bytes.append(metrics["process_resident_memory_bytes"])

    async def crowd(port: int) -> None:
        await asyncio.gather(*(client(port) for _ in range(clients)))

    with serving(STORY_MODEL, "--device=cpu", f"--cache-bytes={24 << 20}") as port:
        start = time.perf_counter()
        asyncio.run(crowd(port))
        soak.seconds = time.perf_counter() - start
        time.sleep(1)  # The last clients' disconnects have to arrive.
        metrics = read_metrics(port)
        soak.held_pages = int(metrics["trine_cache_pages"] - metrics["trine_cache_pages_free"])
    return soak


def soak(bench: Bench) -> None:
    result = run_soak()
    tokens = sum(answer.tokens for answer in result.answers)
    print(f"story model, soak: {tokens / result.seconds:,.0f} tokens/s in finished answers")
    print(latencies([answer for answer in result.answers if answer.times]))
    print(
        f"  statuses {dict(result.statuses)}; {result.left_early} clients left early; "
        f"{result.wrong_answers} wrong answers; {result.held_pages} pages still held\n"
        f"  resident MiB after each tenth: {[round(b / 2**20, 1) for b in result.resident_bytes]}"
    )
