#pragma once

#include "runtime/array.h"

namespace trine {

// The start of a buffer, as a dense tensor.
inline Tensor view_of(const Array& buffer, const Dims& shape) {
  return {buffer.view.data(), buffer.view.dtype(), shape, buffer.view.device()};
}

}  // namespace trine
