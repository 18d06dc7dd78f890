// How attention is divided into tasks on the CPU, and the memory that a task works in. The
// algorithm is FlashAttention's online softmax with split-KV, and it serves both prefill and
// decode.
//
// The files in this folder use these terms:
//
//   row      One (query token, query head) pair. Under GQA the query heads that share a KV head
//            are adjacent rows, so they share each load of its keys and values.
//   tile     Up to kTileRows rows of one sequence for one KV head, or a few rows for each of
//            several KV heads.
//   band     Up to kBandRows rows of a tile, for one KV head: the cache block for L1.
//   segment  A split-KV partition of kSegmentKeys keys. Each gives a partial softmax state, and a
//            tile's states are merged in order.
//   block    The kBlockKeys keys that make up one step of the online softmax.
//
// Segments and blocks begin at fixed key positions, and a row accumulates only the keys that its
// mask lets it see. A row's result is therefore bitwise independent of its tile, of the rest of the
// batch, and of the number of threads.
//
// attention.cc schedules the tiles, segment.cc loops over the blocks, scores-inl.h and values-inl.h
// have the micro-kernels, and state.cc merges and normalises the states. On a matrix unit,
// matrix_segment.cc takes the place of segment.cc for plain calls.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/params.h"
#include "cpu/attention/prefetch.h"
#include "cpu/isa/bf16_kernel.h"
#include "cpu/kernels.h"

namespace trine::cpu {

inline constexpr int kSegmentKeys = 512;
inline constexpr int kBlockKeys = 64;
inline constexpr int kTileRows = 192;
// A band has few enough rows for its queries to stay in L1.
inline constexpr int kBandRows = 24;
// A tile with one band for each KV head, as in decode, is called streamed (see segment.cc). It may
// cover this many KV heads, and this many rows over all of them.
inline constexpr int kStreamedHeads = 16;
inline constexpr int kStreamedRows = 96;
static_assert(kStreamedHeads * kBlockKeys <= Lookahead::kMostRows);
// Each KV head's rows are padded to a multiple of this, the most rows that share one SIMD vector of
// scores.
inline constexpr int kRowMultiple = 4;

struct Range {
  int size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  int begin = 0;
  int end = 0;
};

struct AttentionTile {
  int query(const AttentionParams& params, int row) const {
    return (first_row + row) / params.group;
  }

  // The key of the sequence's first query. It is negative if there are more queries than keys.
  int first_own_key() const { return keys - queries; }

  // The keys that a row attends to under the causal mask and the window, of which a tree may hide
  // some. Neither end of the range decreases from one row to the next.
  Range visible(const AttentionParams& params, int row) const {
    if (!params.causal) return {0, keys};
    const int next = first_own_key() + query(params, row) + 1;
    return {std::max(next - params.window, 0), std::clamp(next + params.ahead, 0, keys)};
  }

  // The keys that at least one row attends to.
  Range span(const AttentionParams& params) const {
    return {visible(params, 0).begin, visible(params, rows - 1).end};
  }

  // The segments that those keys fall in. There is always at least one, so that a tile with no keys
  // still gets a state.
  Range segments(const AttentionParams& params) const {
    const Range seen = span(params);
    return {seen.begin / kSegmentKeys, std::max(ceil_div(seen.end, kSegmentKeys), 1)};
  }

  int padded_rows() const { return round_up(rows, kRowMultiple); }
  int state_rows() const { return kv_heads * padded_rows(); }

  // The query head of a row. `head` counts KV heads from the tile's first.
  int query_head(const AttentionParams& params, int head, int row) const {
    return (first_kv_head + head) * params.group + (first_row + row) % params.group;
  }

  // The offset of a row in q, out or lse.
  int64_t offset(const AttentionParams& params, const Heads& view, int head, int row) const {
    return view.offset(seq, first_query + query(params, row), query_head(params, head, row));
  }

  int seq = 0;
  int first_query = 0;  // The sequence's first row in q.
  int queries = 0;      // Of the whole sequence.
  int first_key = 0;    // The sequence's first row in a packed k.
  int keys = 0;         // Of the whole sequence.
  int first_kv_head = 0;
  int kv_heads = 0;
  int first_row = 0;  // Counted within the sequence, with the heads of a GQA group innermost.
  int rows = 0;       // The number of rows for each KV head.
};

// Prefetches the row of q or out that comes a little after this one.
inline void prefetch_later_row(const AttentionParams& params, const AttentionTile& tile,
                               const Heads& view, int dim, int head, int row) {
  constexpr int kRowsAhead = 8;
  if (view.step != 1 || row + kRowsAhead >= tile.rows) return;
  const int64_t bytes = size_of(view.dtype);
  const int64_t later = tile.offset(params, view, head, row + kRowsAhead);
  prefetch(static_cast<const std::byte*>(view.data) + later * bytes, dim * bytes);
}

// The stride between the rows of a buffer, in floats. It leaves room for `dim` channels, which are
// the more of K's and V's, in whole vectors, and for SoftmaxState's max and sum. It is an odd
// number of cache lines, so that rows do not map to the same cache sets.
constexpr int64_t row_stride(int dim) { return ((ceil_div(dim, 16) + 1) | 1) * int64_t{16}; }

// The state of the online softmax over some keys, for each of a tile's state_rows().
struct SoftmaxState {
  // The unnormalised output: the sum of the value vectors, weighted by exp(score - max).
  float* values(int row) const { return data + row * stride; }
  float& max(int row) const { return values(row)[stride - 2]; }
  // The sum of those weights, which is the softmax denominator. It is 0 if the row saw no key.
  float& sum(int row) const { return values(row)[stride - 1]; }
  SoftmaxState from(int row) const { return {values(row), stride}; }

