"""Runs the Python examples of the README and the manual. A page's blocks share one namespace."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HUB_MODEL = re.compile(r'Model\.load\(\s*"(\w[\w.-]*/[\w.-]+)"')
SERVING = re.compile(r"^(?:from|import) (openai|trine\.serve)\b", re.MULTILINE)


def examples(page):
    """Each block, after enough empty lines that a traceback names its line in the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in BLOCK.finditer(text)]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


def test_the_examples_are_found():
    assert {ROOT / "README.md", ROOT / "docs/engine.md"} <= set(PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    namespace = {"__name__": "__main__"}
    for source in examples(page):
        if (model := HUB_MODEL.search(source)) and os.environ.get("HF_HUB_OFFLINE") == "1":
            pytest.skip(f"HF_HUB_OFFLINE is set, and the rest of {page.name} needs {model[1]}")
        for module in SERVING.findall(source):
            pytest.importorskip(module)
        exec(compile(source, str(page), "exec"), namespace)
