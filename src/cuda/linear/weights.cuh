// Unpacks codes into A fragments for the tensor cores, and scales the accumulators into results.
// The packed layout is described in layout.h.
#pragma once

#include "cuda/device/floats.cuh"
#include "cuda/linear/arguments.cuh"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {

template <Operand kOperand>
using ElementOf =
    std::conditional_t<kOperand == Operand::kInt8, int8_t,
                       std::conditional_t<kOperand == Operand::kF16, __half, __nv_bfloat16>>;

template <Operand kOperand>
using SumOf = std::conditional_t<kOperand == Operand::kInt8, int, float>;

// A code in the top bits of an int8, with zeros below, is already a valid number: 64 times a trit,
// or 16 times a 4-bit code. In the top two bits of an f16 or a bf16, a trit is worth twice itself.
// Unpacking these therefore needs no conversion, and the epilogue multiplies by this factor
// instead.
template <class Traits>
inline constexpr float kCodeUnit =
    Traits::kOperand == Operand::kInt8                             ? (1 << Traits::kBits) / 256.0F
    : Traits::kBits == 2 && Traits::kOperand != Operand::kSplitF32 ? 0.5F
                                                                   : 1;

// A register of ones in the operand's type.
template <Operand kOperand>
inline constexpr uint32_t kOnes = kOperand == Operand::kInt8  ? 0x01010101U
                                  : kOperand == Operand::kF16 ? 0x3C003C00U
                                                              : 0x3F803F80U;

// a * b + c on pairs of 16-bit floats. An FMA is the only bf16 arithmetic that sm_80 has.
template <Operand kOperand>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  using Pair = std::conditional_t<kOperand == Operand::kF16, __half2, __nv_bfloat162>;
  return bits_as<uint32_t>(__hfma2(bits_as<Pair>(a), bits_as<Pair>(b), bits_as<Pair>(c)));
}

// Converts the integer codes in the low bits of both halves of a word to 16-bit floats, exactly. A
// code with its sign bit flipped is unsigned, and in the mantissa of a large power of two it adds
// itself to that power. One subtraction then removes both biases.
template <Operand kOperand, int kBits>
__device__ __forceinline__ uint32_t to_floats(uint32_t word) {
  constexpr bool kIsF16 = kOperand == Operand::kF16;
  constexpr uint32_t kBoth = 0x00010001U;
  constexpr uint32_t kPower = kBoth * (kIsF16 ? 0x6400 : 0x4300);  // 1024 or 128
  constexpr uint32_t kMinusOne = kBoth * (kIsF16 ? 0xBC00 : 0xBF80);
  constexpr uint32_t kSign = kBoth << (kBits - 1);
  if constexpr (kBits == 8 && !kIsF16) {
    // A bf16 has room for only seven bits, so the sign bit doubles the power that is subtracted.
    return fma_pairs<kOperand>(ptx::mask_and_flip(word, kSign, kPower), kMinusOne,
                               ptx::mask_and_flip(word, kSign - kBoth, kPower));
  } else {
    return fma_pairs<kOperand>(kPower | kSign, kMinusOne,
                               ptx::mask_and_flip(word, 2 * kSign - kBoth, kPower | kSign));
  }
}

// The steps in each half of a chunk. A step is the K of one mma or wgmma, which is 32 bytes of a
// token's activations (for f32, of one term).
template <Operand kOperand>
inline constexpr int kHalfSteps = kOperand == Operand::kInt8 ? 2 : 4;

