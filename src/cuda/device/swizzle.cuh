// Rows of shared memory as 16-byte pieces with an XOR swizzle, on which ldmatrix has no bank
// conflicts.
#pragma once

#include <cstdint>

namespace trine::cuda {

template <int kRowBytes>
__device__ __forceinline__ uint32_t swizzled(unsigned row, unsigned piece) {
  return row * kRowBytes + ((piece ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) << 4);
}

// Advances a swizzled address along its row by 2 * `pairs` pieces. `start` must be the address of
// piece 0 or 1, in a buffer that is aligned to 128 bytes.
__device__ __forceinline__ uint32_t advance(uint32_t start, unsigned pairs) {
  return (start ^ (pairs % 4 << 5)) + pairs / 4 * 128;
}

}  // namespace trine::cuda
