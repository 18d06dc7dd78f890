// Tensors to and from DLPack capsules and NumPy's array interface.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "runtime/array.h"

namespace trine::python {

namespace nb = nanobind;

// As NumPy and PyTorch spell it, "float32" or "bfloat16".
const char* name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// These borrow from `capsule` or `array`. Errors name the op and the argument.
Tensor from_capsule(nb::handle capsule, const char* op, const char* name);
Tensor from_numpy(nb::handle array, const char* op, const char* name);

nb::object to_capsule(const Array& array);
// DLPack's (type, index).
nb::tuple dlpack_device(Device device);

}  // namespace trine::python
