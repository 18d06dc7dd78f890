// How attention is cut into tasks on the CPU, and the memory that a task works in.
//
// A tile is some (query, head) pairs of one sequence, its rows, for one KV head or a few. Its keys
// are taken in segments at fixed positions; each segment yields a softmax state of its own, and the
// states are merged in order. Within a segment the maximum is updated once a block, also at fixed
// positions, and a row adds only the keys that it sees. Its bits therefore do not depend on its
// tile, on the batch, or on whether one thread or many ran the segments.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/params.h"
#include "cpu/kernels.h"

namespace trine::cpu {

inline constexpr int kSegmentKeys = 512;
inline constexpr int kBlockKeys = 64;
inline constexpr int kTileRows = 192;
// The rows that go through a block together, few enough for their queries to stay in L1.
inline constexpr int kBandRows = 24;
// A tile of one band, as in decode, may span this many KV heads and rows in all.
inline constexpr int kStreamedHeads = 16;
inline constexpr int kStreamedRows = 96;
// Each head's rows are padded to this, the most that share a vector of scores.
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
  // The keys that a row sees. Neither end falls from one row to the next.
  Range visible(const AttentionParams& params, int row) const {
    if (!params.causal) return {0, keys};
    const int end = std::max(keys - queries + (first_row + row) / params.group + 1, 0);
    return {std::max(end - params.window, 0), end};
  }

  // The keys that any row sees.
  Range span(const AttentionParams& params) const {
    return {visible(params, 0).begin, visible(params, rows - 1).end};
  }

  // Never empty, so that a tile without keys has a state too.
  Range segments(const AttentionParams& params) const {
    const Range seen = span(params);
    return {seen.begin / kSegmentKeys, std::max(ceil_div(seen.end, kSegmentKeys), 1)};
  }

  int padded_rows() const { return round_up(rows, kRowMultiple); }
  int state_rows() const { return kv_heads * padded_rows(); }

  // `head` counts from the tile's first KV head.
  int query_head(const AttentionParams& params, int head, int row) const {
    return (first_kv_head + head) * params.group + (first_row + row) % params.group;
  }

  // Where a row lies in q, out or lse.
  int64_t offset(const AttentionParams& params, const Heads& view, int head, int row) const {
    return view.offset(seq, first_query + (first_row + row) / params.group,
                       query_head(params, head, row));
  }

  int seq = 0;
  int first_query = 0;  // The sequence's first row in q.
  int queries = 0;      // Of the whole sequence.
  int first_key = 0;    // The sequence's first row in a packed k.
  int keys = 0;         // Of the whole sequence.
  int first_kv_head = 0;
  int kv_heads = 0;
  int first_row = 0;  // Counts (query, head) pairs, heads innermost.
  int rows = 0;       // For each KV head.
};

// Floats between rows: room for whole vectors and two numbers more, in an odd number of cache lines
// so that rows spread over the cache's sets.
constexpr int64_t row_stride(int dim) { return ((ceil_div(dim, 16) + 1) | 1) * int64_t{16}; }

// Unnormalised attention over some keys, for the state_rows() of a tile.
struct SoftmaxState {
  // The values, weighted by exp(score - max).
  float* values(int row) const { return data + row * stride; }
  float& max(int row) const { return values(row)[stride - 2]; }
  // Of the same weights. It is 0 if the row saw no key.
  float& sum(int row) const { return values(row)[stride - 1]; }
  SoftmaxState from(int row) const { return {values(row), stride}; }

  float* data;
  int64_t stride;
};

// What one thread needs besides states.
struct AttentionWorkspace {
  // Carves the buffers out of `memory`; with null it only measures them.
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
  float* queries;  // attention_scores-inl.h gives the order of these and of the scores.
  float* keys;     // [kBlockKeys, row_stride]
  float* values;   // [kBlockKeys, row_stride]
  float* scores;
  float* weights;  // [kStreamedRows, kBlockKeys]
  float* pieces;   // [kStreamedRows, row_stride]
};

// The steps of a task, for one instruction set.
struct SegmentKernels {
  void (*load_queries)(const AttentionParams&, const AttentionTile&, const AttentionWorkspace&);
  // Overwrites the state with that of one segment.
  void (*attend)(const AttentionParams&, const AttentionTile&, int segment,
                 const AttentionWorkspace&, SoftmaxState);
};

struct StateKernels {
  // Adds the keys of `next` to `total`, for one of the tile's KV heads.
  void (*merge)(const AttentionParams&, const AttentionTile&, int head, SoftmaxState next,
                SoftmaxState total);
  // Writes that head's out and lse, and spoils the state.
  void (*finish)(const AttentionParams&, const AttentionTile&, int head, SoftmaxState total);
};

SegmentKernels segment_kernels(const Cpu& cpu);
StateKernels state_kernels(const Cpu& cpu);

}  // namespace trine::cpu
