// The shared memory of Hopper's prefill kernel, and the producer warpgroup that fills it.
//
// Q, K and V each have a multi-stage pipeline. A pipeline stage is divided into slabs of 64
// channels, called columns, whose 128-byte rows have the 128-byte swizzle. Two producer warps load
// K and two load V, half a block of keys each. One thread of the first warp is also the tile
// scheduler: it claims the block's tiles, publishes them to the other warps, and loads Q.
#pragma once

#include <cuda.h>

#include "cuda/attention/variants.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/device/swizzle.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace trine::cuda::sm90 {

struct PrefillArguments {
  CUtensorMap q;
  CUtensorMap kv[2];
  AttentionArguments attention;
};

template <int kKeyDim, int kOwnValueDim = kKeyDim>
struct PrefillTiles {
  static constexpr int kDim = kKeyDim;
  static constexpr int kValueDim = kOwnValueDim;
  static constexpr int kRows = sm90_tile_rows(kDim);
  static constexpr int kKeys = sm90_block_keys(kDim, kValueDim);
  static constexpr int kColumns = kDim / 64;
  static constexpr int kValueColumns = kValueDim / 64;
  static constexpr int kGroups = kRows / 64;  // The number of consumer warpgroups.
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr int kQueryStages = kDim > 128 ? 1 : 2;
  static constexpr int kKeyStages = kDim == 64 ? 4 : 2;
};

// The full and empty mbarriers of one pipeline. A turn is an iteration of the pipeline, counted
// from 0, and it determines both the pipeline stage and the phase of its mbarriers.
template <int kStages>
struct Barriers {
  __device__ void init(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(ptx::shared_address(&full_[stage]), writers);
      ptx::init_barrier(ptx::shared_address(&empty_[stage]), readers);
    }
  }

  __device__ uint32_t full(unsigned turn) const {
    return ptx::shared_address(&full_[turn % kStages]);
  }
  __device__ void await_full(unsigned turn) const {
    ptx::wait_barrier(full(turn), turn / kStages % 2);
  }
  __device__ void await_empty(unsigned turn) const {
    ptx::wait_barrier(ptx::shared_address(&empty_[turn % kStages]), turn / kStages % 2 ^ 1);
  }
  // A whole consumer warp calls this, and arrives once.
  __device__ void release(unsigned turn) const {
    if (threadIdx.x % 32 == 0) ptx::arrive(ptx::shared_address(&empty_[turn % kStages]));
  }

  uint64_t full_[kStages];
  uint64_t empty_[kStages];
};

template <class Tiles>
struct Stages {
  // The length of the queue of published tiles. Q's pipeline keeps the producers within five tiles
  // of the slowest warp, so the queue cannot overflow and nobody waits for a free entry. A tile
  // with no rows tells the block to exit.
  static constexpr int kAnnounced = 8;

  __device__ uint32_t queries_at(unsigned turn) const {
    return ptx::shared_address(queries[turn % Tiles::kQueryStages]);
  }
  __device__ uint32_t keys_at(int is_v, unsigned turn) const {
    const unsigned stage = turn % Tiles::kKeyStages;
    return is_v ? ptx::shared_address(values[stage]) : ptx::shared_address(keys[stage]);
  }
  __device__ Tile& await_tile(unsigned turn) {
    tile_barriers.await_full(turn);
    return tiles[turn % kAnnounced];
  }

  std::byte queries[Tiles::kQueryStages][Tiles::kColumns][Tiles::kRows][128];
  std::byte keys[Tiles::kKeyStages][Tiles::kColumns][Tiles::kKeys][128];
  std::byte values[Tiles::kKeyStages][Tiles::kValueColumns][Tiles::kKeys][128];
  std::byte results[4 * Tiles::kGroups][16][128];  // The epilogue's buffer for each warp.
  Barriers<Tiles::kQueryStages> query_barriers;
  Barriers<Tiles::kKeyStages> key_barriers[2];
  Barriers<kAnnounced> tile_barriers;
  Tile tiles[kAnnounced];
  RowVariant variants[Tiles::kRows];  // Each consumer warp keeps those of its own rows.
};

// A block's first tile is blockIdx.x, and each later one is gridDim.x plus the result of this.
// There is exactly one call for each tile, so the counter wraps back to 0 by the end of the kernel.
__device__ inline unsigned claim_tile(const AttentionArguments& arguments) {
  const PrefillPlan& plan = arguments.plan.prefill;
  return atomicInc(arguments.counters, plan.units * plan.unit_tiles - 1);
}

