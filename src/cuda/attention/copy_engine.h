// Which attention tensors Hopper's TMA can read.
#pragma once

#include "core/views.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

// Whether a TMA tensor map can describe a view. Strides must be positive, except along an axis of
// size 1.
inline bool suits_copy_engine(const Heads& view, int64_t outer, int64_t tokens, int64_t heads) {
  const auto suits = [](int64_t size, int64_t stride) {
    return size == 1 ||
           (size > 0 && size <= INT32_MAX && stride > 0 && stride < kMapStrideLimit / 2);
  };
  return suits(outer, view.outer_stride) && suits(tokens, view.token_stride) &&
         suits(heads, view.head_stride);
}

}  // namespace trine::cuda
