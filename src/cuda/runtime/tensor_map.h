// Descriptions of matrices for Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace trine::cuda {

struct MapAxis {
  int64_t size;
  int box;                   // How much of it each copy takes.
  int64_t stride_bytes = 4;  // A multiple of 16, but for the first axis.
};

// Describes 32-bit words by columns, rows and planes. A box lands densely, in that order. Swizzled
// is how wgmma wants its right operand, and needs rows of 128 bytes.
CUtensorMap make_tensor_map(const void* data, const MapAxis (&axes)[3], bool swizzled);

}  // namespace trine::cuda
