// What all attention kernels share: finding a block's tile and its keys, and turning softmax states
// into output. plan.h says how the work is split. Scores are in units of log2.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

struct AttentionArguments {
  AttentionParams params;
  AttentionPass pass;
  float log2_scale;
  bool vector_out;  // Whether out takes four elements at a time.
  float* partials;
  unsigned* counters;
  unsigned* errors;
};

// Each is defined in a file of its own, so that they compile in parallel.
void launch_general_attention(const Gpu& gpu, const AttentionArguments& arguments);
template <class T>
void launch_sm80_attention(const Gpu& gpu, const AttentionArguments& arguments);

inline dim3 attention_blocks(const AttentionPass& pass) {
  return {static_cast<unsigned>(pass.units) * pass.tiles, static_cast<unsigned>(pass.splits)};
}

// Calls body(std::integral_constant<int, padded_dim(dim)>).
template <class Body>
void visit_dim(int dim, Body&& body) {
  if (padded_dim(dim) == 64) return body(std::integral_constant<int, 64>());
  if (padded_dim(dim) == 128) return body(std::integral_constant<int, 128>());
  body(std::integral_constant<int, 256>());
}

struct Tile {
  // How many of the sequence's keys a row sees; may be negative.
  __device__ int visible(const AttentionParams& params, int row) const {
    return params.causal ? keys - queries + (first_row + row) / params.group + 1 : keys;
  }

  // Where a row lies in q or out.
  __device__ int64_t offset(const AttentionParams& params, const Heads& view, int row) const {
    const int pair = first_row + row;
    return view.offset(seq, first_query + pair / params.group,
                       kv_head * params.group + pair % params.group);
  }

  int seq;
  int kv_head;
  int first_query;  // The sequence's first row in q.
  int queries;      // Of the whole sequence.
  int keys;         // Of the whole sequence.
  int first_row;
  int rows;
  int key_begin;  // This block's share.
  int key_end;
  int splits;     // The blocks that have a share.
  bool poisoned;  // A bad index was met, so the rows are NaN.
};

// In the long pass, sequence s owns the tiles from this one on, which needs no prefix sum.
__device__ inline int first_long_tile(const AttentionParams& params, int seq, int rows_per_tile) {
  const int64_t start = min(max(params.q_starts.at(seq), int64_t{0}), int64_t{params.queries});
  return static_cast<int>(start) * params.group / rows_per_tile + seq;
}

// Sets the tile's sequence, KV head and first row.
__device__ inline void place_tile(const AttentionArguments& arguments, int rows_per_tile,
                                  Tile& tile) {
  const AttentionParams& params = arguments.params;
  const AttentionPass& pass = arguments.pass;
  // Units go in sections whose keys fit in the second-level cache together. In each section the
  // last tiles go first, since under a causal mask they take the longest.
  constexpr int kSection = 8;
  const int section = blockIdx.x / pass.tiles / kSection * kSection;
  const int width = min(kSection, pass.units - section);
  const int within = blockIdx.x - section * pass.tiles;
  const int unit = section + within % width;
  int index = pass.tiles - 1 - within / width;
  tile.kv_head = unit % params.kv_heads;
  tile.seq = unit / params.kv_heads;
  if (pass.is_long) {
    for (int high = params.seqs; tile.seq < high;) {
      const int middle = (tile.seq + high + 1) / 2;
      if (first_long_tile(params, middle, rows_per_tile) <= index) {
        tile.seq = middle;
      } else {
        high = middle - 1;
      }
    }
    index -= first_long_tile(params, tile.seq, rows_per_tile);
  }
  tile.first_row = index * rows_per_tile;
}

// Returns false when this block has nothing to do. A split's keys are whole runs of kBlockKeys.
template <int kRows, int kBlockKeys>
__device__ inline bool find_tile(const AttentionArguments& arguments, Tile& tile) {
  const AttentionParams& params = arguments.params;
  place_tile(arguments, kRows, tile);
  const bool padding = tile.seq == params.seqs;
  const int64_t length = padding        ? 0
                         : params.paged ? params.seq_lens.at(tile.seq)
                                        : params.max_keys;
  tile.first_query = 0;
  tile.queries = params.queries;
  if (params.q_starts.data != nullptr) {
    const int64_t begin = params.q_starts.at(tile.seq);
    const int64_t end = padding ? params.queries : params.q_starts.at(tile.seq + 1);
    if (begin < 0 || end < begin || end > params.queries || (tile.seq == 0 && begin != 0)) {
      if (threadIdx.x == 0) atomicOr(arguments.errors, kBadOffsets);
      return false;
    }
    tile.first_query = static_cast<int>(begin);
    tile.queries = static_cast<int>(end - begin);
    if ((padding || tile.queries > arguments.pass.max_short) != arguments.pass.is_long)
      return false;
  }
  tile.rows = min(kRows, tile.queries * params.group - tile.first_row);
  if (tile.first_row < 0 || tile.rows <= 0) return false;

  tile.poisoned = length < 0 || length > params.max_keys;
  if (tile.poisoned && threadIdx.x == 0) atomicOr(arguments.errors, kBadLength);
  tile.keys = tile.poisoned ? 0 : static_cast<int>(length);
  const int end = max(tile.visible(params, tile.rows - 1), 0);
  const int share = round_up(max(ceil_div(end, arguments.pass.splits), kMinSplitKeys), kBlockKeys);
  tile.splits = max(ceil_div(end, share), 1);
  tile.key_begin = blockIdx.y * share;
  tile.key_end = min(tile.key_begin + share, end);
  return blockIdx.y < tile.splits;
}

