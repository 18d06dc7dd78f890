// 16-bit attention on tensor cores, for decode and prefill.
//
// The block's queries stay in shared memory. Keys and values arrive there by asynchronous copies, a
// block of keys ahead, and their addresses are looked up two blocks ahead. Each row is stored as
// 16-byte pieces, piece p of row r at place p ^ (r % 8), so that ldmatrix meets no bank twice.
// Warps are laid out as kQueryWarps x kKeyWarps, and each keeps a softmax state of its own.
#pragma once

#include <algorithm>

#include "cuda/attention/tile.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda::sm80 {

template <AttentionKernel kKernel, int kHeadDim>
struct AttentionTiles {
  static constexpr bool kNarrow = kKernel == AttentionKernel::kNarrow;
  static constexpr int kDim = kHeadDim;
  static constexpr int kRows = tile_rows(kKernel, kDim);
  static constexpr int kQueryWarps = kNarrow ? 1 : 4;
  static constexpr int kKeyWarps = !kNarrow ? 1 : kDim == 256 ? 2 : 4;
  // As many as leave the wide kernel's accumulators in registers.
  static constexpr int kKeys = kDim == 256 ? 32 : kDim == 128 && !kNarrow ? 48 : 64;

  static constexpr int kThreads = 32 * kQueryWarps * kKeyWarps;
  static constexpr int kRowTiles = kRows / kQueryWarps / 16;  // Of one warp.
  static constexpr int kWarpKeys = kKeys / kKeyWarps;
  static constexpr int kRowBytes = 2 * kDim;
  static constexpr int kBlockBytes = kKeys * kRowBytes;

  // Queries, two stages of keys and values, and two stages of offsets. The states reuse it all.
  static constexpr int kStagesAt = kRows * kRowBytes;
  static constexpr int kOffsetsAt = kStagesAt + 4 * kBlockBytes;
  static constexpr int kSharedBytes = kOffsetsAt + 2 * kKeys * sizeof(KeyOffsets);
  static_assert(kKeyWarps * kRows * partial_floats(kDim) * sizeof(float) <= kSharedBytes);
  static_assert(kSharedBytes + round_up(sizeof(SharedTile<kRows>), 128) <= 99 << 10);
};

template <class Tiles>
__device__ __forceinline__ uint32_t swizzled(unsigned row, unsigned piece) {
  return row * Tiles::kRowBytes + ((piece ^ (row % 8)) << 4);
}

// The same row, `pairs` times two pieces further on. `start` is the address of piece 0 or 1, in a
// buffer that is aligned to 128 bytes.
__device__ __forceinline__ uint32_t advance(uint32_t start, int pairs) {
  return (start ^ (pairs % 4 << 5)) + pairs / 4 * 128;
}

template <class T, class Tiles>
__device__ __forceinline__ void copy_queries(const AttentionParams& params,
                                             const SharedTile<Tiles::kRows>& tile, uint32_t to) {
  constexpr int kPieces = Tiles::kDim / 8;
  const int piece = threadIdx.x % kPieces;
#pragma unroll 4
  for (int row = threadIdx.x / kPieces; row < Tiles::kRows; row += Tiles::kThreads / kPieces) {
    const bool present = row < tile.rows && piece * 8 < params.dim;
    const int64_t offset = present ? tile.q_offsets[row] + piece * 8 : 0;
    ptx::copy_async(to + swizzled<Tiles>(row, piece), static_cast<const T*>(params.q.data) + offset,
                    present);
  }
}

template <class T, class Tiles>
__device__ __forceinline__ void copy_block(const AttentionParams& params, const KeyOffsets* offsets,
                                           uint32_t to) {
  constexpr int kPieces = Tiles::kDim / 8;
  constexpr int kRowStep = Tiles::kThreads / kPieces;
  const int piece = threadIdx.x % kPieces;
  const T* k = static_cast<const T*>(params.k.data) + piece * 8;
  const T* v = static_cast<const T*>(params.v.data) + piece * 8;
#pragma unroll
  for (int i = 0; i < Tiles::kKeys / kRowStep; ++i) {
    const unsigned row = i * kRowStep + threadIdx.x / kPieces;
    const KeyOffsets at = offsets[row];
    const bool present = at.k != KeyOffsets::kAbsent && piece * 8 < params.dim;
    const uint32_t place = to + swizzled<Tiles>(row % 8, piece) + row / 8 * 8 * Tiles::kRowBytes;
    // Doubled into bytes, the absent offset wraps to 0.
    ptx::copy_async(place, k + at.k, present);
    ptx::copy_async(place + Tiles::kBlockBytes, v + at.v, present);
  }
}

