// What the two kernels of the backward pass share: their arguments, the tile that a block owns, and
// the step from scores to their gradients. plan.h explains the two sides.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/attention_backward/plan.h"
#include "cuda/device/swizzle.cuh"
#include "cuda/ptx/copy.cuh"

namespace trine::cuda::backward {

struct alignas(8) RowStatistics {
  float shift;  // The LSE in base 2.
  float delta;
};

struct Arguments {
  __device__ RowStatistics* statistics_of(int outer, int head) const {
    return statistics + (int64_t{outer} * params.heads() + head) * params.forward.queries;
  }

  AttentionBackwardParams params;
  BackwardPlan plan;
  // These two are as in AttentionArguments.
  float cap_scale;
  float log2_scale;
  RowStatistics* statistics;  // [outer, heads, queries]
  int* bad_offsets;           // For a packed batch: whether its offsets were refused.
  unsigned* errors;
};

// Each type has a file of its own, so that they compile in parallel.
template <KeyType kType>
void launch_sm80(const Gpu& gpu, const Arguments& arguments);
template <KeyType kType>
void launch_sm90(const Gpu& gpu, const Arguments& arguments);

// The rows of one sequence, along a tensor's token axis.
struct Span {
  int start;
  int count;
};

// In a packed batch, the padding after the last offset counts as the sequence `seqs`.
__device__ inline Span span_of(const AttentionParams& params, bool of_keys, int seq) {
  const Indices& starts = of_keys ? params.kv_starts : params.q_starts;
  const int tokens = of_keys ? params.max_keys : params.queries;
  if (starts.data == nullptr) return {0, tokens};
  const auto start = static_cast<int>(starts.at(seq));
  return {start, (seq == params.seqs ? tokens : static_cast<int>(starts.at(seq + 1))) - start};
}

struct OwnedTile {
  // The number of blocks of streamed rows, over all the streamed heads.
  __device__ int steps(int block_rows) const {
    return streamed_heads * ceil_div(max(end - begin, 0), block_rows);
  }

  int outer;
  int head;
  Span own;  // Only the tile's rows. A block with none has nothing to do.
  Span streamed;
  int first_streamed_head;
  int streamed_heads;
  Band band;     // Its rows count from the tile's first, and its columns from the sequence's first.
  int diagonal;  // The column at which its first row pairs a query with its own key.
  int begin;     // The tile meets the streamed rows within [begin, end).
  int end;
};

// The ALiBi slope of the queries' head, which is 1 if the call has none.
__device__ inline float alibi_slope(const Arguments& arguments, bool owns_keys,
                                    const OwnedTile& tile, int streamed_head) {
  return arguments.params.forward.alibi_slopes.at(owns_keys ? streamed_head : tile.head);
}

// Walks through a tile's blocks of streamed rows, one head after another.
template <int kBlockRows>
struct Cursor {
  __device__ explicit Cursor(const OwnedTile& tile)
      : head(tile.first_streamed_head), first(tile.begin) {}

  __device__ void advance(const OwnedTile& tile) {
    first += kBlockRows;
    if (first >= tile.end) first = tile.begin, ++head;
  }

