// Maps a block to its tile of rows, and keys to their places in the paged cache. Every index that
// the caller gave (offsets, lengths and pages) is checked here.
#pragma once

#include "cuda/attention/arguments.cuh"
#include "cuda/device/floats.cuh"

namespace trine::cuda {

struct Sequence {
  // The key at a query's own position. It is negative if the queries outnumber the keys.
  __device__ int own_key(int query) const { return keys - queries + query; }

  int index;
  int first_query;  // Its first row in q.
  int queries;
  int first_key;  // Its first row in a packed k.
  int keys;
  bool poisoned;  // A bad index was met, so its rows are NaN.
};

// A query attends to the keys from window_begin up to window_end, which may be negative.
__device__ inline int window_begin(const AttentionArguments& arguments, int own_key) {
  return max(own_key + 1 - arguments.params.window, 0);
}
__device__ inline int window_end(const AttentionArguments& arguments, int own_key, int keys) {
  return min(own_key + arguments.reach, keys);
}

// Checks that [begin, end) is a valid range for sequence `seq` in a packed tensor of `rows` rows.
// If it is not, this reports the error and returns false.
__device__ inline bool check_offsets(const AttentionArguments& arguments, int seq, int64_t begin,
                                     int64_t end, int rows) {
  if (begin >= 0 && begin <= end && end <= rows && (seq > 0 || begin == 0)) return true;
  atomicOr(arguments.errors, arguments.params.paged ? kBadOffsets : kBadPacking);
  return false;
}

// With q_starts, the padding rows after the last offset count as one more sequence, which has the
// index `seqs` and no keys.
__device__ inline Sequence read_sequence(const AttentionArguments& arguments, int seq) {
  const AttentionParams& params = arguments.params;
  const bool padding = seq == params.seqs;
  const int64_t length = padding ? 0 : params.paged ? params.seq_lens.at(seq) : params.max_keys;
  Sequence result{.index = seq, .queries = params.queries};
  if (params.q_starts.data != nullptr) {
    const int64_t begin = params.q_starts.at(seq);
    const int64_t end = padding ? params.queries : params.q_starts.at(seq + 1);
    const bool good = check_offsets(arguments, seq, begin, end, params.queries);
    result.first_query = static_cast<int>(begin);
    result.queries = good ? static_cast<int>(end - begin) : 0;
  }
  if (params.kv_starts.data != nullptr && !padding) {
    const int64_t begin = params.kv_starts.at(seq);
    const int64_t end = params.kv_starts.at(seq + 1);
    result.poisoned = !check_offsets(arguments, seq, begin, end, params.max_keys);
    result.first_key = static_cast<int>(begin);
    result.keys = result.poisoned ? 0 : static_cast<int>(end - begin);
  } else {
    result.poisoned = length < 0 || length > params.max_keys;
    if (result.poisoned && result.queries > 0) atomicOr(arguments.errors, kBadLength);
    result.keys = result.poisoned ? 0 : static_cast<int>(length);
  }
  return result;
}

// Bad q_starts may leave rows that belong to no sequence, and that nothing would write. In that
// case this fills every row with NaN and returns true. Every thread of the grid must call it. A
// prefill kernel may afterwards still write the sequences whose offsets are valid.
__device__ inline bool spoil_bad_batch(const AttentionArguments& arguments) {
  const AttentionParams& params = arguments.params;
  bool bad = false;
#pragma unroll 1
  for (int seq = threadIdx.x; seq <= params.seqs; seq += blockDim.x) {
    const int64_t end = seq == params.seqs ? params.queries : params.q_starts.at(seq + 1);
    bad |= !check_offsets(arguments, seq, params.q_starts.at(seq), end, params.queries);
  }
  if (__syncthreads_or(bad) == 0) return false;
  const int heads = params.kv_heads * params.group;
#pragma unroll 1
  for (int row = blockIdx.x; row < params.queries * heads; row += gridDim.x) {
    const auto offset = [&](const Heads& view) { return view.offset(0, row / heads, row % heads); };
    if (threadIdx.x == 0 && params.lse.data != nullptr) {
      store_float(params.lse, offset(params.lse), NAN);
    }
#pragma unroll 1
    for (int channel = threadIdx.x; channel < params.value_dim; channel += blockDim.x) {
      store_float(params.out, offset(params.out) + channel * params.out.step, NAN);
    }
  }
  return true;
}

struct Tile : Sequence {
  __device__ int query(const AttentionArguments& arguments, int row) const {
    return (first_row + row) / arguments.group;
  }

  __device__ int head(const AttentionArguments& arguments, int row) const {
    return (kv_head - query(arguments, row)) * arguments.params.group + first_row + row;
  }

  __device__ int row_own_key(const AttentionArguments& arguments, int row) const {
    return own_key(query(arguments, min(row, rows - 1)));
  }

