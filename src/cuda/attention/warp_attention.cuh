// The FlashAttention inner step of one warp, on mma: S = Q K^T, the online softmax, and O += P V.
// It takes kKeys keys at a time from shared memory (staging.cuh), for kRowTiles tiles of 16 rows.
// The decode kernel and the sm_80 prefill kernel both use it.
//
// 16-bit keys are multiplied as they are, and fp8 keys are converted to f16 in registers. f32 uses
// 3xTF32: each operand is split into a high and a low TF32 term, and the product of the two low
// terms is dropped.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/attention/staging.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda {

template <int kCount>
struct Tf32Terms {
  __device__ __forceinline__ void set(int i, float value) {
    high[i] = (__float_as_uint(value) + 0x1000U) & 0xFFFFE000U;
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }

  uint32_t high[kCount];
  uint32_t low[kCount];
};

// Tensor cores round their sums towards zero, so the two small products go to a separate
// accumulator.
__device__ __forceinline__ void multiply_terms(float* large, float* small, const Tf32Terms<4>& a,
                                               const Tf32Terms<4>& b, int pair) {
  ptx::mma<float>(small, a.low, b.high[2 * pair], b.high[2 * pair + 1]);
  ptx::mma<float>(large, a.high, b.high[2 * pair], b.high[2 * pair + 1]);
  ptx::mma<float>(small, a.high, b.low[2 * pair], b.low[2 * pair + 1]);
}

template <class Staged, int kRowTiles, int kKeys>
class WarpAttention {
 public:
  static constexpr KeyType kType = Staged::kType;
  static constexpr int kDim = Staged::kDim;
  static constexpr bool kHalves = is_halves(kType);
  using T = std::conditional_t<kType == KeyType::kBF16, __nv_bfloat16, __half>;

  // The state for one block of keys. weigh() turns its scores into probabilities, and sets `shrink`
  // to the factors that rescale the output accumulators.
  struct Block {
    float scores[kRowTiles][kKeys / 2] = {};
    float shrink[kRowTiles][2];
  };

  // The index of one of this lane's rows, counted from the warp's first row.
  static __device__ int row_of(int row_tile, int half) {
    return 16 * row_tile + 8 * half + threadIdx.x % 32 / 4;
  }

  // Adds Q K^T to the scores. `queries` is the address of the warp's first row.
  static __device__ __forceinline__ void score(uint32_t queries, uint32_t keys, Block& block) {
    const int lane = threadIdx.x % 32;
    const uint32_t q_start = queries + swizzled<Staged::kQueryStride>(lane % 16, lane / 16);
    const uint32_t k_start =
        keys + swizzled<Staged::kKeyBytes>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    constexpr int kQuerySteps = Staged::kQueryBytes / Staged::kKeyBytes;
    [[maybe_unused]] float small[kKeys / 2] = {};
    constexpr int kUnrolled = kType != KeyType::kF32 ? 16
                              : kDim == 256          ? 1
                                                     : 4;  // As registers allow.
#pragma unroll kUnrolled
    for (int step = 0; step < Staged::kKeyBytes / 32; ++step) {
      uint32_t q[kRowTiles][kQuerySteps][4];
#pragma unroll
      for (int i = 0; i < kRowTiles * kQuerySteps; ++i) {
        ptx::load_matrices(q[i / kQuerySteps][i % kQuerySteps],
                           advance(q_start, step * kQuerySteps + i % kQuerySteps) +
                               i / kQuerySteps * 16 * Staged::kQueryStride);
      }
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        uint32_t k[4];
        ptx::load_matrices(k, advance(k_start, step) + n * 16 * Staged::kKeyBytes);
        if constexpr (kType == KeyType::kF32) {
          static_assert(kRowTiles == 1);
          Tf32Terms<4> a, b;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            a.set(i, __uint_as_float(q[0][0][i]));
            b.set(i, __uint_as_float(k[i]));
          }
          multiply_terms(&block.scores[0][8 * n], &small[8 * n], a, b, 0);
          multiply_terms(&block.scores[0][8 * n + 4], &small[8 * n + 4], a, b, 1);
        } else {
#pragma unroll
          for (int i = 0; i < 2 * kQuerySteps; ++i) {
            const uint2 b = kHalves ? uint2{k[2 * (i % 2)], k[2 * (i % 2) + 1]}
                                    : ptx::widen_fp8(k[2 * (i % 2) + i / 2]);
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) {
              ptx::mma<T>(&block.scores[r][8 * n + 4 * (i % 2)], q[r][i / 2], b.x, b.y);
            }
          }
        }
      }
    }
    if constexpr (kType == KeyType::kF32) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) block.scores[0][i] += small[i];
    }
  }

  // Applies the scale, the softcap, the variants and the masks, and updates the online softmax.
  // `first` is the block's first key, and `first_row` is the warp's first row in `table`.
  template <int kRows>
  __device__ __forceinline__ void weigh(const AttentionArguments& arguments, const Tile& tile,
                                        const RowTable<kRows>& table, int first_row, int first,
                                        Block& block) {
    const AttentionParams& params = arguments.params;
    const bool plain =
        !arguments.adjusts_scores &&
        first + kKeys <= window_end(arguments, table.own_keys[first_row], tile.keys) &&
        first > table.own_keys[first_row + 16 * kRowTiles - 1] - params.window;
#pragma unroll
    for (int r = 0; r < kRowTiles && !kHalves; ++r) {
      const int row = first_row + row_of(r, 0);
      scale_rows(block.scores[r], {table.factors[row], table.factors[row + 8]});
    }
    if (!plain) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const int row = first_row + row_of(r, 0);
        if (params.softcap > 0) cap_scores(block.scores[r], arguments.cap_scale);
        const int own_keys[2] = {table.own_keys[row], table.own_keys[row + 8]};
        if (arguments.has_variants) {
          vary_scores(arguments, block.scores[r], first, own_keys, &table.variants[row]);
        }
        mask_scores(arguments, block.scores[r], first, own_keys, tile.keys);
      }
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      softmax_[r].weigh(block.scores[r], arguments.log2_scale, block.shrink[r]);
      if constexpr (kType != KeyType::kF32) scale_rows(values_[r], block.shrink[r]);
    }
  }

  // Computes O += P V.
  __device__ __forceinline__ void add_values(uint32_t from, int dim, const Block& block) {
    if constexpr (kType == KeyType::kF32) {
      add_f32_values(from, dim, block);
    } else {
      add_narrow_values(from, block);
    }
  }

  __device__ const RunningSoftmax& softmax(int row_tile) const { return softmax_[row_tile]; }

  // Writes this lane's channels of one output row, times `factor`, into an array of kDim floats.
  __device__ __forceinline__ void store_row(int row_tile, int half, float factor, float* to) const {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < kDim / 16; ++n) {
      const float* own = &values_[row_tile][8 * n + 2 * half];
      const float4 four = {own[0] * factor, own[1] * factor, own[4] * factor, own[5] * factor};
      if constexpr (kHalves) {
        reinterpret_cast<float2*>(to)[8 * n + quad_lane] = {four.x, four.y};
        reinterpret_cast<float2*>(to)[8 * n + 4 + quad_lane] = {four.z, four.w};
      } else {
        reinterpret_cast<float4*>(to)[4 * n + quad_lane] = {four.x, four.z, four.y, four.w};
      }
    }
  }

 private:
  __device__ __forceinline__ void add_narrow_values(uint32_t from, const Block& block) {
    const int lane = threadIdx.x % 32;
    const uint32_t start = from + swizzled<Staged::kKeyBytes>(lane % 16, lane / 16);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t p[kRowTiles][4];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) pack_weights<T>(&block.scores[r][8 * step], p[r]);
      const auto multiply = [&](int tile, uint32_t low_keys, uint32_t high_keys) {
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          ptx::mma<T>(&values_[r][4 * tile], p[r], low_keys, high_keys);
        }
      };
