"""lm-eval scores a local task through the server, and through its own transformers back end."""

import json

import lm_eval
import numpy as np
import pytest
from lm_eval.tasks import TaskManager

from servers import STORY_MODEL, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_tasks(folder):
    """Each story's next words are to be told from those of other stories."""
    stories = [text.split() for text in json.loads((STORY_MODEL / "held-out.json").read_text())]
    with (folder / "stories.jsonl").open("w") as file:
        for index, words in enumerate(stories[:16]):
            endings = [" ".join(other[20:26]) for other in stories[index : index + 3]]
            row = {"start": " ".join(words[:20]), "endings": endings, "word": words[20]}
            print(json.dumps(row), file=file)
    kinds = {
        "multiple_choice": {"doc_to_choice": "endings", "doc_to_target": 0},
        "loglikelihood": {"doc_to_target": " {{word}}"},
        "generate_until": {
            "doc_to_target": "word",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
        },
    }
    data = {"data_files": {"test": str(folder / "stories.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    return [
        common | {"task": kind, "output_type": kind, "doc_to_text": "start"} | settings
        for kind, settings in kinds.items()
    ]


def test_the_scores_are_those_of_transformers(tmp_path):
    tasks, manager = write_tasks(tmp_path), TaskManager(include_defaults=False)
    with serving(MODEL, dtype="f32") as server:
        back_ends = {
            "local-completions": {"base_url": f"{server.url}/v1/completions", "model": MODEL},
            "hf": {"pretrained": MODEL, "dtype": "float32"},
        }
        ours, theirs = (
            lm_eval.simple_evaluate(
                name, arguments, tasks, batch_size=8, device="cpu", task_manager=manager
            )
            for name, arguments in back_ends.items()
        )

    def answers(run, task):
        return [sample["filtered_resps"] for sample in run["samples"][task]]

    for task in ("multiple_choice", "loglikelihood"):
        # Each is a log-likelihood, and whether the text is the greedy one.
        np.testing.assert_allclose(answers(ours, task), answers(theirs, task), atol=2e-3)
        assert ours["results"][task]["acc,none"] == theirs["results"][task]["acc,none"] > 0
    assert answers(ours, "generate_until") == answers(theirs, "generate_until")
    assert ours["results"]["multiple_choice"]["acc,none"] > 0.7
    perplexities = [run["results"]["loglikelihood"]["perplexity,none"] for run in (ours, theirs)]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-3)
