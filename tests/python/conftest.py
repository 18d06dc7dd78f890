import os

import pytest

import model_kinds
from trine import _core

# transformers' BitNet layers would otherwise compile themselves for every shape.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

NO_GPU = "skipped for lack of a GPU or of a CUDA build"


def pytest_report_teststatus(report):
    """Counts these skips apart in the last line, and prints nothing for each."""
    if report.skipped and NO_GPU in str(report.longrepr):
        return NO_GPU, "", "NO GPU"
    return None


@pytest.fixture(scope="session")
def gpu():
    if _core.cuda_device_count() == 0:
        pytest.skip(NO_GPU)
    return "cuda"


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session", params=model_kinds.NAMES)
def model_kind(gpu, request, tmp_path_factory):
    return model_kinds.write(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(params=["0", "1"], ids=["in-turn", "overlapped"])
def _overlap(request, monkeypatch):
    monkeypatch.setenv("TRINE_OVERLAP", request.param)


@pytest.fixture
def compiling(monkeypatch):
    """Lets torch.compile work, with nothing left over from another test."""
    import torch

    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    torch.compiler.reset()


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")
