// Prefill attention on mma, in the manner of FlashAttention-2. A block takes one tile of rows
// (plan.h), and its warps divide the rows.
//
// The queries stay in shared memory. K and V follow them there in a two-stage cp.async pipeline,
// one block of keys ahead of the computation, and their pages are looked up two blocks ahead. The
// epilogue reuses all of that memory, so that its stores to the output coalesce.
#pragma once

#include <algorithm>

#include "cuda/attention/wide.cuh"

namespace trine::cuda::sm80 {

template <KeyType kType, int kDim>
struct PrefillTiles : Staged<kType, kDim> {
  using Base = Staged<kType, kDim>;
  static constexpr bool kReadsOnce = false;
  static constexpr bool kF32 = kType == KeyType::kF32;
  static constexpr int kRows = sm80_tile_rows(kType, kDim);
  static constexpr int kRowTiles = kRows == 128 ? 2 : 1;  // Tiles of 16 rows for each warp.
  static constexpr int kThreads = kRows / kRowTiles * 2;
  // The most keys for which the accumulators fit in registers, and the pipeline in shared memory.
  static constexpr int kKeys = kDim == 256              ? (kF32 ? 16 : 32)
                               : kF32                   ? 32
                               : kDim == 64             ? 64
                               : kType == KeyType::kFp8 ? 32
                                                        : 48;

  // Offsets and sizes in shared memory.
  static constexpr int kBlockBytes = kKeys * Base::kKeyBytes;
  static constexpr int kStagesAt = kRows * Base::kQueryBytes;
  static constexpr int kResultFloats = kDim + 8;
  static constexpr int kSharedBytes =
      std::max(kStagesAt + 4 * kBlockBytes, 4 * kRows * kResultFloats);
  // The static arrays come first, and dynamic shared memory starts at the next multiple of 128.
  static constexpr int kStaticBytes =
      sizeof(Tile) + sizeof(RowTable<kRows>) + sizeof(int64_t[2][2 * kKeys]);
  static_assert(round_up(kStaticBytes, 128) + kSharedBytes <= kSm80SharedBytes);
};

// `offsets` is room for each row's offset in out.
template <class Tiles, class Warp>
__device__ __forceinline__ void write_rows(const AttentionArguments& arguments, const Tile& tile,
                                           int64_t* offsets, int first_row, const Warp& warp,
                                           float* results) {
  if (const int lane = threadIdx.x % 32; lane < 16 * Tiles::kRowTiles) {
    offsets[first_row + lane] = tile.offset(arguments, arguments.params.out, first_row + lane);
  }
#pragma unroll
  for (int i = 0; i < 2 * Tiles::kRowTiles; ++i) {
    const int row = first_row + Warp::row_of(i / 2, i % 2);
    const RunningSoftmax& softmax = warp.softmax(i / 2);
    const float factor =
        finish_row(arguments, tile, row, softmax.max[i % 2], softmax.row_sum(i % 2),
                   threadIdx.x % 4 == 0 && row < tile.rows);
    warp.store_row(i / 2, i % 2, factor, results + row * Tiles::kResultFloats);
  }
  __syncwarp();
  constexpr int kFours = Tiles::kDim / 4;
  const int fours = min(16 * Tiles::kRowTiles, tile.rows - first_row) * kFours;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < fours; i += 32) {
    const int row = first_row + static_cast<unsigned>(i) / kFours;
    const int channel = static_cast<unsigned>(i) % kFours * 4;
    if (channel >= arguments.params.value_dim) continue;
    write_four(arguments, offsets[row], channel,
               *reinterpret_cast<const float4*>(results + row * Tiles::kResultFloats + channel));
  }
}

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    prefill(const __grid_constant__ AttentionArguments arguments) {
  constexpr int kKeys = Tiles::kKeys;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Tile tile;
  __shared__ RowTable<Tiles::kRows> table;
  __shared__ int64_t offsets[2][2 * kKeys];
  const AttentionParams& params = arguments.params;
  if (!enter_prefill_tile(arguments, tile, table)) return;

  const uint32_t queries = ptx::shared_address(shared);
  const auto keys_at = [&](int stage) {
    return queries + Tiles::kStagesAt + stage * 2 * Tiles::kBlockBytes;
  };
  const auto copy_block = [&](int stage) {
    copy_keys<Tiles, kKeys, Tiles::kThreads>(arguments, params.k, params.dim, offsets[stage],
                                             keys_at(stage));
    copy_keys<Tiles, kKeys, Tiles::kThreads>(arguments, params.v, params.value_dim,
                                             offsets[stage] + kKeys,
                                             keys_at(stage) + Tiles::kBlockBytes);
    ptx::commit_copies();
  };
  const auto locate = [&](int key, bool takes_part) {
    return locate_key(arguments, tile, key, takes_part && key < tile.end);
  };
  if (params.only_prefill) tile.begin -= tile.begin % kKeys;  // A block may have 48 keys.
  const int own = threadIdx.x;
  const KeyPlace opening = locate(tile.begin + own, own < 2 * kKeys);
  stage_queries<Tiles, Tiles::kThreads>(arguments, tile, table, shared);
  if (own < 2 * kKeys)
    note_key<kKeys>(arguments, tile, opening, &offsets[own / kKeys][own % kKeys]);
  __syncthreads();
  copy_block(0);

  using Warp = WarpAttention<Tiles, Tiles::kRowTiles, kKeys>;
  Warp warp;
  const int first_row = threadIdx.x / 32 * 16 * Tiles::kRowTiles;
  for (int first = tile.begin, stage = 0; first < tile.end; first += kKeys, stage ^= 1) {
    ptx::wait_copies<0>();
    __syncthreads();
    if (first + kKeys < tile.end) {
      const KeyPlace place = locate(first + 2 * kKeys + own, own < kKeys);
      copy_block(stage ^ 1);
      if (own < kKeys) note_key<kKeys>(arguments, tile, place, &offsets[stage][own]);
    }
    const int last_own_key = table.own_keys[first_row + 16 * Tiles::kRowTiles - 1];
    if (first_row >= tile.rows || first >= last_own_key + arguments.reach) continue;
    typename Warp::Block block;
    Warp::score(queries + first_row * Tiles::kQueryBytes, keys_at(stage), block);
    warp.weigh(arguments, tile, table, first_row, first, block);
    warp.add_values(keys_at(stage) + Tiles::kBlockBytes, params.value_dim, block);
  }

  ptx::wait_copies<0>();
  __syncthreads();
  write_rows<Tiles>(arguments, tile, table.offsets, first_row, warp,
                    reinterpret_cast<float*>(shared));
}

}  // namespace trine::cuda::sm80

namespace trine::cuda {

template <KeyType kType>
void launch_sm80_prefill(const Gpu& gpu, const AttentionArguments& arguments) {
  const auto blocks = static_cast<unsigned>(arguments.plan.prefill.blocks);
  const int dim = arguments.params.widest_dim();
  if (dim > kMaxHeadDim) {
    using Wide = WideTiles<kType>;
    return launch(gpu, wide_prefill<Wide>, {blocks, Wide::kThreads, Wide::kSharedBytes}, arguments);
  }
  visit_dim(dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    using Tiles = sm80::PrefillTiles<kType, kDim>;
    launch(gpu, sm80::prefill<Tiles>, {blocks, Tiles::kThreads, Tiles::kSharedBytes}, arguments);
  });
}

}  // namespace trine::cuda
