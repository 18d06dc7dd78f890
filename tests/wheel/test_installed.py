"""What `./dev wheel` left in dist/, and the repository itself, as a new user installs them.

Each goes into a new environment, so these tests need the network.
"""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNTIME = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux).*")


def run(*command, cwd="/", **environment):
    hidden = ("PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME")
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(*patterns):
    return set(run("git", "ls-files", *patterns, cwd=ROOT).splitlines())


def install(folder, requirement, **environment):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", requirement, **environment)
    return folder


def assert_generates(venv):
    question = "What is the capital of France?"
    assert "Paris" in run(venv / "bin/trine", "generate", MODEL, question, "--max-tokens=12")


def info(*python, **environment):
    lines = run(*python, "-m", "trine", "info", **environment).splitlines()
    return dict(line.split(maxsplit=1) for line in lines)


@pytest.fixture(scope="module")
def wheel():
    (path,) = ROOT.glob("dist/trine-*.whl")
    return path


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("venv"), wheel)


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    assert wheel.stat().st_size <= 30e6
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    assert {"LICENSE", "NOTICE"} <= {Path(name).name for name in names if ".dist-info/" in name}
    native = re.compile(r"trine/(_core\..*\.so|libhwy\.so\.\d+)|.*\.dist-info/.*")
    sources = {f"python/{name}" for name in names if not native.fullmatch(name)}
    assert sources == tracked("python/trine")


def test_the_sdist_holds_the_repository():
    (path,) = ROOT.glob("dist/trine-*.tar.gz")
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == tracked() | {"PKG-INFO"}


def test_the_module_needs_only_the_wheel_and_the_runtime(venv):
    (module,) = venv.glob("lib/*/site-packages/trine/_core*.so")
    dynamic = run("readelf", "--dynamic", module)
    (run_path,) = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic)
    assert all(folder.startswith("$ORIGIN") for folder in run_path.split(":"))
    for name in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
        if not RUNTIME.fullmatch(name):
            assert f"{name} => {module.parent}/{name}" in run("ldd", module)


def test_the_wheel_generates(venv):
    assert_generates(venv)


def test_a_type_checker_sees_the_types(venv, tmp_path):
    (tmp_path / "user.py").write_text(
        "import trine\n"
        "w = trine.TernaryWeight.quantize(...)\n"
        "rows: int = w.shape[0]\n"
        "text: str | None = trine.Model.load('m').generate(['Hi'])[0].text\n"
        # In strict mode an ignore that hides nothing is itself an error.
        "trine.ternary_linear(..., w, activations='int4')  # type: ignore[arg-type]\n"
        "size: str = w.nbytes  # type: ignore[assignment]\n"
    )
    options = "--strict", f"--python-executable={venv}/bin/python"
    assert "Success" in run(sys.executable, "-m", "mypy", *options, "user.py", cwd=tmp_path)


def test_nvidia_libraries_come_from_wheels_or_cuda_home(venv, wheel, tmp_path):
    python = venv / "bin/python"
    if not (nvrtc := info(python).get("nvrtc")):
        pytest.skip("a wheel without CUDA")
    # The loader then knows of no toolkit.
    loader = re.search(r"interpreter: (.*)\]", run("readelf", "--segments", python))[1]
    blind = loader, "--inhibit-cache", python

    extra = "cuda12" if ".so.12" in nvrtc else "cuda"
    run(venv / "bin/pip", "install", f"{wheel}[{extra}]")
    (nvidia,) = venv.glob("lib/*/site-packages/nvidia")
    found = info(*blind)
    assert all(Path(found[name]).is_relative_to(nvidia) for name in ("nvrtc", "cublaslt"))

    (tmp_path / "lib64").mkdir()
    for library in list(nvidia.glob("*/lib/lib*")):
        library.rename(tmp_path / "lib64" / library.name)
    found = info(*blind, CUDA_HOME=str(tmp_path))
    assert all(Path(found[name]).is_relative_to(tmp_path) for name in ("nvrtc", "cublaslt"))


def test_pip_builds_from_git(tmp_path):
    assert_generates(install(tmp_path, f"git+file://{ROOT}", TRINE_CUDA="OFF"))
