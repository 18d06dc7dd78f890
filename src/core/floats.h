// The 16-bit float types on the host, and dispatch from a DType to a C++ type.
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
      // One unit in the last place of 0.5 is the smallest f16, so this sum does the rounding.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      result = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<uint16_t>(result | ((word >> 16U) & 0x8000U));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const uint32_t rebias = magnitude >= 0x7C00U ? 0x70000000U : 0x38000000U;
    const float value = magnitude < 0x400U ? static_cast<float>(magnitude) * 0x1p-24F
                                           : std::bit_cast<float>((magnitude << 13U) + rebias);
    return (bits & 0x8000U) != 0 ? -value : value;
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

}  // namespace trine