  float* data;
  int64_t stride;
};

// One thread's buffers in scratch, apart from its softmax states.
struct AttentionWorkspace {
  // Lays the buffers out in `memory`. If that is null, it only computes their total size, `floats`.
  AttentionWorkspace(float* memory, int dim) {
    const auto take = [&](int64_t count) {
      floats += count;
      return memory == nullptr ? nullptr : memory + floats - count;
    };
    queries = take(kTileRows * row_stride(dim));
    keys = take(kBlockKeys * row_stride(dim));
    values = take(kBlockKeys * row_stride(dim));
    scores = take(kStreamedRows * kBlockKeys);
    weights = take(kStreamedRows * kBlockKeys);
    pieces = take(kStreamedRows * row_stride(dim));
  }

  int64_t floats = 0;
  float* queries;  // scores-inl.h gives the layout of the queries and of the scores.
  float* keys;     // [kBlockKeys, row_stride]
  float* values;   // [kBlockKeys, row_stride]
  float* scores;
  float* weights;  // [kStreamedRows, kBlockKeys]
  float* pieces;   // [kStreamedRows, row_stride]
};

// Three bf16 parts add up to any f32 exactly.
inline constexpr int kMostParts = 3;
inline constexpr int kMatrixBandRows = 16;

// The same for matrix_segment.cc. Each stride is an odd number of cache lines.
struct MatrixWorkspace {
  static constexpr int64_t kScoreStride = kSegmentKeys + 16;
  static constexpr int64_t kWeightStride = kSegmentKeys + 32;

  MatrixWorkspace(float* memory, int dim)
      : depth(round_up(dim, int{kBf16StepColumns})),
        query_stride((depth / kBf16StepColumns | 1) * kBf16StepColumns) {
    const auto take = [&]<class T>(T*& buffer, int64_t count) {
      buffer = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + floats);
      floats += count * int64_t{sizeof(T)} / int64_t{sizeof(float)};
    };
    // The unit reads and writes whole tiles of rows.
    take(queries, (kTileRows * kMostParts + kMatrixTileSize) * query_stride);
    take(keys, int64_t{kSegmentKeys} * depth);
    take(values, int64_t{kSegmentKeys} * depth);
    take(scores, kStreamedRows * kScoreStride);
    take(weights, (kBandRows * kMostParts + kMatrixTileSize) * kWeightStride);
    take(totals, kStreamedRows / kRowMultiple * row_stride(dim) * kMatrixTileSize);
  }

  int depth;  // dim, rounded up to whole steps of the unit.
  int64_t query_stride;
  int64_t floats = 0;
  BF16* queries = nullptr;  // [rows, parts, query_stride]
  BF16* keys = nullptr;     // matrix_operands-inl.h gives the layout of the keys and the values.
  BF16* values = nullptr;
  float* scores = nullptr;  // [rows, kScoreStride]
  BF16* weights = nullptr;  // [rows of one band, parts, kWeightStride]
  float* totals = nullptr;  // [rows, parts, row_stride], in whole tiles for each KV head.
};

// The kernels of segment.cc or matrix_segment.cc, compiled for one target. `memory` is the thread's
// workspace.
struct SegmentKernels {
  void (*load_queries)(const AttentionParams&, const AttentionTile&, float* memory);
  // Overwrites the state with that of one segment.
  void (*attend)(const Cpu&, const AttentionParams&, const AttentionTile&, int segment,
                 float* memory, SoftmaxState);
};

// The kernels of state.cc, compiled for one target.
struct StateKernels {
  // Merges the state `next` into `total`, for one of the tile's KV heads.
  void (*merge)(const AttentionParams&, const AttentionTile&, int head, SoftmaxState next,
                SoftmaxState total);
  // Normalises one KV head's state in place, and writes its rows of out and lse.
  void (*finish)(const AttentionParams&, const AttentionTile&, int head, SoftmaxState total);
};

SegmentKernels segment_kernels(const Cpu& cpu);
SegmentKernels matrix_segment_kernels(const Cpu& cpu);
StateKernels state_kernels(const Cpu& cpu);

}  // namespace trine::cpu