  int head;
  int first;
};

// Under a causal mask the last queries and the first keys take the longest, so they come first
// within each section. Only the section that runs first may be short of units.
__device__ inline OwnedTile find_tile(const Arguments& arguments, bool owns_keys, int number) {
  const AttentionParams& params = arguments.params.forward;
  const SidePlan& side = owns_keys ? arguments.plan.keys : arguments.plan.queries;
  const int tile_rows = arguments.plan.tile_rows;
  const int left = side.tiles() - 1 - number;
  const int section = left / side.unit_tiles / side.section_units * side.section_units;
  const int width = min(side.section_units, side.units - section);
  const int within = left - section * side.unit_tiles;
  const int unit = section + within % width;
  int index = owns_keys ? side.unit_tiles - 1 - within / width : within / width;
  OwnedTile tile{.outer = unit / side.heads, .head = unit % side.heads};
  int seq = 0;
  if (arguments.params.is_packed()) {
    if (*arguments.bad_offsets != 0) return tile;
    // Allowing one spare tile for each earlier sequence avoids a prefix sum.
    const auto first_tile = [&](int s) {
      return span_of(params, owns_keys, s).start / tile_rows + s;
    };
    for (int high = params.seqs; seq < high;) {
      const int middle = seq + (high - seq + 1) / 2;
      if (first_tile(middle) <= index) {
        seq = middle;
      } else {
        high = middle - 1;
      }
    }
    index -= first_tile(seq);
  }
  const Span own = span_of(params, owns_keys, seq);
  const int first = index * tile_rows;
  if (first >= own.count) return tile;
  tile.own = {own.start + first, min(tile_rows, own.count - first)};
  if (seq < params.seqs) tile.streamed = span_of(params, !owns_keys, seq);
  tile.first_streamed_head = owns_keys ? tile.head * params.group : tile.head / params.group;
  tile.streamed_heads = owns_keys ? params.group : 1;
  const Band band = owns_keys ? Band::of(params, tile.streamed.count, own.count).transposed()
                              : Band::of(params, own.count, tile.streamed.count);
  tile.band = {first + band.low, min(first + band.high, tile.streamed.count)};
  tile.diagonal = first + tile.streamed.count - own.count;
  tile.begin = max(tile.band.low, 0);
  tile.end = min(tile.band.high + tile.own.count, tile.streamed.count);
  return tile;
}

// Issues the cp.async copies of kRows rows of kRowBytes into swizzled shared memory. Only `rows`
// rows of `bytes` bytes are read, and the rest become zeros. kThreads threads call it together.
template <int kRowBytes, int kRows, int kThreads>
__device__ __forceinline__ void copy_rows(const std::byte* from, int64_t stride_bytes, int rows,
                                          int bytes, uint32_t to) {
  constexpr int kPieces = kRowBytes / 16;
  constexpr int kRowStep = kThreads / kPieces;
  const unsigned piece = threadIdx.x % kPieces;
  const unsigned first = threadIdx.x % kThreads / kPieces;
  if (16 * static_cast<int>(piece) >= bytes) rows = 0;
  from += first * stride_bytes + 16 * piece;
#pragma unroll 4
  for (int i = 0; i < kRows / kRowStep; ++i, from += kRowStep * stride_bytes) {
    const int row = first + i * kRowStep;
    ptx::copy_async(to + swizzled<kRowBytes>(row, piece), from, row < rows);
  }
}

// Turns 16 rows of Q K^T into P, and the same rows of dO V^T into dS, or does so for their
// transposes if the block owns keys. The layout is that of softmax.cuh. `row` is the first of the
// 16 within the tile, and `first` is the first streamed row. The statistics are those of the lane's
// two queries, or with kOwnsKeys those of all the streamed queries, aligned to 16 bytes.
// head_slope() gives alibi_slope, and only with kMayBias can the call have one.
template <bool kOwnsKeys, bool kMayBias = true, int kCount, class Slope>
__device__ __forceinline__ void differentiate(const Arguments& arguments, const OwnedTile& tile,
                                              int row, int first, Slope head_slope,
                                              const RowStatistics* statistics,
                                              float (&scores)[kCount], float (&slopes)[kCount]) {
  const auto subtract = [&](auto is_capped) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      RowStatistics own;
      if constexpr (kOwnsKeys) {
        const float4 two = reinterpret_cast<const float4*>(statistics)[i / 4 * 4 + threadIdx.x % 4];
        own = i % 2 == 0 ? RowStatistics{two.x, two.y} : RowStatistics{two.z, two.w};
      } else {
        own = statistics[i / 2 % 2];
      }
      slopes[i] -= own.delta;
      if constexpr (decltype(is_capped)::value) {
        scores[i] = tanhf(scores[i] * arguments.cap_scale);
        slopes[i] *= fmaf(-scores[i], scores[i], 1);
      }
      scores[i] = fmaf(scores[i], arguments.log2_scale, -own.shift);
    }
  };
  if (arguments.params.forward.softcap > 0) {
    subtract(std::true_type());
  } else {
    subtract(std::false_type());
  }

  const int lane = threadIdx.x % 32;
  const int lower = row + lane / 4 + 8;
  const bool has_alibi = kMayBias && arguments.params.forward.alibi_slopes.data != nullptr;
  const int begin = tile.band.low + lower - first;
  const int end = tile.band.high + lower + 1 - first;
  const int limit = tile.streamed.count - first;
  // ALiBi shares the mask's branch, so that a plain block has no other.
  if (__any_sync(kWholeWarp, has_alibi || begin > 0 || min(end - 8, limit) < 2 * kCount)) {
    if (has_alibi) {
      const float slope = head_slope() * static_cast<float>(M_LOG2E);
      const int diagonal = tile.diagonal + lower - first;
      bias_scores(scores, {diagonal - 8, diagonal}, {slope, slope});
    }
    const int column = lane % 4 * 2;
    const int begins[2] = {begin - 8 - column, begin - column};
    const int ends[2] = {min(end - 8, limit) - column, min(end, limit) - column};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int place = i / 4 * 8 + i % 2;
      if (place < begins[i / 2 % 2] || place >= ends[i / 2 % 2]) scores[i] = -INFINITY;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] = ptx::exp2(scores[i]);
    slopes[i] *= scores[i];
  }
}

}  // namespace trine::cuda::backward