#pragma unroll
      for (int n = 0; n < Staged::kKeyBytes / 16; n += 2) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, advance(start, n / 2) + step * 16 * Staged::kKeyBytes);
#pragma unroll
        for (int piece = 0; piece < 2; ++piece) {
          if constexpr (kHalves) {
            multiply(n + piece, v[2 * piece], v[2 * piece + 1]);
          } else {
            // A register holds two channels of two keys. The even channels go to one mma tile, and
            // the odd ones to the next.
            const uint2 low = ptx::widen_fp8(__byte_perm(v[2 * piece], 0, 0x3120));
            const uint2 high = ptx::widen_fp8(__byte_perm(v[2 * piece + 1], 0, 0x3120));
            multiply(2 * (n + piece), low.x, high.x);
            multiply(2 * (n + piece) + 1, low.y, high.y);
          }
        }
      }
    }
  }

  // Tensor cores round towards zero, and that bias would build up along the keys. So each block of
  // keys is summed from zero, and then added to the output with an ordinary FMA.
  __device__ __forceinline__ void add_f32_values(uint32_t from, int dim, const Block& block) {
    const int lane = threadIdx.x % 32;
    Tf32Terms<4> p[kKeys / 8];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) p[i / 4].set(i % 2 * 2 + i / 2 % 2, block.scores[0][i]);
    uint32_t starts[2];
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      starts[key] =
          from + swizzled<Staged::kKeyBytes>(lane % 4 * 2 + key, lane / 8) + lane / 4 % 2 * 8;
    }
#pragma unroll
    for (int n = 0; n < kDim / 16; ++n) {
      // Besides skipping padding, this branch keeps ptxas from hoisting so many loads that it
      // spills.
      if ((kDim == 256 || n % 2 == 0) && 16 * n >= dim) return;
      float large[8] = {};
      float small[8] = {};
#pragma unroll
      for (int step = 0; step < kKeys / 8; ++step) {
        Tf32Terms<4> v;
#pragma unroll
        for (int key = 0; key < 2; ++key) {
          const float2 pair = *static_cast<const float2*>(
              __cvta_shared_to_generic(advance(starts[key], 2 * n) + step * 8 * Staged::kKeyBytes));
          v.set(key, pair.x);
          v.set(2 + key, pair.y);
        }
        multiply_terms(large, small, p[step], v, 0);
        multiply_terms(large + 4, small + 4, p[step], v, 1);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = values_[0][8 * n + i];
        value = fmaf(value, block.shrink[0][i / 2 % 2], large[i] + small[i]);
      }
    }
  }

  float values_[kRowTiles][kDim / 2] = {};
  RunningSoftmax softmax_[kRowTiles];
};

}  // namespace trine::cuda
