"""How each array library exports its arrays, names its stream and allocates.

The native module calls `framework_for` once for each type of array. A library is imported only
after one of its arrays has been passed in, so trine depends on none of them.
"""

import functools
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from trine import _core
from trine._ops.device import CPU
from trine._ops.routing import tracing_test

Array: TypeAlias = Any
"""Any array that supports DLPack, such as those of NumPy, PyTorch, CuPy and JAX."""

_DLPACK_ON_GPU = (2, 13)  # These are kDLCUDA and kDLCUDAManaged.
_DLPACK_DEFAULT_STREAM = 1


def is_scalar(value: object) -> bool:
    """Whether the native module treats the value as a number or a flag, and not as an array."""
    if isinstance(value, np.generic) and value.dtype.name == "bfloat16":
        return True
    return isinstance(value, Real | np.bool_)


def _numpy_dtype(name: str) -> Any:
    if name not in ("bfloat16", "float8_e4m3fn"):
        return name
    import ml_dtypes  # This is done late because it can take longer than importing trine.

    return getattr(ml_dtypes, name)


def _dlpack(array: Array, stream: int | None = None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # DLPack prescribes this retry for producers older than version 1.0.
        return array.__dlpack__(stream=stream)


class Framework:
    """A library known only through DLPack. Ops on its arrays wait, on the default stream."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.immutable = package == "jax.dlpack"
        self.export: Callable[[Array], object] | None = _dlpack
        self.has_c_exchange = False  # Whether DLPack's C interface may stand in for `export`.
        self.current_stream: Callable[[int], int | None] = lambda device: None
        self.mark_written: Callable[[tuple[Array, ...]], None] | None = None
        self.is_negated: Callable[[Array], bool] | None = None
        # For a library that runs on OpenMP threads, returns how many. CPU ops then borrow them.
        self.thread_count: Callable[[], int] | None = None
        # For a library that can trace calls and record gradients, these return whether it does now.
        self.is_tracing: Callable[[], object] | None = None
        self.is_grad_enabled: Callable[[], bool] | None = None

    def export_to(self, array: Array, stream: int) -> object:
        """Exports a DLPack capsule, and makes `stream` wait until the array's data is ready."""
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_ON_GPU
        return _dlpack(array, (stream or _DLPACK_DEFAULT_STREAM) if on_gpu else None)

    def empty(self, shape: list[int], dtype: str, device: int) -> Array:
        return _core.Buffer(shape, dtype, device)

    def adopt(self, buffer: _core.Buffer) -> Array:
        """Converts a result to the library's array type, if the library has `from_dlpack`."""
        from_dlpack = getattr(sys.modules.get(self.package), "from_dlpack", None)
        return buffer if from_dlpack is None else from_dlpack(buffer)


class _NumPy(Framework):
    def __init__(self) -> None:
        super().__init__("numpy")
        self.export = None  # The native module reads NumPy's array interface itself.

    def empty(self, shape: list[int], dtype: str, device: int) -> Array:
        return np.empty(shape, _numpy_dtype(dtype))


class _PyTorch(Framework):
    def __init__(self) -> None:
        import torch

        super().__init__("torch")
        self.torch = torch
        self.cpu = torch.device("cpu")
        # This is ten times faster than __dlpack__. It skips the synchronisation of streams, which
        # is not needed because our kernels run on PyTorch's current stream.
        self.export = torch.utils.dlpack.to_dlpack
        self.has_c_exchange = True
        if torch.cuda._is_compiled():
            self.current_stream = torch._C._cuda_getCurrentRawStream
        # Raising a tensor's version makes a backward pass that needs its old contents fail.
        self.mark_written = torch._C._increment_version
        # A view such as z.conj().imag is negated lazily, and DLPack would lose its sign.
        self.is_negated = torch.Tensor.is_neg
        self.thread_count = torch.get_num_threads
        self.is_tracing = tracing_test()
        self.is_grad_enabled = torch.is_grad_enabled

    def empty(self, shape: list[int], dtype: str, device: int) -> Array:
        place = self.cpu if device == CPU else device
        # PyTorch resolves the overload in two thirds of the time if `size` is a keyword.
        return self.torch.empty(size=shape, dtype=getattr(self.torch, dtype), device=place)


class _CuPy(Framework):
    def __init__(self) -> None:
        import cupy

        super().__init__("cupy")
        self.cupy = cupy
        self.export = functools.partial(_dlpack, stream=-1)  # -1 asks for no synchronisation.
        self.current_stream = lambda device: cupy.cuda.get_current_stream(device).ptr

    def empty(self, shape: list[int], dtype: str, device: int) -> Array:
        with self.cupy.cuda.Device(device):
            return self.cupy.empty(shape, _numpy_dtype(dtype))


_KNOWN: dict[str, Callable[[], Framework]] = {
    "numpy": _NumPy,
    "torch": _PyTorch,
    "cupy": _CuPy,
    "jax": lambda: Framework("jax.dlpack"),
    "jaxlib": lambda: Framework("jax.dlpack"),
}


@functools.cache
def _framework_of(package: str) -> Framework:
    return _KNOWN[package]() if package in _KNOWN else Framework(package)


def framework_for(array_type: type) -> Framework | None:
    """Returns the framework of a type of array, or None if the type is not an array."""
    if issubclass(array_type, np.ndarray | np.generic):
        return _framework_of("numpy")
    if not hasattr(array_type, "__dlpack__"):
        return None
    packages = [base.__module__.partition(".")[0] for base in array_type.__mro__]
    return _framework_of(next((name for name in packages if name in _KNOWN), packages[0]))