// Publishes the block's next tile that is not empty, starting with tile `number`, and issues the
// TMA loads of its queries. One thread calls this.
template <class Tiles>
__device__ inline void announce_tile(const PrefillArguments& arguments, Stages<Tiles>& stages,
                                     unsigned turn, unsigned number) {
  const AttentionParams& params = arguments.attention.params;
  const PrefillPlan& plan = arguments.attention.plan.prefill;
  const unsigned count = plan.units * plan.unit_tiles;
  Tile& tile = stages.tiles[turn % Stages<Tiles>::kAnnounced];
  while (number < count &&
         !find_prefill_tile(arguments.attention, static_cast<int>(number), tile)) {
    number = gridDim.x + claim_tile(arguments.attention);
  }
  const bool found = number < count;
  // Align the first key so that no TMA copy crosses a page boundary. A tile that attends to no keys
  // still goes through one block, all of it masked.
  tile.begin &= -Tiles::kKeys / 2;
  tile.end = max(tile.end, tile.begin + 1);
  if (!found) tile.rows = 0;
  ptx::arrive(stages.tile_barriers.full(turn));
  if (!found) return;

  stages.query_barriers.await_empty(turn);
  const uint32_t full = stages.query_barriers.full(turn);
  ptx::arrive_expecting(full, plan.tile_rows * 2 * Tiles::kDim);
  const int query = tile.first_query + tile.query(arguments.attention, 0);
  const int outer = params.q_starts.data != nullptr ? 0 : tile.index;
#pragma unroll
  for (int column = 0; column < Tiles::kColumns; ++column) {
    ptx::copy_box(stages.queries_at(turn) + column * Tiles::kRows * 128, &arguments.q,
                  {32 * column, tile.kv_head * params.group, query, outer}, full);
  }
}

// Loads half a block of keys row by row with cp.async, in the two cases that TMA cannot handle. The
// pages may be too small for it, or the range may include slots outside the sequence's visible
// keys, which can hold anything and must be replaced by zeros.
template <class Tiles>
__device__ inline void gather_keys(const AttentionArguments& arguments, const Heads& view, int dim,
                                   int columns, Tile& tile, int first, int lowest, uint32_t to) {
  const int lane = threadIdx.x % 32;
  const int piece = lane % 8;
  const uint64_t from = reinterpret_cast<uint64_t>(view.data) + 16 * piece;
#pragma unroll 1
  for (int key = first + lane; key < first + Tiles::kKeys / 2; key += 32, to += 32 * 128) {
    KeyPlace place = locate_key(arguments, tile, key, key >= lowest && key < tile.keys);
    place.check(arguments, tile);
    const int64_t own = place.offset(view, tile.kv_head);
#pragma unroll 1
    for (int row = lane / 8; row < 32; row += 4) {
      const int64_t offset = __shfl_sync(kWholeWarp, own, row);
      const auto* start =
          reinterpret_cast<const std::byte*>(from + 2 * static_cast<uint64_t>(offset));
#pragma unroll
      for (int column = 0; column < Tiles::kColumns; ++column) {
        if (column >= columns) break;
        ptx::copy_async(to + column * Tiles::kKeys * 128 + swizzled<128>(row, piece),
                        start + 128 * column,
                        offset != KeyPlace::kAbsent && 64 * column + 8 * piece < dim);
      }
    }
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::publish_shared();
  __syncwarp();
}

// The main loop of each of the four producer warps.
template <class Tiles>
__device__ inline void load_tiles(const PrefillArguments& arguments, Stages<Tiles>& stages) {
  constexpr int kHalf = Tiles::kKeys / 2;
  const AttentionArguments& attention = arguments.attention;
  const AttentionParams& params = attention.params;
  const int lane = threadIdx.x % 32;
  const int warp = uniform(threadIdx.x / 32);
  const int is_v = warp / 2;
  const auto& barriers = stages.key_barriers[is_v];
  const int columns = is_v ? Tiles::kValueColumns : Tiles::kColumns;
  // Each lane issues one TMA copy: 64 channels of box_keys keys.
  const int box_keys = attention.plan.prefill.box_keys;
  const int box_row = lane / Tiles::kColumns * box_keys;
  const int column = lane % Tiles::kColumns;

  unsigned claim = blockIdx.x - gridDim.x;
  for (unsigned tile_turn = 0, turn = 0;; ++tile_turn) {
    if (threadIdx.x == 0) announce_tile(arguments, stages, tile_turn, gridDim.x + claim);
    __syncwarp();
    Tile& tile = stages.await_tile(tile_turn);
    if (tile.rows == 0) return;
    for (int block = tile.begin; block < tile.end; block += Tiles::kKeys, ++turn) {
      if (threadIdx.x == 0 && block + Tiles::kKeys >= tile.end) claim = claim_tile(attention);
      const int lowest = window_begin(attention, tile.own_key(0));
      const int first = block + warp % 2 * kHalf;
      const uint32_t to = stages.keys_at(is_v, turn) + warp % 2 * kHalf * 128;
      const bool whole = box_keys > 0 && first >= lowest && first + kHalf <= tile.keys;
      const bool copies = whole && box_row < kHalf && column < columns;
      KeyPlace place = locate_key(attention, tile, first + box_row, copies);
      place.check(attention, tile);
      barriers.await_empty(turn);
      if (whole) {
        __syncwarp();
        if (lane == 0) ptx::arrive_expecting(barriers.full(turn), kHalf * 128 * columns);
        // A bad page has become -1, which is out of bounds, so TMA fills its rows with zeros.
        if (copies) {
          ptx::copy_box(to + (column * Tiles::kKeys + box_row) * 128, &arguments.kv[is_v],
                        {32 * column, tile.kv_head, place.token, static_cast<int>(place.page)},
                        barriers.full(turn));
        }
      } else {
        gather_keys<Tiles>(attention, is_v ? params.v : params.k,
                           is_v ? params.value_dim : params.dim, columns, tile, first, lowest, to);
        if (lane == 0) ptx::arrive(barriers.full(turn));
      }
    }
  }
}

}  // namespace trine::cuda::sm90
