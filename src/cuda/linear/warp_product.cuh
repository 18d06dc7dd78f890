// One warp's product of packed weights and activations on mma. The GEMV, the sm_80 GEMM and
// Hopper's narrow tiles all use it.
#pragma once

#include "cuda/linear/sums.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda {

// Whether stepwise trits must be promoted after each half of a chunk. Once a chunk is enough if
// both halves are in the same scale group, except for f32.
template <class Traits>
__device__ __forceinline__ bool has_halves_apart(const WarpSums<Traits>& sums) {
  return Traits::kStepwise &&
         (Traits::kOperand == Operand::kSplitF32 || sums.group_mask < kChunkSlices - 1);
}

// Multiplies two steps of stepwise integer weights. A group may end after any slice, so an int8
// step is multiplied as two, each with zeros in place of the other.
template <class Traits, int kBlocks, class EntryOf>
__device__ __forceinline__ void multiply_slices(const LinearArguments& arguments,
                                                const uint32_t (&a)[2][Traits::kPanels][4],
                                                const uint32_t (&b)[kBlocks][4], int first_slice,
                                                EntryOf entry_of, WarpSums<Traits>& sums) {
  using Element = ElementOf<Traits::kOperand>;
  constexpr bool kIsInt8 = Traits::kOperand == Operand::kInt8;
  constexpr uint32_t kOne = kOnes<Traits::kOperand>;
  const WeightPanels& weight = arguments.params.weight;
#pragma unroll
  for (int slice = 0; slice < (kIsInt8 ? 4 : 2); ++slice) {
    const auto add = [&](auto* to, const uint32_t (&left)[4]) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        ptx::mma<Element>(to + i % (Traits::kTokens / 8) * 4, left,
                          b[i][kIsInt8 ? slice : 2 * slice % 4],
                          kIsInt8 ? 0 : b[i][(2 * slice + 1) % 4]);
      }
    };
#pragma unroll
    for (int p = 0; p < Traits::kPanels; ++p) {
      if constexpr (kIsInt8) {
        add(sums.sums[p],
            {a[slice / 2][p][slice % 2 * 2], a[slice / 2][p][slice % 2 * 2 + 1], 0, 0});
      } else {
        add(sums.sums[p], a[slice][p]);
      }
    }
    if (weight.has_offsets) add(sums.inputs, {kOne, kOne, kOne, kOne});
    if (!sums.promotes_after(first_slice + slice)) continue;
    sums.promote(weight, first_slice + slice, entry_of);
    sums.clear_sums();
  }
}

// Accumulates the product of half a chunk (64 columns). load_tokens(b, step, i) loads the B
// fragments of two steps of the chunk, for block i of eight tokens; further blocks are further
// terms of an f32.
template <class Traits, class LoadTokens, class EntryOf>
__device__ __forceinline__ void multiply_half(
    const LinearArguments& arguments, const HalfChunk<Traits::kBits> (&codes)[Traits::kPanels],
    int half, LoadTokens load_tokens, EntryOf entry_of, WarpSums<Traits>& sums) {
  constexpr int kSteps = kHalfSteps<Traits::kOperand>;
  constexpr int kBlocks = Traits::kTerms * Traits::kTokens / 8;
#pragma unroll
  for (int step = 0; step < kSteps; step += 2) {
    uint32_t a[2][Traits::kPanels][4];
    sums.unpack(arguments, codes, half, step, entry_of, a[0]);
    sums.unpack(arguments, codes, half, step + 1, entry_of, a[1]);
    if constexpr (Traits::kStepwise && Traits::kBits > 2) {
      uint32_t b[kBlocks][4];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) load_tokens(b[i], half * kSteps + step, i);
      multiply_slices(arguments, a, b, 4 * half + step, entry_of, sums);
    } else {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        uint32_t b[4];
        load_tokens(b, half * kSteps + step, i);
#pragma unroll
        for (int j = 0; j < 2 * Traits::kPanels; ++j) {
          const int k = j / Traits::kPanels;
          const int p = j % Traits::kPanels;
          ptx::mma<ElementOf<Traits::kOperand>>(sums.sums[p] + i % (Traits::kTokens / 8) * 4,
                                                a[k][p], b[2 * k], b[2 * k + 1]);
        }
      }
    }
  }
  if constexpr (Traits::kStepwise && Traits::kBits == 2) {
    if (has_halves_apart(sums)) {
      sums.promote(arguments.params.weight, 4 * half, entry_of);
      sums.clear_sums();
    } else if (half == 1) {
      sums.promote(arguments.params.weight, 0, entry_of);
      sums.clear_sums();
    }
  }
}

// The same for a tile's chunk in shared memory. `weights` starts at the warp's first panel. The
// activations have TMA's 128-byte swizzle: 16-byte piece p of token r is stored at position p ^ (r
// % 8).
template <class Traits, class EntryOf>
__device__ __forceinline__ void multiply_tile_half(const LinearArguments& arguments,
                                                   const std::byte* weights,
                                                   const std::byte* activations, int half,
                                                   EntryOf entry_of, WarpSums<Traits>& sums) {
  HalfChunk<Traits::kBits> codes[Traits::kPanels];
#pragma unroll
  for (int p = 0; p < Traits::kPanels; ++p) {
    codes[p] =
        HalfChunk<Traits::kBits>::load(weights + p * kPlaneBytes, Traits::kPlaneStride, half);
  }
  const unsigned lane = threadIdx.x % 32;
  const auto load_tokens = [&](uint32_t (&b)[4], int step, int i) {
    const uint32_t tokens = ptx::shared_address(activations) + lane % 8 * kBoxBytes +
                            ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16;
    ptx::load_matrices(b,
                       tokens + (step / 4 * Traits::kTerms * Traits::kTokens + 8 * i) * kBoxBytes);
  };
  multiply_half(arguments, codes, half, load_tokens, entry_of, sums);
}

}  // namespace trine::cuda
