// Reads the caller's indices before a kernel's PDL wait.
#pragma once

#include "core/views.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {

// Reads an index that the previous kernel may be writing. It bypasses L1, which could keep a stale
// value from an earlier read.
__device__ __forceinline__ int64_t fresh_index(const Indices& indices, int row, int column = 0) {
  const int64_t offset = row * indices.row_stride + column * indices.column_stride;
  return indices.wide ? ptx::load_fresh(static_cast<const int64_t*>(indices.data) + offset)
                      : ptx::load_fresh(static_cast<const int32_t*>(indices.data) + offset);
}

}  // namespace trine::cuda
