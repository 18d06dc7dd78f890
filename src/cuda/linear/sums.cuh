// One warp's accumulators and epilogue in the tiled ternary kernels. mma and wgmma lay their
// accumulators out alike: for each panel, lane 4g + t holds rows g and g + 8 of tokens 8j + 2t and
// 8j + 2t + 1.
#pragma once

#include "cuda/linear/arguments.cuh"
#include "cuda/linear/weights.cuh"

namespace trine::cuda {

template <class Traits>
struct WarpSums {
  static constexpr int kPanels = Traits::kPanels;
  static constexpr int kCount = Traits::kTokens / 2;
  // Integers add up exactly in any order, so int8 sums stay integers for as long as they can.
  using Result = std::conditional_t<Traits::kStepwise, float, SumOf<Traits::kOperand>>;

  // The promotion of a stepwise kernel: scales the accumulators and adds them to the f32 totals.
  // `scales` starts at the warp's first row.
  __device__ __forceinline__ void scale_step(const float* scales) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      const float* from = scales + p * kPanelRows + threadIdx.x % 32 / 4;
      const float pair[2] = {from[0], from[8]};
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        totals[p][i] += static_cast<float>(sums[p][i]) * pair[i / 2 % 2];
    }
  }

  __device__ __forceinline__ Result& result(int panel, int i) {
    if constexpr (Traits::kStepwise) {
      return totals[panel][i];
    } else {
      return sums[panel][i];
    }
  }

  SumOf<Traits::kOperand> sums[kPanels][kCount] = {};
  float totals[kPanels][kCount] = {};
};

// The epilogue, which applies scales and biases to a warp's accumulators and stores the results.
template <class Traits>
struct WarpOutput {
  static constexpr int kHalves = 2 * Traits::kPanels;  // This lane has one row in each half panel.

  __device__ __forceinline__ WarpOutput(const PackedLinearParams& params, int warp_row, int token)
      : first_row(warp_row), first_token(token) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = row_of(half);
      scales[half] =
          !Traits::kStepwise && row < params.weight.rows ? __ldg(params.weight.scales + row) : 1;
      biases[half] = bias_of(params, row);
    }
  }

  __device__ __forceinline__ int row_of(int half) const {
    return first_row + 8 * half + threadIdx.x % 32 / 4;
  }

  // The result for this lane's token number `index`, whose dequantisation scale is `unit`.
  __device__ __forceinline__ float value(WarpSums<Traits>& sums, int half, int index,
                                         float unit) const {
    const auto sum = sums.result(half / 2, index / 2 * 4 + half % 2 * 2 + index % 2);
    return scaled_result<Traits::kOperand>(static_cast<float>(sum), scales[half], unit,
                                           biases[half]);
  }

  __device__ __forceinline__ static int token_of(int index) {
    return index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2;
  }

  // Stores the results one element at a time. offset_of(token) gives a token's offset in the output
  // and unit_of(token) its dequantisation scale. Both count tokens from the tile's first.
  template <class OffsetOf, class UnitOf>
  __device__ __forceinline__ void store(const PackedLinearParams& params, WarpSums<Traits>& sums,
                                        OffsetOf offset_of, UnitOf unit_of) const {
    const int tokens = static_cast<int>(params.x.count) - first_token;
    const int rows = static_cast<int>(params.weight.rows) - row_of(0);
    const auto for_each = [&]<class T>(T* out, auto put) {
      out += row_of(0) * params.out.step;
#pragma unroll
      for (int index = 0; index < Traits::kTokens / 4; ++index) {
        if (token_of(index) >= tokens) break;
        const float unit = Traits::kOperand == Operand::kInt8 ? unit_of(token_of(index)) : 1;
        T* to = out + offset_of(token_of(index));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          if (8 * half < rows) put(to + 8 * half * params.out.step, value(sums, half, index, unit));
        }
      }
    };
    if constexpr (Traits::kOperand == Operand::kInt8 && !Traits::kStepwise) {
      if (params.fusion.accumulate) {
        return for_each(static_cast<float*>(params.out.data),
                        [](float* to, float result) { add_result(to, result); });
      }
    }
    visit_float(params.out.dtype, [&]<class T>(T) {
      for_each(static_cast<T*>(params.out.data), [](T* to, float result) { *to = T(result); });
    });
  }

  int first_row;
  int first_token;
  float scales[kHalves];
  float biases[kHalves];
};

}  // namespace trine::cuda
