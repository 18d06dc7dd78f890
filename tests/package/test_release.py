"""The frozen programs and stored files of version 0.1.0. Their README says what each one covers."""

import runpy
import sys

import pytest
from tools import CC, CXX, ROOT, WARNINGS, run

import checkpoints

RELEASE = ROOT / "tests/release/v0_1"
CHAT_TEMPLATE = "{{ messages[0].content if messages[0].role == 'system' else '<|assistant|>' }}"


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def scripted(hub_cache):
    """The README's scripted model, in the place where a download would have left it."""
    repository, commit = hub_cache / "models--release--scripted", "1" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v1").write_text(commit)
    script = checkpoints.encode("<|assistant|>abcdef</s>xyzx")
    folder = repository / "snapshots" / commit
    checkpoints.write_scripted(folder, script, eos_token_id=checkpoints.EOS)
    return checkpoints.add_tokenizer(folder, chat_template=CHAT_TEMPLATE)


@pytest.mark.parametrize("name", ["ops", "engine", "command_line", "open_stored"])
def test_a_python_program_still_runs(name, scripted, hub_cache, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(hub_cache)}
    run(sys.executable, RELEASE / f"{name}.py", scripted, cwd=tmp_path, **offline)


@pytest.mark.usefixtures("full")
def test_the_command_that_times_the_kernels_still_runs(tmp_path):
    run(sys.executable, RELEASE / "command_line.py", "--kernels", cwd=tmp_path)


def test_the_pytorch_program_still_runs(monkeypatch, tmp_path):
    """It runs in this process, which has already spent seconds importing transformers."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    checkpoints.ternarise(checkpoints.write_dense(tmp_path, "bitnet", **sizes), "packed")
    monkeypatch.setattr(sys, "argv", ["pytorch.py", str(tmp_path)])
    runpy.run_path(str(RELEASE / "pytorch.py"))


def build_and_run(command, library, model, folder):
    run(*command, *WARNINGS, library, "-lm", cwd=folder)
    run(folder / "a.out", model, cwd=folder, LD_LIBRARY_PATH=str(library.parent))


def test_the_cpp_program_still_builds_and_runs(prefix, library, scripted, tmp_path):
    command = CXX, "-std=c++20", f"-I{prefix}/include", RELEASE / "program.cc"
    build_and_run(command, library, scripted, tmp_path)


def test_the_c_program_runs_with_the_old_header_and_the_new_library(library, scripted, tmp_path):
    command = CC, "-std=c99", f"-I{RELEASE}/include", RELEASE / "program.c"
    build_and_run(command, library, scripted, tmp_path)
