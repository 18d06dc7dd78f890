"""__dlpack__ of the results that trine gives to a library which it knows only through DLPack."""

import ctypes

import numpy as np
import pytest

import torch
from trine import _core

CPU, CUDA, ROCM = (1, 0), (2, 0), (10, 0)
PLACES = {"cpu": CPU, "cuda": CUDA}
VALUES = [[1, 2, 3], [4, 5, 6]]


def filled(device):
    buffer = _core.Buffer([2, 3], "float32", -1 if device == "cpu" else 0)
    assert torch.from_dlpack(buffer).copy_(torch.tensor(VALUES)).tolist() == VALUES
    return buffer


def is_marked_as_copy(capsule):
    header = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(header + 24).value == 2


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("names_device", [False, True])
def test_on_its_own_device_it_is_copied_only_on_request(device, names_device, copy):
    buffer = filled(device)
    dl_device = PLACES[device] if names_device else None
    capsule = buffer.__dlpack__(max_version=(1, 0), dl_device=dl_device, copy=copy)
    assert is_marked_as_copy(capsule) == bool(copy)
    imported = torch.from_dlpack(capsule)
    assert (imported.device.type, imported.tolist()) == (device, VALUES)
    assert (imported.data_ptr() != torch.from_dlpack(buffer).data_ptr()) == bool(copy)


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_another_device_gets_a_copy(gpu, source, target):
    capsule = filled(source).__dlpack__(max_version=(1, 0), dl_device=PLACES[target])
    assert is_marked_as_copy(capsule)
    imported = torch.from_dlpack(capsule)
    assert (imported.device.type, imported.tolist()) == (target, VALUES)
    with pytest.raises(BufferError, match=f"copy=False.* to reach {target}"):
        filled(source).__dlpack__(dl_device=PLACES[target], copy=False)


def test_numpy_can_ask_for_the_cpu(device):
    assert np.from_dlpack(filled(device), device="cpu").tolist() == VALUES


@pytest.mark.parametrize("dl_device", [ROCM, (1, 1), (2, -1), (2, 99)])
def test_a_device_out_of_reach_is_refused(dl_device):
    with pytest.raises(BufferError, match=rf"dl_device must be.*got \({dl_device[0]}, "):
        filled("cpu").__dlpack__(dl_device=dl_device)


@pytest.mark.parametrize("max_version", [None, (0, 8)])
def test_an_old_consumer_gets_an_unversioned_capsule(max_version):
    capsule = filled("cpu").__dlpack__(max_version=max_version, copy=True)
    assert '"dltensor"' in repr(capsule)
    assert torch.from_dlpack(capsule).tolist() == VALUES