  // The offset of a row in q, out or lse.
  __device__ int64_t offset(const AttentionArguments& arguments, const Heads& view, int row) const {
    return view.offset(index, first_query + query(arguments, row), head(arguments, row));
  }

  __device__ void check_scales(const AttentionArguments& arguments) {
    const AttentionParams& params = arguments.params;
    if (!arguments.checks_scales ||
        (params.k_scale.at(kv_head) == 1 && params.v_scale.at(kv_head) == 1))
      return;
    atomicOr(arguments.errors, kBadReadScale);
    poisoned = true;
  }

  int kv_head;
  int first_row;
  int rows;
  int begin;  // The rows of the tile attend to keys within [begin, end).
  int end;
};

// With q_starts, returns the index of a sequence's first prefill tile. Allowing one spare tile for
// each earlier sequence avoids a prefix sum.
__device__ inline int first_prefill_tile(const AttentionArguments& arguments, int seq) {
  const AttentionParams& params = arguments.params;
  const int64_t start = min(max(params.q_starts.at(seq), int64_t{0}), int64_t{params.queries});
  return static_cast<int>(start) * params.group / arguments.tile_rows + seq;
}

// The tile scheduler: fills in prefill tile `number`, or returns false if it is empty. Under a
// causal mask the last rows take the longest, so within each section (see PrefillPlan) they come
// first. Only the section that runs first may have fewer than section_units units.
__device__ inline bool find_prefill_tile(const AttentionArguments& arguments, int number,
                                         Tile& tile) {
  const AttentionParams& params = arguments.params;
  const PrefillPlan& plan = arguments.plan.prefill;
  const int left = plan.units * plan.unit_tiles - 1 - number;
  const int section = left / arguments.section_tiles * plan.section_units;
  const int width = min(plan.section_units, plan.units - section);
  const int within = left - section * plan.unit_tiles;
  const int unit = section + within % width;
  int index = within / width;
  int seq = unit / arguments.kv_heads;
  tile.kv_head = unit - seq * params.kv_heads;
  if (params.q_starts.data != nullptr) {
    for (int high = params.seqs; seq < high;) {
      const int middle = (seq + high + 1) / 2;
      if (first_prefill_tile(arguments, middle) <= index) {
        seq = middle;
      } else {
        high = middle - 1;
      }
    }
    index -= first_prefill_tile(arguments, seq);
  }
  static_cast<Sequence&>(tile) = read_sequence(arguments, seq);
  if (seq < params.seqs && tile.queries <= arguments.plan.max_short) return false;
  const int rows = tile.queries * params.group;
  const int tiles = (rows + plan.tile_rows - 1) / arguments.tile_rows;
  if (index < 0 || index >= tiles) return false;
  tile.check_scales(arguments);
  // Tiles are aligned to the last row, so that the partly filled one has the fewest keys.
  const int end_row = rows - (tiles - 1 - index) * plan.tile_rows;
  tile.rows = min(plan.tile_rows, end_row);
  tile.first_row = end_row - tile.rows;
  tile.begin = window_begin(arguments, tile.row_own_key(arguments, 0));
  // Blocks of keys that start at fixed places give a query the same bits in any chunk of its
  // prompt.
  constexpr int kLargestBlock = 128;
  if (params.only_prefill) tile.begin &= -kLargestBlock;
  tile.end = max(window_end(arguments, tile.row_own_key(arguments, tile.rows - 1), tile.keys), 0);
  return true;
}

// Where a key lies in K and V.
struct KeyPlace {
  // Strides may be negative, so no small offset can mean "absent".
  static constexpr int64_t kAbsent = INT64_MIN;

  // Checks the page that locate_key read from the page table. This is a separate step so that other
  // work can hide the latency of that load. A bad page poisons the tile, and its keys are absent.
  __device__ void check(const AttentionArguments& arguments, Tile& tile) {
    if (token < 0 || static_cast<uint64_t>(page) < static_cast<uint64_t>(arguments.params.pages))
      return;
    atomicOr(arguments.errors, kBadPage);
    tile.poisoned = true;
    *this = {};
  }

  __device__ int64_t offset(const Heads& view, int kv_head) const {
    return token < 0 ? kAbsent : view.offset(page, token, kv_head);
  }

  int64_t page = -1;
  int token = -1;
};

// Looks up a key's page. `wanted` may be true only if some query of the sequence attends to the
// key, because other entries of the page table may hold anything. Only the engine's are all valid.
__device__ inline KeyPlace locate_key(const AttentionArguments& arguments, const Tile& tile,
                                      int key, bool wanted) {
  const AttentionParams& params = arguments.params;
  if (!wanted) return {};
  if (!params.paged)
    return {params.kv_starts.data != nullptr ? 0 : tile.index, tile.first_key + key};
  const int entry = key / arguments.page_size;
  return {params.page_table.at(tile.index, entry), key - entry * params.page_size};
}

}  // namespace trine::cuda
