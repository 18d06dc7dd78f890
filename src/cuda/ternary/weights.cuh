// From packed words to left operands of the tensor cores, and from their sums to results.
// layout.h gives the order of the bits.
#pragma once

#include "cuda/device/floats.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ternary/arguments.cuh"

namespace trine::cuda {

template <Operand kOperand>
using ElementOf =
    std::conditional_t<kOperand == Operand::kInt8, int8_t,
                       std::conditional_t<kOperand == Operand::kF16, __half, __nv_bfloat16>>;

template <Operand kOperand>
using SumOf = std::conditional_t<kOperand == Operand::kInt8, int, float>;

// An int8 trit keeps the top two bits of its byte, so that it is signed with no further work.
template <Operand kOperand>
inline constexpr float kTritUnit = kOperand == Operand::kInt8 ? 1.0F / 64 : 1.0F;

// All 32 columns of a word.
__device__ __forceinline__ void unpack_int8(uint32_t word, uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = (word << (6 - 2 * i)) & 0xC0C0C0C0U;
}

// Columns [16 * half, 16 * half + 16) of a word. A field with its sign bit flipped is trit + 2.
// Dropped into the mantissa of a power of two whose last places it fills, it makes an exact float.
template <class T>
__device__ __forceinline__ void unpack_floats(uint32_t word, int half, uint32_t (&a)[4]) {
  constexpr bool kHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int shift = 2 * (i % 2);
    const uint32_t power = kHalf ? 0x6400U - (shift << 10) : 0x4300U - (shift << 7);
    const uint32_t zero = (power | (2U << shift)) * 0x10001U;
    const uint32_t biased =
        ptx::mask_and_flip(word >> (4 * half + 8 * (i / 2)), 0x30003U << shift, zero);
    // A multiply-add, because sm_80 has no other bf16 arithmetic.
    const uint32_t one = kHalf ? 0x3C003C00U : 0x3F803F80U;
    a[i] = bits_as<uint32_t>(
        __hfma2(bits_as<Pair>(biased), bits_as<Pair>(one), bits_as<Pair>(zero | 0x80008000U)));
  }
}

// Step `step` of a chunk: 32 bytes of each token's activations, of one term.
template <Operand kOperand>
__device__ __forceinline__ void unpack_step(uint4 packed, int step, uint32_t (&a)[4]) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
  if constexpr (kOperand == Operand::kInt8) {
    unpack_int8(words[step], a);
  } else {
    unpack_floats<ElementOf<kOperand>>(words[step / 2], step % 2, a);
  }
}

// The steps in each half of a chunk.
template <Operand kOperand>
inline constexpr int kHalfSteps = kOperand == Operand::kInt8 ? 2 : 4;

// The group whose scales apply to one half of a chunk. Halves in the padding take the last.
__device__ __forceinline__ int group_of(const TernaryArguments& arguments, unsigned half) {
  const TritPanels& weight = arguments.params.weight;
  if (arguments.group_shift >= 0)
    return min(half >> arguments.group_shift, static_cast<unsigned>(weight.groups - 1));
  return min(half / static_cast<unsigned>(weight.group_columns / kScaleGroupMultiple),
             static_cast<unsigned>(weight.groups - 1));
}

// Every kernel ends with this one formula, so that an int8 result has the same bits in all of them.
template <Operand kOperand>
__device__ __forceinline__ float scaled_result(float sum, float scale, float unit, float bias) {
  return fmaf(
      sum, kOperand == Operand::kInt8 ? __fmul_rn(scale * kTritUnit<kOperand>, unit) : scale, bias);
}

__device__ __forceinline__ float bias_of(const TernaryLinearParams& params, int64_t row) {
  return params.bias.data != nullptr && row < params.weight.rows
             ? load_float(params.bias, row * params.bias.step)
             : 0;
}

}  // namespace trine::cuda
