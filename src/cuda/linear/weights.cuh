// Unpacks trits into A fragments for the tensor cores, and scales the accumulators into results.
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

// A trit in the top two bits of an element, with zeros below, is already a valid number: 64 times
// the trit as an int8, and twice the trit as an f16 or a bf16. Unpacking therefore needs no
// conversion, and the epilogue multiplies by this factor instead.
template <Operand kOperand>
inline constexpr float kTritUnit = kOperand == Operand::kInt8       ? 1.0F / 64
                                   : kOperand == Operand::kSplitF32 ? 1
                                                                    : 0.5F;

// Unpacks all 32 columns of a word.
__device__ __forceinline__ void unpack_int8(uint32_t word, uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = (word << (6 - 2 * i)) & 0xC0C0C0C0U;
}

// Unpacks columns [16 * half, 16 * half + 16) of a word.
template <Operand kOperand>
__device__ __forceinline__ void unpack_floats(uint32_t word, int half, uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a[i] = (word << (14 - 8 * (i / 2) - 4 * half - 2 * (i % 2))) & 0xC000C000U;
    if constexpr (kOperand == Operand::kSplitF32) {
      // Doubled products could overflow for the largest f32 inputs, so halve the weights here. An
      // FMA is the only bf16 arithmetic that sm_80 has.
      using Pair = __nv_bfloat162;
      a[i] = bits_as<uint32_t>(
          __hfma2(bits_as<Pair>(a[i]), bits_as<Pair>(0x3F003F00U), bits_as<Pair>(0U)));
    }
  }
}

// Unpacks the A fragment for one step of a chunk. A step is the K of one mma or wgmma, which is 32
// bytes of a token's activations (for f32, of one term).
template <Operand kOperand>
__device__ __forceinline__ void unpack_step(uint4 packed, int step, uint32_t (&a)[4]) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
  if constexpr (kOperand == Operand::kInt8) {
    unpack_int8(words[step], a);
  } else {
    unpack_floats<kOperand>(words[step / 2], step % 2, a);
  }
}

// The steps in each half of a chunk.
template <Operand kOperand>
inline constexpr int kHalfSteps = kOperand == Operand::kInt8 ? 2 : 4;

// Returns the scale group of a half chunk (64 columns). Those in the padding use the last group.
__device__ __forceinline__ int group_of(const LinearArguments& arguments, unsigned half) {
  const WeightPanels& weight = arguments.params.weight;
  if (arguments.group_shift >= 0)
    return min(half >> arguments.group_shift, static_cast<unsigned>(weight.groups - 1));
  return min(half / static_cast<unsigned>(weight.group_columns / kScaleGroupMultiple),
             static_cast<unsigned>(weight.groups - 1));
}

// Every kernel's epilogue uses this one formula, so that with int8 activations they all give the
// same bits. `unit` is the token's dequantisation scale.
template <Operand kOperand>
__device__ __forceinline__ float scaled_result(float sum, float scale, float unit, float bias) {
  const float factor = scale * kTritUnit<kOperand>;
  return fmaf(sum, kOperand == Operand::kInt8 ? __fmul_rn(factor, unit) : factor, bias);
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
