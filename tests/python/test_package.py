"""What the package shows, and what importing it loads."""

import ast
import graphlib
import importlib.util
import inspect
import operator
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trine
import trine.torch
import trine.transformers
from trine._ops.fuse import FusedFunction
from trine._ops.traced import Traced


def public_names():
    modules = trine, trine.torch, trine.transformers
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    # Users meet the last two as what `fuse` returns and what its function is given.
    for value in (*exported, FusedFunction, Traced):
        yield pytest.param(value, id=value.__name__)
        if inspect.isclass(value):
            own = [base for base in value.__mro__ if base.__module__.startswith("trine")]
            fields = getattr(value, "__dataclass_fields__", {})  # A default has no docstring.
            for name in sorted({name for base in own for name in vars(base)} - fields.keys()):
                if not name.startswith("_"):
                    yield pytest.param(getattr(value, name), id=f"{value.__name__}.{name}")


@pytest.mark.parametrize("value", list(public_names()))
def test_every_public_name_has_a_docstring(value):
    assert inspect.getdoc(value)


@pytest.mark.parametrize("module", [trine, trine.torch, trine.transformers])
def test_no_other_name_looks_public(module):
    names = {name for name in dir(module) if not name.startswith("_")}
    assert names - {"serve", "torch", "transformers"} == {*module.__all__}


@pytest.mark.parametrize(
    "name",
    [
        "attention",
        "cache_write",
        "embedding",
        "grouped_linear",
        "linear",
        "merge_attention",
        "paged_attention",
        "rms_norm",
        "rope",
        "sample",
        "ternary_linear",
    ],
)
def test_an_op_states_its_shapes(name):
    assert "`[" in getattr(trine, name).__doc__


@pytest.mark.parametrize("name", trine.__all__)
def test_a_public_name_is_pickled_as_that_name(name):
    value = getattr(trine, name)
    assert pickle.dumps(value, 0).startswith(f"ctrine\n{name}\n".encode())
    assert pickle.loads(pickle.dumps(value)) is value


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_pickled_weight_names_no_private_module(device, protocol):
    weight = trine.TernaryWeight.from_trits(np.eye(4, dtype=np.int8), 0.5).to(device)
    stored = pickle.dumps(weight, protocol)
    assert not re.search(rb"trine[.\w]*\._", stored)
    opened = pickle.loads(stored)
    assert opened.device == weight.device
    np.testing.assert_array_equal(opened.trits() * opened.scale(), np.eye(4) / 2)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_attention", "attention"),
        ("_device", "check"),
        ("_fuse", "add"),
        ("_model", "Model"),
        ("_request", "Completion"),
        ("_ternary", "TernaryWeight.to"),
        ("_traced", "exp"),
    ],
)
def test_the_private_names_in_pickles_of_the_first_release_are_found(module, name):
    stored = b"\x80\x04" + f"ctrine.{module}\n{name}\n.".encode()
    assert pickle.loads(stored) is operator.attrgetter(name)(trine)


def test_importing_loads_no_heavy_package():
    script = "import sys; old = {*sys.modules}; import trine; print(*{*sys.modules} - old)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert {name for name in packages if name[0] != "_"} == {"numpy", "trine"}


def import_graph():
    """From each module to the package's modules that it imports, inside functions too."""
    root = Path(trine.__file__).parent
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths} | {"trine._core": set()}
    for name, path in paths.items():
        module, package = name.removesuffix(".__init__"), name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                targets = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                members = [f"{base}.{alias.name}" for alias in node.names]
                targets = [member if member in graph else base for member in members]
            else:
                continue
            for target in graph.keys() & targets:
                graph[module].add(target)
                # Importing a module of another subpackage runs that one's __init__.py first.
                parent = target.rpartition(".")[0]
                if parent and not name.startswith(f"{parent}."):
                    graph[module].add(parent)
    return graph


def test_imports_point_one_way_but_for_the_route_to_pytorch():
    graph = import_graph()
    route = graph.pop("trine._ops.routing")
    assert route == {"trine.torch", "trine.torch._ops"}
    graphlib.TopologicalSorter(graph).prepare()  # It raises if there is a cycle.
    importers = {name for name in graph if "trine.torch" in graph[name]}
    assert all(name.startswith("trine.transformers.") for name in importers)


def test_starting_nvrtc_leaves_the_signal_handlers_as_they_were():
    if not os.path.isfile(trine._core.describe_libraries().get("nvrtc", "")):
        pytest.skip("no NVRTC, or a build without CUDA")
    # Python asks that a signal interrupt a system call, and a flag says so.
    program = """
import ctypes, signal, trine
def flags():
    action = (ctypes.c_int * 64)()
    ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
    return action[0], action[1], action[34]  # glibc's handler and flags
signal.signal(signal.SIGINT, signal.default_int_handler)
before = flags()
trine._core.describe_libraries()
assert flags() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
