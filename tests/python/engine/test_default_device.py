"""The default device, with a stand-in for NVIDIA's driver that the CUDA runtime cannot use."""

import json
import os
import subprocess
import sys

import pytest

import checkpoints
from trine import _core

DRIVER = """
extern "C" int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
extern "C" int cuInit(unsigned) { return STATUS; }
"""
LOADER = """
import json, sys, warnings
import trine

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    device = trine.Model.load(sys.argv[1])._info["device"]
try:
    trine.Model.load(sys.argv[1], device="cuda")
except RuntimeError as error:
    shown = [str(warning.message) for warning in caught]
    print(json.dumps([device, shown, str(error), trine._core.describe_gpus()]))
"""
NO_DEVICE, MISMATCH = 100, 803  # Of CUresult.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_dense(tmp_path_factory.mktemp("tiny"), hidden_size=16)


@pytest.mark.skipif(not _core.describe_libraries(), reason="needs a CUDA build")
@pytest.mark.parametrize(
    ("version", "status", "cause", "warns"),
    [
        (11040, 0, "the NVIDIA driver is too old: it supports CUDA 11.4", True),
        (11040, NO_DEVICE, "the NVIDIA driver finds no GPU", False),
        (13000, NO_DEVICE, "the NVIDIA driver finds no GPU", False),
        (13000, MISMATCH, "the NVIDIA driver cannot list the GPUs: system has unsupported", True),
    ],
)
def test_a_driver_that_offers_no_gpu(version, status, cause, warns, folder, tmp_path):
    compiler = ["c++", "-shared", "-fPIC", f"-DVERSION={version}", f"-DSTATUS={status}", "-xc++"]
    subprocess.run(
        [*compiler, "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True
    )
    libraries = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}"
    output = subprocess.check_output(
        [sys.executable, "-c", LOADER, folder], env=os.environ | {"LD_LIBRARY_PATH": libraries}
    )
    device, shown, error, (description,) = json.loads(output)
    assert "cuda:" not in device
    assert [f"running on the CPU, because {cause}" in line for line in shown] == [True] * warns
    assert error.startswith(f"cannot use cuda:0: {cause}")
    assert cause in description


def test_a_gpu_is_the_default_where_there_is_one(gpu):
    assert _core.default_device() == (0, "")
    assert _core.describe_gpus()[0] == _core.describe(0)
