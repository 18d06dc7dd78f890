// How attention is cut into tasks on the CPU, and the memory that a task works in.
//
// A tile is up to kTileRows (query, head) pairs of one sequence that share a KV head. Its keys are
// taken in segments at fixed positions; each segment yields a softmax state of its own, and the
// states are merged in order. A row's bits therefore do not depend on its tile, on the batch, or on
// whether one thread or many ran the segments.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine::cpu {

inline constexpr int kTileRows = 192;
inline constexpr int kBlockKeys = 64;
inline constexpr int kSegmentKeys = 512;

struct AttentionTile {
  int seq = 0;
  int kv_head = 0;
  int first_query = 0;  // The sequence's first row in q.
  int queries = 0;      // Of the whole sequence.
  int first_key = 0;    // The sequence's first row in a packed k.
  int keys = 0;         // Of the whole sequence.
  int first_row = 0;    // Counts (query, head) pairs, heads innermost.
  int rows = 0;

  // How many keys a row of the tile sees.
  int visible(const AttentionParams& params, int row) const {
    if (!params.causal) return keys;
    const int count = keys - queries + (first_row + row) / params.group + 1;
    return count > 0 ? count : 0;
  }

  // The first of them that lies in its window.
  int window_start(const AttentionParams& params, int row) const {
    const int start = visible(params, row) - params.window;
    return start > 0 ? start : 0;
  }

  int first_segment(const AttentionParams& params) const {
    return window_start(params, 0) / kSegmentKeys;
  }

  // One past the last segment.
  int segments(const AttentionParams& params) const {
    const int count = ceil_div(visible(params, rows - 1), kSegmentKeys);
    return count > 0 ? count : 1;
  }

  // Where a row lies in q or out.
  int64_t offset(const AttentionParams& params, const Heads& view, int row) const {
    const int pair = first_row + row;
    return view.offset(seq, first_query + pair / params.group,
                       kv_head * params.group + pair % params.group);
  }
};

// Unnormalised attention over some keys, for each row of a tile.
struct SoftmaxState {
  float* max;     // [kTileRows]: the largest score.
  float* sum;     // [kTileRows]: of exp(score - max).
  float* values;  // [kTileRows, stride]: the values weighted by the same.
};

struct AttentionWorkspace {
  // Carves the buffers out of `memory`; with null it only measures them.
  AttentionWorkspace(float* memory, int dim) : stride(round_up(dim, 64) + 16) {
    const auto take = [&](int64_t count) {
      floats += count;
      return memory == nullptr ? nullptr : memory + floats - count;
    };
    queries = take(kTileRows * stride);
    keys = take(kBlockKeys * stride);
    values = take(kBlockKeys * stride);
    for (SoftmaxState* state : {&segment, &total}) {
      *state = {take(kTileRows), take(kTileRows), take(kTileRows * stride)};
    }
  }

  int64_t stride;  // Of a row of dim floats: an odd number of cache lines, to spread the sets.
  int64_t floats = 0;
  float* queries;  // [kTileRows, stride]
  float* keys;     // [dim, kBlockKeys]
  float* values;   // [kBlockKeys, stride]
  SoftmaxState segment{};
  SoftmaxState total{};
};

}  // namespace trine::cpu
