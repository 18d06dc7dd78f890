// Fast division by a number that the host knows, as in CUTLASS's FastDivmod. A multiplication and a
// shift replace the twenty-five instructions of an integer division.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace trine::cuda {

class Divisor {
 public:
  Divisor() = default;
  // A divisor of 0 may be constructed, but nothing may be divided by it.
  explicit Divisor(int divisor) {
    const auto value = static_cast<uint32_t>(std::max(divisor, 1));
    shift_ = 31 + static_cast<int>(std::bit_width(value - 1));
    multiplier_ = static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value);
  }

  // The quotient is exact for every dividend that is not negative.
  __device__ friend int operator/(int dividend, Divisor divisor) {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * divisor.multiplier_ >>
                            divisor.shift_);
  }

 private:
  uint32_t multiplier_;
  int shift_;
};

}  // namespace trine::cuda
