// Tensor maps: the descriptors through which Hopper's TMA reads tensors in global memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace trine::cuda {

struct MapAxis {
  int64_t size;
  int box;                   // The extent of one copy along this axis.
  int64_t stride_bytes = 4;  // A multiple of 16. It is ignored for the innermost axis.
};

// Describes a tensor of 32-bit words with up to five axes, innermost first. Each copy writes its
// box to shared memory densely, with the axes in that order. `swizzled` selects the 128-byte
// swizzle that wgmma expects of its operands, and needs a box with rows of 128 bytes.
CUtensorMap make_tensor_map(const void* data, std::initializer_list<MapAxis> axes, bool swizzled);

}  // namespace trine::cuda
