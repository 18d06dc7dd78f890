// The online softmax and the attention epilogue. Scores stay in the accumulator layout of mma and
// wgmma, in which a lane holds two rows of a 16-row tile. Its element i belongs to the upper or
// lower of those rows as i / 2 % 2 is 0 or 1, and to key i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "cuda/attention/state.cuh"
#include "cuda/attention/variants.cuh"
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {

// This uses tanhf because tanh.approx is accurate to only 11 bits, which a softcap of 50 would turn
// into errors of 2%.
template <int kCount>
__device__ __forceinline__ void cap_scores(float (&scores)[kCount], float scale) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = tanhf(scores[i] * scale);
}

// Applies the causal and sliding-window masks, each only if it hides a key from some row of the
// warp. `first` is the key of the first score.
template <int kCount>
__device__ __forceinline__ void mask_scores(const AttentionArguments& arguments,
                                            float (&scores)[kCount], int first,
                                            const int (&own_keys)[2], int keys) {
  const int column = first + threadIdx.x % 4 * 2;
  const auto end = [&](int half) { return window_end(arguments, own_keys[half], keys); };
  const auto begin = [&](int half) { return window_begin(arguments, own_keys[half]); };
  if (__any_sync(kWholeWarp, first + 2 * kCount > end(0))) {
    const int limits[2] = {end(0) - column, end(1) - column};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 4 * 8 + i % 2 >= limits[i / 2 % 2]) scores[i] = -INFINITY;
    }
  }
  if (__any_sync(kWholeWarp, first <= own_keys[1] - arguments.params.window)) {
    const int limits[2] = {begin(0) - column, begin(1) - column};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 4 * 8 + i % 2 < limits[i / 2 % 2]) scores[i] = -INFINITY;
    }
  }
}

// The state of the online softmax for a lane's two rows.
struct RunningSoftmax {
  // Replaces scores (S) by unnormalised probabilities (P), which this code calls weights. `shrink`
  // receives the factor by which each row's output accumulator must be rescaled.
  template <int kCount>
  __device__ __forceinline__ void weigh(float (&scores)[kCount], float log2_scale,
                                        float (&shrink)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half];
      float odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kCount; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      const float largest = fmaxf(max[half], warp_reduce<4>(fmaxf(even, odd), Max()) * log2_scale);
      shrink[half] = ptx::exp2(max[half] - softmax_shift(largest));
      max[half] = largest;
    }
    float added[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int half = i / 2 % 2;
      scores[i] = ptx::exp2(fmaf(scores[i], log2_scale, -softmax_shift(max[half])));
      added[half] = i == 2 * half ? scores[i] : added[half] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) sum[half] = fmaf(sum[half], shrink[half], added[half]);
  }

  __device__ float row_sum(int half) const { return warp_reduce<4>(sum[half], Sum()); }

  float max[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  // Over this lane's keys only; row_sum completes it.
};

template <int kCount>
__device__ __forceinline__ void scale_rows(float (&values)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factors[i / 2 % 2];
}

// Packs the probabilities of 16 keys as the A fragment of the product P V.
template <class T>
__device__ __forceinline__ void pack_weights(const float* weights, uint32_t (&to)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = pack_pair<T>(weights[2 * i], weights[2 * i + 1]);
}

// Returns the factor that normalises a row's accumulated output, allowing for V's scale and the
// attention sink. The one thread of the row that passes `writes_lse` also stores its log-sum-exp.
__device__ inline float finish_row(const AttentionArguments& arguments, const Tile& tile, int row,
                                   float max, float sum, bool writes_lse) {
  const AttentionParams& params = arguments.params;
  float factor = params.v_scale.at(tile.kv_head);
  if (params.sinks.data != nullptr && tile.index < params.seqs) {
    const float sink = load_float(params.sinks, tile.head(arguments, row) * params.sinks.step) *
                       static_cast<float>(M_LOG2E);
    const float joint = fmaxf(max, sink);
    const float shrink = ptx::exp2(max - softmax_shift(joint));
    sum = fmaf(sum, shrink, ptx::exp2(sink - softmax_shift(joint)));
    factor *= shrink;
    max = joint;
  }
  if (tile.poisoned) sum = NAN;
  if (writes_lse && params.lse.data != nullptr) {
    static_cast<float*>(params.lse.data)[tile.offset(arguments, params.lse, row)] =
        (max + log2f(sum)) * static_cast<float>(M_LN2);
  }
  return sum == 0 ? 0 : __fdividef(factor, sum);
}

__device__ inline void write_four(const AttentionArguments& arguments, int64_t row_offset,
                                  int channel, float4 values) {
  const Heads& out = arguments.params.out;
  if (arguments.vector_out) return store_four(out, row_offset + channel, values);
  const float each[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < arguments.params.value_dim) {
      store_float(out, row_offset + (channel + i) * out.step, each[i]);
    }
  }
}

// Normalises and stores four channels of a row, and with the first four its LSE.
__device__ __forceinline__ void write_result(const AttentionArguments& arguments, const Tile& tile,
                                             int row, int64_t row_offset, int channel,
                                             const SoftmaxState& state) {
  const float factor = finish_row(arguments, tile, row, state.max, state.sum, channel == 0);
  const float4 values = state.values;
  write_four(arguments, row_offset, channel,
             {values.x * factor, values.y * factor, values.z * factor, values.w * factor});
}

}  // namespace trine::cuda
