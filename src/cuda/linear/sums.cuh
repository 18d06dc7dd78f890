// One warp's accumulators and epilogue in the packed linear kernels. mma and wgmma lay their
// accumulators out alike: for each panel, lane 4g + t holds rows g and g + 8 of tokens 8j + 2t and
// 8j + 2t + 1.
#pragma once

#include "cuda/linear/arguments.cuh"
#include "cuda/linear/weights.cuh"

namespace trine::cuda {

// In its functions, entry_of(panel, slice) gives the scale entry of one of the warp's panels, for a
// slice of the current chunk.
template <class Traits>
struct WarpSums {
  static constexpr int kPanels = Traits::kPanels;
  static constexpr int kCount = Traits::kTokens / 2;
  static constexpr Operand kOperand = Traits::kOperand;
  // Integers add up exactly in any order, so int8 sums stay integers for as long as they can.
  using Result = std::conditional_t<Traits::kStepwise, float, SumOf<kOperand>>;

  __device__ explicit WarpSums(const LinearArguments& arguments)
      : group_mask(arguments.group_mask) {}

  // Unpacks the A fragments for one step of half a chunk, and folds their scales in if the kernel
  // does that.
  template <class EntryOf>
  __device__ __forceinline__ void unpack(const LinearArguments& arguments,
                                         const HalfChunk<Traits::kBits> (&codes)[kPanels], int half,
                                         int step, EntryOf entry_of, uint32_t (&a)[kPanels][4]) {
    if constexpr (Traits::kFolded) {
      const int slice = 4 * half + step;
      const bool may_start = Traits::kBits > 2 || step == 0;
      if (may_start && (slice == 0 ? arguments.has_groups : (slice & group_mask) == 0)) {
        load_folds(arguments.params.weight, slice, entry_of);
      }
    }
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      codes[p].template unpack<kOperand>(step, a[p]);
      if constexpr (Traits::kFolded) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[p][i] = fma_pairs<kOperand>(a[p][i], folds[p].scales[i % 2], folds[p].offsets[i % 2]);
        }
      }
    }
  }

  template <class EntryOf>
  __device__ __forceinline__ void load_folds(const WeightPanels& weight, int slice,
                                             EntryOf entry_of) {
    const auto read = [&](int panel, int offsets, uint32_t (&pairs)[2]) {
      const float2 values = read_entry(weight, entry_of(panel, slice), offsets);
      pairs[0] = pack_pair<ElementOf<kOperand>>(values.x, values.x);
      pairs[1] = pack_pair<ElementOf<kOperand>>(values.y, values.y);
    };
#pragma unroll
    for (int p = 0; p < kPanels; ++p) read(p, 0, folds[p].scales);
    if (Traits::kBits > 2 && weight.has_offsets) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) read(p, 1, folds[p].offsets);
    }
  }

  // The promotion of a stepwise kernel: scales the accumulators and adds them to the f32 totals. An
  // offset multiplies the sum of the group's activations.
  template <class EntryOf>
  __device__ __forceinline__ void promote(const WeightPanels& weight, int slice, EntryOf entry_of) {
    const auto add = [&](int panel, const SumOf<kOperand>(&from)[kCount], float2 pair) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        totals[panel][i] += static_cast<float>(from[i]) * (i / 2 % 2 == 0 ? pair.x : pair.y);
      }
    };
#pragma unroll
    for (int p = 0; p < kPanels; ++p) add(p, sums[p], read_entry(weight, entry_of(p, slice), 0));
    if (Traits::kBits > 2 && weight.has_offsets) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const float2 offsets = read_entry(weight, entry_of(p, slice), 1);
        add(p, inputs, {offsets.x / kCodeUnit<Traits>, offsets.y / kCodeUnit<Traits>});
      }
    }
  }

  // Integer weights call this before each chunk of a row. Their int8 sums are exact, so they are
  // promoted only when a group or the warp's work ends, or before they could overflow.
  __device__ __forceinline__ void start_chunk(const LinearArguments& arguments, int chunk,
                                              bool is_last) {
    constexpr int kMostSlicesShift = 11;
    const int slices = 1 << min(arguments.group_shift, kMostSlicesShift);
    ends_run = is_last || ((chunk + 1) * kChunkSlices & (slices - 1)) == 0;
  }

  // Whether integer weights are promoted after this slice of the chunk.
  __device__ __forceinline__ bool promotes_after(int slice) const {
    if constexpr (kOperand != Operand::kInt8) return ((slice + 1) & group_mask & 3) == 0;
    return ((slice + 1) & group_mask) == 0 && ends_run;
  }

  __device__ __forceinline__ void clear_sums() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) inputs[i] = 0;
#pragma unroll
    for (int i = 0; i < kPanels * kCount; ++i) sums[i / kCount][i % kCount] = 0;
  }

  __device__ __forceinline__ Result& result(int panel, int i) {
    if constexpr (Traits::kStepwise) {
      return totals[panel][i];
    } else {
      return sums[panel][i];
    }
  }

  // The current group's scales and offsets for the lane's two rows, each as a pair of 16-bit
  // floats.
  struct Fold {
    uint32_t scales[2] = {kOnes<kOperand>, kOnes<kOperand>};
    uint32_t offsets[2] = {};
  };

  // A kernel pays registers only for the members that its kind of scaling uses.
  SumOf<kOperand> sums[kPanels][kCount] = {};
  SumOf<kOperand> inputs[kCount] = {};  // The sums of the activations alone.
  float totals[kPanels][kCount] = {};
  Fold folds[kPanels];
  bool ends_run = true;
  int group_mask;  // That of LinearArguments. See with_group_mask().
};

// Calls loop(is_constant). Groups of whole chunks get their own copy of
// the loop, in which the mask is a constant and so no branch lies between the steps of a chunk.
template <class Traits, class Loop>
__device__ __forceinline__ void with_group_mask(const LinearArguments& arguments,
                                                WarpSums<Traits>& sums, Loop loop) {
  if constexpr (Traits::kFolded || (Traits::kStepwise && Traits::kBits == 2 &&
                                    Traits::kOperand != Operand::kSplitF32)) {
    if (arguments.group_mask == kChunkSlices - 1) {
      sums.group_mask = kChunkSlices - 1;
      return loop(std::true_type());
    }
  }
  loop(std::false_type());
}

// The epilogue, which applies scales and biases to a warp's accumulators and stores the results.
template <class Traits>
struct WarpOutput {
  static constexpr int kHalves = 2 * Traits::kPanels;  // This lane has one row in each half panel.

  __device__ __forceinline__ WarpOutput(const PackedLinearParams& params, int warp_row, int token)
      : first_row(warp_row), first_token(token) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = row_of(half);
      scales[half] = row_scale<Traits>(params.weight, row);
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
    return scaled_result<Traits>(static_cast<float>(sum), scales[half], unit, biases[half]);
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
    if constexpr (Traits::kFuses) {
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
