// Merges the partial results of a sequence whose keys the decode kernel split among blocks.
//
// The last of those blocks to finish does so itself. But one block would take longer over a wide
// head's partial results than all of them took over its keys. So for wide heads a second kernel
// follows, with a block for each row.
#pragma once

#include "cuda/attention/decode_shares.cuh"
#include "cuda/attention/softmax.cuh"

namespace trine::cuda {

template <int kDim>
__device__ __forceinline__ float* partial_at(const AttentionArguments& arguments,
                                             const Parts& parts, int part) {
  return arguments.partials + parts.slot(arguments, part) * (kDecodeRows * partial_floats(kDim));
}

// Reads a partial result. It bypasses L1, which is not coherent with the writes of other blocks.
template <int kDim>
__device__ __forceinline__ SoftmaxState read_partial(const float* part, int row, int channel) {
  const float* from = part + row * partial_floats(kDim);
  const float2 totals = __ldcg(reinterpret_cast<const float2*>(from + kDim));
  return {__ldcg(reinterpret_cast<const float4*>(from + channel)), totals.x, totals.y};
}

template <int kDim>
__device__ __forceinline__ SoftmaxState merge_parts(const AttentionArguments& arguments,
                                                    const Parts& parts, int row, int channel) {
  constexpr int kBatch = 16;  // Loads in flight.
  const auto slot = [&](int part) { return partial_at<kDim>(arguments, parts, part); };
  SoftmaxState state = read_partial<kDim>(slot(parts.folded - 1), row, channel);
  const float* next = slot(parts.folded);
  const int step = static_cast<int>(slot(parts.folded + 1) - next);
  for (int left = parts.count - parts.folded; left > 0; left -= kBatch) {
    SoftmaxState others[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next += step) {
      others[i] = {.max = -INFINITY};
      if (i < left) others[i] = read_partial<kDim>(next, row, channel);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) state.merge(others[i]);
  }
  return state;
}

// What the first block of a split sequence leaves for the second kernel. A block is the first for
// at most one such sequence. Any other block leaves a tile with no rows.
struct PendingMerge {
  static __device__ PendingMerge& of_block(const AttentionArguments& arguments) {
    return reinterpret_cast<PendingMerge*>(arguments.pending_merges)[blockIdx.x];
  }

  Tile tile;
  Parts parts;
};
static_assert(sizeof(PendingMerge) <= kPendingMergeBytes);

inline constexpr int kWideMergeThreads = kMaxValueDim / 4;

// The grid is the decode kernel's blocks by the rows of a tile. Without the launch bound of 1,
// ptxas saves registers by waiting for each load in turn.
template <int kDim>
__global__ void __launch_bounds__(kWideMergeThreads, 1)
    merge_pending(const __grid_constant__ AttentionArguments arguments) {
  ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  const PendingMerge& pending = PendingMerge::of_block(arguments);
  const int row = blockIdx.y;
  const int channel = 4 * threadIdx.x;
  if (row >= pending.tile.rows || channel >= arguments.params.value_dim) return;
  const Tile tile = pending.tile;
  const Parts parts = pending.parts;
  write_result(arguments, tile, row, tile.offset(arguments, arguments.params.out, row), channel,
               merge_parts<kDim>(arguments, parts, row, channel));
}

}  // namespace trine::cuda
