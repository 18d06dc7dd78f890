// Descriptions of matrices for Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace trine::cuda {

struct MapAxis {
  int64_t size;
  int box;                   // How much of it each copy takes.
  int64_t stride_bytes = 4;  // A multiple of 16, but for the first axis.
};

// Describes 32-bit words by up to five axes, innermost first. A box lands densely, in that order.
// Swizzled is how wgmma wants its right operand, and needs rows of 128 bytes.
CUtensorMap make_tensor_map(const void* data, std::initializer_list<MapAxis> axes, bool swizzled);

}  // namespace trine::cuda
