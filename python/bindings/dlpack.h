// Tensors to and from DLPack capsules and NumPy's array interface.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <utility>

#include "runtime/array.h"

namespace trine::python {

namespace nb = nanobind;

// As NumPy and PyTorch spell it, "float32" or "bfloat16".
const char* name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// A function of DLPack's C interface, which is several times faster than an export. It does not
// synchronise, nor say whether the array is read-only.
using DescribeArray = int (*)(void* array, void* tensor);
// Null if this type of array does not offer it.
DescribeArray describer_of(nb::handle type);

// These borrow from `capsule` or `array`. Errors name the op and the argument. DType has no bool,
// so a bool array is refused, or with `takes_bool` viewed as u8.
Tensor from_capsule(nb::handle capsule, const char* op, const char* name, bool takes_bool);
Tensor from_description(DescribeArray describe, nb::handle array, const char* op, const char* name,
                        bool takes_bool);
Tensor from_numpy(nb::handle array, const char* op, const char* name, bool takes_bool = false);

// `max_version` is the argument of __dlpack__. A capsule of DLPack 1.x says whether it is a copy.
nb::object to_capsule(const Array& array, nb::handle max_version, bool is_copy);

using DlpackDevice = std::pair<int, int>;  // Its type and its index.
DlpackDevice dlpack_device(Device device);
// Nothing unless it is the CPU or one of this machine's GPUs.
std::optional<Device> from_dlpack_device(DlpackDevice device);

}  // namespace trine::python
