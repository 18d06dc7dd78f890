// Attention's backward pass on mma, for every GPU, dtype and stride. Its products are those of the
// forward pass (warp_attention.cuh), with the owned rows in the place of the queries.
//
// Registers hold the sums of one gradient, so dK and dV have separate blocks, and the grid is the
// tiles of dK, then of dQ, then of dV. The owned rows stay in shared memory, and the streamed ones
// follow them there with cp.async. The epilogue reuses that memory, so that its stores coalesce.
//
// A wide head is cut into slices of 256 channels in f32, and each slice of a gradient has its own
// block. That block loads every slice of both sides in turn for the scores.
#pragma once

#include <algorithm>

#include "cuda/attention/warp_attention.cuh"
#include "cuda/attention_backward/tile.cuh"

namespace trine::cuda::backward {

template <KeyType kType, int kDim>
struct MmaTiles : Staged<kType, kDim> {
  static constexpr int kRowBytes = Staged<kType, kDim>::kKeyBytes;
  static constexpr int kRows = sm80_backward_rows(kType, kDim);
  static constexpr int kRowTiles = kRows == 128 ? 2 : 1;  // Tiles of 16 rows for each warp.
  static constexpr int kThreads = kRows / kRowTiles * 2;
  static constexpr int kBlockRows = kRowBytes <= 256 ? 32 : 16;
  static constexpr bool kSliced = kRowBytes > 512;
  static constexpr int kStages = kSliced ? 1 : 2;

