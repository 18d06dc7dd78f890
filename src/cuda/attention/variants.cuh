// Tree masks and ALiBi. Both depend on how far a key lies before the query's own, so a kernel reads
// one word for each row of its tile, and applies it to each block of scores.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {

// A call has a tree or ALiBi, and never both.
union RowVariant {
  uint64_t hidden;  // Bit d is set if the key d places back belongs to another branch.
  float slope;      // Times slope_scale.
};

// Each lane climbs from its query to the root. A bad tree poisons the tile.
__device__ inline uint64_t hidden_keys(const AttentionArguments& arguments, Tile& tile, int query) {
  const AttentionParams& params = arguments.params;
  if (tile.index == params.seqs) return 0;  // The parents of padding rows may be anything.
  const int first = params.q_starts.data != nullptr ? tile.first_query : tile.index;
  int parents[kMaxTreeQueries / 32];
  bool bad = tile.queries > kMaxTreeQueries;
#pragma unroll
  for (int i = 0; i < kMaxTreeQueries / 32; ++i) {
    const int node = 32 * i + threadIdx.x % 32;
    const int64_t parent = node < tile.queries ? params.tree.at(first + node) : -1;
    bad |= parent < -1 || parent >= node;
    parents[i] = static_cast<int>(parent);
  }
  if (__any_sync(kWholeWarp, bad)) {
    atomicOr(arguments.errors, kBadTree);
    tile.poisoned = true;
    return 0;
  }
  uint64_t hidden = (uint64_t{2} << query) - 1;
  for (int node = query; __any_sync(kWholeWarp, node >= 0);) {
    const int early = __shfl_sync(kWholeWarp, parents[0], node);
    const int late = __shfl_sync(kWholeWarp, parents[1], node);
    if (node < 0) continue;
    hidden ^= uint64_t{1} << (query - node);
    node = node < 32 ? early : late;
  }
  return hidden;
}

// A whole warp calls this, if the call has variants.
__device__ inline RowVariant read_variant(const AttentionArguments& arguments, Tile& tile,
                                          int row) {
  const HeadScales& slopes = arguments.params.alibi_slopes;
  row = min(row, tile.rows - 1);
  if (slopes.data == nullptr) return {hidden_keys(arguments, tile, tile.query(arguments, row))};
  return {.slope = slopes.at(tile.head(arguments, row)) * arguments.slope_scale};
}

// Subtracts ALiBi's bias from scores in the layout of softmax.cuh. `diagonals` are the columns, one
// for each of the lane's rows, at which the bias is 0.
template <int kCount>
__device__ __forceinline__ void bias_scores(float (&scores)[kCount], const int (&diagonals)[2],
                                            const float (&slopes)[2]) {
  const int column = ptx::thread_index() % 4 * 2;
  const float distances[2] = {static_cast<float>(diagonals[0] - column),
                              static_cast<float>(diagonals[1] - column)};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float distance = fabsf(distances[i / 2 % 2] - static_cast<float>(i / 4 * 8 + i % 2));
    scores[i] = fmaf(-slopes[i / 2 % 2], distance, scores[i]);
  }
}

// `first` is the key of the first score, and `variants` points to the upper row's entry in a table.
template <int kCount>
__device__ __forceinline__ void vary_scores(const AttentionArguments& arguments,
                                            float (&scores)[kCount], int first,
                                            const int (&own_keys)[2], const RowVariant* variants) {
  const int diagonals[2] = {own_keys[0] - first, own_keys[1] - first};
  if (arguments.params.alibi_slopes.data != nullptr) {
    return bias_scores(scores, diagonals, {variants[0].slope, variants[8].slope});
  }
  if (!__any_sync(kWholeWarp, diagonals[0] < 2 * kCount + kMaxTreeQueries)) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint64_t hidden = variants[8 * half].hidden;
    const unsigned farthest = diagonals[half] - ptx::thread_index() % 4 * 2;
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4) {
      // The upper bit is that of score i, and the lower that of the next.
      const unsigned distance = farthest - i / 4 * 8;
      const uint64_t bits = distance - 1 < kMaxTreeQueries ? hidden >> (distance - 1) : 0;
      if ((bits & 2) != 0) scores[i] = -INFINITY;
      if ((bits & 1) != 0) scores[i + 1] = -INFINITY;
    }
  }
}

}  // namespace trine::cuda