// A tile with what each row needs worked out once. It lives in shared memory, because accumulators
// want every register.
template <int kRows>
struct SharedTile : Tile {
  int key_ends[kRows];  // Within this block's share.
  int64_t q_offsets[kRows];
  int64_t out_offsets[kRows];
};

// The block has at least kRows threads.
template <int kBlockKeys, int kRows>
__device__ inline bool start_tile(const AttentionArguments& arguments, SharedTile<kRows>& shared) {
  const AttentionParams& params = arguments.params;
  Tile tile;
  if (!find_tile<kRows, kBlockKeys>(arguments, tile)) return false;
  if (threadIdx.x == 0) static_cast<Tile&>(shared) = tile;
  if (const int row = threadIdx.x; row < kRows) {
    shared.key_ends[row] = min(tile.visible(params, row), tile.key_end);
    shared.q_offsets[row] = tile.offset(params, params.q, row);
    shared.out_offsets[row] = tile.offset(params, params.out, row);
  }
  __syncthreads();
  return true;
}

// Offsets of one key's row in K and in V.
struct alignas(16) KeyOffsets {
  // Strides may be negative, so no small number can mean "absent".
  static constexpr int64_t kAbsent = INT64_MIN;

  int64_t k;
  int64_t v;
};

__device__ inline KeyOffsets locate_key(const AttentionArguments& arguments, Tile& tile, int key) {
  const AttentionParams& params = arguments.params;
  if (key >= tile.key_end) return {KeyOffsets::kAbsent, 0};
  int64_t page = tile.seq;
  if (params.paged) {
    page = params.page_table.at(tile.seq, key / params.page_size);
    key %= params.page_size;
    if (page < 0 || page >= params.pages) {
      atomicOr(arguments.errors, kBadPage);
      tile.poisoned = true;
      return {KeyOffsets::kAbsent, 0};
    }
  }
  return {params.k.offset(page, key, tile.kv_head), params.v.offset(page, key, tile.kv_head)};
}

// What to subtract from scores whose largest is `max`. A row that has seen no key has -inf.
__device__ __forceinline__ float softmax_shift(float max) { return max == -INFINITY ? 0.0F : max; }

// Four channels of one row's unnormalised attention over some keys.
struct SoftmaxState {
  __device__ void merge(const SoftmaxState& other) {
    const float joint = fmaxf(max, other.max);
    const float mine = ptx::exp2(max - softmax_shift(joint));
    const float theirs = ptx::exp2(other.max - softmax_shift(joint));
    values = {values.x * mine + other.values.x * theirs, values.y * mine + other.values.y * theirs,
              values.z * mine + other.values.z * theirs, values.w * mine + other.values.w * theirs};
    sum = sum * mine + other.sum * theirs;
    max = joint;
  }

  float4 values;
  float max;
  float sum;
};

__device__ inline void write_output(const AttentionArguments& arguments, int64_t row_offset,
                                    int channel, const SoftmaxState& state) {
  const Heads& out = arguments.params.out;
  const float factor = state.sum == 0 ? 0 : __fdividef(1, state.sum);
  const float values[4] = {state.values.x * factor, state.values.y * factor,
                           state.values.z * factor, state.values.w * factor};
  const int64_t offset = row_offset + channel * out.step;
  if (arguments.vector_out) {
    return store_four(out, offset, {values[0], values[1], values[2], values[3]});
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < arguments.params.dim) store_float(out, offset + i * out.step, values[i]);
  }
}

// Ends a block. Shared memory holds kParts states for each row, as [kParts, kRows, partial_floats],
// written but not yet synchronised.
template <int kDim, int kRows, int kParts, int kThreads>
__device__ inline void finish_tile(const AttentionArguments& arguments,
                                   const SharedTile<kRows>& tile, const float* states) {
  constexpr int kStride = partial_floats(kDim);
  constexpr int kRowStep = kThreads * 4 / kDim;
  const int first_row = threadIdx.x * 4 / kDim;
  const int channel = threadIdx.x * 4 % kDim;
  const int rows = channel < arguments.params.dim ? tile.rows : 0;
  float* partials = arguments.partials + blockIdx.x * gridDim.y * kRows * kStride;
  const int splits = tile.splits;
  __syncthreads();
  const bool poisoned = tile.poisoned;

#pragma unroll 4
  for (int row = first_row; row < rows; row += kRowStep) {
    const auto part = [&](int index) {
      const float* from = states + (index * kRows + row) * kStride;
      return SoftmaxState{*reinterpret_cast<const float4*>(from + channel), from[kDim],
                          from[kDim + 1]};
    };
    SoftmaxState state = part(0);
#pragma unroll
    for (int index = 1; index < kParts; ++index) state.merge(part(index));
    if (poisoned) state.sum = NAN;
    if (splits == 1) {
      write_output(arguments, tile.out_offsets[row], channel, state);
    } else {
      float* to = partials + (blockIdx.y * kRows + row) * kStride;
      *reinterpret_cast<float4*>(to + channel) = state.values;
      if (channel == 0) *reinterpret_cast<float2*>(to + kDim) = {state.max, state.sum};
    }
  }
  if (splits == 1 || !is_last_block(arguments.counters + blockIdx.x, splits)) return;

  for (int row = first_row; row < rows; row += kRowStep) {
    SoftmaxState state{{}, -INFINITY, 0};
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const float* from = partials + (split * kRows + row) * kStride;
      const float2 totals = __ldcg(reinterpret_cast<const float2*>(from + kDim));
      state.merge({__ldcg(reinterpret_cast<const float4*>(from + channel)), totals.x, totals.y});
    }
    write_output(arguments, tile.out_offsets[row], channel, state);
  }
}

}  // namespace trine::cuda
