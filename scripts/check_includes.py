"""Checks that includes point one way, and that each library stays in the layer that wraps it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder may include besides the public headers, by how the name starts.
ALLOWED = {
    "include/trine": (),
    "src/core": ("core/",),
    "src/runtime": ("runtime/", "core/"),
    "src/quant": ("quant/", "runtime/", "core/"),
    "src/expr": ("expr/", "core/"),
    "src/cpu": ("cpu/", "quant/", "runtime/", "core/", "hwy/", "immintrin.h", "arm_neon.h"),
    "src/cuda": ("cuda", "quant/", "runtime/", "core/", "cub", "nvrtc.h"),
    "src/ops": ("ops/", "expr/", "quant/", "runtime/", "core/"),
    "src/io": ("io/", "quant/", "runtime/array.h", "core/", "nlohmann/"),
    "src/models": ("models/", "io/", "ops/", "quant/", "runtime/", "core/"),
    "src/engine": ("engine/", "models/", "io/tensor_source.h", "ops/", "runtime/", "core/"),
    "src/c_api": ("c_api/", "ops/", "expr/", "runtime/", "core/"),
    "python/bindings": (
        *("engine/", "models/", "io/", "ops/", "expr/", "runtime/", "core/"),
        "nanobind/",
    ),
}
GUARDED = tuple({start for starts in ALLOWED.values() for start in starts})
# The way to a back end, which only ops take.
BACKEND_USERS = ("src/runtime", "src/cpu", "src/cuda", "src/ops")
INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)


def faults(root: Path) -> Iterator[str]:
    for folder in (root / "src").iterdir():
        if folder.is_dir() and f"src/{folder.name}" not in ALLOWED:
            yield f"src/{folder.name} has no place among the layers"
    for folder, allowed in ALLOWED.items():
        for file in sorted((root / folder).rglob("*.*")):
            for name in INCLUDE.findall(file.read_text(encoding="utf-8")):
                upward = ".." in name or (name.startswith(GUARDED) and not name.startswith(allowed))
                if upward or (name == "runtime/backend.h" and folder not in BACKEND_USERS):
                    yield f"{file.relative_to(root)} must not include {name}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[1])) or None)