  static constexpr int kOwnBytes = kRows * kRowBytes;
  static constexpr int kBlockBytes = kBlockRows * kRowBytes;
  static constexpr int kResultFloats = kDim + 8;
  static constexpr int kSharedBytes =
      std::max(2 * kOwnBytes + 2 * kStages * kBlockBytes, 4 * kRows * kResultFloats);
  static_assert(kSharedBytes + kStaticSharedBytes <= kSm80SharedBytes);
};

// The fallback load, which converts elements of any float type and stride to f32.
template <int kDim>
__device__ __noinline__ void convert_rows(Heads view, int64_t start, int rows, int room, int dim,
                                          uint32_t to) {
  visit_float(view.dtype, [&]<class T>(T) {
#pragma unroll 4
    for (int i = threadIdx.x; i < room * kDim; i += blockDim.x) {
      const int row = i / kDim;
      const int channel = i % kDim;
      const T* from =
          static_cast<const T*>(view.data) + start + row * view.token_stride + channel * view.step;
      *ptx::shared_pointer<float>(to + swizzled<4 * kDim>(row, channel / 4) + channel % 4 * 4) =
          row < rows && channel < dim ? static_cast<float>(*from) : 0;
    }
  });
}

// Loads `rows` rows from the offset `start`, and fills the rest of kRows with zeros.
template <class Tiles, int kRows>
__device__ __forceinline__ void stage_rows(const Heads& view, int64_t start, int rows, int dim,
                                           uint32_t to) {
  constexpr int kBytes = Tiles::kElementBytes;
  if constexpr (Tiles::kType == KeyType::kF32) {
    const int64_t address = reinterpret_cast<int64_t>(view.data) / 4 + start;
    if (view.dtype != DType::kF32 || view.step != 1 ||
        (address | view.token_stride | dim) % 4 != 0) {
      return convert_rows<Tiles::kDim>(view, start, rows, kRows, dim, to);
    }
  }
  copy_rows<Tiles::kRowBytes, kRows, Tiles::kThreads>(
      static_cast<const std::byte*>(view.data) + kBytes * start, kBytes * view.token_stride, rows,
      kBytes * dim, to);
}

template <class Tiles, class Warp>
__device__ __forceinline__ void write_rows(const Warp& warp, const OwnedTile& tile, int first_row,
                                           float factor, const Heads& view, int dim,
                                           float* results) {
  results += first_row * Tiles::kResultFloats;
#pragma unroll
  for (int i = 0; i < 2 * Tiles::kRowTiles; ++i) {
    warp.store_row(i / 2, i % 2, factor,
                   results + Warp::row_of(i / 2, i % 2) * Tiles::kResultFloats);
  }
  __syncwarp();
  const int rows = min(16 * Tiles::kRowTiles, tile.own.count - first_row);
  const int64_t start = view.offset(tile.outer, tile.own.start + first_row, tile.head);
  visit_float(view.dtype, [&]<class T>(T) {
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < rows * Tiles::kDim; i += 32) {
      const int row = static_cast<unsigned>(i) / Tiles::kDim;
      const int channel = static_cast<unsigned>(i) % Tiles::kDim;
      if (channel >= dim) continue;
      static_cast<T*>(view.data)[start + row * view.token_stride + channel * view.step] =
          T(results[row * Tiles::kResultFloats + channel]);
    }
  });
}

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    mma_gradients(const __grid_constant__ Arguments arguments) {
  constexpr int kBlockRows = Tiles::kBlockRows;
  using Warp = WarpAttention<Tiles, Tiles::kRowTiles, kBlockRows>;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ OwnedTile tile;
  __shared__ __align__(16) RowStatistics streamed_statistics[Tiles::kStages][kBlockRows];
  const AttentionBackwardParams& params = arguments.params;
  const AttentionParams& forward = params.forward;
  const int after_keys = static_cast<int>(blockIdx.x) - arguments.plan.keys.tiles();
  const int after_queries = after_keys - arguments.plan.queries.tiles();
  const bool of_values = after_queries >= 0;
  const bool owns_keys = after_keys < 0 || of_values;
  const int own_channel = Tiles::kSliced ? blockIdx.y * Tiles::kDim : 0;
  const int own_dim = (of_values ? forward.value_dim : forward.dim) - own_channel;
  if (own_dim <= 0) return;
  if (threadIdx.x == 0) {
    const int number = of_values ? after_queries : owns_keys ? blockIdx.x : after_keys;
    tile = find_tile(arguments, owns_keys, number);
  }
  __syncthreads();
  if (tile.own.count == 0) return;

  // Of each pair of tensors, the first is Q or K, and the second dO or V.
  const auto view_of = [&](bool of_keys, int which) -> const Heads& {
    if (of_keys) return which == 0 ? forward.k : forward.v;
    return which == 0 ? forward.q : params.out_gradient;
  };
  const auto dim_of = [&](int which) { return which == 0 ? forward.dim : forward.value_dim; };
  const uint32_t own = ptx::shared_address(shared);
  const auto streamed_at = [&](int step, int which) {
    return own + 2 * Tiles::kOwnBytes + (step % Tiles::kStages * 2 + which) * Tiles::kBlockBytes;
  };
  const int steps = tile.steps(kBlockRows);
  Cursor<kBlockRows> cursor(tile);
  const auto fetch = [&](int step, int channel) {
    const int token = tile.streamed.start + cursor.first;
    const int rows = tile.streamed.count - cursor.first;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Heads& view = view_of(!owns_keys, which);
      stage_rows<Tiles, kBlockRows>(
          view, view.offset(tile.outer, token, cursor.head) + channel * view.step, rows,
          dim_of(which) - channel, streamed_at(step, which));
    }
    if (const int word = threadIdx.x; owns_keys && word < 2 * kBlockRows) {
      const RowStatistics* from = arguments.statistics_of(tile.outer, cursor.head) + token;
      ptx::copy_word_async(
          ptx::shared_address(streamed_statistics[step % Tiles::kStages]) + 4 * word,
          reinterpret_cast<const float*>(from) + word, word < 2 * rows);
    }
    ptx::commit_copies();
  };

  const int first_row = threadIdx.x / 32 * 16 * Tiles::kRowTiles;
  RowStatistics own_statistics[Tiles::kRowTiles][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * Tiles::kRowTiles; ++i) {
    const int row =
        tile.own.start + min(first_row + Warp::row_of(i / 2, i % 2), tile.own.count - 1);
    if (!owns_keys)
      own_statistics[i / 2][i % 2] = arguments.statistics_of(tile.outer, tile.head)[row];
  }
  const auto fetch_own = [&](int channel) {
#pragma unroll 1
    for (int which = 0; which < (of_values ? 1 : 2); ++which) {
      const Heads& view = view_of(owns_keys, which);
      stage_rows<Tiles, Tiles::kRows>(
          view, view.offset(tile.outer, tile.own.start, tile.head) + channel * view.step,
          tile.own.count, dim_of(which) - channel, own + which * Tiles::kOwnBytes);
    }
  };
  if constexpr (!Tiles::kSliced) {
    if (steps > 0) fetch_own(0), fetch(0, 0);
  }

  Warp warp;
  for (int step = 0; step < steps; ++step) {
    const int head = cursor.head;
    const int first = cursor.first;
    const auto multiply = [&](typename Warp::Block& scores, typename Warp::Block& slopes) {
      const uint32_t rows = own + first_row * Tiles::kRowBytes;
      Warp::score(rows, streamed_at(step, 0), scores);
      if (!of_values) Warp::score(rows + Tiles::kOwnBytes, streamed_at(step, 1), slopes);
    };
    typename Warp::Block scores, slopes;
    // The block's own slice comes last, so that its streamed rows are there for the sums.
    for (int slice = 1; Tiles::kSliced; ++slice) {
      const int channel = (blockIdx.y + slice) % gridDim.y * Tiles::kDim;
      __syncthreads();
      if (gridDim.y > 1 || step == 0) fetch_own(channel);
      fetch(step, channel);
      if (slice == gridDim.y) break;
      ptx::wait_copies<0>();
      __syncthreads();
      multiply(scores, slopes);
    }
    cursor.advance(tile);
    ptx::wait_copies<0>();
    __syncthreads();
    if (!Tiles::kSliced && step + 1 < steps) fetch(step + 1, 0);
    if (first_row >= tile.own.count || first + kBlockRows <= first_row + tile.band.low ||
        first >= first_row + 16 * Tiles::kRowTiles + tile.band.high) {
      continue;
    }
    multiply(scores, slopes);
    const auto slope = [&] { return alibi_slope(arguments, owns_keys, tile, head); };
#pragma unroll
    for (int r = 0; r < Tiles::kRowTiles; ++r) {
      if (owns_keys) {
        differentiate<true>(arguments, tile, first_row + 16 * r, first, slope,
                            streamed_statistics[step % Tiles::kStages], scores.scores[r],
                            slopes.scores[r]);
      } else {
        differentiate<false>(arguments, tile, first_row + 16 * r, first, slope, own_statistics[r],
                             scores.scores[r], slopes.scores[r]);
      }
#pragma unroll
      for (int i = 0; i < kBlockRows / 2; ++i) {
        if (of_values) slopes.scores[r][i] = scores.scores[r][i];
      }
      slopes.shrink[r][0] = slopes.shrink[r][1] = 1;
    }
    warp.add_values(streamed_at(step, of_values ? 1 : 0), own_dim, slopes);
  }

  __syncthreads();
  const Heads& gradient = of_values   ? params.v_gradient
                          : owns_keys ? params.k_gradient
                                      : params.q_gradient;
  write_rows<Tiles>(warp, tile, first_row, of_values ? 1 : forward.scale,
                    from_channel(gradient, own_channel), own_dim, reinterpret_cast<float*>(shared));
}

template <KeyType kType>
void launch_sm80(const Gpu& gpu, const Arguments& arguments) {
  const int dim = arguments.params.forward.widest_dim();
  const dim3 blocks(2 * arguments.plan.keys.tiles() + arguments.plan.queries.tiles(),
                    ceil_div(dim, kMaxHeadDim));
  visit_dim(dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    using Tiles = MmaTiles<kType, kDim>;
    launch(gpu, mma_gradients<Tiles>, {blocks, Tiles::kThreads, Tiles::kSharedBytes}, arguments);
  });
}

}  // namespace trine::cuda::backward
