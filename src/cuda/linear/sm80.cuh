// The tiled GEMM of packed weights on mma. It computes the transposed output, so that the weights
// take the 16-wide M side of the instruction and the tokens take the 8-wide N side.
//
// A block computes one tile, and its four warps divide the weight rows. Both operands reach shared
// memory through a multi-stage cp.async pipeline. Each pipeline stage holds one chunk (layout.h) of
// the packed weights, followed by the same chunk of the swizzled activations.
#pragma once

#include "cuda/linear/warp_product.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda::sm80 {

constexpr int kLinearThreads = 128;

template <class Traits>
constexpr int kStageBytes = Traits::kWeightBytes + Traits::kActivationBytes;
template <class Traits>
constexpr int kStages = kStageBytes<Traits> <= 8 << 10    ? 6
                        : kStageBytes<Traits> <= 32 << 10 ? 3
                                                          : 2;

template <class Traits>
constexpr int kSharedBytes = kStages<Traits> * kStageBytes<Traits>;

template <class Traits>
__device__ __forceinline__ void copy_chunk(const LinearArguments& arguments, int warp_row,
                                           int token, int chunk, uint32_t stage) {
  const WeightPanels& weight = arguments.params.weight;
  const int lane = threadIdx.x % 32;
  const uint8_t* panels = weight.data + warp_row / kPanelRows * weight.panel_bytes() +
                          int64_t{chunk} * chunk_bytes(Traits::kBits) + lane * 16;
#pragma unroll
  for (int i = 0; i < Traits::kPanels * chunk_planes(Traits::kBits); ++i) {
    const int p = i % Traits::kPanels;
    const int plane = i / Traits::kPanels;
    ptx::copy_async(stage + plane * Traits::kPlaneStride +
                        (threadIdx.x / 32 * Traits::kPanels + p) * kPlaneBytes + lane * 16,
                    panels + p * weight.panel_bytes() + plane * kPlaneBytes,
                    warp_row < weight.padded_rows);
  }
  const unsigned piece = threadIdx.x % 8;
#pragma unroll 4
  for (int i = 0; i < Traits::kBoxes * Traits::kTokens / 16; ++i) {
    const int box = i % Traits::kBoxes;
    const unsigned row = i / Traits::kBoxes * 16 + threadIdx.x / 8;
    const int64_t byte = (int64_t{chunk} * Traits::kBoxes + box) * kBoxBytes + piece * 16;
    ptx::copy_async(stage + Traits::kWeightBytes + (box * Traits::kTokens + row) * kBoxBytes +
                        (piece ^ row % 8) * 16,
                    arguments.activations + (token + row) * arguments.row_stride + byte,
                    token + row < arguments.params.x.count && byte < arguments.row_bytes);
  }
}

// Computes the tile that starts at this weight row and this token.
template <class Traits>
__device__ __forceinline__ void compute_tile(const LinearArguments& arguments, int row, int token) {
  static_assert(kSharedBytes<Traits> + kStaticSharedBytes <= kSm80SharedBytes);
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ int64_t out_offsets[Traits::kTokens];
  const PackedLinearParams& params = arguments.params;
  const int warp_row = row + threadIdx.x / 32 * Traits::kPanels * kPanelRows;
  if (threadIdx.x < Traits::kTokens)
    out_offsets[threadIdx.x] = params.out.offset(token + threadIdx.x);
  const auto stage = [&](int chunk) {
    return shared + chunk % kStages<Traits> * kStageBytes<Traits>;
  };
  const auto fetch = [&](int chunk) {
    if (chunk < arguments.chunks) {
      copy_chunk<Traits>(arguments, warp_row, token, chunk, ptx::shared_address(stage(chunk)));
    }
    ptx::commit_copies();
  };
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int chunk = 0; chunk < kStages<Traits> - 1; ++chunk) fetch(chunk);

  WarpSums<Traits> sums(arguments);
  // A warp past the last row has only zero codes, and may read any scales.
  const int first_panel = warp_row < params.weight.padded_rows ? warp_row / kPanelRows : 0;
  for (int chunk = 0; chunk < arguments.chunks; ++chunk) {
    ptx::wait_copies<kStages<Traits> - 2>();
    __syncthreads();
    fetch(chunk + kStages<Traits> - 1);
    const auto entry_of = [&](int panel, int slice) {
      return params.weight.entry(first_panel + panel,
                                 min(group_of<Traits>(arguments, chunk * kChunkSlices + slice),
                                     static_cast<int>(params.weight.groups) - 1));
    };
    sums.start_chunk(arguments, chunk, chunk + 1 == arguments.chunks);
    // If this were unrolled, both halves would be unpacked at once and the accumulators would
    // spill.
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      multiply_tile_half(arguments, stage(chunk) + threadIdx.x / 32 * Traits::kPanels * kPlaneBytes,
                         stage(chunk) + Traits::kWeightBytes, half, entry_of, sums);
    }
  }
  WarpOutput<Traits>(params, warp_row, token)
      .store(
          params, sums, [&](int i) { return out_offsets[i]; },
          [&](int i) { return arguments.units[token + i]; });
}

}  // namespace trine::cuda::sm80
