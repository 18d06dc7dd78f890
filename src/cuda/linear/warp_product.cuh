// One warp's ternary matrix product on mma, with both operands in shared memory. The activations
// have TMA's 128-byte swizzle: 16-byte piece p of token r is stored at position p ^ (r % 8).
#pragma once

#include "cuda/linear/sums.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda {

// Accumulates the product of half a chunk (64 columns). `weights` starts at the warp's first panel.
template <class Traits>
__device__ __forceinline__ void multiply_half(const std::byte* weights,
                                              const std::byte* activations, int half,
                                              WarpSums<Traits>& sums) {
  constexpr Operand kOperand = Traits::kOperand;
  constexpr int kTerms = terms_of(kOperand);
  const unsigned lane = threadIdx.x % 32;
  const uint2* packed = reinterpret_cast<const uint2*>(weights) + lane * 2 + half;
  uint2 words[Traits::kPanels];
#pragma unroll
  for (int p = 0; p < Traits::kPanels; ++p) words[p] = packed[p * 64];
#pragma unroll
  for (int within = 0; within < kHalfSteps<kOperand>; within += 2) {
    const int step = half * kHalfSteps<kOperand> + within;
    uint32_t a[2][Traits::kPanels][4];
#pragma unroll
    for (int i = 0; i < 2 * Traits::kPanels; ++i) {
      unpack_step<kOperand>({words[i / 2].x, words[i / 2].y}, within + i % 2, a[i % 2][i / 2]);
    }
    const uint32_t tokens = ptx::shared_address(activations) + lane % 8 * kBoxBytes +
                            ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16;
#pragma unroll
    for (int i = 0; i < kTerms * Traits::kTokens / 8; ++i) {
      uint32_t b[4];
      ptx::load_matrices(b, tokens + (step / 4 * kTerms * Traits::kTokens + 8 * i) * kBoxBytes);
#pragma unroll
      for (int j = 0; j < 2 * Traits::kPanels; ++j) {
        const int k = j / Traits::kPanels;
        const int p = j % Traits::kPanels;
        ptx::mma<ElementOf<kOperand>>(sums.sums[p] + i % (Traits::kTokens / 8) * 4, a[k][p],
                                      b[2 * k], b[2 * k + 1]);
      }
    }
  }
}

}  // namespace trine::cuda