// A lane's codes for half of a chunk (64 columns) of one panel.
template <int kBits>
struct HalfChunk {
  // `chunk` is the first plane, and the others follow at this stride.
  __device__ __forceinline__ static HalfChunk load(const std::byte* chunk, int plane_stride,
                                                   int half) {
    const std::byte* own = chunk + threadIdx.x % 32 * 16;
    if constexpr (kBits == 2) {
      const uint2 pair = reinterpret_cast<const uint2*>(own)[half];
      return bits_as<HalfChunk>(pair);
    } else {
      uint4 planes[kBits / 4];
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i) {
        planes[i] = *reinterpret_cast<const uint4*>(own + (half * kBits / 4 + i) * plane_stride);
      }
      return bits_as<HalfChunk>(planes);
    }
  }

  __device__ __forceinline__ static void load_both(const std::byte* chunk, int plane_stride,
                                                   HalfChunk& first, HalfChunk& second) {
    if constexpr (kBits == 2) {
      const uint4 both = reinterpret_cast<const uint4*>(chunk)[threadIdx.x % 32];
      first = bits_as<HalfChunk>(uint2{both.x, both.y});
      second = bits_as<HalfChunk>(uint2{both.z, both.w});
    } else {
      first = load(chunk, plane_stride, 0);
      second = load(chunk, plane_stride, 1);
    }
  }

  // Unpacks the A fragment for one step of this half. Register i belongs to row g + 8 * (i % 2).
  template <Operand kOperand>
  __device__ __forceinline__ void unpack(int step, uint32_t (&a)[4]) const {
    constexpr bool kIsInt8 = kOperand == Operand::kInt8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slice = kIsInt8 ? 2 * step + i / 2 : step;
      const int bit = (2 * slice + i % 2) * kBits;
      const uint32_t word = words[bit / 8];
      const int shift = bit % 8 + (kIsInt8 ? 0 : 8 * (i / 2));
      if constexpr (kIsInt8) {
        a[i] = (word << (8 - kBits - shift)) & (0x01010101U * (0x100 - (0x100 >> kBits)));
      } else if constexpr (kBits > 2) {
        a[i] = to_floats<kOperand, kBits>(word >> shift);
      } else {
        a[i] = (word << (14 - shift)) & 0xC000C000U;
        // Doubled products could overflow for the largest f32 inputs, so the weights are halved
        // here.
        if constexpr (kOperand == Operand::kSplitF32)
          a[i] = fma_pairs<kOperand>(a[i], 0x3F003F00U, 0);
      }
    }
  }

  uint32_t words[kBits];
};

// Returns the scale group of a slice, which is counted along the whole row. A slice in the padding
// may be past the last group.
template <class Traits>
__device__ __forceinline__ int group_of(const LinearArguments& arguments, int slice) {
  return Traits::kBits > 2 ? slice >> arguments.group_shift : slice / arguments.group_slices;
}

// How many groups lie between the start of `chunk` and a slice that is counted from there. The
// chunk is the first of a pipeline stage, so a group of integer weights either starts with it or
// spans the whole stage.
template <class Traits>
__device__ __forceinline__ int groups_from(const LinearArguments& arguments, int chunk, int slice) {
  if (Traits::kBits > 2) return slice >> arguments.group_shift;
  const int first = chunk * kChunkSlices;
  return group_of<Traits>(arguments, first + slice) - group_of<Traits>(arguments, first);
}

// Reads the scales of this lane's two rows from a scale entry, or their offsets if `offsets` is 1.
__device__ __forceinline__ float2 read_entry(const WeightPanels& weight, const std::byte* entry,
                                             int offsets) {
  const int row = offsets * kPanelRows + threadIdx.x % 32 / 4;
  if (weight.half_scales) {
    const auto* values = reinterpret_cast<const __half*>(entry) + row;
    return {__half2float(values[0]), __half2float(values[8])};
  }
  const auto* values = reinterpret_cast<const float*>(entry) + row;
  return {values[0], values[8]};
}

// The epilogue's factor for a row. It is 1 if the main loop has applied the scales.
template <class Traits>
__device__ __forceinline__ float row_scale(const WeightPanels& weight, int row) {
  const bool is_applied = Traits::kBits == kDenseBits || Traits::kStepwise ||
                          (Traits::kFolded && !weight.has_row_scales());
  return !is_applied && row < weight.rows ? __ldg(weight.row_scales() + row) : 1;
}

// Every kernel's epilogue uses this one formula, so that with int8 activations they all give the
// same bits. `unit` is the token's dequantisation scale.
template <class Traits>
__device__ __forceinline__ float scaled_result(float sum, float scale, float unit, float bias) {
  const float factor = scale * kCodeUnit<Traits>;
  return fmaf(sum, Traits::kOperand == Operand::kInt8 ? __fmul_rn(factor, unit) : factor, bias);
}

// The atomic only avoids waiting for a load. Each element gets a single addend, so the result is
// still deterministic.
__device__ __forceinline__ void add_result(float* to, float result) { atomicAdd(to, result); }

__device__ __forceinline__ float bias_of(const PackedLinearParams& params, int64_t row) {
  return params.bias.data != nullptr && row < params.weight.rows
             ? load_float(params.bias, row * params.bias.step)
             : 0;
}

}  // namespace trine::cuda