// One warp's rows. A lane holds two rows of each tile of 16; `half` says which.
template <class T, class Tiles>
struct WarpAttention {
  static constexpr int kRowTiles = Tiles::kRowTiles;
  static constexpr int kKeyTiles = Tiles::kWarpKeys / 8;
  static constexpr int kDimTiles = Tiles::kDim / 8;
  using Scores = float[kRowTiles][kKeyTiles][4];

  __device__ WarpAttention()
      : first_row(threadIdx.x / 32 % Tiles::kQueryWarps * kRowTiles * 16),
        first_key(threadIdx.x / 32 / Tiles::kQueryWarps * Tiles::kWarpKeys) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) max[i / 2][i % 2] = -INFINITY;
  }

  __device__ int row_of(int row_tile, int half) const {
    return first_row + 16 * row_tile + 8 * half + threadIdx.x % 32 / 4;
  }

  __device__ __forceinline__ void score(uint32_t queries, uint32_t keys, Scores& scores) const {
    const int lane = threadIdx.x % 32;
    const uint32_t q_start = queries + swizzled<Tiles>(first_row + lane % 16, lane / 16);
    const uint32_t k_start =
        keys + swizzled<Tiles>(first_key + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < Tiles::kDim / 16; ++step) {
      uint32_t q[kRowTiles][4];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        ptx::load_matrices(q[r], advance(q_start, step) + r * 16 * Tiles::kRowBytes);
      }
#pragma unroll
      for (int n = 0; n < kKeyTiles; n += 2) {
        uint32_t k[4];
        ptx::load_matrices(k, advance(k_start, step) + n * 8 * Tiles::kRowBytes);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          ptx::mma<T>(scores[r][n], q[r], k[0], k[1]);
          ptx::mma<T>(scores[r][n + 1], q[r], k[2], k[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void mask(const int* key_ends, int block, Scores& scores) const {
    const int key = block + first_key + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int limit = key_ends[row_of(i / 2, i % 2)] - key;
#pragma unroll
      for (int j = 0; j < 2 * kKeyTiles; ++j) {
        if (j / 2 * 8 + j % 2 >= limit) scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
      }
    }
  }

  // Turns scores into weights, and shrinks the state to their scale.
  __device__ __forceinline__ void weigh(float log2_scale, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int r = i / 2;
      const int half = i % 2;
      float largest = -INFINITY;
#pragma unroll
      for (int n = 0; n < kKeyTiles; ++n) {
        largest = fmaxf(largest, fmaxf(scores[r][n][2 * half], scores[r][n][2 * half + 1]));
      }
      largest = fmaxf(max[r][half], warp_reduce<4>(largest, Max()) * log2_scale);
      const float shift = softmax_shift(largest);
      const float shrink = ptx::exp2(max[r][half] - shift);
      max[r][half] = largest;
      sum[r][half] *= shrink;
#pragma unroll
      for (int j = 0; j < 2 * kKeyTiles; ++j) {
        float& weight = scores[r][j / 2][2 * half + j % 2];
        weight = ptx::exp2(fmaf(weight, log2_scale, -shift));
        sum[r][half] += weight;
      }
#pragma unroll
      for (int j = 0; j < 2 * kDimTiles; ++j) values[r][j / 2][2 * half + j % 2] *= shrink;
    }
  }

  __device__ __forceinline__ void add_values(uint32_t from, const Scores& weights) {
    const int lane = threadIdx.x % 32;
    const uint32_t start = from + swizzled<Tiles>(first_key + lane % 16, lane / 16);
#pragma unroll
    for (int step = 0; step < kKeyTiles / 2; ++step) {
      uint32_t p[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        const float* pair = &weights[i / 4][2 * step + i % 4 / 2][i % 2 * 2];
        p[i / 4][i % 4] = pack_pair<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int n = 0; n < kDimTiles; n += 2) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, advance(start, n / 2) + step * 16 * Tiles::kRowBytes);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          ptx::mma<T>(values[r][n], p[r], v[0], v[1]);
          ptx::mma<T>(values[r][n + 1], p[r], v[2], v[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_states(float* states) const {
    const int part = first_key / Tiles::kWarpKeys;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int r = i / 2;
      const int half = i % 2;
      auto* to = reinterpret_cast<float2*>(states + (part * Tiles::kRows + row_of(r, half)) *
                                                        partial_floats(Tiles::kDim));
#pragma unroll
      for (int n = 0; n < kDimTiles; ++n) {
        to[4 * n + threadIdx.x % 4] = {values[r][n][2 * half], values[r][n][2 * half + 1]};
      }
      const float total = warp_reduce<4>(sum[r][half], Sum());
      if (threadIdx.x % 4 == 0) to[Tiles::kDim / 2] = {max[r][half], total};
    }
  }

  const int first_row;
  const int first_key;
  float values[kRowTiles][kDimTiles][4] = {};
  float max[kRowTiles][2];
  float sum[kRowTiles][2] = {};  // Of this lane's keys only.
};

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    attention(const __grid_constant__ AttentionArguments arguments) {
  constexpr int kKeys = Tiles::kKeys;
  extern __shared__ __align__(128) std::byte shared[];
  const AttentionParams& params = arguments.params;
  __shared__ SharedTile<Tiles::kRows> tile;
  if (!start_tile<kKeys>(arguments, tile)) return;

  const uint32_t queries = ptx::shared_address(shared);
  const auto stage_at = [&](int stage) {
    return queries + Tiles::kStagesAt + stage * 2 * Tiles::kBlockBytes;
  };
  auto* offsets = reinterpret_cast<KeyOffsets*>(shared + Tiles::kOffsetsAt);
  copy_queries<T, Tiles>(params, tile, queries);
  for (int key = threadIdx.x; key < 2 * kKeys; key += Tiles::kThreads) {
    offsets[key] = locate_key(arguments, tile, tile.key_begin + key);
  }
  __syncthreads();
  copy_block<T, Tiles>(params, offsets, stage_at(0));
  ptx::commit_copies();

  WarpAttention<T, Tiles> warp;
  for (int block = tile.key_begin, stage = 0; block < tile.key_end; block += kKeys, stage ^= 1) {
    ptx::wait_copies<0>();
    __syncthreads();
    if (block + kKeys < tile.key_end) {
      copy_block<T, Tiles>(params, offsets + (stage ^ 1) * kKeys, stage_at(stage ^ 1));
      ptx::commit_copies();
      if (threadIdx.x < kKeys) {
        offsets[stage * kKeys + threadIdx.x] =
            locate_key(arguments, tile, block + 2 * kKeys + threadIdx.x);
      }
    }
    if (warp.first_row >= tile.rows) continue;
    if (block >= tile.key_ends[warp.first_row + 16 * Tiles::kRowTiles - 1]) continue;
    typename WarpAttention<T, Tiles>::Scores scores = {};
    warp.score(queries, stage_at(stage), scores);
    if (block + kKeys > tile.key_ends[warp.first_row]) warp.mask(tile.key_ends, block, scores);
    warp.weigh(arguments.log2_scale, scores);
    warp.add_values(stage_at(stage) + Tiles::kBlockBytes, scores);
  }

  ptx::wait_copies<0>();
  __syncthreads();
  auto* states = reinterpret_cast<float*>(shared);
  warp.store_states(states);
  finish_tile<Tiles::kDim, Tiles::kRows, Tiles::kKeyWarps, Tiles::kThreads>(arguments, tile,
                                                                            states);
}

}  // namespace trine::cuda::sm80

namespace trine::cuda {

template <class T>
void launch_sm80_attention(const Gpu& gpu, const AttentionArguments& arguments) {
  const auto run = [&]<class Tiles>(Tiles) {
    launch(gpu, sm80::attention<T, Tiles>,
           {attention_blocks(arguments.pass), Tiles::kThreads, Tiles::kSharedBytes}, arguments);
  };
  visit_dim(arguments.params.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    if (arguments.pass.kernel == AttentionKernel::kNarrow) {
      run(sm80::AttentionTiles<AttentionKernel::kNarrow, kDim>());
    } else {
      run(sm80::AttentionTiles<AttentionKernel::kWide, kDim>());
    }
  });
}

}  // namespace trine::cuda
