// Host versions of the 16-bit and 8-bit float types, and dispatch from a DType to a C++ type.
#pragma once

#include <bit>
#include <cstdint>

#include "trine/tensor.h"

namespace trine {

struct F16 {
  F16() = default;
  // Rounds to nearest, ties to even.
  explicit F16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7FFFFFFFU;
    uint32_t result = 0;
    if (magnitude > 0x7F800000U) {
      result = 0x7E00U;
    } else if (magnitude >= 0x47800000U) {
      result = 0x7C00U;
    } else if (magnitude < 0x38800000U) {
      // The result is subnormal. One ULP of 0.5 in f32 equals the smallest subnormal f16, so adding
      // 0.5 does the rounding.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      result = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<uint16_t>(result | ((word >> 16U) & 0x8000U));
  }

  // It selects with a mask, because a branch around a float product stops loops from vectorising.
  explicit operator float() const {
    const int32_t magnitude = bits & 0x7FFF;
    const uint32_t rebias = magnitude >= 0x7C00 ? 0x70000000U : 0x38000000U;
    const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13U) + rebias;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const uint32_t is_subnormal = 0U - static_cast<uint32_t>(magnitude < 0x400);
    return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                                (bits & 0x8000U) << 16U);
  }

  uint16_t bits;
};

struct BF16 {
  BF16() = default;
  // Rounds to nearest, ties to even.
  explicit BF16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<uint16_t>(is_nan ? 0x7FC0U : (word + 0x7FFFU + ((word >> 16U) & 1U)) >> 16U);
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }

  uint16_t bits;
};

// fp8 in the e4m3 format, which only a KV cache uses.
struct F8 {
  F8() = default;
  // Rounds to nearest, ties to even, and saturates at 448.
  explicit F8(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7FFFFFFFU;
    uint32_t result = 0;
    if (magnitude > 0x7F800000U) {
      result = 0x7FU;
    } else if (magnitude >= 0x43E00000U) {
      result = 0x7EU;
    } else if (magnitude < 0x3C800000U) {
      // The result is subnormal. One ULP of 2^14 in f32 equals the smallest subnormal e4m3, so
      // adding 2^14 does the rounding.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) - 0x46800000U;
    } else {
      result = (magnitude - 0x3C000000U + 0x7FFFFU + ((magnitude >> 20U) & 1U)) >> 20U;
    }
    bits = static_cast<uint8_t>(result | ((word >> 24U) & 0x80U));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FU;
    const uint32_t word = magnitude == 0x7FU ? 0x7FC00000U : (magnitude << 20U) + 0x3C000000U;
    const float value =
        magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : std::bit_cast<float>(word);
    return (bits & 0x80U) != 0 ? -value : value;
  }

  uint8_t bits;
};

constexpr bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

// Calls body(T{}) with the C++ type of a float dtype.
template <class Body>
decltype(auto) visit_float(DType dtype, Body&& body) {
  if (dtype == DType::kF32) return body(float{});
  if (dtype == DType::kF16) return body(F16{});
  return body(BF16{});
}

// Like visit_float, for the dtypes of a KV cache, which include fp8.
template <class Body>
decltype(auto) visit_cached(DType dtype, Body&& body) {
  if (dtype == DType::kF8E4M3) return body(F8{});
  return visit_float(dtype, body);
}

}  // namespace trine
