"""The C and C++ package, as a user meets it: installed from a build, and outside the checkout."""

import sys
from pathlib import Path

import pytest
from tools import ROOT, run

sys.path.append(str(ROOT / "tests/python"))  # For checkpoints.py.


def pytest_addoption(parser):
    parser.addoption("--build", default=ROOT / "build/cpu", help="a build that has libtrine.so")
    parser.addoption("--full", action="store_true", help="also run the slow tests")


@pytest.fixture(scope="session")
def prefix(request, tmp_path_factory):
    """Moved after installing, so every test also shows that the tree is relocatable."""
    folder = tmp_path_factory.mktemp("install")
    build = Path(request.config.getoption("--build")).resolve()
    run("cmake", "--install", build, "--component", "library", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def library(prefix):
    (path,) = prefix.rglob("libtrine.so")
    return path


@pytest.fixture
def full(request):
    if not request.config.getoption("--full"):
        pytest.skip("slow: ./dev test --full")
