// The partial result that the decode kernels merge.
#pragma once

#include "cuda/device/floats.cuh"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {

// What to subtract from a row's scores before exp. A row that has seen no key has a maximum of
// -inf, and subtracting that would give NaN.
__device__ __forceinline__ float softmax_shift(float max) { return max == -INFINITY ? 0.0F : max; }

// The result of one row over some keys: four channels of its unnormalised output, and the softmax's
// maximum and sum. batch_invariant needs the same rounding wherever these functions are inlined, so
// their FMAs are explicit.
struct SoftmaxState {
  // Reads from a row of partial_floats(kDim) floats.
  template <int kDim>
  static __device__ __forceinline__ SoftmaxState at(const float* row, int channel) {
    return {*reinterpret_cast<const float4*>(row + channel), row[kDim], row[kDim + 1]};
  }

  __device__ void merge(const SoftmaxState& other) {
    const float joint = fmaxf(max, other.max);
    const float mine = ptx::exp2(max - softmax_shift(joint));
    const float theirs = ptx::exp2(other.max - softmax_shift(joint));
    const auto mix = [&](float a, float b) { return fmaf(a, mine, __fmul_rn(b, theirs)); };
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y),
              mix(values.z, other.values.z), mix(values.w, other.values.w)};
    sum = mix(sum, other.sum);
    max = joint;
  }

  // Merges kCount states at once, in a shorter chain of operations. `read(i)` gives one of them.
  template <int kCount, class Read>
  static __device__ __forceinline__ SoftmaxState join(Read read) {
    SoftmaxState states[kCount];
    SoftmaxState joint{{}, -INFINITY, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      states[i] = read(i);
      joint.max = fmaxf(joint.max, states[i].max);
    }
    const float shift = softmax_shift(joint.max);
#pragma unroll
    for (const SoftmaxState& state : states) {
      const float weight = ptx::exp2(__fsub_rn(state.max, shift));
      joint.values = {fmaf(state.values.x, weight, joint.values.x),
                      fmaf(state.values.y, weight, joint.values.y),
                      fmaf(state.values.z, weight, joint.values.z),
                      fmaf(state.values.w, weight, joint.values.w)};
      joint.sum = fmaf(state.sum, weight, joint.sum);
    }
    return joint;
  }

  template <class T>
  __device__ __forceinline__ uint2 normalised() const {
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    return {pack_pair<T>(values.x * factor, values.y * factor),
            pack_pair<T>(values.z * factor, values.w * factor)};
  }

  float4 values;
  float max;
  float sum;
};

}  // namespace trine::cuda
