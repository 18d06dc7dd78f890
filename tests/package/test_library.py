"""What is installed, and what the shared library exports."""

import ctypes
import re
from collections import Counter

from tools import CC, ROOT, WARNINGS, run

import trine

ERROR_TYPE = {f"{part} for trine::Error" for part in ("typeinfo", "typeinfo name", "vtable")}
FUNCTION = re.compile(r"(operator\(\)|operator[^(]+|~?\w+)\(")


def declared_functions(header):
    """The qualified name of each public function that has no body in the header."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*|^#[^\n]*", "", header.read_text(), flags=re.S | re.M)
    text = re.sub(r"\{\}(?=[,);])", "", text)  # Default arguments and members.
    text = re.sub(r"std::function<[^>]*>", "", text)
    scopes = []  # For each open brace: what it adds to a name, and whether it is public there.
    for statement, end in re.findall(r"([^{};]*)([{};])", text):
        if "private:" in statement:
            scopes[-1] = ("", False)
        if end == "{":
            named = re.search(r"(?:namespace|class|struct) (?:TRINE_API )?(\w+)[^(]*$", statement)
            scopes.append((f"{named[1]}::", True) if named else ("", 'extern "C"' in statement))
        elif end == "}":
            scopes.pop()
        elif all(public for _, public in scopes):
            function = FUNCTION.search(statement)
            if function and "= default" not in statement:
                yield "".join(name for name, _ in scopes) + function[1]


def test_exports_are_exactly_what_the_headers_declare(prefix, library):
    listing = run("nm", "--dynamic", "--defined-only", "--demangle", library)
    versioned = [line.split(maxsplit=2)[2].split("@@") for line in listing.splitlines()]
    versions = dict(pair for pair in versioned if len(pair) == 2)
    assert {name for name, *version in versioned if not version} == {*versions.values()}
    cxx = "TRINE_CXX_" + trine.__version__.rpartition(".")[0]
    assert versions == {name: "TRINE_C" if name.startswith("trine_") else cxx for name in versions}
    symbols = versions.keys()
    assert symbols >= ERROR_TYPE
    assert not [symbol for symbol in symbols if "detail::" in symbol]
    # Overloads count one by one.
    exported = Counter(re.sub(r"(\[abi:\w+\]|\((?!\)\()).*", "", s) for s in symbols - ERROR_TYPE)
    declared = Counter(f for header in prefix.rglob("*.h") for f in declared_functions(header))
    assert exported == declared


def test_only_the_library_is_installed(prefix):
    files = {path.name for path in prefix.rglob("*") if not path.is_dir()}
    assert files == {path.name for path in ROOT.glob("include/trine/*.h")} | {
        "libtrine.so",
        "libtrine.so.0",
        f"libtrine.so.{trine.__version__}",
        "trine.pc",
        "trineConfig.cmake",
        "trineConfig-release.cmake",
        "trineConfigVersion.cmake",
    }


def test_the_library_has_a_soname_and_needs_no_part_of_cuda(library):
    dynamic = run("readelf", "--dynamic", library)
    assert "[libtrine.so.0]" in dynamic
    assert not re.search(r"\[lib(cu|nv)", dynamic)


def test_dlclose_leaves_the_code_of_the_waiting_threads_loaded(library):
    assert "NODELETE" in run("readelf", "--dynamic", library)


def test_a_foreign_function_interface_can_load_it(library):
    loaded = ctypes.CDLL(library)
    loaded.trine_version.restype = loaded.trine_last_error.restype = ctypes.c_char_p
    assert loaded.trine_version().decode() == trine.__version__
    assert loaded.trine_context_check(None) == 1
    assert loaded.trine_last_error() == b"trine_context_check: context must not be null"


def test_the_c_header_is_c99_and_has_no_padding(prefix, tmp_path):
    source = tmp_path / "header.c"
    source.write_text("#include <trine/trine.h>\n")
    strict = ["-std=c99", "-Wpadded", "-Wstrict-prototypes", *WARNINGS]
    assert run(CC, *strict, f"-I{prefix}/include", "-fsyntax-only", source) == ""


def test_every_struct_and_constant_is_pinned():
    header = (ROOT / "include/trine/trine.h").read_text()
    pinned = set(re.findall(r"\w+", (ROOT / "tests/cpp/c_api/layout_test.cc").read_text()))
    assert set(re.findall(r"struct (\w+) \{", header)) <= pinned
    assert set(re.findall(r"(TRINE_\w+) = ", header)) <= pinned
